"""`bundle hold`: keeps an allocation, and starts other jobs' scripts in it as they arrive."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner import dependencies
from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.rundir import Failure, Guest, Outcome
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.node import say
from bundle_runner.supervision.stopping import StopMonitor, Stopped
from bundle_runner.system.processes import watchdog_for
from bundle_runner.system.shared_files import names_in

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.2
_LEAVING_SECONDS = 22  # A guest gives its code 20 s to save.


def hold(run: Run, monitor: StopMonitor, idle_seconds: int) -> Outcome:
    seen: set[str] = set()
    guests: list[_Visit] = []
    active_at, is_closed = time.monotonic(), False
    try:
        while True:
            monitor.check()
            names = {n for n in names_in(run.folder / rundir.GUESTS) if not n.endswith(".partial")}
            for name in sorted(names - seen):
                active_at = time.monotonic()
                guests += _arrival(run.folder / rundir.GUESTS / name)
            seen |= names
            guests = [visit for visit in guests if visit.advance()]
            if any(visit.running for visit in guests):
                active_at = time.monotonic()
            elif is_closed:
                say(f"the hold has been idle for {idle_seconds} s, and is given back")
                _send_away(guests, "cancelled", run.spec.id)
                return _ended_idle(run)
            idle = time.monotonic() - active_at
            if idle > idle_seconds:
                # The laptop writes and then looks for this, so one more look here misses nothing.
                records.publish(run.folder / rundir.CLOSED, b"")
                is_closed = True
            time.sleep(min(_SHORTEST_PAUSE + idle / 1000, _LONGEST_PAUSE))
    except Stopped as stop:
        with suppress(OSError):
            records.publish(run.folder / rundir.CLOSED, b"")
        _send_away(guests, stop.outcome.state, run.spec.id)
        raise


def _arrival(file: Path) -> list[_Visit]:
    try:
        guest = None if file.suffix == rundir.EXPECTED else read_if_there(Guest, file)
    except BundleError as error:
        say(f"{file.name} is passed over: {error.message}")
        return []
    return [_Visit(guest)] if guest else []


def _ended_idle(run: Run) -> Outcome:
    records.publish(run.task / rundir.RESULT, b"N.")  # None, as a pickle.
    records.publish(
        run.task / rundir.RESULT_VIEW, records.encode(rundir.ResultView("None", "null"))
    )
    return Outcome("succeeded")


def _send_away(guests: list[_Visit], state: rundir.State, hold_id: str) -> None:
    processes = [process for visit in guests for process in visit.running.values()]
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    deadline = time.monotonic() + _LEAVING_SECONDS
    while time.monotonic() < deadline and any(each.poll() is None for each in processes):
        time.sleep(_SHORTEST_PAUSE)
    hint = "`bundle retry` queues it, with its checkpoints"
    ending = Outcome(state, Failure("killed", f"its hold, {hold_id}, has ended", hint=hint))
    for visit in guests:
        for task in (*visit.running, *(task for _, task in visit.waiting)):
            visit.conclude(task, ending)


class _Visit:
    """One submission's tasks, from waiting to ended."""

    def __init__(self, guest: Guest) -> None:
        self._guest, self._awaited = guest, list(guest.after)
        self._next_look = 0.0
        self.waiting = deque(enumerate(guest.tasks))
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self._watchdogs: dict[int, subprocess.Popen[bytes]] = {}  # For a hold that is killed.

    def advance(self) -> bool:
        """False once nothing is left of it."""
        for task, process in list(self.running.items()):
            if process.poll() is not None:
                del self.running[task]
                self._watchdogs.pop(task).communicate()
                message = f"its script ended with status {process.returncode}, and no outcome"
                self.conclude(task, Outcome("failed", Failure("environment", message)), True)
        while self.waiting and len(self.running) < self._guest.at_once and self._may_start():
            element, task = self.waiting.popleft()
            try:
                self.running[task] = self._start(element)
                self._watchdogs[task] = watchdog_for(self.running[task].pid, "TERM")
            except OSError as error:
                self.conclude(task, Outcome("failed", Failure("environment", str(error))))
        return bool(self.waiting or self.running)

    def conclude(self, task: int, ending: Outcome, keeps_failure: bool = False) -> None:
        """The scheduler knows only of the hold, so it could never explain a task's end."""
        file = Path(self._guest.folder, rundir.task_folder(task), rundir.OUTCOME)
        with suppress(OSError, BundleError):  # Its run directory may be gone, or its disk full.
            own = read_if_there(Outcome, file)
            if own is None or own.state == "lost":
                file.parent.mkdir(exist_ok=True)
                kept = replace(own, state=ending.state) if own and keeps_failure else ending
                records.publish(file, records.encode(kept))

    def _may_start(self) -> bool:
        if self._awaited and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + 1
            is_cancelled = rundir.CANCELLED in names_in(Path(self._guest.folder))
            going = (each for each in self._awaited if dependencies.state_of(each) is None)
            self._awaited = [] if is_cancelled else list(going)
        return not self._awaited

    def _start(self, element: int) -> subprocess.Popen[bytes]:
        guest = self._guest
        with open(Path(guest.folder, rundir.LOG), "ab") as log:
            return subprocess.Popen(
                guest.command,
                cwd=guest.folder,
                env={**os.environ, guest.element_variable: str(element)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
