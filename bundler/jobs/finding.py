"""Finds a job, a sweep or a point by its id or name: here, or in the records on a cluster."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import is_inside
from bundler.backends.base import Backend
from bundler.backends.registry import backend_named, backend_type
from bundler.config.project import Project, root_around
from bundler.jobs import job_records
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record, UnknownJob, is_of_project
from bundler.jobs.site import Site
from bundler.jobs.sweep_records import (
    PointRecord,
    SweepRecord,
    adopt_sweeps,
    all_sweeps,
    latest_calls,
)
from bundler.transport.base import Reply, Span


class FoundSweep(NamedTuple):
    """A whole sweep, or a point of it whose job has been removed."""

    record: SweepRecord
    point: PointRecord | None = None

    @property
    def members(self) -> tuple[PointRecord, ...]:
        return (self.point,) if self.point else self.record.members


def find(name: str | None, cluster: str | None = None) -> JobHandle | FoundSweep:
    """As `find_known`, also among what other machines have submitted to `cluster`."""
    site = adopted(cluster) if cluster else None
    found = find_known(name, site.cluster.name if site else None)
    if site and isinstance(found, JobHandle):
        found.follow()  # It takes over the site's login.
    return found


def find_known(name: str | None, cluster: str | None) -> JobHandle | FoundSweep:
    """None is the project's last job or sweep. A name is the latest of that name in the project."""
    sweeps = [each for each in all_sweeps() if cluster in (None, each.cluster)]
    return _last(sweeps, cluster) if name is None else _named(name, sweeps, cluster)


def find_here_or_at(name: str, cluster: str | None) -> JobHandle | FoundSweep:
    """For a ship, whose cluster is looked at only if this machine does not know the name."""
    try:
        return find(name)
    except UnknownJob:
        if not cluster:
            raise
    return find(name, cluster)


def find_job(name: str | None, cluster: str | None = None) -> JobHandle:
    """As `find`, for what only one job or one point can do."""
    found = find(name, cluster)
    if name is None and isinstance(found, FoundSweep):
        return JobHandle(job_records.last_record(found.record.cluster if cluster else None))
    return one_job(found)


def one_job(found: JobHandle | FoundSweep) -> JobHandle:
    if isinstance(found, JobHandle):
        return found
    first, *others = found.members
    if others:
        hint = f"name one of its points, as {first.name}"
        raise BundleError(f"{found.record.name} is a sweep of {len(others) + 1:,} points", hint)
    if job := latest_jobs(found.record.cluster, [first.folder]).get(first.folder):
        return job
    hint = "`bundle result`, `logs` and `pull` still have what it left"
    raise BundleError(f"the job of the point {first.name} has been removed", hint)


def latest_jobs(cluster: str, folders: Sequence[str]) -> dict[str, JobHandle]:
    """The latest call that was submitted for each of these points' folders, if there is one."""
    calls = latest_calls(cluster, folders)
    wholes = {record.id: JobHandle(record) for record, _ in calls.values()}
    return {home: wholes[record.id].part(call) for home, (record, call) in calls.items()}


def sweep_of(job: JobHandle) -> FoundSweep | None:
    """The sweep that has this call as one of its points now."""
    if job.call is None or not job.record.work.homes:
        return None
    home = job.record.work.homes[job.call]
    sweeps = (each for each in all_sweeps() if each.cluster == job.record.address.name)
    points = (FoundSweep(each, p) for each in sweeps for p in each.members if p.folder == home)
    return next(points, None)


def _last(sweeps: list[SweepRecord], cluster: str | None) -> JobHandle | FoundSweep:
    root = root_around(Path.cwd())
    if sweep := next((s for s in sweeps if is_of_project(os.path.dirname(s.file), root)), None):
        later = (job for job in job_records.summaries() if job.submitted > sweep.submitted)
        if not any(is_of_project(job.project, root) for job in later):
            return FoundSweep(sweep)
    return JobHandle(job_records.last_record(cluster))


def _named(name: str, sweeps: list[SweepRecord], cluster: str | None) -> JobHandle | FoundSweep:
    """A whole id comes first, then a sweep's file, then a name, and last the start of an id."""
    job_id, dot, call = name.partition(".")
    if job_id.isalnum() and not os.path.isfile(name) and (record := job_records.recorded(job_id)):
        return _call_of(record, call if dot else None)
    if sweep := next((s for s in sweeps if s.file == os.path.abspath(name) or s.id == name), None):
        return FoundSweep(sweep)
    root = root_around(Path.cwd())
    own_sweeps = [each for each in sweeps if is_of_project(os.path.dirname(each.file), root)]
    job, found = job_records.named_here(name, cluster), next(_in_sweeps(name, own_sweeps), None)
    if found and not (job and job.submitted > found.record.submitted):
        folders = [found.point.folder] if found.point else []
        return next(iter(latest_jobs(found.record.cluster, folders).values()), found)
    if job:
        return JobHandle(job_records.find_record(job.id))
    head, _, index = name.rpartition(".")
    if index.isdecimal() and (job := job_records.named_here(head, cluster)):
        whole = job_records.find_record(job.id)
        if whole.work.calls:
            return _call_of(whole, index)
    if matches := [s for s in sweeps if name.startswith("sweep-") and s.id.startswith(name)]:
        if matches[1:]:
            raise BundleError(f"{name!r} is the start of several sweeps", "give more of the id")
        return FoundSweep(matches[0])
    if os.path.isfile(name):
        hint = f"`bundle sweep {name}` submits it, and --cluster NAME finds another machine's"
        raise UnknownJob(f"{name} has not been swept from this machine", hint)
    try:
        return _call_of(job_records.find_record(job_id), call if dot else None)
    except UnknownJob as error:
        raise UnknownJob(
            f"there is no job {name!r}", _hint(name, own_sweeps) or error.hint
        ) from None


def _hint(name: str, own_sweeps: list[SweepRecord]) -> str:
    root, jobs = root_around(Path.cwd()), [each for each in job_records.summaries() if each.name]
    if other := next((each for each in jobs if each.name == name), None):
        return f"job {other.id} has that name, on {other.cluster} and from {other.project}"
    names = [each.name or "" for each in jobs[:200] if is_of_project(each.project, root)]
    names += (each.name for sweep in own_sweeps[:5] for each in sweep.members[:200])
    names += (sweep.name for sweep in own_sweeps)
    return suggest(name, names, "")


def _in_sweeps(name: str, sweeps: list[SweepRecord]) -> Iterator[FoundSweep]:
    """`SWEEP/POINT` tells apart the points of several sweeps that have one name."""
    owner, _, point_name = name.rpartition("/")
    for sweep in sweeps:
        if name == sweep.name:
            yield FoundSweep(sweep)
        if owner in ("", sweep.name, sweep.id) or os.path.abspath(owner) == sweep.file:
            yield from (
                FoundSweep(sweep, each) for each in sweep.members if each.name == point_name
            )


def _call_of(record: Record, call: str | None) -> JobHandle:
    if call is not None and not (call.isdecimal() and int(call) in record.indices):
        count = record.work.calls and record.work.calls.count
        has = f"its calls are {record.resources.array or f'0 to {count - 1}'}" if count else None
        raise BundleError(f"job {record.id} has no call {call!r}", has or "it has only one")
    return JobHandle(record, None if call is None else record.indices.index(int(call)))


def adopted(cluster: str) -> Site:
    """Records here the cluster's jobs and sweeps, whichever machine has submitted them."""
    site = Site.named(cluster)
    jobs_at(site)
    adopt_sweeps(site)
    return site


def jobs_at(site: Site) -> list[Record]:
    """All of the cluster's jobs, with those that this machine had no record of, or an older one."""
    host, runs = site.host, site.find_places().runs
    paths = [f"{runs}/{file.path}" for file in host.matching(runs, f"*/{rundir.RECORD}")]
    news = []
    for path, data in zip(paths, host.read(list(map(Span, paths))), strict=True):
        with suppress(BundleError):  # It may be damaged, or of a newer format.
            found = job_records.parse_record(data or b"", path)
            is_sound = found.id.isalnum() and path == f"{runs}/{found.id}/{rundir.RECORD}"
            known = job_records.recorded(found.id) if is_sound else None
            is_new = known is None or known.round < found.round
            if is_sound and is_new and _can_be_followed(found, site):
                found = replace(found, address=site.address, host_python=site.cluster.python)
                project = _folder_here(known or found, site.project)
                news.append(replace(found, folder=f"{runs}/{found.id}", project=project))
            elif known and (project := _folder_here(known, site.project)) != known.project:
                job_records.save(replace(known, project=project))  # Another project has found it.
    receipts = iter(host.read([Span(r.receipt(each)) for r in news for each in r.submissions]))
    for record in news:
        job_records.save(_with_tickets(record, receipts))
    return [
        record for record in job_records.all_records() if record.address.name == site.cluster.name
    ]


def _folder_here(record: Record, project: Project) -> str:
    """Where the job would have been shipped from on this machine, if it is this project's."""
    if os.path.isdir(record.project):
        return record.project
    name, subfolder = record.project_name, record.subfolder
    if not name:  # An earlier release kept only the folder.
        top = os.path.normpath(os.path.join(record.project, *[".."] * len(Path(record.cwd).parts)))
        name, subfolder = project.name if Path(top).name == project.root.name else "", record.cwd
    is_own = name == project.name and (subfolder == "." or is_inside(subfolder))
    return str(project.root / subfolder) if is_own else record.project


def _can_be_followed(record: Record, site: Site) -> bool:
    """Two profiles may share a folder, while one needs a connection of its own to its service."""
    is_behind_a_shell = backend_type(record.scheduler).connect is Backend.connect
    return is_behind_a_shell or record.scheduler == site.address.scheduler


def _with_tickets(record: Record, receipts: Iterator[bytes | None]) -> Record:
    """The host's copy of a record is from before the scheduler answered."""
    submissions = []
    for each, receipt in zip(record.submissions, receipts, strict=False):
        with suppress(BundleError, ValueError, KeyError):
            answer = json.loads(receipt or b"")
            scheduler = backend_named(record.scheduler, record.address).scheduler
            each = replace(
                each, ticket=scheduler.submitted(Reply(answer["status"], answer["output"]))
            )
        submissions.append(each)
    submitter = None if all(each.ticket for each in submissions) else record.submitter
    return replace(record, submissions=tuple(submissions), submitter=submitter)
