"""Keeps the runs whose files a job has as they were, although they may have saved absolute paths.

The guard stops Python before it writes by such a path. A shell or compiled code, such as
`torch.save`, is noticed only afterwards, by what it has changed.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.guard import SAVED_PATH_HINT
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.backups import Backup
from bundle_runner.supervision.folder_use import using
from bundle_runner.supervision.reused_files import EarlierRun, earlier_runs
from bundle_runner.supervision.saved_paths.outdated import outdated_by_job, put_back_named_files
from bundle_runner.supervision.stopping import StopMonitor, Stopped
from bundle_runner.system.shared_files import is_listed, names_in

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 600
_FILES_A_SECOND = 5  # A run with many files is looked at less often, to spare the file system.


@contextmanager
def watching_earlier_runs(
    run: Run, monitor: StopMonitor, lay_out: Callable[[], None]
) -> Iterator[None]:
    """Calls `lay_out`. If an earlier run then changes, restores it and raises `Stopped`."""
    with ExitStack() as stack:
        uses: dict[Path, ExitStack] = {}

        def use(homes: Iterable[Path]) -> list[Backup]:
            backups = _backups_of(homes, run)
            for backup in (each for each in backups if each.home not in uses):
                uses[backup.home] = own = stack.enter_context(ExitStack())
                own.callback(backup.release)
                own.enter_context(using(backup.home, run, monitor))
            _stop_for(_undo_changes(backups))  # A killed job's, or those of one that is running.
            return backups

        sources = use(each.top for each in _to_lay_out(run))
        lay_out()
        _stop_for(_undo_changes(sources))
        watched = use(_reachable(run))
        for home in uses.keys() - {each.home for each in watched}:
            uses[home].close()
        _stop_for(put_back_named_files(run, watched))
        _stop_for(_outdated(run))
        files = sum(each.make(monitor.check) for each in watched)
        look = _periodic_look(run, watched, files)
        monitor.checks.append(look)
        try:
            yield
        finally:
            monitor.checks.remove(look)
            _stop_for(_undo_changes(watched))
        _stop_for(_run_again(watched))


def change_to_earlier_runs(run: Run) -> rundir.Failure | None:
    """Undoes what a call has changed there, before that call's outcome is recorded."""
    watched = _backups_of(_reachable(run), run)
    return _undo_changes(watched) or _run_again(watched) or _outdated(run)


def _to_lay_out(run: Run) -> list[EarlierRun]:
    """A run that is resumed is read only by the first attempt."""
    is_first = not is_listed(run.work.parent / rundir.INPUTS)
    return [each for each in earlier_runs(run) if is_first or not each.checkpoint]


def _reachable(run: Run) -> Iterator[Path]:
    inputs = read_if_there(rundir.Inputs, run.inputs_file)
    return map(Path, inputs.reachable if inputs else ())


def _outdated(run: Run) -> rundir.Failure | None:
    inputs = read_if_there(rundir.Inputs, run.inputs_file)
    return outdated_by_job(run, inputs) if inputs else None


def _backups_of(homes: Iterable[Path], run: Run) -> list[Backup]:
    """The backups of the runs that still exist, other than this one."""
    signs = {rundir.INPUTS, rundir.BACKUP_RECORD}
    others = (home for home in dict.fromkeys(homes) if home != run.home)
    return [Backup(home, run) for home in others if signs.intersection(names_in(home))]


def _periodic_look(run: Run, watched: list[Backup], files: int) -> Callable[[], None]:
    pause: float = _FIRST_PAUSE_SECONDS
    looked_at = time.monotonic()

    def look() -> None:
        """The files are restored once the job's processes have ended."""
        nonlocal pause, looked_at
        if time.monotonic() > looked_at + max(pause, files / _FILES_A_SECOND):
            _stop_for(_run_again(watched))
            for each in watched:
                if each.changes().written or each.message_of_undoing():
                    _stop_for(_failure(f"a file was written in {each.home}, an earlier run"))
            _stop_for(_outdated(run))
            pause, looked_at = min(2 * pause, _LONGEST_PAUSE_SECONDS), time.monotonic()

    return look


def _undo_changes(backups: list[Backup]) -> rundir.Failure | None:
    messages = [message for each in backups if (message := each.undo_changes())]
    return _failure(messages[0]) if messages else None


def _run_again(watched: list[Backup]) -> rundir.Failure | None:
    home = next((each.home for each in watched if each.is_outdated()), None)
    message = f"{home} has been run again, while this job depended on its files"
    return _failure(message, "ship this job again") if home else None


def _failure(message: str, hint: str = SAVED_PATH_HINT) -> rundir.Failure:
    return rundir.Failure("environment", message, hint=hint)


def _stop_for(failure: rundir.Failure | None) -> None:
    if failure:
        raise Stopped(rundir.Outcome("failed", failure))
