"""A sweep that was submitted: its record here, and the state and result of each point."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats import records
from bundle_runner.frozen import frozen
from bundle_runner.wrappers import points
from bundler.config.files import state_folder
from bundler.config.project import root_around
from bundler.jobs import job_records
from bundler.jobs.handle import JobHandle
from bundler.jobs.outputs import moved_into, outputs_in
from bundler.jobs.site import Site
from bundler.jobs.status import Status, describe_ending
from bundler.jobs.watching import raise_if_never_starts
from bundler.sweeps.tables import Row, in_order, sorted_by
from bundler.transfer.fetch import Output
from bundler.transport.base import Host, Span, until
from bundler.transport.connect import with_reconnect

FORMAT = 1


@frozen
class PointRecord:
    folder: str
    parameters: str  # As JSON.
    stale: str = ""  # What has changed since it was run, if the user has kept it all the same.


@frozen
class SweepRecord:
    """What this machine stores about a sweep that it submitted."""

    id: str
    name: str
    file: str
    cluster: str
    submitted: float
    members: tuple[PointRecord, ...]
    metric: str | None = None
    mode: str = "min"
    format: int = FORMAT

    def save(self) -> None:
        records.publish(state_folder("sweeps") / f"{self.id}.json", records.encode(self))


def find_sweep(name: str | None, cluster: str | None = None) -> SweepHandle | None:
    """By its file or its id. With no name, the project's last, if no job has come after it."""
    known = filter(None, map(_load_or_warn, state_folder("sweeps").glob("*.json")))
    is_file = name is not None and os.path.isfile(name)
    for record in sorted(known, key=lambda record: -record.submitted):
        if cluster not in (None, record.cluster):
            continue
        if name is None:
            root = root_around(Path.cwd())
            if not job_records.is_of_project(os.path.dirname(record.file), root):
                continue
            later = (job for job in job_records.summaries() if job.submitted > record.submitted)
            is_latest = not any(job_records.is_of_project(job.project, root) for job in later)
            return SweepHandle(record) if is_latest else None
        is_its_id = not is_file and name.startswith("sweep-") and record.id.startswith(name)
        if is_its_id or record.file == os.path.abspath(name):
            return SweepHandle(record)
    if is_file:
        hint = f"`bundle sweep {name}` submits it, and skips what another machine has run"
        raise BundleError(f"{name} has not been swept from this machine", hint)
    return None


def _load_or_warn(file: Path) -> SweepRecord | None:
    try:
        return records.decode(SweepRecord, file.read_bytes(), str(file), FORMAT)
    except BundleError as error:
        warn(f"{file.stem} is left out: {error.message}; sweeping its file again finds it")
        return None


def latest_jobs(cluster: str, folders: Sequence[str]) -> dict[str, JobHandle]:
    """The latest call that was submitted for each of these points' folders, if there is one."""
    wanted = set(folders)
    jobs: dict[str, JobHandle] = {}
    for record in reversed(job_records.all_records()):
        if record.address.name == cluster and wanted.intersection(record.work.homes):
            whole = JobHandle(record)
            homes = enumerate(record.work.homes)
            jobs |= {home: whole.part(call) for call, home in homes if home in wanted}
    return jobs


def look_at(jobs: Sequence[JobHandle]) -> None:
    for poller in {job.poller for job in jobs}:
        trackers = list({job.tracker: None for job in jobs if job.poller is poller})
        with_reconnect(partial(poller.look, trackers))


class SweepHandle:
    """A submitted sweep, as our own code follows it. `bundler.Sweep` wraps one."""

    def __init__(self, record: SweepRecord, host: Host | None = None) -> None:
        self.record, self._given_host = record, host
        self._metrics: dict[str, dict[str, Any]] = {}

    @property
    def id(self) -> str:
        return self.record.id

    def look(self) -> list[Row]:
        """The rows as they are now."""
        look_at(list(self.jobs.values()))
        statuses = {folder: job.known() for folder, job in self.jobs.items()}
        folders = [member.folder for member in self.record.members]
        going = {folder for folder, status in statuses.items() if not status.has_ended}
        due = [folder for folder in folders if folder not in self._metrics and folder not in going]
        spans = [Span(f"{folder}/{points.RESULT}", is_awaited=True) for folder in due]
        for folder, data in zip(due, with_reconnect(lambda: self.host.read(spans)), strict=True):
            if data:
                self._metrics[folder] = json.loads(data)["metrics"]
        return [self._row(member, statuses.get(member.folder)) for member in self.record.members]

    def cancel(self) -> bool:
        """Ends the points that are still going. Returns False if there were none."""
        wholes = {job.record.id: JobHandle(job.record) for job in self.jobs.values()}
        cancelled = [whole.cancel() for whole in wholes.values()]
        return any(cancelled)

    def watch(self, timeout: float | None = None) -> Iterator[list[Row]]:
        """The rows whenever they change, until every point has ended."""
        started = changed_at = time.monotonic()
        before, deadline = None, started + (math.inf if timeout is None else timeout)
        while True:
            with until(deadline):
                rows = self.look()
            if before != rows:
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
        for home in (member.folder for member in self.record.members):
            found = outputs_in(self.host, home, checkpoints)
            yield from (moved_into(Path(home).name, output) for output in found)

    def sort(self, rows: list[Row], by: str | None = None) -> list[Row]:
        """`by` is a column, with a - before it for the largest first."""
        metric = self.record.metric
        if by and by != metric:
            return sorted_by(rows, by)
        is_there = any(metric in row for row in rows)
        if metric and not is_there and not by and any(r["state"] == "succeeded" for r in rows):
            warn(f"no point returned the metric {metric}, so the rows are in the file's order")
        return in_order(rows, metric, self.record.mode) if metric and (is_there or by) else rows

    @property
    def parameters(self) -> list[str]:
        return list({key: None for m in self.record.members for key in json.loads(m.parameters)})

    @cached_property
    def jobs(self) -> dict[str, JobHandle]:
        """By the point's folder."""
        return latest_jobs(self.record.cluster, [member.folder for member in self.record.members])

    @cached_property
    def host(self) -> Host:
        if self.jobs:
            return next(iter(self.jobs.values())).host
        return self._given_host or Site.named(self.record.cluster).host

    def _row(self, member: PointRecord, status: Status | None) -> Row:
        metrics, job = self._metrics.get(member.folder), self.jobs.get(member.folder)
        status = Status("succeeded") if metrics is not None else status or Status("lost")
        row = {
            "point": Path(member.folder).name,
            "state": status.state,
            **json.loads(member.parameters),
        }
        if member.stale:
            row["stale"] = member.stale
        taken = {*row, "job", "error"}
        row |= {
            f"result.{key}" if key in taken else key: value
            for key, value in (metrics or {}).items()
        }
        row["job"] = job.id if job else ""
        if job and status.has_ended and status.state != "succeeded":
            row["error"] = describe_ending(status).partition("\n")[0]
        return row
