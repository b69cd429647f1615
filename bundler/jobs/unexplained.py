"""Tasks that the scheduler has done with, and that show no outcome.

The outcome may only be hidden by a cache, so no state is final until that is ruled out.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from bundle_runner.errors import NO_SPACE, HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Failure
from bundler.backends.queue import NO_ACCOUNTING
from bundler.backends.scheduler import Report, Scheduler
from bundler.jobs.job_records import Record
from bundler.jobs.status import GONE, Status, judge
from bundler.jobs.tracker import Tracker
from bundler.transport.base import ConnectionLost, DiskFull, Host, Span, Upload

_LOG_TAIL_BYTES = 8192
_ACCOUNTING_SECONDS = 300
_NOT_VISIBLE = Report("unknown", "it has ended, and its outcome is not visible yet")
_FULL = Failure("environment", "it could not write to its run directory", hint=NO_SPACE)
_DELETED = Failure(
    "environment", "its run directory has been deleted from the host", hint="ship it again"
)


def is_deleted(host: Host, record: Record) -> bool:
    return host.sizes([f"{record.folder}/{rundir.SPEC}"]) == [None]


def refresh_folders(host: Host, tracker: Tracker, tasks: Sequence[int]) -> Failure | None:
    """Writes in each folder, which makes NFS drop its cache of it. Returns any fault."""
    record = tracker.record
    if is_deleted(host, record):
        return _DELETED
    paths = [f"{record.folder}/{rundir.TASKS}/{rundir.PROBE}"]
    paths += [record.task_file(rundir.PROBE, task) for task in tasks if task in tracker.begun]
    try:
        host.put([Upload.of(path, b"\n") for path in paths])
    except DiskFull:
        return _FULL
    except ConnectionLost:
        raise
    except HostError:  # A folder that cannot be written to can still be read.
        return None
    return None


def explain(
    host: Host, scheduler: Scheduler, tracker: Tracker, task: int, fault: Failure | None
) -> Status | None:
    """Returns None while it is too early to say."""
    record, traces, said = tracker.record, tracker.traces_of(task), tracker.reports.get(task, GONE)
    waited = time.time() - record.doubted.get(str(task), time.time())
    is_due = traces.has_hidden_outcome or (said.state == "succeeded" and not traces.interruption)
    is_late = scheduler.capabilities.is_rented or record.ended or waited > rundir.STALE_SECONDS
    if is_due and not (fault or is_late or traces.outcome):
        tracker.reports[task] = _NOT_VISIBLE
        _note_doubt(tracker, task)
        return None
    report = GONE if said == NO_ACCOUNTING else said
    if record.tasks == 1 and traces.started:
        [tail] = host.read(
            [Span(f"{record.folder}/{rundir.LOG}", -_LOG_TAIL_BYTES, is_awaited=True)]
        )
        latest = (tail or b"").decode(errors="replace").rpartition("--- attempt ")[2]
        logged = scheduler.state_from_log(latest)
        if logged and (report == GONE or logged.state == "out_of_memory"):
            report = logged
    status = judge(traces, report, record.retries)
    if said == NO_ACCOUNTING and status.state == "lost" and waited < _ACCOUNTING_SECONDS:
        _note_doubt(tracker, task)
        return None
    tracker.reports[task] = report
    if not status.has_ended:
        return None
    if status.state == "lost" and record.ended and not traces.started:
        return Status(record.ended, "its folder is no longer on the host")
    if fault and status.state in ("lost", "failed") and not (traces.outcome or report.failure):
        return Status("lost" if fault == _DELETED else "failed", report.detail, failure=fault)
    return status


def _note_doubt(tracker: Tracker, task: int) -> None:
    """Stores the time in the record, or each new command would begin the wait afresh."""
    doubted = {str(task): time.time(), **tracker.record.doubted}
    tracker.record = replace(tracker.record, doubted=doubted)
