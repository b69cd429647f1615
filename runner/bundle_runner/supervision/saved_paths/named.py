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
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.saved_paths.folders import as_places, own_path
from bundle_runner.supervision.saved_paths.search import Mention

# In a binary file nothing marks the end of a path, and the next bytes may look like part of it.
STRAY_LETTERS = 2
_LONGEST_NAME = 255
_PLAIN = re.compile(r"[\w./=+-]*", re.ASCII)
_LOG = re.compile(r"\.(log|out|err|wandb)$|\.tfevents\.|(^|/)\.ninja_deps$")
_COMPILED = (b"\x7fELF", b"!<arch>", b"\xcf\xfa\xed\xfe")  # The last is a Mac's.
_HDF5 = b"\x89HDF"  # HDF5 compresses neither attributes nor strings of variable length.


class NamedPaths:
    """Collects the paths into the run at `top`, from the files that came from one `giver`."""

    def __init__(self, run: Run, giver: str, top: str, folders: Mapping[str, str]) -> None:
        self._run, self._giver, self._top, self._folders = run, giver, top, folders
        self._existing: dict[str, str] = {}
        self._missing: dict[str, dict[str, str]] = {}
        self._common_folders: dict[str, str] = {}  # For each file, the one that its paths lie in.
        self._partly_hidden: set[str] = set()  # The files with parts that cannot be searched.
        self._names_in = functools.cache(self._names_to_follow)
        self._start_of = functools.cache(self._first_bytes)

    def add(self, mention: Mention, holder: str) -> None:
        """`holder` is the place of the file that has the path."""
        start = self._start_of(holder)
        if start and (is_log(holder) or start.startswith(_COMPILED)):
            return  # Such a file only records where it was made.
        if mention.rest is None:
            self._partly_hidden.update([] if start.startswith(_HDF5) else [holder])
            return
        rest = os.fsdecode(mention.rest)
        path = self._longest_that_exists(rest)
        more = _PLAIN.findall(rest[len(path) :])[0]
        is_in_folder = more.startswith("/") and self._names_in(path) is not None
        self._note_folder(holder, path if is_in_folder else path.rpartition("/")[0])
        if is_in_folder:
            if len(more) > STRAY_LETTERS + 1:
                self._missing.setdefault(path, {}).setdefault(more[1:], holder)
                return
        elif path and len(more) > STRAY_LETTERS and not more.startswith("/"):
            folder, name = path.rsplit("/", 1)  # The path may name `best.pt`, beside `best`.
            self._missing.setdefault(folder, {}).setdefault(name + more, holder)
        self._add_existing(path, holder)

    def as_record(self) -> rundir.SavedPaths | None:
        # A Parquet file shows only its lowest and highest path, and one in LZ4 its first.
        for holder in sorted(self._partly_hidden & self._common_folders.keys()):
            self._add_existing(self._outermost(self._common_folders[holder]), holder)
        if not (self._existing or self._missing):
            return None
        places = as_places(self._run, self._folders)
        return rundir.SavedPaths(self._top, self._giver, places, self._existing, self._missing)

    def _add_existing(self, path: str, holder: str) -> None:
        for each in [path] if path else _parts_of_run(self._top):
            self._existing.setdefault(each, holder)

    def _outermost(self, folder: str) -> str:
        """Returns the top-level folder of the run's project that `folder` lies in."""
        path = Path(self._top + folder)
        inner = (each for each in (path, *path.parents) if str(each.parent) in self._folders)
        found = path if str(path) in self._folders else next(inner, path)
        return str(found).removeprefix(self._top)

    def _note_folder(self, holder: str, folder: str) -> None:
        common = self._common_folders.get(holder, folder)
        while not f"{folder}/".startswith(f"{common}/"):
            common = common.rpartition("/")[0]
        self._common_folders[holder] = common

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
            target = os.path.realpath(theirs)
            if not (own and os.path.exists(own)) or os.path.realpath(own) == target:
                return None
        with suppress(OSError):
            return set(os.listdir(theirs))
        return None

    def _first_bytes(self, holder: str) -> bytes:
        """Returns no bytes for a link."""
        file = self._run.work / holder
        if file.is_symlink():
            return b""
        with open(file, "rb") as stream:
            return stream.read(8)


def unrelocated_of(run: Run) -> rundir.Unrelocated:
    record = read_if_there(rundir.Unrelocated, run.work.parent / rundir.UNRELOCATED)
    return record or rundir.Unrelocated((), {})


def is_log(place: str) -> bool:
    return bool(_LOG.search(place)) or holds_paths(place)


def _parts_of_run(top: str) -> list[str]:
    """The parts of a run's folder that its code wrote, without our records."""
    is_point = Path(top, rundir.POINT).exists()
    own = rundir.outputs_of_point(os.listdir(top)) if is_point else [rundir.MORE_FOLDERS]
    return [f"/{name}" for name in (rundir.WORK, rundir.CHECKPOINT, *own)]
