"""Fits a job to the site as it is now: its modules, nodes and limits, and the ended jobs."""

from __future__ import annotations

import bisect
import os
import time
from collections.abc import Container, Iterator
from dataclasses import replace

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundle_runner.frozen import frozen
from bundler.backends.base import Backend
from bundler.backends.capacity import (
    doubt_default,
    in_requested_partitions,
    is_worth_checking,
    refuse_impossible,
)
from bundler.backends.queue import JobQueue
from bundler.backends.scheduler import Capabilities, QueueFull, Task
from bundler.config.resources import Resources
from bundler.config.units import counted, show_duration, show_time
from bundler.jobs.job_records import Record, Work
from bundler.jobs.poller import observe, poller_for
from bundler.jobs.status import describe_ending, job_error
from bundler.jobs.survey import node_groups, scheduler_of, with_python_module
from bundler.jobs.unexplained import is_deleted
from bundler.launch.planning import Round, Shipment, first_task, plan_shipment, title_of
from bundler.launch.request import JobDescription, Prerequisite, Progress
from bundler.launch.validate import cautions, check_job, dropped_options
from bundler.transfer.send import Places
from bundler.transport.base import Span
from bundler.transport.connect import with_reconnect

MOST_JOBS = 1000  # For one map, unless the user or the profile says otherwise.
_LONGEST_PAUSE = 30.0


@frozen
class FittedJob:
    """A job as this host will get it."""

    job: JobDescription
    shipment: Shipment
    record: Record


def fit_to_site(
    job: JobDescription, round: Round, progress: Progress, known: Container[int] = ()
) -> FittedJob:
    """Asks the host all that planning needs. `known` are the calls that the cache answers."""
    site = job.site
    places = with_reconnect(lambda: site.find_places(job.resources), progress.doing)
    scheduler_name = scheduler_of(site.host, job.cluster)
    backend = job.backend(scheduler_name)
    current = with_reconnect(lambda: _as_of_now(job), progress.doing)
    fitted, round = with_reconnect(
        lambda: _pack(current, backend, places, round, progress), progress.doing
    )
    if known and (tasks := tasks_to_run(fitted.work, known)):
        round = replace(round, tasks=tasks)
    shipment = plan_shipment(fitted, backend.scheduler, places, round)
    progress.done("connect", job.cluster.name)
    if job.hold:
        _check_hold(job.hold, progress)
    for caution in _cautions(job, backend.scheduler.capabilities, shipment):
        progress.warn(caution)
    if is_worth_checking(job.resources) and not job.hold:
        _check_nodes(job, shipment, progress)
    return FittedJob(fitted, shipment, _record(fitted, shipment, scheduler_name))


def tasks_to_run(work: Work, known: Container[int]) -> list[int]:
    """The tasks that have a call which the cache does not answer."""
    calls = work.calls
    if calls is None or calls.count is None:
        return [0]
    return [t for t in range(calls.tasks) if any(call not in known for call in calls.of_task(t))]


def _as_of_now(job: JobDescription) -> JobDescription:
    site, chosen = job.site, job.asked.over(job.cluster.resources).modules
    cluster = with_python_module(site.host, site.cluster, chosen, job.manifest.python)
    if job.work.after_points:
        job = _with_points_as_they_stand(job)
    if cluster is site.cluster and not job.after:
        return job
    return replace(job, site=replace(site, cluster=cluster), after=_as_they_stand(job.after))


def _cautions(job: JobDescription, can: Capabilities, shipment: Shipment) -> Iterator[str]:
    if not job.work.hold_seconds:
        yield from cautions(job, can)
    yield from dropped_options(job)
    if shipment.tasks[0].after and can.after_caveat:
        yield can.after_caveat


def _check_nodes(job: JobDescription, shipment: Shipment, progress: Progress) -> None:
    host, cluster = job.site.host, job.cluster
    if groups := with_reconnect(lambda: node_groups(host, cluster, job.resources), progress.doing):
        for task in shipment.tasks:
            refuse_impossible(_least_on_a_node(task.resources), groups, cluster.name)
    if doubt := doubt_default(_least_on_a_node(shipment.tasks[0].resources), groups):
        progress.warn(doubt)


def _least_on_a_node(asked: Resources) -> Resources:
    """Slurm may give each of a header's `--ntasks` a node of its own."""
    if not asked.has_free_layout:
        return asked
    cpus = asked.cpus and asked.cpus // (asked.tasks or 1)
    mem = None if asked.as_written.get("mem-per-cpu") else asked.mem
    return replace(asked, cpus=cpus, tasks=None, mem=mem, gpus=asked.gpus and 1)


def _record(job: JobDescription, shipment: Shipment, scheduler: str) -> Record:
    manifest, spec, project, full = job.manifest, shipment.spec, job.site.project, job.resources
    has_metrics = not (job.work.hold_seconds or job.work.terminal or full.workdir)
    metrics = tuple(dict.fromkeys(job.asked.metrics or full.metrics)) if has_metrics else ()
    return Record(
        id=spec.id,
        entry=title_of(manifest, job.work),
        bundle=manifest.id,
        code=manifest.code_id,
        arguments=job.inputs.argument_texts,
        git=job.contents.provenance.git,
        submitted=time.time(),
        address=job.site.address,
        host_python=job.cluster.python,
        scheduler=scheduler,
        folder=shipment.folder,
        project=str(project.cwd),
        cwd=manifest.cwd,
        resources=replace(job.asked, escalate=full.escalate, pull=full.pull, metrics=metrics),
        work=job.work,
        after=spec.after,
        retries=spec.retries,
        round=spec.round,
        stdout_files=spec.nodes if job.splits_output else 0,
        content=job.content,
        repeats=job.repeats,
        project_name=project.name,
        subfolder=os.path.relpath(project.cwd, project.root),
    )


def _check_hold(hold: Record, progress: Progress) -> None:
    poller = poller_for(hold)
    tracker = poller.track(hold)
    with_reconnect(lambda: poller.look([tracker]), progress.doing)
    status, started = tracker.status, tracker.traces_of(0).started
    if status.has_ended or tracker.was_cancelled:
        how = "was idle" if status.state == "succeeded" else describe_ending(status)
        message = f"the hold {hold.id} has ended" + (f": it {how}" if status.has_ended else "")
        raise BundleError(message, "take another with `bundle hold`, or leave out --on")
    if started is None:
        progress.doing(f"the hold {hold.id} is still in the queue, and this starts when it does")
    elif started.stops_at:
        left = show_duration(max(started.stops_at - time.time(), 0))
        progress.done("hold", f"{hold.id} has {left} left")


def _pack(
    job: JobDescription, backend: Backend, places: Places, round: Round, progress: Progress
) -> tuple[JobDescription, Round]:
    """Fits a job with many tasks into the room that the queue has."""
    cluster, work = job.cluster, job.work
    if not (work.calls and work.calls.tasks > 1) and (job.asked.workers or 0) < 2:
        return job, round
    check_job(job, backend.scheduler.capabilities)
    queue = backend.queue(job.site.host).for_job(job.resources)
    task = first_task(job, backend.scheduler, places, round)
    limits = queue.limits()
    round = replace(round, array_size=limits.array_size)
    if not (work.calls and work.calls.count):
        return job, round
    wanted = work.calls.tasks if round.tasks is None else len(round.tasks)
    wanted = min(wanted, cluster.max_jobs or MOST_JOBS) if job.inputs.orders.may_repack else wanted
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
        return job, round
    if job.script and job.script.uses_job_id:  # `check_job` refuses it, before any warning.
        return replace(job, work=replace(work, calls=replace(work.calls, per_task=per_task))), round
    message = f"to keep to {counted(most, 'job')}, each makes {per_task:,} calls in turn"
    given = task.resources.seconds or 0
    needed = given * -(-per_task // work.calls.per_task)
    seconds = given and _longest_allowed(queue, task, needed)
    if seconds > given:
        job = replace(job, asked=replace(job.asked, time=show_time(seconds)))
    if seconds and seconds == needed:
        progress.warn(f"{message}, and so asks for --time {show_time(seconds)}")
    else:
        limit = f" of {show_time(seconds)}" if seconds else ""
        progress.warn(f"{message}, which share its time limit{limit}")
    calls = replace(work.calls, per_task=per_task, are_apart=True)
    return replace(job, work=replace(work, calls=calls)), round


def _await_room(queue: JobQueue, task: Task, wanted: int, progress: Progress) -> int:
    """Returns how many of `wanted` jobs the scheduler would take now, and waits if none."""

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
    """Returns the longest time limit that the site allows, and never less than the task has."""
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
        task = 0 if each.call is None else tracker.task_of(each.call)
        may_not_have_begun = each.gives_files and status.has_ended and not each.must_succeed
        inputs = each.record.task_file(rundir.INPUTS, task)
        if may_not_have_begun and poller.host.sizes([inputs]) == [None]:
            message = f"job {each.record.id} has ended before it began, and has no files"
            raise BundleError(message, "retry that job first, or leave it out")
        # The task's other calls may still be writing in the folder that holds this one's files.
        is_busy = each.gives_files and not tracker.task_status(task).has_ended
        ended = status.state if status.has_ended and not is_busy else None
        fitted.append(each._replace(record=replace(tracker.record, ended=ended)))
    return tuple(fitted)


def _with_points_as_they_stand(job: JobDescription) -> JobDescription:
    """Has the job wait for those that run its points now, and refuses what could never start."""
    from bundler.jobs.sweep_records import latest_calls

    points, host = job.work.after_points, job.site.host
    calls = latest_calls(job.cluster.name, [point.home for point in points])
    records = {record.id: record for record, _ in calls.values()}
    going = (
        r
        for r, status in zip(records.values(), observe([*records.values()]), strict=True)
        if not status.has_ended
    )
    waits = {record.id: Prerequisite(record, must_succeed=False) for record in going}
    results, inputs = (
        host.read([Span(f"{point.home}/{name}", limit=1, is_awaited=True) for point in points])
        for name in (rundir.POINT_RESULT, rundir.INPUTS)
    )
    current = []
    for point, result, begun in zip(points, results, inputs, strict=True):
        record, call = calls.get(point.home, (None, 0))
        if point.for_task is None and not (record and record.id in waits):
            if point.must_succeed and result is None:
                hint = f"`bundle retry {point.name}` repeats it, and --after-any goes on without it"
                message = f"this job could never start: the point {point.name} has not succeeded"
                raise BundleError(message, hint)
            if point.gives_files and begun is None and not point.has_own_folder:
                message = f"the point {point.name} has no files on {job.cluster.name}"
                raise BundleError(message, "sweep its file again")
        current.append(
            replace(point, task=record.task_file("", call).rstrip("/") if record else None)
        )
    work = replace(job.work, after_points=tuple(current))
    return replace(job, work=work, after=(*job.after, *waits.values()))
