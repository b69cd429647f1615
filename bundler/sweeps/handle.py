"""A sweep that was submitted, and the state and result of each point."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats import rundir
from bundle_runner.wrappers.points import RESULT_START
from bundler.config.resources import Resources
from bundler.config.units import first_few
from bundler.jobs.finding import FoundSweep, latest_jobs
from bundler.jobs.handle import JobHandle, look_at
from bundler.jobs.metrics import Metrics, Wanted, read_metrics
from bundler.jobs.outputs import moved_into, outputs_of_point
from bundler.jobs.site import Site
from bundler.jobs.status import Status, describe_ending
from bundler.jobs.sweep_records import PointRecord
from bundler.jobs.watching import raise_if_never_starts
from bundler.sweeps.tables import Row, Table, with_results
from bundler.transfer.fetch import Output
from bundler.transport.base import Host, Span, until
from bundler.transport.connect import with_reconnect

if TYPE_CHECKING:
    from bundler.launch.request import Progress

_METRICS_SECONDS = 15  # The shortest pause between two readings of the running points' files.


class SweepHandle:
    """A submitted sweep, as our own code follows it. `bundler.Sweep` wraps one."""

    def __init__(self, found: FoundSweep, host: Host | None = None) -> None:
        self.found, self.record, self.members = found, found.record, found.members
        self.patterns: Sequence[str] = ()  # They replace those of the file's `metrics`.
        self._given_host = host
        self._returned: dict[str, dict[str, Any]] = {}
        self._written: dict[str, Metrics] = {}
        self._settled: set[str] = set()  # The points whose files were read after they had ended.
        self._next_reading = 0.0

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def name(self) -> str:
        return self.found.point.name if self.found.point else self.record.name

    def look(self, reads_running: bool = True) -> list[Row]:
        """The rows as they are now."""
        statuses = self._statuses()
        ended = [member for member in self.members if statuses[member.folder].has_ended]
        due = [member for member in ended if member.folder not in self._settled]
        started = time.monotonic()
        if is_time := reads_running and started >= self._next_reading:
            due += (member for member in self.members if statuses[member.folder].state == "running")
        self._written |= self._read(due, statuses, with_curves=False)
        self._settled.update(member.folder for member in ended)
        if is_time:
            self._next_reading = started + max(_METRICS_SECONDS, 20 * (time.monotonic() - started))
        return [self._row(member, statuses[member.folder]) for member in self.members]

    def table(self, with_curves: bool = False) -> Table:
        """Also warns of each file of metrics that cannot be read."""
        rows, record = self.look(), self.record
        curves = {}
        if with_curves:
            found = self._read(self.members, self._statuses(), with_curves=True)
            own = (found.get(member.folder, Metrics()).curves for member in self.members)
            curves = dict(zip(map(Table.key, rows), own, strict=True))
        by_problem: dict[str, list[str]] = {}
        for member in self.members:
            for problem in self._written.get(member.folder, Metrics()).problems:
                by_problem.setdefault(problem, []).append(member.name)
        for problem, names in by_problem.items():
            Metrics(problems=(problem,)).warn_of_problems(first_few(names, 1))
        parameters = list({key: None for member in self.members for key in member.columns})
        parameters += ["resumed"] * any(member.resumed for member in self.members)
        table = Table(self.name, rows, parameters, curves, record.metric, record.mode)
        has_results = any(row["state"] == "succeeded" for row in rows)
        if record.metric and has_results and record.metric not in table.metrics:
            warn(f"no point has the metric {record.metric}, so the rows are in the file's order")
        return table

    def has_ended(self) -> bool:
        look_at(list(self.jobs.values()))
        return all(job.known().has_ended for job in self.jobs.values())

    def cancel(self) -> bool:
        """Ends the points that are still going. Returns False if there were none."""
        wholes = {job.record.id: JobHandle(job.record) for job in self.jobs.values()}
        cancelled = [whole.cancel() for whole in wholes.values()]
        return any(cancelled)

    def retry(self, resources: Resources, progress: Progress) -> SweepHandle:
        """Queues the points that have ended with no success, with the code that they had."""
        from bundler.sweeps.retrying import retry_points

        statuses, by_job = self._statuses(), dict[str, list[JobHandle]]()
        for folder, job in self.jobs.items():
            if statuses[folder].has_ended and statuses[folder].state != "succeeded":
                by_job.setdefault(job.record.id, []).append(job)
        if not by_job:
            hint = f"`bundle ship --resume {self.name}` goes on from where its points are"
            raise BundleError(f"{self.name} has no failed point whose job is still known", hint)
        for points in by_job.values():
            retry_points(points, resources, progress, self.name)
        return SweepHandle(self.found, self.host)

    def watch(
        self, timeout: float | None = None, reads_running: bool = False
    ) -> Iterator[list[Row]]:
        """The rows whenever they change, until every point has ended."""
        started = changed_at = time.monotonic()
        before, deadline = None, started + (math.inf if timeout is None else timeout)
        while True:
            with until(deadline):
                rows = self.look(reads_running)
            if repr(before) != repr(rows):  # NaN differs from itself.
                before, changed_at = rows, time.monotonic()
                yield rows
            if all(Status(row["state"]).has_ended for row in rows):
                return
            trackers = {job.tracker: job.poller for job in self.jobs.values()}
            raise_if_never_starts(trackers)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"sweep {self.id} is still going")
            least = max(each.least_pause(time.monotonic() - started) for each in trackers.values())
            pause = max(min(0.2 + (time.monotonic() - changed_at) / 10, 5), least)
            time.sleep(min(pause, max(deadline - time.monotonic(), 0)))

    def outputs(self, checkpoints: bool) -> Iterator[Output]:
        """From the points' own folders, which outlast their jobs."""
        for member in self.members:
            found = outputs_of_point(self.host, member.folder, checkpoints)
            yield from (moved_into(member.name, output) for output in found)

    @cached_property
    def jobs(self) -> dict[str, JobHandle]:
        """By the point's folder."""
        return latest_jobs(self.record.cluster, [member.folder for member in self.members])

    @cached_property
    def host(self) -> Host:
        if self.jobs:
            return next(iter(self.jobs.values())).host
        return self._given_host or Site.named(self.record.cluster).host

    def _statuses(self) -> dict[str, Status]:
        """A point that has its result has succeeded, whatever has become of its job."""
        look_at(list(self.jobs.values()))
        statuses = {member.folder: Status("lost") for member in self.members}
        statuses |= {folder: job.known() for folder, job in self.jobs.items()}
        due = [f for f, status in statuses.items() if status.has_ended and f not in self._returned]
        spans = [Span(f"{folder}/{rundir.POINT_RESULT}", is_awaited=True) for folder in due]
        for folder, data in zip(due, with_reconnect(lambda: self.host.read(spans)), strict=True):
            if data and data.startswith(RESULT_START):
                self._returned[folder] = json.loads(data)["metrics"]
        return statuses | dict.fromkeys(self._returned, Status("succeeded"))

    def _read(
        self, members: Sequence[PointRecord], statuses: dict[str, Status], with_curves: bool
    ) -> dict[str, Metrics]:
        wanted = {
            member.folder: Wanted(patterns, statuses[member.folder].state == "succeeded")
            for member in members
            if (patterns := self.patterns or member.metrics)
        }
        return read_metrics(self.host, wanted, with_curves)

    def _row(self, member: PointRecord, status: Status) -> Row:
        job = self.jobs.get(member.folder)
        row = {"point": member.name, "state": status.state, **member.columns}
        if member.resumed:
            row["resumed"] = member.resumed
        if member.stale:
            row["stale"] = member.stale
        written = self._written.get(member.folder, Metrics()).values
        row = with_results(row, written | self._returned.get(member.folder, {}))
        row["job"] = job.id if job else ""
        if job and status.has_ended and status.state != "succeeded":
            row["error"] = describe_ending(status).partition("\n")[0]
        return row
