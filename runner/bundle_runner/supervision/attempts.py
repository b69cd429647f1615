"""Counts a task's starts, so that it is neither run twice at once nor requeued for ever."""

from __future__ import annotations

import os
from dataclasses import dataclass

from bundle_runner.formats import rundir
from bundle_runner.run import Run
from bundle_runner.supervision.allocation import Allocation


@dataclass(frozen=True)
class Attempt:
    number: int  # From 0, through every retry.
    retries_left: int  # Below 0 if the scheduler has started it more often than was asked.


def claim_attempt(run: Run, allocation: Allocation) -> Attempt | None:
    """None if a duplicate job has it: a submission may be queued though it reports failure."""
    folder, prefix = run.task / rundir.ATTEMPTS, f"{run.spec.round}-"
    folder.mkdir(parents=True, exist_ok=True)
    earlier = os.listdir(folder)
    in_this_round = sum(name.startswith(prefix) for name in earlier)
    restarts = in_this_round if allocation.restarts is None else allocation.restarts
    try:
        (folder / f"{prefix}{restarts}").mkdir()  # Atomic on every shared file system.
    except FileExistsError:
        return None
    for name in (
        rundir.CHILD_SIGNALLED,
        rundir.STARTED,
        rundir.INTERRUPTION,
        rundir.WARNED,
        rundir.SIGNALLED,
        rundir.ENDPOINT,
        rundir.BREAKPOINT,
    ):
        (run.task / name).unlink(missing_ok=True)
    return Attempt(len(earlier), run.spec.retries - in_this_round)
