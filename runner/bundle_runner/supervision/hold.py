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
from bundle_runner.formats.rundir import Failure, HoldSubmission, Outcome
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.allocation import Allocation
from bundle_runner.supervision.hold_shares import Shares
from bundle_runner.supervision.node import say
from bundle_runner.supervision.stopping import StopMonitor, Stopped
from bundle_runner.system.lease import Heartbeat
from bundle_runner.system.processes import watchdog_for
from bundle_runner.system.shared_files import names_in

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.2
_STOP_SECONDS = 22  # A job gives its code 20 s to save.


def hold(run: Run, allocation: Allocation, monitor: StopMonitor, idle_seconds: int) -> Outcome:
    queue, shares = run.folder / rundir.HOLD_QUEUE, Shares(run.spec, allocation)
    seen: set[str] = set()
    jobs: list[_HeldJob] = []
    expected: dict[str, Heartbeat] = {}  # By their marks, the jobs that are being sent.
    active_at, expected_at, is_closed = time.monotonic(), 0.0, False
    try:
        while True:
            monitor.check()
            names = {name for name in names_in(queue) if not name.endswith(".partial")}
            for name in sorted(names - seen, key=lambda name: not name.endswith(rundir.EXPECTED)):
                active_at = time.monotonic()
                if name.endswith(rundir.EXPECTED):
                    expected[name], expected_at = Heartbeat(queue / name), active_at
                elif submission := _read_submission(queue / name):
                    jobs.append(_HeldJob(submission, shares))
                    mark = f"{os.path.basename(submission.folder)}{rundir.EXPECTED}"
                    (queue / mark).unlink(missing_ok=True)
                    names.discard(mark)
            seen = names | {name for name in seen if not name.endswith(rundir.EXPECTED)}
            silences = {name: expected[name].silence() for name in expected.keys() & names}
            expected = {name: expected[name] for name in silences}
            active_at = max([active_at, *(time.monotonic() - each for each in silences.values())])
            jobs = [job for job in jobs if job.advance()]
            if jobs:
                active_at = time.monotonic()
            elif is_closed:
                say(f"the hold has been idle for {idle_seconds} s, and is given back")
                return _ended_idle(run)
            idle = time.monotonic() - active_at
            if idle > idle_seconds:
                # The laptop submits and then checks for this file, so one more pass misses no job.
                records.publish(run.folder / rundir.CLOSED, b"")
                is_closed = True
            is_expecting = time.monotonic() < expected_at + 1
            pause = min(_SHORTEST_PAUSE + idle / 1000, _LONGEST_PAUSE)
            time.sleep(pause / 5 if is_expecting else pause)
    except Stopped as stop:
        with suppress(OSError):
            records.publish(run.folder / rundir.CLOSED, b"")
        _stop_jobs(jobs, stop.outcome.state, run.spec.id)
        raise


def _read_submission(file: Path) -> HoldSubmission | None:
    """Returns None if the file has gone or is damaged."""
    try:
        return read_if_there(HoldSubmission, file)
    except BundleError as error:
        say(f"{file.name} is skipped: {error.message}")
        return None


def _ended_idle(run: Run) -> Outcome:
    records.publish(run.task / rundir.RESULT, b"N.")  # None, as a pickle.
    records.publish(
        run.task / rundir.RESULT_VIEW, records.encode(rundir.ResultView("None", "null"))
    )
    return Outcome("succeeded")


def _stop_jobs(jobs: list[_HeldJob], state: rundir.State, hold_id: str) -> None:
    processes = [process for job in jobs for process in job.running.values()]
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    deadline = time.monotonic() + _STOP_SECONDS
    while time.monotonic() < deadline and any(each.poll() is None for each in processes):
        time.sleep(_SHORTEST_PAUSE)
    hint = "`bundle retry` queues it, with its checkpoints"
    ending = Outcome(state, Failure("killed", f"its hold, {hold_id}, has ended", hint=hint))
    for job in jobs:
        for task in (*job.running, *(task for _, task in job.waiting)):
            job.record_ending(task, ending)


class _HeldJob:
    """One submission's tasks, from waiting to ended."""

    def __init__(self, submission: HoldSubmission, shares: Shares) -> None:
        self._submission, self._shares = submission, shares
        self._awaited = list(submission.after)
        self._has_said_why = False
        self._next_look = 0.0
        self.waiting = deque(enumerate(submission.tasks))
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self._watchdogs: dict[int, subprocess.Popen[bytes]] = {}  # For a hold that is killed.

    def advance(self) -> bool:
        """Starts the tasks that may start. Returns False once all have ended."""
        for task, process in list(self.running.items()):
            if process.poll() is not None:
                del self.running[task]
                self._shares.release(self._name(task))
                self._watchdogs.pop(task).communicate()
                message = f"its script ended with status {process.returncode}, and no outcome"
                self.record_ending(task, Outcome("failed", Failure("environment", message)), True)
        if self.waiting and time.monotonic() > self._next_look:
            self._check_awaited_and_cancelled()
        while self.waiting and len(self.running) < self._submission.at_once and not self._awaited:
            element, task = self.waiting[0]
            variables = self._shares.claim(self._name(task), self._submission)
            if variables is None:
                self._say_why_it_waits(task)
                break
            self.waiting.popleft()
            try:
                self.running[task] = self._start(element, variables)
                self._watchdogs[task] = watchdog_for(self.running[task].pid, "TERM")
            except OSError as error:
                self._shares.release(self._name(task))
                self.record_ending(task, Outcome("failed", Failure("environment", str(error))))
        return bool(self.waiting or self.running)

    def record_ending(self, task: int, ending: Outcome, keeps_failure: bool = False) -> None:
        """The scheduler knows only of the hold, so it could never explain a task's end."""
        file = Path(self._submission.folder, rundir.task_folder(task), rundir.OUTCOME)
        with suppress(OSError, BundleError):  # Its run directory may be gone, or its disk full.
            own = read_if_there(Outcome, file)
            if own is None or own.state == "lost":
                file.parent.mkdir(exist_ok=True)
                kept = replace(own, state=ending.state) if own and keeps_failure else ending
                records.publish(file, records.encode(kept))

    def _name(self, task: int) -> str:
        return f"{self._submission.folder}/{task}"

    def _check_awaited_and_cancelled(self) -> None:
        self._next_look = time.monotonic() + 1
        self._awaited = [each for each in self._awaited if not dependencies.is_over(each)]
        if rundir.CANCELLED in names_in(Path(self._submission.folder)):
            while self.waiting:
                _, task = self.waiting.pop()
                self._shares.release(self._name(task))
                self.record_ending(task, Outcome("cancelled"))

    def _say_why_it_waits(self, task: int) -> None:
        if not self._has_said_why:
            self._has_said_why = True
            file = Path(self._submission.folder, rundir.task_folder(task), rundir.WAITING)
            with suppress(OSError):
                records.publish(file, b"other jobs in its hold have what it asks for")

    def _start(self, element: int, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        submission = self._submission
        with open(Path(submission.folder, rundir.LOG), "ab") as log:
            return subprocess.Popen(
                submission.command,
                cwd=submission.folder,
                env={**os.environ, **variables, submission.element_variable: str(element)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
