"""Waiting that a signal, a cancellation or the time limit can cut short."""

from __future__ import annotations

import math
import os
import re
import signal
import time
from collections.abc import Callable

from bundle_runner.formats import rundir
from bundle_runner.run import Run
from bundle_runner.system.shared_files import is_listed, names_in

# A scheduler's clock starts before ours, by as long as a node takes to start the script.
_LIMIT_SLACK_SECONDS = 20
_LONGEST_WARNING = 300
_REQUEUE_SECONDS = 5  # To record the attempt and ask for another.
_LEAST_SAVING_SECONDS = 10
_SAVING_SECONDS = 20  # Slurm sends SIGKILL 30 s after SIGTERM.
GRACE_SECONDS = 3
_POLL_SECONDS = 1  # How often the run directory is checked, as for a cancellation.


class Stopped(BaseException):
    """The attempt must end now, with this outcome."""

    def __init__(self, outcome: rundir.Outcome) -> None:
        self.outcome = outcome


def parse_clock(text: str) -> int | None:
    """Seconds, from a scheduler's [[D-]H:]M:S. None for any other word, such as UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    counts = match.groups("0") if match else ()
    return sum(int(n) * (86400, 3600, 60, 1)[i] for i, n in enumerate(counts)) or None


class StopMonitor:
    """Raises `Stopped` while waiting. Signals are only recorded, so clean-ups can finish."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._next_poll = 0.0
        self._limit_at: float | None = None
        self._stops_itself = False
        self.signal: int | None = None
        self.warn_at: float | None = None
        self.stop_at: float | None = None
        self.is_preempted = False  # Its grace time has begun.
        self.passed_on: list[int] = []  # Signals that are meant for the job's own code.
        self.listing: list[str] = []  # Of the run directory, at the last poll.
        self.checks: list[Callable[[], None]] = []  # Each is called at every poll, and may raise.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
            signal.signal(number, lambda number, _: setattr(self, "signal", number))
        signal.signal(signal.SIGUSR1, lambda number, _: self.passed_on.append(number))

    def start_clock(self, may_requeue: bool) -> None:
        spec = self._run.spec
        limit = spec.seconds or parse_clock(os.environ.get(rundir.TIME_LEFT_VARIABLE, ""))
        if not limit:
            return
        is_ours = spec.enforce_seconds or not spec.seconds
        started = time.time() - (0 if is_ours else int(os.environ.get(rundir.ELAPSED_VARIABLE, 0)))
        warning = min(limit / 4, _LONGEST_WARNING)
        self.warn_at, self.stop_at = started + limit - warning, started + limit
        self._stops_itself = may_requeue or spec.enforce_seconds
        if spec.enforce_seconds:
            return
        self._limit_at = started + math.ceil(limit / 60) * 60  # Schedulers count minutes.
        if may_requeue:  # That must be done before the scheduler ends the job.
            latest = self._limit_at - _LEAST_SAVING_SECONDS - _REQUEUE_SECONDS
            self.stop_at = min(self.stop_at - warning / 3, latest)
            self.warn_at = self.stop_at - warning * 2 / 3

    @property
    def is_warning_due(self) -> bool:
        """Whether the job's code should now get the signal that tells it to save its work."""
        spec = self._run.spec
        if self.is_preempted or not spec.signal or self.stop_at is None:
            return self.is_preempted
        return (
            time.time() > self.stop_at - spec.signal_seconds
            if spec.signal_seconds
            else self.is_late
        )

    def seconds_to_save(self, outcome: rundir.Outcome) -> float:
        """How long the job's code may take to end, when it is stopped with this outcome."""
        if outcome.state not in ("lost", "timeout", "pending"):
            return GRACE_SECONDS
        if self.signal:
            return _SAVING_SECONDS
        if self._limit_at:
            spare = self._limit_at - time.time() - _REQUEUE_SECONDS
            return max(min(spare, _LONGEST_WARNING / 3), _LEAST_SAVING_SECONDS)
        return _SAVING_SECONDS if self._run.spec.retries else GRACE_SECONDS

    @property
    def is_late(self) -> bool:
        return self.warn_at is not None and time.time() > self.warn_at

    def wait_until(self, done: Callable[[], bool], longest_pause: float = 0.02) -> None:
        pause = 0.002
        while True:
            self.check()
            if done():
                return
            time.sleep(pause)
            pause = min(pause * 1.03, longest_pause)

    def check(self) -> None:
        if self.signal:
            raise Stopped(self.killed_by(self.signal))
        if time.monotonic() > self._next_poll:
            self._next_poll = time.monotonic() + _POLL_SECONDS
            self.listing = names_in(self._run.folder)
            if rundir.CANCELLED in self.listing:
                raise Stopped(rundir.Outcome("cancelled"))
            for check in self.checks:
                check()
        if self._stops_itself and self.stop_at and time.time() > self.stop_at:
            raise Stopped(rundir.Outcome("timeout"))

    def killed_by(self, number: int) -> rundir.Outcome:
        # Under a scheduler SIGINT is not Ctrl-C: LSF begins every kill with it.
        is_ctrl_c = number == signal.SIGINT and not self._run.spec.variables.ticket
        if is_ctrl_c or is_listed(self._run.folder / rundir.CANCELLED):
            return rundir.Outcome("cancelled")
        at_limit = self._limit_at and time.time() > self._limit_at - _LIMIT_SLACK_SECONDS
        if number in (signal.SIGTERM, signal.SIGUSR2) and at_limit:  # The second is LSF's.
            return rundir.Outcome("timeout")
        # Only the scheduler knows why, and the laptop will ask it.
        hint = (
            "a process that runs out of memory ends this way" if number == signal.SIGKILL else None
        )
        message = f"it was ended by {signal.Signals(number).name}"
        return rundir.Outcome("lost", rundir.Failure("killed", message, hint=hint))
