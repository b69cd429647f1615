"""Tells the job's own code that it is about to be stopped, and gives it time to save its work."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from bundle_runner.context import mark
from bundle_runner.formats import rundir
from bundle_runner.run import Run
from bundle_runner.supervision.node import Node, say
from bundle_runner.supervision.stopping import GRACE_SECONDS, StopMonitor
from bundle_runner.system.processes import (
    catchers,
    children_in_sessions,
    forks_in_place_of,
    is_alive,
)

_RETRY_SECONDS = 1  # A program that is still starting has no handlers yet.

Purpose = Literal["pass", "warn", "stop"]  # The first is for a signal that came from outside.


class Signaller:
    """Decides when the job's code gets which signal. `processes` make its calls."""

    def __init__(self, node: Node, processes: Sequence[subprocess.Popen[bytes]]) -> None:
        self._run, self._monitor, self._processes = node.run, node.monitor, processes
        self._warned: list[int] = []
        self._next_try = 0.0

    def keep_informed(self, is_warning_due: bool) -> None:
        """To be called often, while the processes run."""
        while self._monitor.passed_on:
            self._deliver("pass", self._monitor.passed_on.pop(0))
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
        self._await_exit(self._deliver("stop", signal.SIGTERM), deadline)

    def _warn(self) -> None:
        number = signal.Signals[self._run.spec.signal or "SIGTERM"]
        self._warned = self._deliver("warn", number)
        if self._warned:
            say(f"note: the job will soon be stopped, so it is sent {number.name}")
        elif not self._next_try:
            say(f"note: the job will soon be stopped, and has no handler for {number.name}")
        self._next_try = time.monotonic() + _RETRY_SECONDS

    def _deliver(self, purpose: Purpose, number: int) -> list[int]:
        """Returns the processes to wait for."""
        callers = [process.pid for process in self._processes if process.poll() is None]
        tops = children_in_sessions([process.pid for process in self._processes])
        return deliver(
            self._run, purpose, number, forks_in_place_of(callers), forks_in_place_of(tops)
        )

    def _await_exit(self, pids: Sequence[int], deadline: float) -> None:
        while any(map(is_alive, pids)) and time.monotonic() < deadline:
            time.sleep(0.02)
            for process in self._processes:  # Or one that has ended would stay a zombie.
                process.poll()


def deliver(
    run: Run, purpose: Purpose, number: int, callers: Sequence[int], tops: Sequence[int]
) -> list[int]:
    """Signals those that have a handler, since any other would only end early. Gives their ids.

    `callers` are our processes that make the calls, and `tops` are those with any orphans.
    """
    if os.path.exists("/proc/self/status"):
        # A handler that is already saving its work may have set SIGTERM to be ignored.
        is_stop, passed_over = purpose == "stop", callers if run.is_command else ()
        is_for_shell = run.spec.script.signals_shell and not is_stop
        handlers = catchers(number, tops, passed_over, is_stop, is_for_shell)
        targets = handlers
    else:  # Handlers cannot be seen, so a command's whole process group gets it.
        handlers, targets = list(callers), [-pid if run.is_command else pid for pid in callers]
    deaf = [] if run.is_command else [pid for pid in callers if pid not in handlers]
    if purpose == "warn" and deaf and number == signal.SIGTERM:
        return []  # Its children may be a data loader's workers.
    if purpose == "warn" and handlers:
        # A function would take the early exit of a program that it has started for its end.
        requeued = [rundir.SIGNALLED, *([rundir.CHILD_SIGNALLED] if deaf else [])]
        _mark(run, rundir.WARNED, *(requeued if run.spec.requeues else []))
    if purpose == "stop" and deaf:
        _mark(run, rundir.CHILD_SIGNALLED)
        # A rank signals itself, and its launcher would end its children along with it.
        targets = [*(pid for pid in deaf if not handlers or pid != os.getpid()), *targets]
    for pid in targets:
        with suppress(OSError):
            os.kill(pid, number)
    return handlers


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
        nonlocal watch
        status = watch.poll() if watch else None
        if status is None:
            return
        watch = None
        if status == rundir.PREEMPTED_STATUS:
            monitor.is_preempted = True
            _mark(run, rundir.WARNED)
        else:
            say(f"note: the step that watches for preemption has ended with status {status}")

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
