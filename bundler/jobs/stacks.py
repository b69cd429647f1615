"""Asks a running job where each of its Python processes is."""

from __future__ import annotations

import os
import time

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Stacks
from bundler.jobs.handle import JobHandle
from bundler.jobs.status import Status
from bundler.transport.base import Upload
from bundler.transport.connect import with_reconnect

_STACK_SECONDS = rundir.STALE_SECONDS + 25


def stacks_of(job: JobHandle, status: Status) -> list[Stacks]:
    """Asks each node, and waits for as long as a shared disk may hide the request."""
    if status.state != "running":
        raise BundleError(f"job {job.id} is {status.state}", "--stack is for a running job")
    if job.task is None and job.record.tasks > 1:
        message = f"job {job.id} has several tasks"
        raise BundleError(message, f"name one call, as {job.record.name_of(0)}")
    if job.record.work.hold_seconds:
        raise BundleError(f"job {job.id} is a hold", "name a job that runs in it")
    name = f"{rundir.STACK_REQUEST}{job.task or 0}-{os.urandom(4).hex()}"
    request, deadline = f"{job.record.folder}/{name}", time.monotonic() + _STACK_SECONDS
    with_reconnect(lambda: job.host.put([Upload.of(request, b"")]))
    while True:
        time.sleep(0.5)
        answers, expected = job.read_matching(f"{name}.*"), len(job.usage_by_node(status)) or 1
        if len(answers) >= expected or time.monotonic() > deadline or job.look().has_ended:
            break
    files = [job.record.task_file(each, job.task or 0) for each in answers]
    with_reconnect(lambda: job.host.remove([request, *files]))
    if not answers:
        hint = "it may have ended, be still making its venv, or be from an earlier release's bundle"
        raise HostError(f"job {job.id} did not say where it is", hint)
    return sorted(
        (rundir.parse(Stacks, data) for data in answers.values()), key=lambda each: each.node
    )
