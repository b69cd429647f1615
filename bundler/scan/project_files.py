"""The project's own files: which git tracks, which it does not ignore, and which have a name."""

from __future__ import annotations

import itertools
import os
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from bundler.config.folders import local_root
from bundler.scan.selection import CLUTTER, ENVIRONMENT_MARKS, Selection, is_environment

MOST_LISTED = 50_000
# A folder with more entries is a data set, whose files are not looked up by name.
_MOST_IN_A_FOLDER = 2_000


class ProjectFiles:
    """Each listing is made when it is first asked for, since most builds need none."""

    def __init__(self, root: Path, selection: Selection) -> None:
        self._root, self._selection = root, selection
        self._own: dict[Path, bool] = {root: True}
        jobs = local_root()
        self._ours = {jobs, jobs.parent} if jobs.name == "host" else {jobs}

    @cached_property
    def is_shared_folder(self) -> bool:
        """Such as the home folder, where a script lies among unrelated files."""
        personal = [Path.home() / name for name in ("Desktop", "Documents", "Downloads")]
        shared = [Path.home(), *Path.home().parents, Path(tempfile.gettempdir()), *personal]
        return self._root in shared

    @cached_property
    def tracked(self) -> set[Path]:
        """Empty for a project with no git."""
        return set(self._ask_git("--cached", "--recurse-submodules"))

    @cached_property
    def unignored(self) -> list[Path]:
        if self.is_shared_folder:
            return sorted(self._root.glob("*.py"))
        if not self.tracked:
            return sorted(self._walk(self._root, with_ignored=False))
        files = list(self.tracked)
        for path in self._ask_git("--others", "--exclude-standard"):
            # Git lists a repository inside this one as a single folder.
            files += self._walk(path, with_ignored=False) if os.path.isdir(path) else [path]
        return sorted(file for file in files if self._is_own(file.parent))

    def everything(self) -> list[Path]:
        return sorted(self._walk(self._root, with_ignored=True))

    def named(self, text: str) -> list[Path]:
        """The files and folders whose paths end in `text`, with or without a suffix."""
        parts = tuple(filter(None, text.split("/")))
        found = map(Path, self._by_name.get(parts[-1], ()) if parts else ())
        return [path for path in found if path.parts[-len(parts) : -1] == parts[:-1]]

    @property
    def empty_folders(self) -> list[Path]:
        return [folder for folder, entries in self._listings.items() if not entries]

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """As text, since making a Path of each would take most of the time."""
        paths: dict[str, list[str]] = {}
        for entries in self._listings.values():
            for entry in entries:
                for name in {
                    entry.name,
                    entry.name.partition(".")[0],
                    os.path.splitext(entry.name)[0],
                }:
                    paths.setdefault(name, []).append(entry.path)
        return paths

    @cached_property
    def _listings(self) -> dict[Path, list[os.DirEntry[str]]]:
        """The shallowest folders first, git-ignored ones too, up to the limit."""
        listings: dict[Path, list[os.DirEntry[str]]] = {}
        pending, count = deque([] if self.is_shared_folder else [self._root]), 0
        while pending and count < MOST_LISTED:
            folder = pending.popleft()
            entries = _entries(folder, _MOST_IN_A_FOLDER + 1)
            count += len(entries)
            is_venv = folder != self._root and any(e.name in ENVIRONMENT_MARKS for e in entries)
            if len(entries) <= _MOST_IN_A_FOLDER and not is_venv:
                listings[folder] = entries
                inside = (folder / e.name for e in entries if _leads_down(e) and e.name[0] != ".")
                pending += (f for f in inside if f.name not in CLUTTER and f not in self._ours)
        return listings

    def _walk(self, top: Path, with_ignored: bool) -> Iterator[Path]:
        pending, count = deque([top]), 0
        while pending and count <= MOST_LISTED:
            for entry in _entries(pending.popleft(), MOST_LISTED + 1):
                path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
                # With no git to say so, a hidden folder is taken for a tool's cache.
                is_cache = is_folder and entry.name.startswith(".")
                if with_ignored or not (
                    is_cache or self._selection.is_git_ignored(path, is_folder)
                ):
                    count += 1
                    if not is_folder:
                        yield path
                    elif self._is_own(path):
                        pending.append(path)

    def _is_own(self, folder: Path) -> bool:
        """Not a venv, a cache, or the place where we keep jobs."""
        if folder not in self._own:
            is_foreign = folder.name in CLUTTER or folder in self._ours or is_environment(folder)
            self._own[folder] = not is_foreign and self._is_own(folder.parent)
        return self._own[folder]

    def _ask_git(self, *options: str) -> list[Path]:
        # A repository's file-system monitor is a program of its choosing, and a build runs none.
        command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", *options]
        with suppress(OSError):
            reply = subprocess.run(command, cwd=self._root, capture_output=True)
            names = reply.stdout.split(b"\0")[:-1][: 4 * MOST_LISTED]
            return [self._root / os.fsdecode(name) for name in names]
        return []


def _leads_down(entry: os.DirEntry[str]) -> bool:
    """A folder, or a link to one that does not hold the link."""
    if not entry.is_symlink():
        return entry.is_dir()
    here, there = os.path.realpath(os.path.dirname(entry.path)), os.path.realpath(entry.path)
    return os.path.isdir(there) and not Path(here).is_relative_to(there)


def _entries(folder: Path, most: int) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(itertools.islice(entries, most), key=lambda entry: entry.name)
    return []
