"""The Slurm allocation that this process is already inside."""

from __future__ import annotations

from dataclasses import replace

from bundle_runner.formats.rundir import LIST_CARDS
from bundler.backends.base import Backend
from bundler.backends.batch.host import HostScheduler
from bundler.backends.batch.slurm.scheduler import Slurm
from bundler.backends.scheduler import Plan, SchedulerJobId, Task
from bundler.backends.script import ELEMENT, RESTARTS
from bundler.transport.base import Command


class AllocationScheduler(HostScheduler):
    capabilities = replace(
        HostScheduler.capabilities,
        title="an allocation that is already granted",
        refuses=HostScheduler.capabilities.refuses - {"nodes"} | {"after", "shell", "dashboard"},
        variables=replace(
            Slurm.capabilities.variables, ticket=None, element=ELEMENT, restarts=RESTARTS
        ),
        tested_against=Slurm.capabilities.tested_against,
        supports=HostScheduler.capabilities.supports - {"tasks"},
        has_runner_queue=False,
        shares_nodes=True,
        header="slurm",
    )

    def plan(self, task: Task) -> Plan:
        nodes = (task.resources.nodes or 1) if task.on_every_node else 1
        launcher = Slurm.capabilities.step_launcher
        return self._plan(task, [word.format(nodes=nodes) for word in launcher])

    def ask_capacity(self) -> None:
        return None

    def cancel(self, ticket: SchedulerJobId) -> Command:
        # A signal makes srun kill its tasks outright, so they first get time to see the mark.
        return self._cancel(ticket, seconds=10)


class AllocationBackend(Backend):
    gpus_script = LIST_CARDS
    scheduler_type = AllocationScheduler
