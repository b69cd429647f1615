"""Launches from Python: they count towards a cap, wait for barriers, and may hold many calls."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.formats.journal import Order
from bundler.backends.registry import backend_named
from bundler.config.options import check_count
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, Map, public_job
from bundler.launch.options import Options
from bundler.launch.request import Orders, Prerequisite, Progress, Request
from bundler.launch.steps import launch
from bundler.serialize import Pieces
from bundler.transport.base import Host

CAP_VARIABLE = "BUNDLE_MAX_JOBS"
_CAP = 1000
TOGETHER = "together"  # Among the options of calls that are meant to share a process and a folder.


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
        """Waits here for the earlier jobs that the scheduler cannot wait for."""
        for job in self.before_barrier:
            record = job.record
            refuses = backend_named(record.scheduler, record.address).scheduler.capabilities.refuses
            if record.address.name != cluster or "after" in refuses:
                job.wait(None)
        self.before_barrier = [job for job in self.before_barrier if not job.record.ended]
        return [job for job in self.before_barrier if not job.known().has_ended]


HISTORY = History()


def submit_orders(
    request: Request, options: Options, orders: Sequence[bytes], progress: Progress | None = None
) -> Map[Any]:
    """Submits calls that are all known beforehand, as one job."""
    per_job, throttle = options.get("calls_per_job"), options.get("throttle")
    check_count("calls_per_job", per_job)
    check_count("throttle", throttle)
    if request.site.backend.scheduler.capabilities.shares_nodes:
        request = replace(request, given=replace(request.given, nodes=request.asked.nodes or 1))
    are_apart = (per_job or 1) > 1 and TOGETHER not in options
    calls = rundir.Calls(len(orders), per_job or 1, are_apart=are_apart and len(orders) > 1)
    work = replace(request.work, calls=calls, throttle=throttle)
    request = replace(request, work=work, orders=Orders(orders, not (per_job or work.homes)))
    return cast(Map[Any], HISTORY.launch(request, progress))


def order_of(order: Order, function: Pieces | None, arguments: Pieces) -> bytes:
    function_size, size = (sum(map(len, pieces or ())) for pieces in (function, arguments))
    line = replace(order, function_size=function_size, size=size).line()
    return b"".join([line, *(function or ()), *arguments])
