"""A held allocation as a back end: a submission is a file, which the hold's runner watches for."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import records, rundir
from bundle_runner.frozen import frozen
from bundler.backends.base import Backend
from bundler.backends.queue import JobQueue
from bundler.backends.scheduler import Capabilities, Plan, Reports, Scheduler, SchedulerJobId, Task
from bundler.backends.script import ELEMENT, RESTARTS, script_command, self_restarting_script
from bundler.config.resources import Resources
from bundler.transport.base import Command, Host, Span, Upload


@frozen
class HeldAllocation:
    """Where a hold is found, what it has, and what a job's own flags ask of it."""

    folder: str
    ticket: str
    resources: Resources
    claimed: Resources


class HeldBackend(Backend):
    """This back end only submits. Its jobs are followed under the hold's own ticket."""

    def __init__(self, holder: Backend, allocation: HeldAllocation) -> None:
        super().__init__(holder.address)
        self._holder, self._allocation = holder, allocation

    @property
    def scheduler(self) -> Scheduler:
        return _HeldScheduler(self._holder.scheduler.capabilities)

    def check(self) -> None:
        self._holder.check()

    def queue(self, host: Host) -> JobQueue:
        return _HeldQueue(host, self._allocation)


class _HeldScheduler(Scheduler):
    def __init__(self, holder: Capabilities) -> None:
        self.capabilities = replace(
            holder,
            title="a held allocation",
            id_label=None,
            refuses=holder.refuses - {"after"} | {"workers"},
            advisory=frozenset(),
            enforces_time=False,
            variables=replace(holder.variables, ticket=None, element=ELEMENT, restarts=RESTARTS),
            preemption_watch=(),
            after_caveat=None,
        )

    def plan(self, task: Task) -> Plan:
        words = self.capabilities.step_launcher if task.on_every_node else ()
        if task.on_every_node and not words:
            message = "on this scheduler, a job in a hold runs on the first node alone"
            raise BundleError(message, "add --nodes 1, or queue it without --on")
        launcher = [word.format(nodes=task.resources.nodes) for word in words]
        return Plan(self_restarting_script(task, launcher), Command(script_command(task)))


class _HeldQueue(JobQueue):
    submits_through_host = True

    def __init__(self, host: Host, allocation: HeldAllocation) -> None:
        self._host, self._allocation = host, allocation

    def submit(self, task: Task, receipt: str) -> str:
        folder, claimed = self._allocation.folder, self._allocation.claimed
        # A step on several nodes gets all of their GPUs from the scheduler.
        is_step = claimed.gpus and task.on_every_node
        submission = rundir.HoldSubmission(
            *(task.folder, script_command(task), task.tasks, ELEMENT, self._at_once(task)),
            after=task.awaited,
            cpus=claimed.cpus or 0,
            gpus=self._allocation.resources.gpus if is_step else claimed.gpus,
            mem_mib=claimed.mem_mib or 0,
        )
        file = Upload.of(f"{folder}/{rundir.HOLD_QUEUE}/{task.marker}", records.encode(submission))
        with self._host.together():
            self._host.put([file])
            [closed] = self._host.read([Span(f"{folder}/{rundir.CLOSED}", is_awaited=True)])
        if closed is not None:
            message = f"the hold {posixpath.basename(folder)} has just ended"
            raise HostError(message, "take another with `bundle hold`, or leave out --on")
        return self._allocation.ticket

    def reports(self, ids: Sequence[SchedulerJobId]) -> Reports:
        return None

    def cancel(self, job: SchedulerJobId) -> str | None:
        """The job's mark stops it, and the hold stays."""
        return None

    def find(self, marker: str) -> str | None:
        return None

    def _at_once(self, task: Task) -> int:
        """Tasks that take over all of the hold's GPUs or CPUs run in turn."""
        claimed = self._allocation.claimed
        has_share = claimed.gpus or (claimed.cpus and not task.resources.gpus)
        return (task.throttle or task.elements) if has_share else 1
