"""Runs the process that calls the function, and works out its outcome."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner import guard
from bundle_runner.formats import rundir
from bundle_runner.formats.journal import JournalEntry, cancelled_calls
from bundle_runner.formats.rundir import Failure, Outcome
from bundle_runner.full_disk import journal_of
from bundle_runner.run import read_if_there
from bundle_runner.supervision.guarding import forget_stop, guard_outcome
from bundle_runner.supervision.launchers import call_variables
from bundle_runner.supervision.node import Node, say
from bundle_runner.supervision.signalling import Signaller
from bundle_runner.supervision.stopping import GRACE_SECONDS, Stopped
from bundle_runner.system.lease import Heartbeat
from bundle_runner.system.processes import process_group
from bundle_runner.system.shared_files import read_if_listed

_LINGER_SECONDS = 300
_POLL_SECONDS = 1
_LEAST_SILENCE_SECONDS = 10


def call_once(node: Node, is_cancelled: Callable[[], bool] = lambda: False) -> Outcome:
    """`is_cancelled` is polled, and ends the process when it is true."""
    folder = node.run.task
    with call_process(node, folder) as process:
        next_poll, signaller = time.monotonic() + _POLL_SECONDS, Signaller(node, [process])

        def is_over() -> bool:
            nonlocal next_poll
            signaller.keep_informed(node.monitor.is_warning_due)
            if process.poll() is not None or time.monotonic() < next_poll:
                return process.returncode is not None
            next_poll = time.monotonic() + _POLL_SECONDS
            has_outcome = reported_outcome(folder) or guard_outcome(node.run)
            return bool(has_outcome) or _must_end_for_memory(node) or is_cancelled()

        try:
            node.monitor.wait_until(is_over)
        except Stopped as stop:
            signaller.terminate(stop.outcome)
            if reported_outcome(folder) != Outcome("succeeded"):  # A returned value is never lost.
                raise
        if reported := reported_outcome(folder):
            _wait_for_exit(process, reported, node)
        elif process.returncode is None and not _must_end_for_memory(node):
            return guard_outcome(node.run) or Outcome("cancelled")
    return outcome_of(process, folder, node)


def _must_end_for_memory(node: Node) -> bool:
    """After the kernel has killed a process, a pool would hang, and a shell script go on.

    Ray makes a killed task again, and with several calls it is unknown whose process it was.
    """
    spec = node.run.spec
    has_one_call = not spec.calls or bool(spec.calls.count and spec.calls.per_task == 1)
    return has_one_call and not spec.ray and node.meter.has_lost_a_process


def call_each(node: Node) -> Outcome:
    """Serves the task's inbox. If a call kills its process, only that call fails."""
    run = node.run
    journal = journal_of(run)
    journal.take_over()
    if run.spec.calls and run.spec.calls.idle_seconds:
        node.monitor.checks.append(_executor_check(run.folder, run.spec.calls.idle_seconds))

    def is_cancelled() -> bool:
        journal.catch_up()
        is_spread = run.spec.calls and run.spec.calls.spread  # Ray ends those one by one.
        return not is_spread and bool(journal.running & cancelled_calls(run.task))

    while True:
        outcome = call_once(node, is_cancelled)
        unfinished = journal.take_over()
        if not unfinished or reported_outcome(run.task):
            break
        forget_stop(run)
        node.monitor.check()  # If the whole job is ending, this call has not failed.
        for call in sorted(unfinished):
            # The cancellation may have been for the previous call, which has since ended.
            if outcome.state != "cancelled" or call in cancelled_calls(run.task):
                journal.add(
                    JournalEntry(
                        call, outcome.state, run.spec.round, outcome.failure, is_fatal=True
                    )
                )
    failed = sum(state != "succeeded" for state in journal.settled.values())
    if outcome.state == "succeeded" and failed and run.spec.calls and run.spec.calls.count:
        message = f"{failed} of its {len(journal.settled)} calls did not succeed"
        return Outcome("failed", Failure("calls", message))
    return outcome


def _executor_check(folder: Path, idle_seconds: float) -> Callable[[], None]:
    allowed = max(idle_seconds * 5, _LEAST_SILENCE_SECONDS)
    heartbeat = Heartbeat(folder / rundir.HEARTBEAT)

    def check() -> None:
        if heartbeat.silence() > allowed:
            failure = Failure("killed", f"its Executor has been silent for {allowed:.0f} s")
            raise Stopped(Outcome("cancelled", failure))

    return check


@contextmanager
def call_process(
    node: Node, folder: Path, launcher: Sequence[str] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """The process writes its outcome and its result in `folder`. A launcher starts several."""
    run = node.run
    folder.mkdir(parents=True, exist_ok=True)
    (folder / rundir.VERDICT).unlink(missing_ok=True)
    command = [*launcher, str(node.venv / "bin/python"), str(run.runner), "call", str(run.folder)]
    # The call sets its import path after loading the runner, which the project could shadow.
    environment = call_variables(node)
    environment["BUNDLE_PYTHONPATH"] = environment.pop("PYTHONPATH")
    environment["BUNDLE_LAID_OUT"] = run.manifest.id
    command += [str(run.index), str(folder), str(run.work_number)]
    with ExitStack() as stack:
        stdin = _stdin_of(run.folder, run.spec)
        stack.callback(os.close, stdin)
        log = stdout = sys.stderr.fileno()
        if run.spec.splits_output:
            file = run.task / f"{rundir.STDOUT}{node.allocation.rank}"
            stdout = stack.enter_context(open(file, "ab")).fileno()
        group = process_group(command, run.cwd, environment, log, stdin=stdin, stdout=stdout)
        yield stack.enter_context(group)


def _stdin_of(folder: Path, spec: rundir.RunSpec) -> int:
    if spec.stdin == "sent":
        return os.open(folder / rundir.STDIN, os.O_RDONLY)
    # As under nohup, reading then fails, where an empty input would give another answer.
    return os.open(os.devnull, os.O_WRONLY if spec.stdin == "withheld" else os.O_RDWR)


def reported_outcome(folder: Path) -> Outcome | None:
    return read_if_there(Outcome, folder / rundir.VERDICT)


def outcome_of(process: subprocess.Popen[bytes], folder: Path, node: Node) -> Outcome:
    if stopped := guard_outcome(node.run):
        return stopped
    outcome, status = _outcome_by_process(process, folder, node), process.returncode
    if outcome.state in ("failed", "lost") or _must_end_for_memory(node):
        return node.meter.out_of_memory(outcome, status == -signal.SIGKILL) or outcome
    return outcome


def _outcome_by_process(process: subprocess.Popen[bytes], folder: Path, node: Node) -> Outcome:
    reported, crash = reported_outcome(folder), folder / rundir.CRASH
    stack = (read_if_listed(crash) or b"").decode(errors="replace")
    crash.unlink(missing_ok=True)
    if reported:
        return Outcome("succeeded") if reported.state == "succeeded" else reported
    status = process.returncode
    if -status in (signal.SIGTERM, signal.SIGKILL):
        return node.monitor.killed_by(-status)
    if status >= 0:
        return Outcome("failed", Failure("exit", f"Python exited with status {status} in mid-call"))
    failure = Failure("crash", f"Python crashed with {signal.Signals(-status).name}")
    hint = "the fault is in compiled code, which the innermost frame called"
    stack = _users_frames(stack, node)
    return Outcome("failed", replace(failure, traceback=stack, hint=hint) if stack else failure)


def _wait_for_exit(process: subprocess.Popen[bytes], reported: Outcome, node: Node) -> None:
    """Python waits for its threads and children, which may be saving work, or may never end."""
    has_returned = reported.state == "succeeded" or reported.next_folder
    allowed = _LINGER_SECONDS if has_returned else GRACE_SECONDS

    def ends_within(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        node.monitor.wait_until(lambda: process.poll() is not None or time.monotonic() > deadline)
        return process.poll() is not None

    with suppress(Stopped):
        if not ends_within(GRACE_SECONDS):
            say(f"note: the function has ended; its threads or children get {allowed} s more")
            ends_within(allowed)


def _users_frames(stack: str, node: Node) -> str:
    ours = (str(node.run.runner), "<frozen runpy>", f"{os.sep}runpy.py")
    lines = (line for line in stack.splitlines(True) if not any(part in line for part in ours))
    return "".join(lines).replace(f"{node.run.work}{os.sep}", "")


def shell_opener(node: Node) -> Callable[[], None]:
    """A check for the monitor, which has just listed the run directory."""
    run, prefix = node.run, f"{rundir.SHELL_REQUEST}{node.run.index}-"
    shells: list[subprocess.Popen[bytes]] = []

    def open_requested() -> None:
        shells[:] = [shell for shell in shells if shell.poll() is None]
        for name in (name for name in node.monitor.listing if name.startswith(prefix)):
            with suppress(OSError):  # Whatever happens to a shell, the job goes on.
                (run.folder / name).unlink()
                command = [str(node.venv / "bin/python"), str(run.runner), "shell"]
                command += [str(run.folder), str(run.index), name]
                # The project's modules could shadow those that the runner imports.
                variables = {
                    **node.environment,
                    "BUNDLE_PYTHONPATH": node.environment["PYTHONPATH"],
                }
                del variables["PYTHONPATH"]
                variables.pop(guard.VARIABLE, None)  # A stop would end the job.
                shells.append(
                    subprocess.Popen(command, cwd=run.cwd, env=variables, start_new_session=True)
                )

    return open_requested
