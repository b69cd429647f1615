"""A job's state as text and as JSON."""

from __future__ import annotations

import time

from bundler.cli import console
from bundler.config.units import printable
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record, origin_of
from bundler.jobs.outputs import MOST_LISTED
from bundler.jobs.status import Status, job_error


def describe_phases(status: Status) -> str:
    phases = [phase for phase in ("setup", "ray", "call") if phase in status.seconds]
    return ", ".join(f"{phase} {status.seconds[phase]:.1f} s" for phase in phases)


def describe_failed_calls(job: JobHandle) -> list[str]:
    calls = job.record.work.calls
    if job.call is not None or not calls:
        return []
    statuses = ((call, job.tracker.call_status(call)) for call in range(calls.count or 0))
    failed = [(call, s) for call, s in statuses if s.has_ended and s.state != "succeeded"]
    errors = (job_error(job.record.name_of(call), status) for call, status in failed[:MOST_LISTED])
    lines = [printable(error.message.partition("\n")[0]) for error in errors]
    if len(failed) > MOST_LISTED:
        lines.append(f"and {len(failed) - MOST_LISTED:,} more")
    return lines


def report_job(
    job: JobHandle, status: Status, as_json: bool, text: str | None, **more_fields: object
) -> None:
    if as_json:
        console.answer_json(job_document(job, status) | more_fields)
    elif text is not None:
        console.answer(text)


def job_document(job: JobHandle, status: Status) -> dict[str, object]:
    document = job_fields(job.record, status) | {"job": job.id, "entry": job.entry}
    if status.state == "succeeded":
        document["result"] = job.view().value_or_text
    elif status.has_ended:
        error, failure = console.error_fields(job_error(job.id, status)), status.failure
        if failure and failure.kind == "exception":
            error |= {
                "type": failure.type,
                "message": failure.message,
                "traceback": failure.traceback,
            }
        document["error"] = error
    elif (left := seconds_left(job, status)) is not None:
        document["seconds_left"] = left
    return document


def seconds_left(job: JobHandle, status: Status) -> int | None:
    started = job.tracker.traces_of(job.task or 0).started
    if status.state != "running" or not (started and started.stops_at):
        return None
    return max(int(started.stops_at - time.time()), 0)


def job_fields(record: Record, status: Status) -> dict[str, object]:
    return {
        "job": record.id,
        "state": status.state,
        "detail": status.detail,
        **origin_of(record),
        "scheduler_id": record.ticket,
        "folder": record.folder,
        "seconds": status.seconds,
        "usage": status.usage,
    }
