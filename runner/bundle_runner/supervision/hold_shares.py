"""Hands out a hold's CPUs, memory and GPUs to the tasks that ask for some."""

from __future__ import annotations

import os
import time
from dataclasses import replace

from bundle_runner.formats.rundir import HoldSubmission, RunSpec
from bundle_runner.queueing.claims import Claim, grant
from bundle_runner.supervision.allocation import Allocation
from bundle_runner.system import hardware

# Slurm may set all of these, and only the first that is set is narrowed. AMD's libraries number the
# GPUs anew after ROCR_VISIBLE_DEVICES, so narrowing two of them would hide the task's GPU.
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


class Shares:
    def __init__(self, spec: RunSpec, allocation: Allocation) -> None:
        self._cpus = allocation.cpus or hardware.cpu_count()
        self._mem_mib = allocation.mem_mib or hardware.memory_mib()
        self._count_variable = spec.variables.gpus
        self._gpu_variable = next(filter(os.environ.get, _GPU_VARIABLES), _GPU_VARIABLES[0])
        visible = list(filter(None, os.environ.get(self._gpu_variable, "").split(",")))
        self._gpus = visible or list(map(str, range(allocation.gpus or 0)))
        self._claims: dict[str, Claim] = {}

    def claim(self, name: str, asked: HoldSubmission) -> dict[str, str] | None:
        """The variables that keep the task to its share. Returns None while it must wait."""
        cpus, mem_mib = min(asked.cpus, self._cpus), min(asked.mem_mib, self._mem_mib)
        gpus = min(asked.gpus or 0, len(self._gpus))
        new = Claim(name, 0, time.monotonic(), cpus, gpus, mem_mib, "waiting")
        mine = self._claims.setdefault(name, new)
        others = [claim for claim in self._claims.values() if claim is not mine]
        places = grant(mine, others, self._cpus, self._mem_mib, range(len(self._gpus)))
        if places is None:
            return None
        self._claims[name] = replace(mine, state="running", gpu_ids=places)
        if asked.gpus is None:
            return {}
        count = {self._count_variable: str(gpus)} if self._count_variable else {}
        return {self._gpu_variable: ",".join(self._gpus[place] for place in places), **count}

    def release(self, name: str) -> None:
        self._claims.pop(name, None)
