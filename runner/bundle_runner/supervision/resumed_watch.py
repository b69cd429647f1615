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
from typing import Union

from bundle_runner.formats import records, rundir
from bundle_runner.guard import SAVED_PATH_HINT
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.node import say
from bundle_runner.supervision.resuming import relocate_in_file
from bundle_runner.supervision.reused_files import walk, written_beside_work
from bundle_runner.supervision.stopping import StopMonitor, Stopped
from bundle_runner.system.shared_files import names_in, read_if_listed

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 600
_FILES_A_SECOND = 5  # A run with many files is looked at less often, to spare the file system.
# One of these changes when the earlier run is itself retried or cleaned up.
_OWN_RECORDS = (rundir.INPUTS, rundir.OUTCOME, rundir.LOG, rundir.POINT_RESULT, rundir.PRUNED)
_KEPT_IN = "written-to-resumed-run"

State = Union[tuple[int, int], str]  # A file's size and time, or a link's target.


class _Watched:
    """The folder of an earlier run, as it was when the call began."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._records, self._last_repair = self._stamps_of_records(), self._repair_mark()
        self.files = self._states_of_files()

    def changes(self) -> tuple[list[str], list[str]]:
        """The files that have been written, and those that have been removed."""
        now = self._states_of_files()
        if self._stamps_of_records() != self._records:
            return [], []
        written = [name for name, state in now.items() if self.files.get(name) != state]
        return sorted(written), sorted(self.files.keys() - now.keys())

    def repaired_by(self) -> str | None:
        """The id of another job that has undone a write here, which either job may have made."""
        mark = self._repair_mark()
        return mark.split()[0].decode() if mark and mark != self._last_repair else None

    def restore(self, name: str, own_home: Path) -> bool:
        """Restores the file from the job's copy. Returns False if that copy has changed too."""
        earlier, own, had = self.home / name, own_home / name, self.files.get(name)
        if isinstance(had, tuple) and not (own.is_file() and own.stat().st_mtime_ns == had[1]):
            return False
        if earlier.is_symlink() or not isinstance(had, tuple):
            earlier.unlink(missing_ok=True)
        if had is not None:
            earlier.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(had, str):
            earlier.symlink_to(had)
        elif had:
            shutil.copy2(own, earlier)  # The inode stays, since other runs may link to it.
            relocate_in_file(earlier, {str(own_home): str(self.home)})
        return True

    def _states_of_files(self) -> dict[str, State]:
        home, states = self.home, dict[str, State]()
        paths = [*walk(home / rundir.WORK), *walk(home / rundir.CHECKPOINT)]
        if (home / rundir.POINT).exists():
            paths += (path for _, path in written_beside_work(home))
        for path in paths:
            with suppress(OSError):  # It is being removed.
                if path.is_symlink():
                    states[str(path.relative_to(home))] = os.readlink(path)
                elif path.is_file():
                    states[str(path.relative_to(home))] = rundir.stamp(path)
        return states

    def _stamps_of_records(self) -> dict[str, tuple[int, int]]:
        stamps = {}
        for name in _OWN_RECORDS:
            # Opening a file makes NFS ask the server about it.
            with suppress(OSError), open(self.home / name, "rb"):
                stamps[name] = rundir.stamp(self.home / name)
        return stamps

    def _repair_mark(self) -> bytes | None:
        return read_if_listed(self.home / rundir.REPAIRED)


@contextmanager
def watching_resumed_runs(run: Run, monitor: StopMonitor) -> Iterator[None]:
    """Raises `Stopped` if the call writes into a resumed run, after undoing what it can."""
    watched = [_Watched(home) for home in _ended_homes(run)]
    least_pause = sum(len(each.files) for each in watched) / _FILES_A_SECOND
    pause: float = _FIRST_PAUSE_SECONDS
    looked_at = time.monotonic()

    def look() -> None:
        nonlocal pause, looked_at
        if time.monotonic() > looked_at + max(pause, least_pause):
            for each in watched:
                if each.changes()[0] or each.repaired_by():
                    raise _stopped(f"a file was written in {each.home}, which this job resumes")
            pause, looked_at = min(2 * pause, _LONGEST_PAUSE_SECONDS), time.monotonic()

    monitor.checks.append(look)
    try:
        yield
    finally:
        monitor.checks.remove(look)
        if messages := [message for each in watched if (message := _undo_changes(run, each))]:
            raise _stopped(messages[0])


def _ended_homes(run: Run) -> Iterator[Path]:
    """A run that is being retried changes its own files, so it is not watched."""
    inputs = read_if_there(rundir.Inputs, run.inputs_file)
    homes = [Path(home) for home in (inputs.resumed if inputs else ())]
    shipped_at = (run.folder / rundir.SPEC).stat().st_mtime
    for home in homes:
        task = home.parents[1] if home.parent.name == rundir.MORE_FOLDERS else home
        with suppress(FileNotFoundError):  # It has been removed.
            has_reports = any(name.startswith(rundir.WRITING) for name in names_in(task))
            has_begun_since = (home / rundir.INPUTS).stat().st_mtime > shipped_at
            has_outcome = (task / rundir.OUTCOME).exists()
            # A lost node leaves its report behind. The run that this job waited for has
            # ended all the same, unless it was retried after this job was shipped.
            if has_outcome or not has_reports or (home == homes[-1] and not has_begun_since):
                yield home


def _undo_changes(run: Run, watched: _Watched) -> str | None:
    """Returns why the job must fail. A purge also removes files, so a removal is only undone."""
    (written, removed), other, home = watched.changes(), watched.repaired_by(), watched.home
    if other and not written:
        return (
            f"this job or job {other} wrote into {home}, which both resume; {other} has the files"
        )
    if written:
        records.publish(home / rundir.REPAIRED, f"{run.spec.id} {os.urandom(8).hex()}".encode())
    # The job's own copies stay as they are, so that a later attempt can repair from them too.
    for name in written:
        kept = run.cwd / _KEPT_IN / name.removeprefix(f"{rundir.WORK}/")
        kept.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # Another job is undoing it too.
            kept.unlink(missing_ok=True)
            shutil.copy2(home / name, kept, follow_symlinks=False)
    lost = [name for name in (*written, *removed) if not watched.restore(name, run.home)]
    if not written:
        for name in removed:
            state = "this job has no unchanged copy" if name in lost else "is put back"
            say(f"note: {home / name} was removed from the resumed run, and {state}")
        return None
    state = f"{', '.join(lost)} could not be restored" if lost else "That run has been restored"
    return (
        f"{home / written[0]} was written, in the run that this one resumes. "
        f"{state}, and the new files are in {_KEPT_IN}/"
    )


def _stopped(message: str) -> Stopped:
    failure = rundir.Failure("environment", message, hint=SAVED_PATH_HINT)
    return Stopped(rundir.Outcome("failed", failure))
