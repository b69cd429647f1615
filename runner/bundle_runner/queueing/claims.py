"""Shares out a host with no scheduler, first come, first served. This module does no I/O."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal

from bundle_runner.frozen import frozen


@frozen
class Claim:
    """The resources that one job holds or waits for."""

    job: str
    pid: int
    since: float
    cpus: int
    gpus: int
    mem_mib: int
    state: Literal["held", "waiting", "running"]  # held: until the jobs before it have ended.
    gpu_ids: tuple[int, ...] = ()
    format: int = 1


def ahead_of(mine: Claim, others: Sequence[Claim]) -> list[Claim]:
    waiting = (claim for claim in others if claim.state == "waiting")
    return [claim for claim in waiting if (claim.since, claim.job) < (mine.since, mine.job)]


def grant(
    mine: Claim, others: Sequence[Claim], cpus: int, mem_mib: int, idle_gpus: Collection[int]
) -> tuple[int, ...] | None:
    """The GPUs to start with, or None to wait.

    What earlier jobs wait for is set aside, so a later one may pass them only by taking nothing
    that they need, and a large job is never starved.
    """
    running, ahead = [claim for claim in others if claim.state == "running"], ahead_of(mine, others)
    free_gpus = sorted(set(idle_gpus).difference(*(claim.gpu_ids for claim in running)))
    amounts = [
        (mine.cpus, cpus - sum(max(claim.cpus, 0) for claim in running + ahead)),
        (mine.mem_mib, mem_mib - sum(max(claim.mem_mib, 0) for claim in running + ahead)),
        (mine.gpus, len(free_gpus) - sum(max(claim.gpus, 0) for claim in ahead)),
    ]
    fits = all(wanted <= left for wanted, left in amounts if wanted)
    return tuple(free_gpus[: mine.gpus]) if fits else None
