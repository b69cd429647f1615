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
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.backups import Backup
from bundle_runner.supervision.reused_files import walk
from bundle_runner.supervision.saved_paths.folders import own_path
from bundle_runner.supervision.saved_paths.named import STRAY_LETTERS, is_log

# These count only if a path names the file itself. Otherwise they are a log, and today's code.
_INCIDENTAL = (".out", ".sh")
_HINT = "save a relative path there; if no program uses that one, add --no-guard"
_WORDS = re.compile(r"[A-Za-z]+|\d+|.", re.DOTALL)


class _Pair(NamedTuple):
    place: str  # The job's own.
    original: Path  # The earlier run's path for it.
    holder: str
    named: Path  # What the saved path names: `original`, or a folder that it lies in.


def outdated_by_job(run: Run, inputs: rundir.Inputs) -> rundir.Failure | None:
    record, own_files = _record_of(run), _OwnFiles(run, inputs)
    for saved in record.saved:
        for pair in _named_pairs(run.work, saved):
            # A file of the same name from another run is no copy of this one.
            is_copy = record.givers.get(pair.place, saved.giver) == saved.giver
            if is_copy and own_files.differ(saved, pair):
                return _failure(run, pair)
    return None


def put_back_named_files(run: Run, backup: Backup) -> rundir.Failure | None:
    """Gives a run its bundled files back, if a path leads there. A folder must not lack any."""
    records = [each for each in _record_of(run).saved if each.top == str(backup.home)]
    for name in backup.put_back_bundled() if records else ():
        for saved, folder in itertools.product(records, Path("/", name).parents):
            holder = saved.existing.get(str(folder))
            if holder and not _is_whole_project(run, saved, Path(f"{saved.top}{folder}")):
                message = (
                    f"{os.path.relpath(run.work / holder, run.cwd)} holds the path of "
                    f"{saved.top}{folder}, and the host no longer has {os.path.basename(name)}"
                )
                return rundir.Failure("environment", message, hint=_HINT)
    return None


def _record_of(run: Run) -> rundir.Unrelocated:
    record = read_if_there(rundir.Unrelocated, run.work.parent / rundir.UNRELOCATED)
    return record or rundir.Unrelocated((), {})


def _is_whole_project(run: Run, saved: rundir.SavedPaths, theirs: Path) -> bool:
    """Many files note the folder that they were made in, which no program reads as a data set."""
    own = own_path(str(theirs), saved.folders)
    return not own or Path(os.path.normpath(run.cwd)).is_relative_to(
        os.path.normpath(run.work / own)
    )


def _failure(run: Run, pair: _Pair) -> rundir.Failure:
    own, holder = (os.path.relpath(run.work / each, run.cwd) for each in (pair.place, pair.holder))
    message = (
        f"this job has its own {own}, but was given {holder} with a path by which "
        f"compiled code could look for {pair.original} instead"
    )
    return rundir.Failure("environment", message, hint=_HINT)


class _OwnFiles:
    def __init__(self, run: Run, inputs: rundir.Inputs) -> None:
        self._run, self._work = run, run.work
        self._inputs, self._inherited = inputs, set(inputs.inherited)
        self._folders = {os.path.dirname(place) for place in inputs.files}
        self._kinds_in = functools.cache(_kinds_in)

    def differ(self, saved: rundir.SavedPaths, pair: _Pair) -> bool:
        """Whether reading the earlier run's path would give other than the job's own place."""
        place, original, _, named = pair
        copy, inputs, is_named = self._work / place, self._inputs, original == named
        if not is_named if place.endswith(_INCIDENTAL) else is_log(place):
            return False
        if not os.path.lexists(copy):
            is_given = place in inputs.files or place in self._folders or place.startswith("../")
            return is_given and os.path.lexists(original)
        target = os.path.relpath(os.path.realpath(copy), self._work) if copy.is_symlink() else place
        if target not in self._inherited and inputs.files.get(target) == _stamp(copy):
            if target not in inputs.hashes:  # It is a module, or was made for this job.
                return False
            if original.is_file():
                return not filecmp.cmp(copy, original)
            if _is_whole_project(self._run, saved, named):
                return False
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
            yield _Pair(place, original, holder, Path(saved.top + rest))
    for rest, starts in saved.missing.items():
        lengths = range(1, STRAY_LETTERS + 1)
        whole = {start[:-n]: holder for start, holder in starts.items() for n in lengths}
        for place, original in _pairs(work, saved.top + rest, saved.folders):
            name = str(original)[len(saved.top + rest) + 1 :]
            holders = map(starts.get, itertools.accumulate(_WORDS.findall(name)))
            if holder := next(filter(None, holders), whole.get(name, "")):
                yield _Pair(place, original, holder, original)


def _pairs(work: Path, path: str, folders: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    """Yields each place that either run has at that path, with the earlier run's path for it."""
    for theirs in map(Path, (path, *(each for each in folders if each.startswith(f"{path}/")))):
        own = own_path(str(theirs), folders)
        # The same folder may be a link to a data set, which is large.
        if own and not (
            theirs.is_dir() and os.path.realpath(work / own) == os.path.realpath(theirs)
        ):
            tops = (work / own, theirs) if os.path.lexists(work / own) else ()
            inside = {each.relative_to(top) for top in tops for each in walk(top)}
            for name in sorted({Path(), *inside}):
                yield os.path.normpath(own / name), theirs / name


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
