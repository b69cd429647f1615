"""Slurm, through slurmrestd: the script, and the request that submits it."""

from __future__ import annotations

import json
import shlex
from dataclasses import replace

from bundler.backends.batch.slurm import parse as slurm
from bundler.backends.batch.slurm.options import sbatch_options, slurm_script
from bundler.backends.batch.slurm.scheduler import Slurm
from bundler.backends.scheduler import Capabilities, Plan, Report, Scheduler, Task
from bundler.backends.slurm_rest.payloads import NEWEST, Description, Dialect, login_script, payload
from bundler.transport.base import Command, Reply


class SlurmRest(Scheduler):
    capabilities: Capabilities = replace(
        Slurm.capabilities,
        title="Slurm through slurmrestd",
        refuses=frozenset({"shell", "dashboard"}),  # The API cannot start a step.
        tested_against="The real service: slurmrestd 24.11 (v0.0.42) and 22.05 (v0.0.38); "
        "other versions on a stand-in",
    )

    def __init__(self, version: int | None = None, prepares: bool = True) -> None:
        self._version = version
        self.capabilities = replace(self.capabilities, prepares=prepares)

    def plan(self, task: Task) -> Plan:
        body = payload(describe(task), Dialect(self._version or NEWEST))
        version = f"v0.0.{self._version}" if self._version else "<VERSION>"
        shown = ("POST", f"/slurm/{version}/job/submit", json.dumps(body, ensure_ascii=False))
        return Plan(slurm_script(task, ()), Command(shown))

    def submitted(self, reply: Reply) -> str:
        """A submission's answer is kept in its receipt as `sbatch --parsable` would give it."""
        return Slurm().submitted(reply)

    def state_from_log(self, log: str) -> Report | None:
        return slurm.state_from_log(log)


def describe(task: Task) -> Description:
    start = login_script(shlex.join(["bash", "-l", task.script]))
    return Description(sbatch_options(task), start, task.folder)
