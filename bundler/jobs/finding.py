"""Finds a job by its id: in this machine's records, or in those that a cluster keeps."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundler.backends.base import Backend
from bundler.backends.registry import backend_named, backend_type
from bundler.jobs import job_records
from bundler.jobs.job_records import Record
from bundler.jobs.site import Site
from bundler.transport.base import Reply, Span


def find_job(job_id: str | None, cluster: str | None = None) -> tuple[Record, int | None]:
    """An id is any unique start of one, and `ID.N` a map's call. None is the project's last."""
    if cluster:
        adopt_jobs(cluster)
    if job_id is None:
        return job_records.last_record(cluster), None
    prefix, dot, call = job_id.partition(".")
    record = job_records.find_record(prefix)
    if dot and not (call.isdecimal() and int(call) in record.indices):
        count = record.work.calls and record.work.calls.count
        has = f"its calls are {record.resources.array or f'0 to {count - 1}'}" if count else None
        raise BundleError(f"job {record.id} has no call {call!r}", has or "it has only one")
    return record, record.indices.index(int(call)) if dot else None


def adopt_jobs(cluster: str) -> list[Record]:
    return jobs_at(Site.named(cluster))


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
                news.append(
                    replace(found, folder=f"{runs}/{found.id}", project=str(site.project.cwd))
                )
    receipts = iter(host.read([Span(r.receipt(each)) for r in news for each in r.submissions]))
    for record in news:
        job_records.save(_with_tickets(record, receipts))
    return [
        record for record in job_records.all_records() if record.address.name == site.cluster.name
    ]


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
