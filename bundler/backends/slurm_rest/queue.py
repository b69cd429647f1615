"""Slurm's queue, through slurmrestd."""

from __future__ import annotations

import json
from collections.abc import Sequence

from bundle_runner.errors import BundleError
from bundler.backends.queue import JobQueue, answered
from bundler.backends.scheduler import Limits, Reports, SchedulerJobId, Task
from bundler.backends.slurm_rest import replies
from bundler.backends.slurm_rest.hosts import RestHost
from bundler.backends.slurm_rest.scheduler import SlurmRest, describe
from bundler.transport.base import Reply, Upload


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
