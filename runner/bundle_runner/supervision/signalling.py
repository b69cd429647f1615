"""Tells the job's own code that it is about to be stopped, and gives it time to save its work."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from bundle_runner.context import mark
from bundle_runner.formats import rundir
from bundle_runner.run import Run
from bundle_runner.supervision.node import Node, say
from bundle_runner.supervision.stopping import GRACE_SECONDS, StopMonitor
from bundle_runner.system.processes import catchers, is_alive

_RETRY_SECONDS = 1  # A program that is still starting has no handlers yet.


class Signaller:
    """Sends signals to whichever processes of the job's code handle them."""

    def __init__(
        self, node: Node, processes: Sequence[subprocess.Popen[bytes]], has_launcher: bool = False
    ) -> None:
        self._has_launcher = has_launcher
        self._run, self._monitor, self._processes = node.run, node.monitor, processes
        self._warned: list[int] = []
        self._next_try = 0.0

    def keep_informed(self, is_warning_due: bool) -> None:
        """To be called often, while the processes run."""
        while self._monitor.passed_on:
            _send(self._monitor.passed_on[0], self._catchers(self._monitor.passed_on.pop(0)))
        if is_warning_due and not self._warned and time.monotonic() > self._next_try:
            self._warn()

    def terminate(self, outcome: rundir.Outcome, seconds: float | None = None) -> None:
        """Sends SIGTERM and waits. If the stop has come unannounced, `--signal` goes first."""
        deadline = time.monotonic() + (seconds or self._monitor.seconds_to_save(outcome))
        _mark(self._run, rundir.WARNED, rundir.SIGNALLED)
        if self._run.spec.signal and outcome.state in ("lost", "pending"):
            if not self._warned:
                self._warn()
            self._await_exit(self._warned, deadline - GRACE_SECONDS)
        saving = self._catchers(signal.SIGTERM)
        _send(signal.SIGTERM, saving)
        self._await_exit(saving, deadline)

    def _await_exit(self, pids: Sequence[int], deadline: float) -> None:
        while any(map(is_alive, pids)) and time.monotonic() < deadline:
            time.sleep(0.02)
            for process in self._processes:  # Or one that has ended would stay a zombie.
                process.poll()

    def _warn(self) -> None:
        spec = self._run.spec
        number = signal.Signals[spec.signal or "SIGTERM"]
        # Without a handler the signal would only end the job early.
        self._warned = self._catchers(number)
        if self._warned:
            _mark(self._run, rundir.WARNED, *([rundir.SIGNALLED] if spec.retries else []))
            say(f"note: the job will soon be stopped, so it is sent {number.name}")
            _send(number, self._warned)
        elif not self._next_try:
            say(f"note: the job will soon be stopped, and has no handler for {number.name}")
        self._next_try = time.monotonic() + _RETRY_SECONDS

    def _catchers(self, number: int) -> list[int]:
        leaders = [process.pid for process in self._processes]
        # A command's first process is our own, unless it is MPI's launcher.
        is_ours = self._run.is_command and not self._has_launcher
        return catchers(number, leaders, passed_over=leaders if is_ours else ())


@contextmanager
def watching_for_preemption(run: Run, monitor: StopMonitor) -> Iterator[None]:
    watch = None
    if run.spec.preemption_watch:
        with suppress(OSError):  # An image has none of the scheduler's programs.
            quiet = subprocess.DEVNULL
            watch = subprocess.Popen(
                run.spec.preemption_watch, stdin=quiet, stdout=quiet, stderr=quiet
            )

    def check() -> None:
        if watch and not monitor.is_preempted and watch.poll() == rundir.PREEMPTED_STATUS:
            monitor.is_preempted = True
            _mark(run, rundir.WARNED)

    monitor.checks.append(check)
    try:
        yield
    finally:
        if watch:
            watch.terminate()
            with suppress(subprocess.TimeoutExpired):
                watch.wait(GRACE_SECONDS)


def _mark(run: Run, *names: str) -> None:
    for name in names:
        mark(run.task / name)


def _send(number: int, pids: Sequence[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)
