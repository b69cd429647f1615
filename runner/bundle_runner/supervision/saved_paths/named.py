"""Works out what the paths that stay in a job's files name, in the earlier runs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.mlflow_paths import holds_paths
from bundle_runner.run import Run
from bundle_runner.supervision.saved_paths.folders import as_places, own_path
from bundle_runner.supervision.saved_paths.search import Mention

# In a binary file nothing marks the end of a path, and the next bytes may look like part of it.
STRAY_LETTERS = 2
_LONGEST_NAME = 255
_PLAIN = re.compile(r"[\w./=+-]*", re.ASCII)
_LOG = re.compile(r"\.(log|out|err|wandb)$|\.tfevents\.|(^|/)\.ninja_deps$")
_COMPILED = (b"\x7fELF", b"!<arch>", b"\xcf\xfa\xed\xfe")  # The last is a Mac's.


class NamedPaths:
    """Collects the paths into the run at `top`, from the files of one giver."""

    def __init__(self, run: Run, giver: str, top: str, folders: Mapping[str, str]) -> None:
        self._run, self._giver, self._top, self._folders = run, giver, top, folders
        self._existing: dict[str, str] = {}
        self._missing: dict[str, dict[str, str]] = {}
        self._names_in = functools.cache(self._names_to_follow)
        self._is_only_a_record = functools.cache(self._records_its_paths)

    def add(self, mention: Mention, holder: str) -> None:
        """`holder` is the place of the file that has the path."""
        if mention.rest is None or self._is_only_a_record(holder):
            return
        rest = os.fsdecode(mention.rest)
        path = self._longest_that_exists(rest)
        more = _PLAIN.findall(rest[len(path) :])[0]
        if more.startswith("/") and self._names_in(path) is not None:
            if len(more) > STRAY_LETTERS + 1:
                self._missing.setdefault(path, {}).setdefault(more[1:], holder)
                return
        elif path and len(more) > STRAY_LETTERS and not more.startswith("/"):
            folder, name = path.rsplit("/", 1)  # The path may name `best.pt`, beside `best`.
            self._missing.setdefault(folder, {}).setdefault(name + more, holder)
        for each in [path] if path else _parts_of_run(self._top):
            self._existing.setdefault(each, holder)

    def as_record(self) -> rundir.SavedPaths | None:
        if not (self._existing or self._missing):
            return None
        places = as_places(self._run, self._folders)
        return rundir.SavedPaths(self._top, self._giver, places, self._existing, self._missing)

    def _longest_that_exists(self, rest: str) -> str:
        path = ""
        while rest.startswith("/", len(path)) and (names := self._names_in(path)):
            name = rest[len(path) + 1 :][:_LONGEST_NAME].partition("/")[0]
            length = next((n for n in range(len(name), 0, -1) if name[:n] in names), 0)
            if not length:
                break
            path += f"/{name[:length]}"
        return path

    def _names_to_follow(self, path: str) -> set[str] | None:
        """Returns None for a file, and for a link to data that the job shares or does not get."""
        theirs = self._top + path
        if os.path.islink(theirs):
            own = own_path(theirs, self._folders)
            if not (own and os.path.exists(own)) or os.path.realpath(own) == os.path.realpath(
                theirs
            ):
                return None
        with suppress(OSError):
            return set(os.listdir(theirs))
        return None

    def _records_its_paths(self, holder: str) -> bool:
        """A log or a compiler's output says where it was made, and no program goes there by it."""
        file = self._run.work / holder
        if file.is_symlink():
            return False
        with open(file, "rb") as stream:
            return is_log(holder) or stream.read(8).startswith(_COMPILED)


def is_log(place: str) -> bool:
    return bool(_LOG.search(place)) or holds_paths(place)


def _parts_of_run(top: str) -> list[str]:
    """Its folder also has our records."""
    is_point = Path(top, rundir.POINT).exists()
    own = rundir.outputs_of_point(os.listdir(top)) if is_point else [rundir.MORE_FOLDERS]
    return [f"/{name}" for name in (rundir.WORK, rundir.CHECKPOINT, *own)]
