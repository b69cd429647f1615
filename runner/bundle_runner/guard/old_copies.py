"""Keeps a job script's Python from running the host's old copy of the project.

The build redirects the paths that it can read in the script. This covers the others, such as one
that is computed or that the code adds to `sys.path`.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from bundle_runner.guard.checks import Checks, Settings

# Any project may have these, so they are no sign of a copy.
_COMMON = ("__init__.py", "setup.py", "conftest.py")


class OldCopies:
    def __init__(self, settings: Settings, checks: Checks) -> None:
        self._settings, self._checks = settings, checks
        self._own = tuple(f"{top}/" for top in (settings.work, sys.prefix, sys.base_prefix))

    def finder_for(self, entry: str) -> Any:
        """A hook of `sys.path_hooks`, which Python calls for its script and for each new folder."""
        path = os.path.abspath(entry)
        if f"{path}/".startswith(self._own) or "-packages" in path or ".pyz" in path:
            raise ImportError
        folder, script = os.path.split(path) if os.path.isfile(path) else (path, "")
        place, changed = self._copied_place(folder, script)
        if not changed:
            raise ImportError
        if script or folder == os.getcwd():
            self._checks.stop(
                f"the job runs the code in {folder}, whose {changed} differs from the project's",
                'name the script from the job\'s own folder, as "$SLURM_SUBMIT_DIR"/train.py; '
                f"or, to run that code, add --exclude {folder}",
            )
        print(f"note: {folder} is an old copy, so the job's own is imported", file=sys.stderr)
        return sys.path_hooks[-1](os.path.join(self._settings.work, place))

    def _copied_place(self, folder: str, script: str) -> tuple[str, str]:
        """The bundle's folder that this one is a copy of, and the first file that differs."""
        with open(self._settings.code_places, "rb") as file:
            lines = os.fsdecode(file.read()).split("\n")
        is_kept = any(f"!{folder}/".startswith(f"{line.rstrip('/')}/") for line in lines if line)
        if is_kept or not os.access(folder, os.R_OK) or not os.path.isdir(folder):
            return "", ""
        names = set(os.listdir(folder))
        below: dict[str, list[str]] = {}  # For each of the bundle's folders, all the code in it.
        for parts in (line.split("/") for line in lines if not line.startswith("!")):
            for depth in range(len(parts) if parts[-1] not in _COMMON else 0):
                below.setdefault("/".join(parts[:depth]), []).append("/".join(parts[depth:]))
        differing = []
        for place, files in sorted(below.items()):
            named = (name for name in files if name.partition("/")[0] in names)
            both = [name for name in named if os.path.isfile(f"{folder}/{name}")]
            if script in both or len(both) > max(len(files) / 2, 1):
                ours = os.path.join(self._settings.work, place)
                changed = (
                    n for n in both if _bytes_of(f"{folder}/{n}") != _bytes_of(f"{ours}/{n}")
                )
                differing.append((place, next(changed, "")))
        # Two of the bundle's folders may hold the same names, and then one equal copy is enough.
        return min(differing, key=lambda found: bool(found[1]), default=("", ""))


def _bytes_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
