"""Waiting that a signal, a cancellation or the time limit can cut short."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable

from bundle_runner import rundir
from bundle_runner.run import Run

# A scheduler's clock starts before ours, by as long as modules take to load.
_LIMIT_SLACK_SECONDS = 20
_LOOK_SECONDS = 3  # For the mark of a cancellation whose signal cannot reach us.


class Stopped(BaseException):
    def __init__(self, outcome: rundir.Outcome) -> None:
        self.outcome = outcome


class Vigil:
    """Signals are only noted when they come, so that they never interrupt a clean-up."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._started: float | None = None
        self._next_look = 0.0
        self._signal: int | None = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: setattr(self, "_signal", number))

    def start_clock(self) -> None:
        self._started = time.monotonic()

    def wait_until(
        self,
        done: Callable[[], bool],
        longest_pause: float = 0.05,
        or_else: Callable[[], bool] = bool,
    ) -> None:
        """`or_else` is asked more rarely, so it may touch a shared file system."""
        pause, asked_at = 0.002, time.monotonic()
        while True:
            self.check()
            if done():
                return
            if time.monotonic() - asked_at > _LOOK_SECONDS:
                asked_at = time.monotonic()
                if or_else():
                    return
            time.sleep(pause)
            pause = min(pause * 1.2, longest_pause)

    def check(self) -> None:
        spec = self._run.spec
        if self._signal:
            raise Stopped(self.killed_by(self._signal))
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            if (self._run.folder / rundir.CANCELLED).exists():
                raise Stopped(rundir.Outcome("cancelled"))
        if spec.enforce_seconds and spec.seconds and self._elapsed() > spec.seconds:
            raise Stopped(rundir.Outcome("timeout"))

    def killed_by(self, number: int) -> rundir.Outcome:
        spec = self._run.spec
        if number == signal.SIGINT or (self._run.folder / rundir.CANCELLED).exists():
            return rundir.Outcome("cancelled")
        limit = spec.seconds and math.ceil(spec.seconds / 60) * 60  # Schedulers count minutes.
        at_limit = limit and self._elapsed() > limit - _LIMIT_SLACK_SECONDS
        if number == signal.SIGTERM and at_limit and not spec.enforce_seconds:
            return rundir.Outcome("timeout")
        # Only the scheduler knows why, and the laptop will ask it.
        hint = (
            "a process that runs out of memory ends this way" if number == signal.SIGKILL else None
        )
        message = f"it was ended by {signal.Signals(number).name}"
        return rundir.Outcome("lost", rundir.Failure("killed", message, hint=hint))

    def _elapsed(self) -> float:
        return 0 if self._started is None else time.monotonic() - self._started
