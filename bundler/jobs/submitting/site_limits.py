"""Fits a request to the site as it is now: its modules, its limits, and the jobs already over."""

from __future__ import annotations

import bisect
import time
from collections.abc import Iterator
from dataclasses import replace

from bundle_runner.errors import BundleError, HostError
from bundler.backends.capacity import in_requested_partitions
from bundler.backends.queue import JobQueue
from bundler.backends.scheduler import QueueFull, Task
from bundler.config.units import counted, show_time
from bundler.jobs.progress import Progress
from bundler.jobs.request import Prerequisite, Request
from bundler.jobs.submitting.planning import Round
from bundler.jobs.survey import with_python_module
from bundler.jobs.tracking.endings import job_error
from bundler.jobs.tracking.poller import poller_for
from bundler.jobs.tracking.unexplained import is_deleted
from bundler.jobs.work import ManyCalls
from bundler.transport.base import Host

MOST_JOBS = 1000  # For one map, unless the user or the profile says otherwise.
_LONGEST_PAUSE = 30.0


def fit(host: Host, request: Request, python: str) -> Request:
    cluster = request.cluster
    chosen = request.resources.over(cluster.resources).modules
    cluster = with_python_module(host, cluster, chosen, python)
    return replace(request, cluster=cluster, after=_as_they_stand(request.after))


def pack(
    queue: JobQueue, request: Request, round: Round, task: Task, progress: Progress
) -> tuple[Request, Round]:
    """Fits many tasks into the queue. `task` is how each would be submitted."""
    cluster, work = request.cluster, request.work
    has_many_tasks = isinstance(work, ManyCalls) and work.calls.tasks > 1
    if not has_many_tasks and (request.resources.workers or 0) < 2:
        return request, round
    limits = queue.limits()
    round = replace(round, array_size=limits.array_size)
    if not (isinstance(work, ManyCalls) and work.calls.count):
        return request, round
    wanted = work.calls.tasks if round.tasks is None else len(round.tasks)
    wanted = min(wanted, cluster.max_jobs or MOST_JOBS) if request.may_repack else wanted
    most = min(n for n in (limits.jobs, cluster.max_jobs, wanted) if n is not None)
    if most > 0:
        tried = min(most, limits.array_size or most)
        room = _await_room(queue, task, tried, progress)
        most = most if room == tried else room
    if most < 1 or (wanted > most and work.homes and round.tasks is None):
        message = f"{cluster.name} lets you queue {max(most, 0)} more jobs, and this needs {wanted}"
        raise HostError(message, "wait for some to end, or submit fewer at a time")
    round = replace(round, array_size=min(most, limits.array_size or most))
    per_task = -(-work.calls.count // most)
    if round.tasks is not None or per_task <= work.calls.per_task:  # A retry keeps its tasks.
        return request, round
    message = f"to keep to {counted(most, 'job')}, each makes {per_task:,} calls in turn"
    given = task.resources.seconds or 0
    needed = given * -(-per_task // work.calls.per_task)
    seconds = given and _longest_allowed(queue, task, needed)
    if seconds > given:
        request = replace(request, resources=replace(request.resources, time=show_time(seconds)))
    if seconds and seconds == needed:
        progress.warn(f"{message}, and so asks for --time {show_time(seconds)}")
    else:
        limit = f" of {show_time(seconds)}" if seconds else ""
        progress.warn(f"{message}, which share its time limit{limit}")
    return replace(request, work=replace(work, calls=replace(work.calls, per_task=per_task))), round


def _await_room(queue: JobQueue, task: Task, wanted: int, progress: Progress) -> int:
    """How many of that many the scheduler would take now. Only it knows which limits count."""

    def is_too_many(count: int) -> bool:
        return isinstance(queue.rejection_of(replace(task, elements=count)), QueueFull)

    if not is_too_many(wanted):
        return wanted
    pauses = pauses_for_room(progress)
    while isinstance(full := queue.rejection_of(replace(task, elements=1)), QueueFull):
        if queue.limits().queued == 0 and is_too_many(1):
            raise never_room(full)
        time.sleep(next(pauses))
    return 1 + bisect.bisect_left(range(2, wanted + 1), True, key=is_too_many)


def pauses_for_room(progress: Progress) -> Iterator[float]:
    progress.warn("you have as many jobs queued as the site allows, so this waits for some to end")
    pause = 2.0
    while True:
        yield pause
        pause = min(pause * 1.5, _LONGEST_PAUSE)


def never_room(full: QueueFull) -> HostError:
    """With none of the user's jobs in the queue, there is nothing to wait for."""
    hint = "you have no job queued, so the limit is 0 or is shared with others"
    return HostError(full.message, f"{hint}: use another --account or --qos")


def _longest_allowed(queue: JobQueue, task: Task, wanted: int) -> int:
    """Never less than the task has."""
    asked, given = task.resources, task.resources.seconds or 0
    groups = in_requested_partitions(asked, queue.capacity())
    limits = (wanted, queue.longest_time(asked) or given, *(g.seconds or wanted for g in groups))
    seconds = max(int(min(limits)), given)
    longer = replace(task, resources=replace(asked, time=show_time(seconds)), elements=1)
    return given if queue.rejection_of(longer) else seconds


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
        if each.gives_files and is_deleted(poller.host, each.record):
            message = f"job {each.record.id} has been cleaned from the host, with its files"
            raise BundleError(message, "ship that job again")
        ended = status.state if status.has_ended else None
        fitted.append(each._replace(record=replace(tracker.record, ended=ended)))
    return tuple(fitted)
