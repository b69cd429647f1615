"""The variables from which launchers and thread pools learn the shape of a job."""

from __future__ import annotations

import os

from bundle_runner.formats.rundir import RunSpec
from bundle_runner.supervision.node import Node

_LIGHTNING = ("lightning", "pytorch-lightning", "lightning-fabric")
_START_RANKS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate")
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# torchrun reads each of its flags from such a variable too.
_TORCHRUN_DEFAULTS = {
    "PET_NNODES": "WORLD_SIZE",
    "PET_NODE_RANK": "NODE_RANK",
    "PET_MASTER_ADDR": "MASTER_ADDR",
    "PET_MASTER_PORT": "MASTER_PORT",
}


def ranks_per_node(spec: RunSpec) -> int:
    return (spec.gpus or 1) if spec.per == "gpu" else spec.ranks_per_node


def rank_variables(spec: RunSpec, rank: int) -> dict[str, str]:
    """Those that torch.distributed reads, and the scheduler's own to match."""
    count = ranks_per_node(spec)
    place, local = divmod(rank, count)
    numbers = {"RANK": rank, "LOCAL_RANK": local, "NODE_RANK": place, "GROUP_RANK": place}
    numbers |= {"WORLD_SIZE": spec.nodes * count, "LOCAL_WORLD_SIZE": count}
    numbers |= {"GROUP_WORLD_SIZE": spec.nodes}
    templates = {name: f"{{{name}}}" for name in numbers} | spec.variables.of_ranks
    return {name: template.format(**numbers) for name, template in templates.items()}


def call_variables(node: Node) -> dict[str, str]:
    """For the process that makes the call. Ray's daemons size their workers themselves."""
    run, variables = node.run, dict(node.environment)
    spec, words = run.spec, " ".join(run.spec.command).split()
    if (threads := _threads(node, words)) and not variables.keys() & set(_THREAD_COUNTS):
        # The BLAS libraries go by this one too, and so follow a script that sets it again.
        variables["OMP_NUM_THREADS"] = str(threads)
    if spec.per == "node" and "--standalone" not in words:
        variables = {k: variables[v] for k, v in _TORCHRUN_DEFAULTS.items()} | variables
    # Lightning starts no ranks of its own if it sees this, but only then handles SIGUSR1.
    needs_handler = spec.signal and (spec.gpus or 0) < 2
    is_alone = not spec.per and spec.ranks_per_node == 1 and not (run.script and run.script.header)
    if is_alone and run.has_pin(*_LIGHTNING) and not needs_handler:
        variables.pop("SLURM_NTASKS", None)
    return variables


def _threads(node: Node, words: list[str]) -> int | None:
    cpus, ranks = node.allocation.cpus, ranks_per_node(node.run.spec)
    if not cpus or any(os.path.basename(word) in _START_RANKS for word in words):
        return None  # Those give each of their ranks one thread.
    if ranks > 1 and node.run.script and not node.run.spec.per:
        return None  # Only the script knows whether it starts its tasks, or one program for all.
    # joblib divides the CPUs among its workers only while the variable is unset.
    is_confined = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) <= cpus
    if is_confined and ranks == 1 and node.run.has_pin("joblib"):
        return None
    return max(cpus // ranks, 1)
