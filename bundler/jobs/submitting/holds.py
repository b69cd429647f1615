"""`--on JOB`: fits a request into a hold, and checks that the hold is still there."""

from __future__ import annotations

import time
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundler.config.resources import Resources, as_flags
from bundler.config.units import show_duration
from bundler.jobs import job_records
from bundler.jobs.job_records import Record
from bundler.jobs.progress import Progress
from bundler.jobs.request import Request
from bundler.jobs.tracking.endings import describe_ending
from bundler.jobs.tracking.poller import poller_for
from bundler.transport.base import Upload
from bundler.transport.connect import with_reconnect

_FOR_THE_QUEUE = ("partition", "account", "qos", "constraint", "options")
_AMOUNTS = {"nodes": "nodes", "cpus": "cpus", "gpus": "gpus", "mem_mib": "mem"}


def cluster_of_hold(resources: Resources) -> str | None:
    return _hold_named(resources.on).address.name if resources.on is not None else None


def in_hold(request: Request) -> Request:
    """The job gets the hold's resources, unless it asks for less."""
    asked = request.resources
    if asked.on is None or (request.hold and request.hold.id == asked.on):
        return request
    hold = _hold_named(asked.on)
    if hold.address.name != request.cluster.name:
        message = f"the hold {hold.id} is on {hold.address.name}, and not on {request.cluster.name}"
        raise BundleError(message, "leave out --cluster, or use `bundle ship`")
    _refuse_more(asked, request.cluster.complete(hold.resources), hold.id)
    merged = replace(asked.over(replace(hold.resources, time=None, name=None)), on=hold.id)
    return replace(request, resources=merged, hold=hold)


def keep_hold_open(hold: Record, job_id: str, progress: Progress) -> None:
    """So that the hold is not taken for idle while the job's files and venv are made ready."""
    poller = poller_for(hold)
    tracker = poller.track(hold)
    with_reconnect(lambda: poller.look([tracker]), progress.doing)
    status, started = tracker.status, tracker.traces_of(0).started
    if status.has_ended or tracker.was_cancelled:
        how = "was idle" if status.state == "succeeded" else describe_ending(status)
        message = f"the hold {hold.id} has ended" + (f": it {how}" if status.has_ended else "")
        raise BundleError(message, "take another with `bundle hold`, or leave out --on")
    poller.host.put(
        [Upload.of(f"{hold.folder}/{rundir.HOLD_QUEUE}/{job_id}{rundir.EXPECTED}", b"")]
    )
    if started is None:
        progress.doing(f"the hold {hold.id} is still in the queue, and this starts when it does")
    elif started.stops_at:
        left = show_duration(max(started.stops_at - time.time(), 0))
        progress.done("hold", f"{hold.id} has {left} left")


def _hold_named(name: str) -> Record:
    hold = job_records.find_record(name)
    if not hold.work.hold_seconds:
        hint = "take one with `bundle hold`; `bundle shell --on` can enter any running job"
        raise BundleError(f"job {hold.id} is no hold, so nothing can be started in it", hint)
    return hold


def _refuse_more(asked: Resources, has: Resources, hold_id: str) -> None:
    flags, held = as_flags(asked), as_flags(has)
    has = has.over(Resources(nodes=1, gpus=0))
    more = [
        name
        for amount, name in _AMOUNTS.items()
        if getattr(has, amount) is not None and (getattr(asked, amount) or 0) > getattr(has, amount)
    ]
    more += [name for name in _FOR_THE_QUEUE if name in flags and flags[name] != held.get(name)]
    if more:
        message = f"the hold {hold_id} cannot give {' '.join(flags[more[0]])}"
        raise BundleError(message, "leave out --on, or take a hold that has what the job needs")
