"""What this node was granted. Left alone, Ray would take the whole machine for its own."""

from __future__ import annotations

import os
from dataclasses import dataclass

from bundle_runner.rundir import RunSpec


@dataclass(frozen=True)
class Allocation:
    rank: int
    cpus: int | None  # None is no limit.
    gpus: int | None
    mem_mib: int | None


def this_allocation(spec: RunSpec) -> Allocation:
    names = spec.variables
    cpus = spec.cpus or _number(names.cpus)
    gpus = _number(names.gpus) or spec.gpus
    if gpus is None and names.gpus:
        gpus = 0
    mem_mib = _number(names.node_mib) or spec.mem_mib
    if not mem_mib and cpus:
        mem_mib = (_number(names.cpu_mib) or 0) * cpus or None
    # On one node a rank could only be inherited, from the job that submitted this one.
    rank = (_number(names.rank) or 0) if spec.nodes > 1 else 0
    return Allocation(rank, cpus, gpus, mem_mib)


def _number(variable: str | None) -> int | None:
    text = os.environ.get(variable, "") if variable else ""
    return int(text) if text.isdigit() else None
