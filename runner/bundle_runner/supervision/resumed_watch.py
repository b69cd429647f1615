"""Keeps the runs that a job resumes as they were, although they may have saved absolute paths.

The guard stops Python before it follows such a path. A shell or compiled code, such as
`torch.save`, is noticed only afterwards, by what it has changed.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_runner.formats import records, rundir
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.node import say
from bundle_runner.supervision.reused_files import walk, written_beside_work
from bundle_runner.supervision.stopping import StopMonitor, Stopped

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 600
_FILES_A_SECOND = 5  # A run with many files is looked at less often, to spare the file system.
# One of these changes when the earlier run is itself retried or cleaned up.
_OWN_RECORDS = (rundir.INPUTS, rundir.OUTCOME, rundir.LOG, rundir.PRUNED)

Stamps = dict[str, tuple[int, int]]


class _Watched:
    """The folder of an earlier run, as it was when the call began."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._records = self._stamps_of_records()
        self.files = self._stamps_of_files()

    def changes(self) -> tuple[list[str], list[str]]:
        """The files that have been written, and those that have been removed."""
        now = self._stamps_of_files()
        if self._stamps_of_records() != self._records:
            return [], []
        written = [name for name, stamp in now.items() if self.files.get(name) != stamp]
        return sorted(written), sorted(self.files.keys() - now.keys())

    def put_back(self, name: str, own: Path, is_written: bool) -> bool:
        """What was written becomes the job's own, and its untouched copy repairs the earlier run.

        Returns False if it has no such copy, and then nothing is moved.
        """
        earlier, had = self.home / name, self.files.get(name)
        if (rundir.stamp(own) if own.exists() else None) != had:
            return False
        for file in (own, earlier):
            file.parent.mkdir(parents=True, exist_ok=True)
        if had is None:
            shutil.move(earlier, own)
        elif not is_written:
            shutil.copy2(own, earlier)
        else:
            written = earlier.stat().st_mtime_ns
            with records.replacing(own) as new_own, open(earlier, "rb") as new:
                shutil.copyfileobj(new, new_own)
                shutil.copy2(own, earlier)  # In place, since other runs may have hard links to it.
            os.utime(own, ns=(time.time_ns(), written))
        return True

    def _stamps_of_files(self) -> Stamps:
        home, stamps = self.home, {}
        paths = [*walk(home / rundir.WORK), *walk(home / rundir.CHECKPOINT)]
        if (home / rundir.POINT).exists():
            paths += (path for _, path in written_beside_work(home))
        for path in paths:
            with suppress(OSError):  # It is being removed.
                if path.is_file() and not path.is_symlink():
                    stamps[str(path.relative_to(home))] = rundir.stamp(path)
        return stamps

    def _stamps_of_records(self) -> Stamps:
        stamps = {}
        for name in _OWN_RECORDS:
            # Opening a file makes NFS ask the server about it.
            with suppress(OSError), open(self.home / name, "rb"):
                stamps[name] = rundir.stamp(self.home / name)
        return stamps


@contextmanager
def watching_resumed_runs(run: Run, monitor: StopMonitor) -> Iterator[None]:
    """Raises `Stopped` if the call writes into one of them, after undoing what it can."""
    inputs = read_if_there(rundir.Inputs, run.inputs_file)
    watched = [_Watched(Path(home)) for home in (inputs.resumed if inputs else ())]
    least_pause = sum(len(each.files) for each in watched) / _FILES_A_SECOND
    pause: float = _FIRST_PAUSE_SECONDS
    looked_at = time.monotonic()

    def look() -> None:
        nonlocal pause, looked_at
        if time.monotonic() > looked_at + max(pause, least_pause):
            for each in watched:
                if written := each.changes()[0]:
                    raise Stopped(_failure(each.home / written[0], []))
            pause, looked_at = min(2 * pause, _LONGEST_PAUSE_SECONDS), time.monotonic()

    monitor.checks.append(look)
    try:
        yield
    finally:
        monitor.checks.remove(look)
        _undo_changes(run, watched)


def _undo_changes(run: Run, watched: list[_Watched]) -> None:
    all_written, damaged = [], []
    for each in watched:
        written, removed = each.changes()
        all_written += [each.home / name for name in written]
        for name in (*written, *removed):
            if not each.put_back(name, run.home / name, name in written):
                damaged += [each.home / name] * (name in written)
            elif name in removed:
                say(f"note: {each.home / name} was removed from the resumed run, and is put back")
    if all_written:
        raise Stopped(_failure(all_written[0], damaged))


def _failure(written: Path, damaged: list[Path]) -> rundir.Outcome:
    message = f"{written} was written, in the run that this one resumes"
    if damaged:
        message += f". {', '.join(map(str, damaged))} could not be restored"
    else:
        message += ". That run has been restored, and the new files are now this job's"
    hint = "that run has saved its own absolute path; make the path relative"
    return rundir.Outcome("failed", rundir.Failure("environment", message, hint=hint))
