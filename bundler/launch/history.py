"""What this process has submitted: for the cap on jobs, and for barriers."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field, replace
from typing import Any

from bundle_runner.errors import BundleError
from bundler.backends.registry import backend_named
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, public_job
from bundler.launch.progress import Progress
from bundler.launch.request import Prerequisite, Request
from bundler.launch.steps import launch
from bundler.transport.base import Host

CAP_VARIABLE = "BUNDLE_MAX_JOBS"
_CAP = 1000


@dataclass
class History:
    count: int = 0
    jobs: list[JobHandle] = field(default_factory=list)
    before_barrier: list[JobHandle] = field(default_factory=list)
    logins: set[Host] = field(default_factory=set)  # Kept for the next job.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def launch(self, request: Request, progress: Progress | None = None) -> Job[Any]:
        """As `steps.launch`, for a job that counts towards the cap and waits for the barrier."""
        self._count(request.site.project.variables.get(CAP_VARIABLE, str(_CAP)))
        ahead = self._still_ahead(request.site.cluster.name)
        earlier = (Prerequisite(job.record, None, False) for job in ahead)
        job = launch(replace(request, after=(*request.after, *earlier)), progress or Progress())
        self.jobs.append(JobHandle(job.record))  # A second handle, which keeps no results alive.
        self.logins.add(job.host)
        return public_job(job)

    def raise_barrier(self) -> None:
        with self.lock:
            self.before_barrier, self.jobs = self.before_barrier + self.jobs, []

    def _count(self, cap: str) -> None:
        if not cap.isdecimal():
            raise BundleError(f"{CAP_VARIABLE} is {cap!r}", "give a whole number; 0 is no cap")
        with self.lock:
            if int(cap) and self.count >= int(cap):
                raise BundleError(
                    f"this process has submitted {self.count} jobs, and may be in a runaway loop",
                    f"pack the calls with .map or bundler.batch(), or raise {CAP_VARIABLE}",
                )
            self.count += 1

    def _still_ahead(self, cluster: str) -> list[JobHandle]:
        """Waits here for those that the scheduler cannot wait for."""
        for job in self.before_barrier:
            record = job.record
            refuses = backend_named(record.scheduler, record.address).scheduler.capabilities.refuses
            if record.address.name != cluster or "after" in refuses:
                job.wait(None)
        self.before_barrier = [job for job in self.before_barrier if not job.record.ended]
        return [job for job in self.before_barrier if not job.known().has_ended]


HISTORY = History()
