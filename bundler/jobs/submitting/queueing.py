"""Hands a staged run to the scheduler, so that no cut or signal can lose it or queue it twice."""

from __future__ import annotations

import functools
import json
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import records, rundir
from bundle_runner.scripts import agent
from bundle_runner.system.lease import this_process
from bundler.backends.registry import backend_named
from bundler.backends.scheduler import Dependency, Scheduler, SchedulerJobId, Task, Unanswered
from bundler.jobs import job_records
from bundler.jobs.job_records import Record, Submission
from bundler.jobs.progress import Progress
from bundler.jobs.request import Request
from bundler.jobs.submitting.planning import Shipment
from bundler.jobs.submitting.staging import secrets_of, uploads_to
from bundler.transport.base import ConnectionLost, Host, Upload
from bundler.transport.connect import with_reconnect

_TRIES = 4


def enqueue(
    host: Host, request: Request, shipment: Shipment, record: Record, progress: Progress
) -> Record:
    scheduler = backend_named(record.scheduler, record.address).scheduler
    submissions = [Submission(name, array) for name, array in shipment.spec.arrays.items()]
    earlier = job_records.recorded(record.id)
    record = replace(record, submissions=tuple(submissions), submitter=this_process())
    # The secrets go last of all, so that a job which is not queued leaves none behind.
    files = {rundir.RECORD: records.encode(record)}
    if secrets := secrets_of(request):
        files[rundir.SECRETS] = json.dumps(secrets).encode()
    uploads = uploads_to(record.folder, files)
    with _signals_held():
        job_records.save(record)  # First, so that a job that was queued can always be found.
        try:
            for number, task in enumerate(shipment.tasks):
                task = _in_line(task, submissions[number], submissions[:number])
                plan = scheduler.plan(task)
                uploads.append(Upload.of(task.script, os.fsencode(plan.script)))
                with_reconnect(functools.partial(host.put, uploads), progress.doing)
                receipt = record.receipt(submissions[number])
                ticket = _hand_over(host, scheduler, task, receipt, progress)
                submissions[number], uploads = replace(submissions[number], ticket=ticket), []
                record = replace(record, submissions=tuple(submissions))
        except ConnectionLost as lost:
            hint = f"it may have been queued: see `bundle status {record.id}` before shipping again"
            raise ConnectionLost(lost.message, hint) from None
        except BundleError:
            _withdraw(host, scheduler, record, earlier)
            raise
        job_records.save(record := replace(record, submitter=None))
        progress.queued(record)
    return record


def _in_line(task: Task, submission: Submission, before: list[Submission]) -> Task:
    """Ray's workers wait for their head. Under a throttle, each array waits for the last."""
    if submission.array.of_ray_workers:
        return replace(task, after=(Dependency(before[0].ticket or "", "started"),))
    if task.throttle and before:
        return replace(task, after=(*task.after, Dependency(before[-1].ticket or "", "ended")))
    return task


def _hand_over(
    host: Host, scheduler: Scheduler, task: Task, receipt: str, progress: Progress
) -> str:
    command, search = scheduler.plan(task).submit, scheduler.ask_marked(task.marker)
    for tried in range(_TRIES):
        once = replace(command, receipt=receipt + f".{tried}" * bool(tried))
        reply = with_reconnect(functools.partial(host.run, once), progress.doing)
        try:
            if reply.status == agent.UNANSWERED:
                raise Unanswered(f"the submission was cut short: {reply.output}", "ship it again")
            return scheduler.submitted(reply)
        except Unanswered:
            if search:
                progress.doing("the scheduler did not answer; looking for the job")
                time.sleep(2**tried)
                found = with_reconnect(functools.partial(host.run, search.command), progress.doing)
                if ticket := search.parse(found):
                    return ticket
            # Should it turn up after all, the runner lets only one of the twins make the call.
            if not search or tried == _TRIES - 1:
                raise
    raise AssertionError("the last try returns or raises")


def _withdraw(host: Host, scheduler: Scheduler, record: Record, earlier: Record | None) -> None:
    """The mark also stops a job that the scheduler took while saying that it had not."""
    with suppress(HostError):
        host.put([Upload.of(f"{record.folder}/{rundir.CANCELLED}", b"")])
        host.remove([f"{record.folder}/{rundir.SECRETS}"])
        for ticket in record.tickets:
            host.run(scheduler.cancel(SchedulerJobId(ticket, record.id)))
    if earlier:  # It is a retry, whose results and checkpoints must stay within reach.
        job_records.save(replace(record, submitter=None))
    else:
        job_records.forget(record)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Between `sbatch` and writing its answer down, an interruption would leave the job astray.

    A second signal is let through, for when the host has stopped answering.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        if held:
            raise KeyboardInterrupt
        held.append(number)

    numbers = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    handlers = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for first in held:
            signal.raise_signal(first)
