"""The task and the resources that this node was given. Ray is limited to these."""

from __future__ import annotations

import os
import re

from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Array, RunSpec
from bundle_runner.frozen import frozen
from bundle_runner.run import Run


@frozen
class Allocation:
    """This node's task, rank and resources, as the scheduler's variables give them."""

    task: int
    rank: int  # Among the task's nodes, of which the first makes the call.
    cpus: int | None  # None is no limit.
    gpus: int | None
    mem_mib: int | None
    ticket: str | None
    restarts: int | None  # None where the scheduler does not count them.


def this_allocation(spec: RunSpec, array: Array) -> Allocation:
    names, shape = spec.variables, spec.ray_shape
    # Where there is one node or one element, a number could only be inherited from another job.
    member = array.members[(_number(names.element) or 0) if array.members[1:] else 0]
    rank = (_number(names.rank) or 0) if spec.nodes > 1 else 0
    task, rank = (0, member) if array.of_ray_workers else (member, rank)
    # A job of its own may be granted more than it asked for. A step shares what its job has.
    cpus = (_number(names.cpus) if names.ticket else None) or spec.cpus or _number(names.cpus)
    gpus = _number(names.gpus) or spec.gpus
    if gpus is None and names.gpus:
        gpus = 0
    mem_mib = _number(names.node_mib) or spec.mem_mib or _granted_mib(names.granted)
    if not mem_mib and cpus:
        mem_mib = (_number(names.cpu_mib) or 0) * cpus or None
    if rank == 0:
        cpus = cpus if shape.head_cpus is None else shape.head_cpus
        gpus = gpus if shape.head_gpus is None else shape.head_gpus
        mem_mib = shape.head_mem_mib or mem_mib
    restarts = (_number(names.restarts) or 0) if names.restarts else None
    ticket = os.environ.get(names.ticket) if names.ticket else None
    return Allocation(task, rank, cpus, gpus, mem_mib, ticket, restarts)


def _granted_mib(variable: str | None) -> int | None:
    text = os.environ.get(variable or "", "")
    memory, nodes = re.search(r"\bmem=([\d.]+)([MGT])", text), re.search(r"\bnode=(\d+)", text)
    if not memory or not nodes:
        return None
    return int(float(memory[1]) * 1024 ** "MGT".index(memory[2])) // int(nodes[1])


def _number(variable: str | None) -> int | None:
    text = os.environ.get(variable, "") if variable else ""
    return int(text) if text.isdigit() else None


@frozen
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
    for file in run.task.glob(f"{rundir.USAGE}*") if earlier else ():
        file.unlink(missing_ok=True)
    return Attempt(len(earlier), run.spec.retries - in_this_round)
