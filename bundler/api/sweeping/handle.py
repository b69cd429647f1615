"""A sweep that was submitted: its record here, and the state and result of each point."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats import records
from bundle_runner.wrappers import points
from bundler.config.folders import state_folder
from bundler.jobs import job_records
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job
from bundler.jobs.tracking.endings import job_error
from bundler.jobs.tracking.outputs import Output, outputs_in
from bundler.jobs.tracking.status import Status
from bundler.transport.base import Host, Span
from bundler.transport.connect import with_reconnect

FORMAT = 1


@dataclass(frozen=True)
class Member:
    folder: str
    parameters: str  # As JSON.


@dataclass(frozen=True)
class SweepRecord:
    id: str
    name: str
    file: str
    cluster: str
    submitted: float
    members: tuple[Member, ...]
    metric: str | None = None
    mode: str = "min"
    format: int = FORMAT

    def save(self) -> None:
        records.publish(state_folder("sweeps") / f"{self.id}.json", records.encode(self))


def find_sweep(name: str | None, cluster: str | None = None) -> Sweep | None:
    """By its file or its id. With no name, the latest, if no other job has come after it."""
    files = state_folder("sweeps").glob("*.json")
    known = (records.decode(SweepRecord, file.read_bytes(), str(file), FORMAT) for file in files)
    is_file = bool(name) and os.path.isfile(name or "")
    for record in sorted(known, key=lambda record: -record.submitted):
        if cluster not in (None, record.cluster):
            continue
        if name is None:
            is_latest = all(
                job.submitted <= record.submitted for job in job_records.all_records()[:1]
            )
            return Sweep(record) if is_latest else None
        if record.file == os.path.abspath(name) or (
            name and not is_file and record.id.startswith(name) and name.startswith("sweep-")
        ):
            return Sweep(record)
    if is_file:
        hint = f"`bundle sweep {name}` submits it, and skips what another machine has run"
        raise BundleError(f"{name} has not been swept from this machine", hint)
    return None


def latest_jobs(cluster: str, folders: Sequence[str]) -> dict[str, JobHandle]:
    """For each point's folder that any job has been given, that of the last."""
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
        with_reconnect(lambda: poller.look(trackers))  # noqa: B023


class Sweep:
    """`result` gives a row for each point: its name, state and parameters, and what it returned."""

    def __init__(self, record: SweepRecord, host: Host | None = None) -> None:
        self._record, self._given_host = record, host
        self._metrics: dict[str, dict[str, Any]] = {}

    @property
    def id(self) -> str:
        return self._record.id

    @property
    def jobs(self) -> dict[str, Job[Any]]:
        """By the point's name. One whose job's record has been cleaned up is left out."""
        return {Path(folder).name: Job(job) for folder, job in self._jobs.items()}

    def status(self) -> list[dict[str, Any]]:
        """The rows as they are now."""
        look_at(list(self._jobs.values()))
        statuses = {folder: job.known() for folder, job in self._jobs.items()}
        folders = [member.folder for member in self._record.members]
        going = {folder for folder, status in statuses.items() if not status.has_ended}
        due = [folder for folder in folders if folder not in self._metrics and folder not in going]
        spans = [Span(f"{folder}/{points.RESULT}") for folder in due]
        for folder, data in zip(due, with_reconnect(lambda: self._host.read(spans)), strict=True):
            if data:
                self._metrics[folder] = json.loads(data)["metrics"]
        return [self._row(member, statuses.get(member.folder)) for member in self._record.members]

    def result(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """Waits for every point, and gives the rows, the best first by the file's `metric`."""
        *_, rows = self._watch(timeout)
        return self._sorted(rows)

    def cancel(self) -> bool:
        """Ends the points that are still going. Returns False if there were none."""
        wholes = {job.record.id: JobHandle(job.record) for job in self._jobs.values()}
        return any([whole.cancel() for whole in wholes.values()])  # noqa: C419

    def __repr__(self) -> str:
        record = self._record
        return (
            f"<Sweep {self.id}: {len(record.members)} points of {record.name} on {record.cluster}>"
        )

    def _watch(self, timeout: float | None = None) -> Iterator[list[dict[str, Any]]]:
        """The rows whenever they change, until every point has ended."""
        started = changed_at = time.monotonic()
        before = None
        while True:
            if before != (rows := self.status()):
                before, changed_at = rows, time.monotonic()
                yield rows
            if all(Status(row["state"]).has_ended for row in rows):
                return
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"sweep {self.id} is still going")
            time.sleep(min(0.2 + (time.monotonic() - changed_at) / 10, 5, timeout or math.inf))

    def _outputs(self, checkpoints: bool) -> Iterator[Output]:
        """From the points' own folders, which outlast their jobs."""
        for home in (member.folder for member in self._record.members):
            yield from outputs_in(self._host, home, f"{Path(home).name}/", checkpoints)

    def _sorted(self, rows: list[dict[str, Any]], by: str | None = None) -> list[dict[str, Any]]:
        """`by` is a column, with a - before it for the largest first."""
        from bundler.sweeps.tables import in_order

        metric = self._record.metric
        if by and by != metric:
            return in_order(rows, by.removeprefix("-"), "max" if by.startswith("-") else "min")
        is_there = any(metric in row for row in rows)
        if metric and not is_there and not by and any(r["state"] == "succeeded" for r in rows):
            warn(f"no point returned the metric {metric}, so the rows are in the file's order")
        return in_order(rows, metric, self._record.mode) if metric and (is_there or by) else rows

    @property
    def _parameters(self) -> list[str]:
        return list({key: None for m in self._record.members for key in json.loads(m.parameters)})

    @cached_property
    def _jobs(self) -> dict[str, JobHandle]:
        return latest_jobs(self._record.cluster, [member.folder for member in self._record.members])

    @cached_property
    def _host(self) -> Host:
        from bundler.jobs.launch import Destination
        from bundler.jobs.request import host_of

        for job in self._jobs.values():
            return job.host
        return self._given_host or host_of(
            Destination.of({"cluster": self._record.cluster}, "").request
        )

    def _row(self, member: Member, status: Status | None) -> dict[str, Any]:
        metrics, job = self._metrics.get(member.folder), self._jobs.get(member.folder)
        status = Status("succeeded") if metrics is not None else status or Status("lost")
        row = {
            "point": Path(member.folder).name,
            "state": status.state,
            **json.loads(member.parameters),
        }
        taken = {*row, "job", "error"}
        row |= {
            f"result.{key}" if key in taken else key: value
            for key, value in (metrics or {}).items()
        }
        row["job"] = job.id if job else ""
        if job and status.has_ended and status.state != "succeeded":
            row["error"] = (
                job_error(job.id, status).message.removeprefix(f"job {job.id} ").partition("\n")[0]
            )
        return row
