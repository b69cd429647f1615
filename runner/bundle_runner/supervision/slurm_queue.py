"""What a job asks Slurm when its code has ended, before it believes the exit status."""

from __future__ import annotations

import os
import signal
import subprocess
from contextlib import suppress

from bundle_runner.errors import INSTEAD_OF_SUBMITTING
from bundle_runner.formats.rundir import Failure, Outcome
from bundle_runner.run import Run

_SECONDS = 60
_ENDED_WELL = ("COMPLETED", "COMPLETING", "CANCELLED")


def is_being_stopped(run: Run) -> bool:
    """Whether Slurm has begun to requeue or end this job, though its signal may not have come.

    It signals one process after another, and `scontrol requeue` returns before the first.
    """
    job = os.environ.get("SLURM_JOB_ID")
    if run.spec.scheduler != "slurm" or not job:
        return False
    # An array's last element has the id of the whole, and so lists the others too.
    reply = _slurm("squeue", "--noheader", f"--jobs={job}", "--format=%A|%T")
    was_signalled = reply.returncode == -signal.SIGTERM  # `squeue` is one of the job's processes.
    return was_signalled or f"{job}|COMPLETING" in os.fsdecode(reply.stdout).split()


def outcome_for_queued_jobs(run: Run) -> Outcome | None:
    """Cancels any jobs that the code has left queued, since its files go when it succeeds."""
    reply = _slurm("squeue", "--noheader", "--me", "--all", "--states=all", "--format=%F|%T|%Z")
    listed = os.fsdecode(reply.stdout)
    rows = (line.split("|", 2) for line in listed.splitlines() if line.count("|") > 1)
    tops = tuple(f"{folder}/" for folder in (run.task, run.work))
    left = {
        job for job, state, cwd in rows if f"{cwd}/".startswith(tops) and state not in _ENDED_WELL
    }
    if not left:
        return None
    _slurm("scancel", *left)
    message = (
        f"it queued Slurm jobs of its own ({', '.join(sorted(left))}) that had not succeeded "
        "when it ended, and they are cancelled"
    )
    return Outcome("failed", Failure("environment", message, hint=INSTEAD_OF_SUBMITTING))


def _slurm(*command: str) -> subprocess.CompletedProcess[bytes]:
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    with suppress(OSError, subprocess.TimeoutExpired):  # An image has no such programs.
        return subprocess.run(command, env=variables, capture_output=True, timeout=_SECONDS)
    return subprocess.CompletedProcess(command, 1, b"")
