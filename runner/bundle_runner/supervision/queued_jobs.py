"""Finds the Slurm jobs that a job's own code has queued and not waited for."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress

from bundle_runner.errors import INSTEAD_OF_SUBMITTING
from bundle_runner.formats.rundir import Failure, Outcome
from bundle_runner.run import Run

_SECONDS = 60
_ENDED_WELL = ("COMPLETED", "COMPLETING", "CANCELLED")


def outcome_for_queued_jobs(run: Run) -> Outcome | None:
    """Cancels them, since this job's files go when it succeeds. Returns None if there are none."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}

    def slurm(*command: str) -> str:
        with suppress(OSError, subprocess.TimeoutExpired):  # An image has no such programs.
            reply = subprocess.run(command, env=variables, capture_output=True, timeout=_SECONDS)
            return os.fsdecode(reply.stdout)
        return ""

    listed = slurm("squeue", "--noheader", "--me", "--all", "--states=all", "--format=%F|%T|%Z")
    rows = (line.split("|", 2) for line in listed.splitlines() if line.count("|") > 1)
    tops = tuple(f"{folder}/" for folder in (run.task, run.work))
    left = {
        job for job, state, cwd in rows if f"{cwd}/".startswith(tops) and state not in _ENDED_WELL
    }
    if not left:
        return None
    slurm("scancel", *left)
    message = (
        f"it queued Slurm jobs of its own ({', '.join(sorted(left))}) that had not succeeded "
        "when it ended, and they are cancelled"
    )
    return Outcome("failed", Failure("environment", message, hint=INSTEAD_OF_SUBMITTING))
