"""Runs the process that calls the function, and says how it ended, however that was."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.formats.journal import Entry, Journal, cancelled_calls
from bundle_runner.formats.rundir import Failure, Outcome
from bundle_runner.run import read_if_there
from bundle_runner.supervision.node import Node, say
from bundle_runner.supervision.stopping import Stopped
from bundle_runner.system.lease import Pulse
from bundle_runner.system.processes import process_group

_GRACE_SECONDS = 3
_CHECKPOINT_SECONDS = 20  # Slurm sends SIGKILL 30 s after SIGTERM.
_LINGER_SECONDS = 300
_LOOK_SECONDS = 1
_LEAST_SILENCE_SECONDS = 10


def call_once(node: Node, is_unwanted: Callable[[], bool] = bool) -> Outcome:
    """`is_unwanted` is asked now and then, and ends the process as cancelled."""
    folder = node.run.task
    with calling(node, folder) as process:
        next_look = time.monotonic() + _LOOK_SECONDS

        def is_over() -> bool:
            nonlocal next_look
            if process.poll() is not None or time.monotonic() < next_look:
                return process.returncode is not None
            next_look = time.monotonic() + _LOOK_SECONDS
            return bool(verdict_in(folder)) or is_unwanted()

        try:
            node.monitor.wait_until(is_over)
        except Stopped as stop:
            let_stop([process], node, stop.outcome)
            if verdict_in(folder) != Outcome("succeeded"):  # A returned value is never lost.
                raise
        if verdict := verdict_in(folder):
            _let_finish(process, verdict, node)
        elif process.returncode is None:
            return Outcome("cancelled")
    return ending_of(process, folder, node)


def call_each(node: Node) -> Outcome:
    """Serves the task's inbox. A call that takes its process down fails alone."""
    run = node.run
    journal = Journal(run.task, run.spec.round)
    journal.take_over()
    if run.spec.calls and run.spec.calls.idle_seconds:
        node.monitor.checks.append(_client_watch(run.folder, run.spec.calls.idle_seconds))

    def is_unwanted() -> bool:
        journal.catch_up()
        is_spread = run.spec.calls and run.spec.calls.spread  # Ray ends those one by one.
        return not is_spread and bool(journal.running & cancelled_calls(run.task))

    while True:
        outcome = call_once(node, is_unwanted)
        unfinished = journal.take_over()
        if not unfinished or verdict_in(run.task):
            break
        node.monitor.check()  # If the whole job is ending, this call is not to blame.
        for call in sorted(unfinished):
            # The mark may have been for the call before, which has since ended by itself.
            if outcome.state != "cancelled" or call in cancelled_calls(run.task):
                journal.add(
                    Entry(call, outcome.state, run.spec.round, outcome.failure, is_fatal=True)
                )
    failed = sum(state != "succeeded" for state in journal.settled.values())
    if outcome.state == "succeeded" and failed and run.spec.calls and run.spec.calls.count:
        message = f"{failed} of its {len(journal.settled)} calls did not succeed"
        return Outcome("failed", Failure("calls", message))
    return outcome


def _client_watch(folder: Path, idle_seconds: float) -> Callable[[], None]:
    patience = max(idle_seconds * 5, _LEAST_SILENCE_SECONDS)
    pulse = Pulse(folder / rundir.HEARTBEAT)

    def check() -> None:
        if pulse.silence() > patience:
            failure = Failure("killed", f"its Executor has been silent for {patience:.0f} s")
            raise Stopped(Outcome("cancelled", failure))

    return check


@contextmanager
def calling(node: Node, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """The process leaves its verdict, and its result, in `folder`."""
    run = node.run
    folder.mkdir(parents=True, exist_ok=True)
    (folder / rundir.VERDICT).unlink(missing_ok=True)
    command = [str(node.venv / "bin/python"), str(run.runner), "call", str(run.folder)]
    # The call sets its own import path once the runner is loaded, out of the project's shadow.
    environment = dict(node.environment)
    environment["BUNDLE_PYTHONPATH"] = environment.pop("PYTHONPATH")
    environment["BUNDLE_LAID_OUT"] = run.manifest.id
    command += [str(run.index), str(folder)]
    with process_group(command, run.cwd, environment, sys.stderr.fileno()) as process:
        yield process


def verdict_in(folder: Path) -> Outcome | None:
    return read_if_there(Outcome, folder / rundir.VERDICT)


def ending_of(process: subprocess.Popen[bytes], folder: Path, node: Node) -> Outcome:
    verdict, crash = verdict_in(folder), folder / rundir.CRASH
    stack = crash.read_text(errors="replace") if crash.exists() else ""
    crash.unlink(missing_ok=True)
    if verdict:
        return Outcome("succeeded") if verdict.state == "succeeded" else verdict
    status = process.returncode
    if status == -signal.SIGKILL and (evidence := node.meter.out_of_memory()):
        return Outcome("out_of_memory", Failure("killed", evidence))
    if -status in (signal.SIGTERM, signal.SIGKILL):
        return node.monitor.killed_by(-status)
    if status >= 0:
        return Outcome("failed", Failure("exit", f"Python exited with status {status} in mid-call"))
    failure = Failure("crash", f"Python crashed with {signal.Signals(-status).name}")
    hint = "the fault is in compiled code, which the innermost frame called"
    stack = _users_frames(stack, node)
    return Outcome("failed", replace(failure, traceback=stack, hint=hint) if stack else failure)


def let_stop(processes: list[subprocess.Popen[bytes]], node: Node, outcome: Outcome) -> None:
    """Only a function that has asked to be warned outlives SIGTERM, to save a checkpoint."""
    (node.run.task / rundir.WARNED).touch()
    is_unannounced = node.monitor.signal and outcome.state == "lost"
    deadline = time.monotonic() + (_CHECKPOINT_SECONDS if is_unannounced else _GRACE_SECONDS)
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def _let_finish(process: subprocess.Popen[bytes], verdict: Outcome, node: Node) -> None:
    """Python waits for its threads and children, which may be saving work, or may never end."""
    patience = _LINGER_SECONDS if verdict.state == "succeeded" else _GRACE_SECONDS

    def ends_within(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        node.monitor.wait_until(lambda: process.poll() is not None or time.monotonic() > deadline)
        return process.poll() is not None

    with suppress(Stopped):
        if not ends_within(_GRACE_SECONDS):
            say(f"note: the function has ended; its threads or children get {patience} s more")
            ends_within(patience)


def _users_frames(stack: str, node: Node) -> str:
    ours = (str(node.run.runner), "<frozen runpy>", f"{os.sep}runpy.py")
    lines = (line for line in stack.splitlines(True) if not any(part in line for part in ours))
    return "".join(lines).replace(f"{node.run.work}{os.sep}", "")
