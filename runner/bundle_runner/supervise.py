"""Serves one node of a job. On the first node, it records an outcome however the call ends."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner import ray_cluster, records, rundir
from bundle_runner.allocation import Allocation, this_allocation
from bundle_runner.context import Context
from bundle_runner.environments import ensure_environment
from bundle_runner.errors import BundleError
from bundle_runner.host_queue import our_turn
from bundle_runner.processes import adopting_orphans, process_group
from bundle_runner.run import Run
from bundle_runner.rundir import Failure, Outcome
from bundle_runner.stopping import Stopped, Vigil
from bundle_runner.workspace import lay_out

_GRACE_SECONDS = 3
_LINGER_SECONDS = 300


def supervise(run: Run) -> int:
    allocation, vigil = this_allocation(run.spec), Vigil(run)
    if allocation.rank:
        return _serve_as_worker(run, allocation, vigil)
    run.call.mkdir(parents=True, exist_ok=True)
    seconds: dict[str, float] = {}
    # The place in the queue is held until the outcome is written, for the jobs that wait on this.
    with ExitStack() as place:
        try:
            if run.spec.queue:
                os.environ.update(place.enter_context(our_turn(run, run.spec.queue, vigil)))
            records.publish(run.folder / rundir.STARTED, os.uname().nodename.encode())
            vigil.start_clock()
            with adopting_orphans():
                outcome = _serve_as_head(run, allocation, vigil, seconds)
        except Stopped as stop:
            outcome = stop.outcome
        except (BundleError, OSError) as error:
            outcome = Outcome("failed", _setup_failure(error))
        (run.folder / rundir.SECRETS).unlink(missing_ok=True)
        outcome = replace(outcome, seconds=seconds)
        records.publish(run.call / rundir.OUTCOME, records.encode(outcome))
    (run.call / rundir.VERDICT).unlink(missing_ok=True)
    if outcome.state == "succeeded":
        return 0
    return outcome.failure.exit_code if outcome.failure else 3


def _serve_as_head(
    run: Run, allocation: Allocation, vigil: Vigil, seconds: dict[str, float]
) -> Outcome:
    with ExitStack() as stack:
        meeting = ray_cluster.Meeting(run) if run.spec.ray else None
        if meeting:
            stack.callback(meeting.adjourn)
        vigil.check()
        with _timed(seconds, "setup"):
            rebuild = run.spec.rebuild_env and run.spec.install_in_job
            venv = ensure_environment(run, _say, rebuild).venv
            lay_out(run)
        environment = _job_environment(run, venv)
        if meeting:
            with _timed(seconds, "ray"):
                node = ray_cluster.Node(run, allocation, venv, environment, vigil)
                environment = stack.enter_context(ray_cluster.lead(node, meeting))
            stack.callback(meeting.adjourn)  # Workers leave first, or they mourn the head aloud.
        with _timed(seconds, "call"):
            return _call(run, venv, environment, vigil)


def _serve_as_worker(run: Run, allocation: Allocation, vigil: Vigil) -> int:
    meeting = ray_cluster.Meeting(run)
    try:
        with adopting_orphans():
            venv = ensure_environment(run, _say).venv
            environment = _job_environment(run, venv)
            ray_cluster.follow(ray_cluster.Node(run, allocation, venv, environment, vigil), meeting)
    except Stopped:
        return 3
    except (BundleError, OSError) as error:
        failure = _setup_failure(error)
        meeting.post(f"failed-{allocation.rank}", json.dumps([failure.message, failure.hint]))
        return 3
    finally:
        meeting.post(f"left-{allocation.rank}")
    return 0


def _call(run: Run, venv: Path, environment: Mapping[str, str], vigil: Vigil) -> Outcome:
    # The call sets its own import path once the runner is loaded, out of the project's shadow.
    command = [str(venv / "bin/python"), str(run.runner), "call", str(run.folder)]
    environment = {k: v for k, v in environment.items() if k != "PYTHONPATH"} | {
        "BUNDLE_PYTHONPATH": environment["PYTHONPATH"]
    }
    with process_group(command, run.cwd, environment, sys.stderr.fileno()) as process:
        try:
            vigil.wait_until(
                lambda: process.poll() is not None, or_else=lambda: bool(_verdict(run))
            )
        except Stopped:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            if _verdict(run) != Outcome("succeeded"):  # A value that was returned is never lost.
                raise
        verdict = _verdict(run)
        if verdict:
            _let_finish(process, verdict, vigil)
    if verdict is None:
        return _explain_silence(process.returncode, vigil)
    return Outcome("succeeded") if verdict.state == "succeeded" else verdict


def _verdict(run: Run) -> Outcome | None:
    with suppress(FileNotFoundError):
        return rundir.parse(Outcome, (run.call / rundir.VERDICT).read_bytes())
    return None


def _let_finish(process: subprocess.Popen[bytes], verdict: Outcome, vigil: Vigil) -> None:
    """Python waits for its threads and children, which may be saving work, or may never end."""
    patience = _LINGER_SECONDS if verdict.state == "succeeded" else _GRACE_SECONDS

    def ends_within(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        vigil.wait_until(lambda: process.poll() is not None or time.monotonic() > deadline)
        return process.poll() is not None

    with suppress(Stopped):
        if not ends_within(_GRACE_SECONDS):
            _say(f"note: the function has ended; its threads or children get {patience} s more")
            ends_within(patience)


def _explain_silence(status: int, vigil: Vigil) -> Outcome:
    if -status in (signal.SIGTERM, signal.SIGKILL):
        return vigil.killed_by(-status)
    if status < 0:
        message = f"Python crashed with {signal.Signals(-status).name}"
        return Outcome("failed", Failure("crash", message, hint="the log shows where it was"))
    return Outcome("failed", Failure("exit", f"Python exited with status {status} in mid-call"))


def _job_environment(run: Run, venv: Path) -> dict[str, str]:
    inherited = ("PYTHONHOME", "RAY_ADDRESS", "RAY_AUTH_TOKEN")
    environment = {k: v for k, v in os.environ.items() if k not in inherited}
    # A PYTHONPATH that is only inherited would put other versions before the pinned ones.
    asked = [environment["PYTHONPATH"]] if "PYTHONPATH" in run.spec.env else []
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [run.runner, *run.import_roots, *asked]))
    environment["PATH"] = os.pathsep.join([str(venv / "bin"), *os.get_exec_path()])
    environment.update(VIRTUAL_ENV=str(venv), PYTHONUNBUFFERED="1", PYTHONFAULTHANDLER="1")
    environment.setdefault("PYTHONUTF8", "1")  # As at home, whatever the node's locale.
    with suppress(FileNotFoundError):
        environment.update(json.loads((run.folder / rundir.SECRETS).read_bytes()))
    context = Context(run.spec.id, run.cwd, run.call / rundir.CHECKPOINT)
    return environment | context._as_variable()


def _setup_failure(error: BundleError | OSError) -> Failure:
    if isinstance(error, BundleError):
        return Failure("environment", error.message, hint=error.hint)
    message = f"the job could not be set up on {os.uname().nodename}: {error}"
    return Failure("environment", message, hint="check the space left there, and ship it again")


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        seconds[phase] = round(time.monotonic() - start, 3)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
