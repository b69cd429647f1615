"""Fits a request to the site as it is now: its modules, its limits, and the jobs already over."""

from __future__ import annotations

from dataclasses import replace

from bundle_runner.errors import BundleError, HostError
from bundler.backends.registry import backend_named
from bundler.jobs.progress import Progress
from bundler.jobs.request import Prerequisite, Request
from bundler.jobs.submitting.planning import Round
from bundler.jobs.survey import scheduler_of, with_python_module
from bundler.jobs.tracking.endings import job_error
from bundler.jobs.tracking.poller import poller_for
from bundler.jobs.work import ManyCalls
from bundler.transport.base import Host

MOST_JOBS = 1000  # For one map, unless the user or the profile says otherwise.


def fit(
    host: Host,
    request: Request,
    round: Round,
    python: str,
    progress: Progress,
) -> tuple[Request, Round]:
    cluster, work = request.cluster, request.work
    chosen = request.resources.over(cluster.resources).modules
    cluster = with_python_module(host, cluster, chosen, python)
    request = replace(request, cluster=cluster, after=_as_they_stand(request.after))
    has_many_tasks = isinstance(work, ManyCalls) and work.calls.tasks > 1
    if not has_many_tasks and (request.resources.workers or 0) < 2:
        return request, round
    backend = backend_named(scheduler_of(host, cluster), request.address)
    limits = backend.queue(host).limits()
    round = replace(round, array_size=limits.array_size)
    if isinstance(work, ManyCalls) and work.calls.count and round.tasks is None:
        most = min(n for n in (limits.jobs, cluster.max_jobs, work.calls.count) if n is not None)
        wanted = (
            min(work.calls.tasks, cluster.max_jobs or MOST_JOBS)
            if request.may_repack
            else work.calls.tasks
        )
        if most < 1 or (wanted > most and work.homes):
            message = (
                f"{cluster.name} lets you queue {max(most, 0)} more jobs, and this needs {wanted}"
            )
            raise HostError(message, "wait for some to end, or submit fewer at a time")
        per_task = max(work.calls.per_task, -(-work.calls.count // min(wanted, most)))
        if per_task > work.calls.per_task:
            progress.warn(
                f"to keep to {min(wanted, most):,} jobs, each makes {per_task:,} calls in turn, "
                "which share its time limit"
            )
            work = replace(work, calls=replace(work.calls, per_task=per_task))
    return replace(request, work=work), round


def _as_they_stand(after: tuple[Prerequisite, ...]) -> tuple[Prerequisite, ...]:
    """A scheduler refuses to wait for a job that it has forgotten, so the ended are marked."""
    if not after:
        return after
    poller = poller_for(after[0].record)
    trackers = [poller.track(each.record) for each in after]
    poller.look(trackers)
    fitted = []
    for each, tracker in zip(after, trackers, strict=True):
        status = tracker.status if each.call is None else tracker.call_status(each.call)
        if each.must_succeed and status.has_ended and status.state != "succeeded":
            reason = job_error(each.record.id, status).message
            hint = "retry that job first, or leave it out"
            raise BundleError(f"this job could never start: {reason}", hint)
        ended = status.state if status.has_ended else None
        fitted.append(each._replace(record=replace(tracker.record, ended=ended)))
    return tuple(fitted)
