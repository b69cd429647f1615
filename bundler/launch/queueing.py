"""Hands a staged run to the scheduler, so that no lost connection or signal loses or repeats it."""

from __future__ import annotations

import functools
import itertools
import json
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import records, rundir
from bundle_runner.system.lease import this_process
from bundler.backends.queue import JobQueue
from bundler.backends.scheduler import Dependency, QueueFull, SchedulerJobId, Task, Unanswered
from bundler.jobs import job_records
from bundler.jobs.job_records import Record, Submission
from bundler.launch.fitting import FittedJob, never_room, pauses_for_room
from bundler.launch.request import Progress
from bundler.launch.staging import uploads_to
from bundler.transport.base import ConnectionLost, DiskFull, Host, Upload
from bundler.transport.connect import with_reconnect

_TRIES = 4


def enqueue(fitted: FittedJob, progress: Progress, is_done: bool = False) -> Record:
    """With `is_done`, the cache has answered every call, so the run is only recorded."""
    host, shipment, record = fitted.job.site.host, fitted.shipment, fitted.record
    backend = fitted.job.backend(record.scheduler)
    queue = backend.queue(host).for_job(shipment.tasks[0].resources)
    arrays = {} if is_done else shipment.spec.arrays
    submissions = [Submission(name, array) for name, array in arrays.items()]
    earlier = job_records.recorded(record.id)
    record = replace(record, submissions=tuple(submissions), submitter=this_process())
    # The secrets go last of all, so that a job which is not queued leaves none behind.
    files = {rundir.RECORD: records.encode(record)}
    if not is_done and (secrets := fitted.job.secrets):
        files[rundir.SECRETS] = json.dumps(secrets).encode()
    uploads = uploads_to(record.folder, files)
    # Writes that travel with a submission are repeated if its answer is lost. That would bring
    # back secrets which the job has removed.
    is_one_trip = queue.submits_through_host and rundir.SECRETS not in files
    with _signals_held() as held:
        job_records.save(record)  # First, so that a job that was queued can always be found.
        try:
            if is_done:  # The script marks it as a run that was not abandoned.
                uploads += uploads_to(record.folder, {rundir.JOB_SCRIPT: b""})
                with_reconnect(functools.partial(host.put, uploads), progress.doing)
            for number, task in enumerate(shipment.tasks[: len(submissions)]):
                task = _with_dependencies(task, submissions[number], submissions[:number])
                plan = backend.scheduler.plan(task)
                uploads.append(Upload.of(task.script, os.fsencode(plan.script)))
                receipt = record.receipt(submissions[number])
                # Neither a retry nor a map that is partly queued can be packed again.
                is_fixed = number or (record.round and record.tasks > 1)
                may_wait = is_fixed and not submissions[number].array.of_ray_workers
                signals = held if may_wait else None
                with host.together() if is_one_trip else nullcontext():
                    with_reconnect(functools.partial(host.put, uploads), progress.doing)
                    ticket = _submit_when_room(queue, task, receipt, progress, signals)
                submissions[number], uploads = replace(submissions[number], ticket=ticket), []
                record = replace(record, submissions=tuple(submissions))
                if number + 1 < len(submissions):
                    job_records.save_if_possible(record)
        except ConnectionLost as lost:
            hint = f"it may have been queued: see `bundle status {record.id}` before shipping again"
            raise ConnectionLost(lost.message, hint) from None
        except BundleError:
            _withdraw(host, queue, record, earlier)
            raise
        record = replace(record, submitter=None, ended="succeeded" if is_done else None)
        job_records.save_if_possible(record)
        progress.queued(record)
    return record


def _with_dependencies(task: Task, submission: Submission, before: list[Submission]) -> Task:
    """Ray's workers wait for their head. Under a throttle, each array waits for the last."""
    if submission.array.of_ray_workers:
        return replace(task, after=(Dependency(before[0].ticket or "", "started"),))
    if task.throttle and before:
        return replace(task, after=(*task.after, Dependency(before[-1].ticket or "", "ended")))
    return task


def _submit_when_room(
    queue: JobQueue, task: Task, receipt: str, progress: Progress, signals: list[int] | None
) -> str:
    """Waits for room until a signal comes. With None for `signals`, it does not wait."""
    pauses, has_own_jobs = pauses_for_room(progress), True
    for tried in itertools.count():
        try:
            return _submit_once(queue, task, f"{receipt}-{tried}" if tried else receipt, progress)
        except QueueFull as full:
            if signals is None and task.elements > 1:  # Fewer may fit.
                raise
            # It is tried once more, since the user's last job may have ended just now.
            had_own_jobs, has_own_jobs = has_own_jobs, queue.limits().queued != 0
            if not (has_own_jobs or had_own_jobs):
                raise never_room(full) from None
            if has_own_jobs and (signals is None or not _sleep(next(pauses), signals)):
                raise
    raise AssertionError("it counts for ever")


def _sleep(seconds: float, signals: list[int]) -> bool:
    """Returns False if a signal has cut it short."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not signals:
        time.sleep(0.1)
    return not signals


def _submit_once(queue: JobQueue, task: Task, receipt: str, progress: Progress) -> str:
    """A submission that gets no answer is looked for before it is made again."""
    find = functools.partial(queue.find, task.marker)
    for tried in range(_TRIES):
        submit = functools.partial(queue.submit, task, f"{receipt}.{tried}" if tried else receipt)
        try:
            return with_reconnect(submit, progress.doing)
        except Unanswered:
            if not queue.can_find(task.marker):
                raise
            progress.doing("the scheduler did not answer; looking for the job")
            time.sleep(2**tried)
            if found := with_reconnect(find, progress.doing):
                return found
            # If it was queued after all, the runner lets only one of the two make the call.
            if tried == _TRIES - 1:
                raise
    raise AssertionError("the last try returns or raises")


def _withdraw(host: Host, queue: JobQueue, record: Record, earlier: Record | None) -> None:
    """The mark also stops a job that the scheduler took while saying that it had not."""
    with suppress(HostError):
        with suppress(DiskFull):
            host.put([Upload.of(f"{record.folder}/{rundir.CANCELLED}", b"")])
        host.remove([f"{record.folder}/{rundir.SECRETS}"])
        for ticket in record.tickets:
            queue.cancel(SchedulerJobId(ticket, record.id))
    if earlier:  # It is a retry, whose results and checkpoints must stay within reach.
        job_records.save(replace(record, submitter=None))
    else:
        job_records.forget(record)


@contextmanager
def _signals_held() -> Iterator[list[int]]:
    """An interruption between submitting and saving the answer would leave the job unrecorded.

    A second signal is let through, for when the host has stopped answering.
    """
    if threading.current_thread() is not threading.main_thread():
        yield []
        return
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        if held:
            raise KeyboardInterrupt
        held.append(number)

    numbers = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    handlers = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield held
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for first in held:
            signal.raise_signal(first)
