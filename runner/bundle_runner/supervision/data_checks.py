"""Compares a job's data sets with what was sent, when the job starts and after each call.

They are read-only, but their owner can change that, and root in a container ignores it.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import DataSet
from bundle_runner.run import Run

_HINT = "`bundle retry`, or a new ship, sends it again"
_USERS = "users"  # In a version of a data set: has a file for each task that is running on it.


def check_data(run: Run) -> None:
    """A purge or another job may have changed a data set while this job waited."""
    for data, tree in _trees_of(run):
        entries = list(_statuses_in(str(tree)))
        count = sum(not stat.S_ISDIR(status.st_mode) for _, status in entries)
        if count != data.files:
            raise HostError(
                f"--data {data.path} has {count:,} files on the host, and had {data.files:,}: "
                "a purge or another job has changed it",
                _HINT,
            )
        with suppress(FileNotFoundError):  # A ship is repairing it, or a purge took the mark.
            ready = (tree.parent / rundir.DATA_READY).stat()
            for file, status in entries:  # A folder's time shows that a file was renamed.
                if status.st_mtime_ns > ready.st_mtime_ns:
                    name = os.path.relpath(file, run.spec.data[data.place])
                    shown = os.path.normpath(f"{data.path}/{name}")
                    raise HostError(f"another job has edited {shown}, of --data", _HINT)


@contextmanager
def using_data(run: Run) -> Iterator[None]:
    """Each mark holds the time of the version, and the time at which its folder last changed."""
    marks = [_mark_in(tree, run) for _, tree in _trees_of(run)]
    for mark in marks:
        with suppress(OSError):  # `check_data` reports a version that is damaged.
            sealed = (mark.parent.parent / rundir.DATA_READY).stat().st_mtime_ns
            mark.parent.mkdir(0o700, exist_ok=True)
            with open(mark, "w") as file:
                print(sealed, mark.parent.stat().st_mtime_ns, file=file)
    try:
        yield
    finally:
        for mark in marks:
            with suppress(OSError):
                mark.unlink()


def change_during_call(run: Run) -> rundir.Failure | None:
    """What a call has edited or added does not count if it had that file to itself.

    A file with several links also belongs to another version, which other jobs may be using.
    """
    for data, tree in _trees_of(run):
        sealed, is_alone = _as_marked(tree, run)
        files = [each for _, each in _statuses_in(str(tree)) if not stat.S_ISDIR(each.st_mode)]
        intact = sum(
            each.st_mtime_ns <= sealed or (is_alone and each.st_nlink == 1) for each in files
        )
        if intact < data.files or (len(files) > data.files and not is_alone):
            message = f"a purge or a job has changed --data {data.path} while this job ran"
            return rundir.Failure("environment", message, hint=_HINT)
    return None


def _as_marked(tree: Path, run: Run) -> tuple[int, bool]:
    """The time of the version, and whether no other call has used it since this job began."""
    mark = _mark_in(tree, run)
    with suppress(OSError, ValueError):  # The disk was full, or a purge has taken the mark.
        sealed, joined = map(int, mark.read_text().split())
        has_one_call = not run.spec.calls or run.spec.calls.count == 1
        is_only_user = (
            len(os.listdir(mark.parent)) == 1 and mark.parent.stat().st_mtime_ns == joined
        )
        return sealed, has_one_call and is_only_user
    with suppress(OSError):
        return (tree.parent / rundir.DATA_READY).stat().st_mtime_ns, False
    return 0, False


def _trees_of(run: Run) -> Iterator[tuple[DataSet, Path]]:
    for data in (each for each in run.manifest.data if each.place in run.spec.data):
        path = Path(run.spec.data[data.place])
        yield data, path if data.is_folder else path.parent


def _mark_in(tree: Path, run: Run) -> Path:
    return tree.parent / _USERS / f"{run.spec.id}-{run.index}"


def _statuses_in(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        yield folder, os.stat(folder)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _statuses_in(entry.path)
            else:
                yield entry.path, entry.stat(follow_symlinks=False)
