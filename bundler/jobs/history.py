"""What this process has submitted: for the cap on jobs, and for barriers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bundle_runner.errors import BundleError
from bundler.backends.registry import backend_named
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, handle_of
from bundler.jobs.launch import Destination
from bundler.jobs.request import Prerequisite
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

    def submit(self, to: Destination, send: Callable[[Destination], Job[Any]]) -> Job[Any]:
        self._count(to.request.project.variables.get(CAP_VARIABLE, str(_CAP)))
        earlier = [Prerequisite(job.record, None, False) for job in self._still_ahead(to)]
        job = send(to.asking(after=(*to.request.after, *earlier)))
        self.jobs.append(JobHandle(handle_of(job).record))  # Its own, which holds no results.
        self.logins.add(handle_of(job).host)
        return job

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

    def _still_ahead(self, to: Destination) -> list[JobHandle]:
        """Waits here for those that the scheduler cannot wait for."""
        for job in self.before_barrier:
            record = job.record
            refuses = backend_named(record.scheduler, record.address).scheduler.capabilities.refuses
            if record.address.name != to.request.cluster.name or "after" in refuses:
                job.wait(None)
        self.before_barrier = [job for job in self.before_barrier if not job.record.ended]
        return [job for job in self.before_barrier if not job.known().has_ended]


HISTORY = History()
