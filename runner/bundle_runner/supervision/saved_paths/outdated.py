"""Fails a job that changes its copy of a file, while a saved path still leads to the original.

Compiled code could read the outdated file by that path, and nothing would show that it has.
"""

from __future__ import annotations

import filecmp
import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.mlflow_paths import holds_paths
from bundle_runner.run import Run
from bundle_runner.supervision.reused_files import walk
from bundle_runner.supervision.saved_paths.folders import own_path
from bundle_runner.supervision.saved_paths.search import Mention

_MOST_PATHS = 1000  # Of more, their folders are noted.
_LONGEST_NAME = 255
_LOG = re.compile(r"\.(log|out|err|wandb)$|\.tfevents\.|(^|/)\.ninja_deps$")
_COMPILED = (b"\x7fELF", b"!<arch>", b"\xcf\xfa\xed\xfe")  # The last is a Mac's.
_NAME = re.compile(rb"[\w.-]*")


class NamedPaths:
    """The files and folders of earlier runs that the paths in a job's files still name."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._found: dict[str, tuple[Mapping[str, str], str]] = {}
        self._names_in = functools.cache(_names_in)
        self._is_only_a_record = functools.cache(self._records_its_paths)

    def add(self, mention: Mention, folders: Mapping[str, str], holder: str) -> None:
        """`holder` is the place of the file that has the path."""
        top, rest = mention
        if rest is None or self._is_only_a_record(holder):
            return
        if path := self._longest_that_exists(top, rest):
            for each in _parts_of_run(top) if path == top else [path]:
                self._found.setdefault(each, (folders, holder))

    def as_record(self) -> dict[str, tuple[str, ...]]:
        """For each path, the job's own place and that of the file which holds the path."""
        found = self._found
        for depth in range(max((path.count("/") for path in found), default=0), 0, -1):
            if len(found) > _MOST_PATHS:
                found = {_above(path, depth, each[0]): each for path, each in found.items()}
        return {
            theirs: (os.path.relpath(own, self._run.work), holder)
            for path, (folders, holder) in found.items()
            for theirs in (path, *(each for each in folders if each.startswith(f"{path}/")))
            if (own := own_path(theirs, folders))
        }

    def _longest_that_exists(self, top: str, rest: bytes) -> str | None:
        """In a binary file, nothing marks the end of a path. Returns None if it names nothing."""
        path = os.fsencode(top)
        while rest.startswith(b"/"):
            name, names = rest[1 : _LONGEST_NAME + 1].partition(b"/")[0], self._names_in(path)
            length = next((n for n in range(len(name), 0, -1) if name[:n] in names), 0)
            if not length:  # It may be the start of names, or a pattern such as `ckpt-{}.h5`.
                start = _NAME.findall(name)[0][:-1]
                return os.fsdecode(path) if any(n.startswith(start) for n in names) else None
            path, rest = path + rest[: length + 1], rest[length + 1 :]
        return os.fsdecode(path)

    def _records_its_paths(self, holder: str) -> bool:
        """A log or a compiler's output says where it was made, and no program goes there by it."""
        file = self._run.work / holder
        if file.is_symlink():
            return False
        with open(file, "rb") as stream:
            return _is_log(holder) or stream.read(8).startswith(_COMPILED)


def outdated_by_job(run: Run, inputs: rundir.Inputs) -> rundir.Failure | None:
    own_files = _OwnFiles(run.work, inputs)
    for theirs, (own, holder) in inputs.unrelocated.items():
        pairs = _pairs(run.work, own, Path(theirs))
        if place := next((place for place, path in pairs if own_files.differ(place, path)), None):
            changed, holder = (os.path.relpath(run.work / p, run.cwd) for p in (place, holder))
            message = (
                f"this job has its own {changed}, but {holder} holds the path {theirs}, "
                "by which compiled code would read an earlier run's files instead"
            )
            hint = "save a relative path there; if no program uses that one, add --no-guard"
            return rundir.Failure("environment", message, hint=hint)
    return None


class _OwnFiles:
    def __init__(self, work: Path, inputs: rundir.Inputs) -> None:
        self._work, self._inputs, self._inherited = work, inputs, set(inputs.inherited)
        self._folders = {os.path.dirname(place) for place in inputs.files}
        self._kinds_in = functools.cache(_kinds_in)

    def differ(self, place: str, original: Path) -> bool:
        """Whether reading the earlier run's path would give other than the job's own place."""
        copy, inputs = self._work / place, self._inputs
        if _is_log(place):
            return False
        if not os.path.lexists(copy):
            is_given = place in inputs.files or place in self._folders or place.startswith("../")
            return is_given and os.path.lexists(original)
        target = os.path.relpath(copy.resolve(), self._work) if copy.is_symlink() else place
        if target not in self._inherited and inputs.files.get(target) == _stamp(copy):
            is_data = target in inputs.hashes  # It comes from the bundle, and is no module.
            return is_data and original.is_file() and not filecmp.cmp(copy, original)
        if os.path.lexists(original):  # Sizes differ where paths were changed.
            return original.is_file() and _stamp(copy)[1:] != _stamp(original)[1:]
        # A program that lists the folder for its newest checkpoint would miss this one.
        return _kind_of(copy.name) in self._kinds_in(original.parent)


def _pairs(work: Path, own: str, theirs: Path) -> Iterator[tuple[str, Path]]:
    """Yields each place that either run has there, with the earlier run's path for it."""
    if theirs.is_dir() and (work / own).resolve() == theirs.resolve():
        return  # It may be a link to a data set, which is large.
    tops = (work / own, theirs) if os.path.lexists(work / own) else ()
    inside = {path.relative_to(top) for top in tops for path in walk(top)}
    for name in sorted({Path(), *inside}):
        yield os.path.normpath(own / name), theirs / name


def _kinds_in(folder: Path) -> set[str]:
    return {_kind_of(os.fsdecode(name)) for name in _names_in(bytes(folder))}


def _kind_of(name: str) -> str:
    return os.path.splitext(name)[1] or re.sub(r"\d+", "0", name)


def _is_log(place: str) -> bool:
    return bool(_LOG.search(place)) or holds_paths(place)


def _parts_of_run(top: str) -> list[str]:
    """Its folder also has our records."""
    is_point = os.path.exists(f"{top}/{rundir.POINT}")
    own = rundir.outputs_of_point(os.listdir(top)) if is_point else [rundir.MORE_FOLDERS]
    return [f"{top}/{name}" for name in (rundir.WORK, rundir.CHECKPOINT, *own)]


def _above(path: str, depth: int, folders: Mapping[str, str]) -> str:
    """The path's folder, if the path is that deep, and not one of `folders`."""
    return os.path.dirname(path) if path.count("/") == depth and path not in folders else path


def _names_in(folder: bytes) -> set[bytes]:
    with suppress(OSError):
        return set() if os.path.islink(folder) else set(os.listdir(folder))
    return set()


def _stamp(file: Path) -> tuple[int, ...]:
    with suppress(OSError):
        return rundir.stamp(file)
    return ()
