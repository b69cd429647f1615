"""Queues an ended run again in its own folder, from what is already on the host."""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import RUNNER, Manifest, parse_manifest
from bundler.config.clusters import find_cluster
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.jobs import job_records
from bundler.jobs.job_records import Record
from bundler.jobs.progress import Progress
from bundler.jobs.request import Places, Prerequisite, Request
from bundler.jobs.submitting.cache_keys import forget_if_changed
from bundler.jobs.submitting.holds import in_hold
from bundler.jobs.submitting.planning import Round
from bundler.jobs.submitting.queueing import enqueue
from bundler.jobs.submitting.staging import provide_venv, secrets_of, uploads_to
from bundler.jobs.submitting.submit import arrange
from bundler.jobs.submitting.upload import gather
from bundler.jobs.submitting.validate import with_runner_checked
from bundler.jobs.submitting.variables import refuse_secret_settings
from bundler.jobs.tracking.poller import poller_for
from bundler.jobs.tracking.tracker import Tracker
from bundler.jobs.tracking.watching import poll, read_file
from bundler.jobs.work import Hold, ServeCalls, Shell
from bundler.transport.base import Host, Span
from bundler.transport.connect import with_reconnect

_LEAVING_SECONDS = 60
_MARKS = (rundir.CANCELLED, rundir.DETACHED)
_OF_THE_LAST_ROUND = (
    *(rundir.OUTCOME, rundir.STARTED, rundir.INTERRUPTION, rundir.WAITING, rundir.EXCEPTION),
    rundir.CANCELLED_CALLS,
)


def retry(
    record: Record,
    call: int | None,
    resources: Resources,
    progress: Progress,
    is_attached: bool = False,
) -> Record:
    if call is not None:
        hint = f"retry {record.id}, which makes only the calls that have not succeeded"
        raise BundleError(f"{record.id}.{call} is one call of many", hint)
    poller = poller_for(record)
    host, tracker = poller.host, poller.track(job_records.recorded(record.id) or record)
    with_reconnect(lambda: poller.look([tracker]), progress.doing)
    if record.work.calls and len(tracker.entries) == record.work.calls.count:
        with suppress(TimeoutError):  # Its jobs are only just leaving.
            next(_ for _ in poll(poller, [tracker], _LEAVING_SECONDS) if tracker.has_ended)
    record, tasks = tracker.record, _unfinished_tasks(tracker)
    old, manifest = read_run(host, record)
    needed = [old.code, *old.arguments, *filter(None, [old.function]), *old.data.values()]
    places = Places(old.root, posixpath.dirname(record.folder))
    with suppress(HostError):  # Retention takes the folder, and leaves its files among the blobs.
        gather(manifest.code_files, host, places, old.code)
    needed += (f"{old.code}/{file.path}" for file in manifest.code_files)
    if None in host.touch(needed):
        message = f"the bundle of job {record.id} has been cleaned from {record.address.name}"
        raise HostError(message, "ship it again, with --mount to reach its old checkpoints")
    request = replace(in_hold(request_to_repeat(record, old, resources)), is_attached=is_attached)
    request = with_runner_checked(request, lambda: read_runner(host, old))
    refuse_secret_settings(resources.env, request.project)
    secrets_of(request)
    forget_if_changed(record.id, request)
    round = Round(record.id, max(old.round, record.round) + 1, tasks)
    request, shipment, again = arrange(host, manifest, request, round, progress)
    packages = replace(
        shipment.spec.packages,
        pip=old.packages.pip,
        uploaded=old.packages.uploaded,
        private=old.packages.private,
        conda=old.packages.conda,
    )
    spec = replace(shipment.spec, packages=packages, stdin=old.stdin)
    spec = replace(spec, laptop_root=old.laptop_root, relocations=old.relocations)
    shipment = replace(shipment, spec=spec)
    files = {
        rundir.SPEC: records.encode(shipment.spec),
        rundir.PREPARE_SCRIPT: os.fsencode(shipment.prepare_script),
    }
    stale = [record.task_file(name, task) for task in tasks for name in _OF_THE_LAST_ROUND]
    with_reconnect(lambda: host.put(uploads_to(record.folder, files)), progress.doing)
    with_reconnect(
        lambda: provide_venv(host, manifest, request, shipment, progress), progress.doing
    )
    with_reconnect(lambda: host.remove([*stale, *(f"{record.folder}/{mark}" for mark in _MARKS)]))
    again = replace(again, project=record.project, arguments=record.arguments, git=record.git)
    return enqueue(host, request, shipment, again, progress)


def read_run(host: Host, record: Record) -> tuple[rundir.RunSpec, Manifest]:
    spec, raw_manifest = read_raw_run(host, record)
    return spec, parse_manifest(raw_manifest)


def read_raw_run(host: Host, record: Record) -> tuple[rundir.RunSpec, bytes]:
    data = b"".join(read_file(host, Span(f"{record.folder}/{rundir.SPEC}")))
    if not data:
        message = f"{record.folder} is no longer on {record.address.name}"
        raise HostError(message, "it may have been purged: ship the job again")
    spec = rundir.parse(rundir.RunSpec, data)
    return spec, b"".join(read_file(host, Span(f"{record.folder}/{spec.manifest}")))


def read_runner(host: Host, spec: rundir.RunSpec) -> bytes:
    return b"".join(read_file(host, Span(f"{spec.code}/{RUNNER}")))


def _unfinished_tasks(tracker: Tracker) -> list[int]:
    record, state = tracker.record, tracker.status.state
    if isinstance(record.work.typed(), (Shell, ServeCalls, Hold)):
        message = (
            f"job {record.id} served a shell, an Executor or a hold, and has nothing to repeat"
        )
        raise BundleError(message, "start a new one")
    if state in rundir.UNFINISHED:
        raise BundleError(f"job {record.id} is still {state}", "wait for it, or cancel it first")
    if state == "succeeded":
        raise BundleError(
            f"job {record.id} has succeeded", f"`bundle ship {record.id}` runs it anew"
        )
    return [
        task for task, status in sorted(tracker.verdicts.items()) if status.state != "succeeded"
    ]


def request_to_repeat(record: Record, old: rundir.RunSpec, resources: Resources) -> Request:
    folder = Path(record.project)
    project = Project.around(folder if folder.is_dir() else None)
    cluster = replace(
        find_cluster(record.address.name, project),
        scheduler=record.scheduler,
        root=old.root,
        runs_root=posixpath.dirname(record.folder),
    )
    awaited = ((job_records.recorded(each.job.partition(".")[0]), each) for each in record.after)
    return Request(
        project,
        cluster,
        resources.over(replace(record.resources, rebuild_env=None, on=None)),
        record.work.typed(),
        after=tuple(
            Prerequisite(other, a.call, a.must_succeed, a.gives_files)
            for other, a in awaited
            if other
        ),
        pythons=old.packages.pythons,
        log_copy=record.work.log_copy,
        rented=record.address,
        has_its_variables=True,
        splits_output=old.splits_output,
    )
