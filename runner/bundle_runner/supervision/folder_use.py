"""Keeps a task that changes its files apart from the later jobs that depend on those files.

Each has a mark in the task's or the point's folder, which it touches while it runs.
"""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.run import Run
from bundle_runner.supervision.node import say
from bundle_runner.supervision.stopping import StopMonitor
from bundle_runner.system.lease import held, is_dead, lease, this_process
from bundle_runner.system.shared_files import is_listed, names_in

_HEARTBEAT_SECONDS, _SILENCE_SECONDS, _LONGEST_PAUSE_SECONDS = 15, 120, 10
_LEASE, _RUNNING = ".lease", ".running"


def locked(home: Path) -> AbstractContextManager[None]:
    return lease(home / _LEASE, on_wait=lambda: None)


def mark_of(run: Run) -> str:
    return f"{rundir.USED_BY}{run.spec.id}-{run.index}"


def changing_own_files(run: Run, monitor: StopMonitor) -> AbstractContextManager[None]:
    """A further attempt first waits for the jobs that depend on the last one's files."""
    mark = run.home / _RUNNING
    if is_listed(run.home / rundir.INPUTS):
        _claim(mark, rundir.USED_BY, monitor, "a later job uses this one's files")
    elif run.spec.calls and run.spec.calls.count:  # A call succeeds before its task has tidied.
        mark.write_text(this_process())
    else:
        return nullcontext()
    return held(mark, _HEARTBEAT_SECONDS)


def using(home: Path, run: Run, monitor: StopMonitor) -> AbstractContextManager[None]:
    """Marks an earlier run's folder as in use, once no attempt is running there."""
    _claim(home / mark_of(run), _RUNNING, monitor, f"an earlier job is running in {home}")
    return held(home / mark_of(run), _HEARTBEAT_SECONDS)


def is_marked(home: Path, start: str) -> bool:
    """Whether a running job has a mark there. The caller must hold the folder's lock."""
    now = (home / _LEASE).stat().st_mtime  # This is the file server's time.
    for name in (name for name in names_in(home) if name.startswith(start)):
        # Opening it makes NFS ask for its time afresh.
        with suppress(FileNotFoundError), open(home / name) as mark:
            is_recent = os.fstat(mark.fileno()).st_mtime > now - _SILENCE_SECONDS
            if is_recent and not is_dead(mark.read()):
                return True
    return False


def _claim(mark: Path, rival: str, monitor: StopMonitor, reason: str) -> None:
    def is_claimed() -> bool:
        with locked(mark.parent):
            if is_free := not is_marked(mark.parent, rival):
                mark.write_text(this_process())
            return is_free

    if not is_claimed():
        say(f"note: {reason}, so this job waits")
        monitor.wait_until(is_claimed, _LONGEST_PAUSE_SECONDS)
