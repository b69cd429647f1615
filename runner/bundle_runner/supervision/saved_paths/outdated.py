"""Fails a job that changes its copy of a file, while a saved path still leads to the original.

Compiled code could read the outdated file by that path, and nothing would show that it has.
"""

from __future__ import annotations

import filecmp
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bundle_runner.formats import rundir
from bundle_runner.run import Run
from bundle_runner.supervision.backups import Backup
from bundle_runner.supervision.reused_files import walk
from bundle_runner.supervision.saved_paths.folders import own_path
from bundle_runner.supervision.saved_paths.named import STRAY_LETTERS, is_log, unrelocated_of

# A change to such a file counts only if a path names that very file, since most are logs or code.
_MOSTLY_LOGS_OR_CODE = (".out", ".sh")
_HINT = "save a relative path there; if no program uses that one, add --no-guard"
_WORDS = re.compile(r"[A-Za-z]+|\d+|.", re.DOTALL)


class _Pair(NamedTuple):
    place: str  # Where the job has the file.
    original: Path  # Where the earlier run has it.
    holder: str  # The place of the file that holds the saved path.
    is_named: bool  # Otherwise the saved path names a folder that it lies in.


def outdated_by_job(run: Run, inputs: rundir.Inputs) -> rundir.Failure | None:
    record = unrelocated_of(run)
    if not record.saved:
        return None
    own_files = _OwnFiles(run.work, inputs)
    for saved in record.saved:
        for pair in _named_pairs(run.work, saved):
            # A file of the same name from another run is no copy of this one.
            is_copy = record.givers.get(pair.place, saved.giver) == saved.giver
            if is_copy and own_files.differ(pair):
                return _failure(run, pair)
    return None


def put_back_named_files(run: Run, backups: list[Backup]) -> rundir.Failure | None:
    """Gives each run that a path leads into its bundled files back. Fails if one is lost."""
    records = unrelocated_of(run).saved
    tops = {saved.top for saved in records}
    lost = {str(each.home): each.put_back_bundled() for each in backups if str(each.home) in tops}
    for saved, name in ((each, name) for each in records for name in lost.get(each.top, ())):
        holders = (saved.existing.get(str(folder)) for folder in Path("/", name).parents)
        if holder := next(filter(None, holders), None):
            shown = os.path.relpath(run.work / holder, run.cwd)
            message = f"{shown} names a folder of an earlier run, which has lost {saved.top}/{name}"
            return rundir.Failure("environment", message, hint=_HINT)
    return None


def _failure(run: Run, pair: _Pair) -> rundir.Failure:
    own, holder = (os.path.relpath(run.work / each, run.cwd) for each in (pair.place, pair.holder))
    message = (
        f"this job has its own {own}, but was given {holder} with a path by which "
        f"compiled code could look for {pair.original} instead"
    )
    return rundir.Failure("environment", message, hint=_HINT)


class _OwnFiles:
    def __init__(self, work: Path, inputs: rundir.Inputs) -> None:
        self._work, self._inputs, self._inherited = work, inputs, set(inputs.inherited)
        self._folders = {os.path.dirname(place) for place in inputs.files}
        self._kinds_in = functools.cache(_kinds_in)

    def differ(self, pair: _Pair) -> bool:
        """Whether reading the earlier run's path would give other than the job's own place."""
        place, original, _, is_named = pair
        copy, inputs = self._work / place, self._inputs
        is_exempt = not is_named if place.endswith(_MOSTLY_LOGS_OR_CODE) else is_log(place)
        if is_exempt:
            return False
        if not os.path.lexists(copy):
            is_given = place in inputs.files or place in self._folders or place.startswith("../")
            return is_given and os.path.lexists(original)
        target = os.path.relpath(os.path.realpath(copy), self._work) if copy.is_symlink() else place
        if target not in self._inherited and inputs.files.get(target) == _stamp(copy):
            # Modules and the files made for this job have no hash. A script has one.
            if target not in inputs.hashes or (place.endswith(".py") and not is_named):
                return False
            if original.is_file():
                return not filecmp.cmp(copy, original)
        if os.path.lexists(original):  # Sizes differ where paths were changed.
            return original.is_file() and _stamp(copy)[1:] != _stamp(original)[1:]
        if is_named:
            return copy.is_file()
        # A program that lists the folder for its newest checkpoint would miss this one.
        kinds = self._kinds_in(original.parent)
        return _kind_of(copy.name) in kinds if kinds else original.parent.is_dir()


def _named_pairs(work: Path, saved: rundir.SavedPaths) -> Iterator[_Pair]:
    for rest, holder in saved.existing.items():
        for place, original in _pairs(work, saved.top + rest, saved.folders):
            yield _Pair(place, original, holder, str(original) == saved.top + rest)
    for rest, starts in saved.missing.items():
        lengths = range(1, STRAY_LETTERS + 1)
        whole = {start[:-n]: holder for start, holder in starts.items() for n in lengths}
        for place, original in _pairs(work, saved.top + rest, saved.folders):
            name = str(original)[len(saved.top + rest) + 1 :]
            holders = map(starts.get, itertools.accumulate(_WORDS.findall(name)))
            if holder := next(filter(None, holders), whole.get(name, "")):
                yield _Pair(place, original, holder, is_named=True)


def _pairs(work: Path, path: str, folders: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    """Yields each place that either run has at that path, with the earlier run's path for it."""
    for theirs in map(Path, (path, *(each for each in folders if each.startswith(f"{path}/")))):
        own = own_path(str(theirs), folders)
        if own and not _is_same_folder(work / own, theirs):  # A shared data set is not walked.
            tops = (work / own, theirs) if os.path.lexists(work / own) else ()
            inside = {each.relative_to(top) for top in tops for each in walk(top)}
            for name in sorted({Path(), *inside}):
                yield os.path.normpath(own / name), theirs / name


def _is_same_folder(own: Path, theirs: Path) -> bool:
    return theirs.is_dir() and own.is_dir() and own.samefile(theirs)


def _kinds_in(folder: Path) -> set[str]:
    with suppress(OSError):
        return set(map(_kind_of, os.listdir(folder)))
    return set()


def _kind_of(name: str) -> str:
    return os.path.splitext(name)[1] or re.sub(r"\d+", "0", name)


def _stamp(file: Path) -> tuple[int, ...]:
    with suppress(OSError):
        return rundir.stamp(file)
    return ()
