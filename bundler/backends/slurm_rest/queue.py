"""Slurm's queue, through slurmrestd."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundler.backends.batch.slurm import parse as slurm
from bundler.backends.batch.slurm.options import sbatch_options, slurm_script
from bundler.backends.batch.slurm.scheduler import Slurm
from bundler.backends.queue import JobQueue, answered
from bundler.backends.scheduler import (
    Capabilities,
    Limits,
    Plan,
    Report,
    Reports,
    Scheduler,
    SchedulerJobId,
    Task,
)
from bundler.backends.slurm_rest import replies
from bundler.backends.slurm_rest.hosts import RestHost
from bundler.backends.slurm_rest.payloads import NEWEST, Description, Dialect, login_script, payload
from bundler.transport.base import Command, Reply, Upload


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


class RestQueue(JobQueue):
    def __init__(self, host: RestHost, array_size: int | None) -> None:
        self._host, self._api, self._array_size = host, host.api, array_size
        self._replies: dict[str, Reply] = {}

    def submit(self, task: Task, receipt: str) -> str:
        # Writing the receipt may fail and be tried again, which must not submit a second job.
        if receipt not in self._replies:
            self._replies[receipt] = self._api.submit(describe(task))
        reply = self._replies[receipt]
        stored = {"format": 1, "status": reply.status, "output": reply.output}
        self._host.put([Upload.of(receipt, json.dumps(stored).encode())])
        return SlurmRest().submitted(answered(reply))

    def reports(self, ids: Sequence[SchedulerJobId]) -> Reports:
        return self._api.reports(ids)

    def cancel(self, job: SchedulerJobId) -> str | None:
        is_ours = self._api.reports([job])  # Slurm uses its ids again, for others' jobs.
        return self._api.cancel(job.id) if is_ours else None

    def find(self, marker: str) -> str | None:
        try:
            jobs = self._api.jobs("GET", "jobs")
        except BundleError:  # The caller tries again, or reports the job as never queued.
            return None
        ours = (job for job in jobs if (job.get("comment") or "").split()[:1] == [marker])
        return min(map(replies.id_of, ours), key=int, default=None)

    def limits(self) -> Limits:
        """Most versions do not tell, so the profile does."""
        return Limits(self._array_size)
