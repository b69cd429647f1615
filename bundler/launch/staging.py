"""Puts all that a job needs on the host: its run directory, its files, its venv and its data."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import journal, records, rundir
from bundle_runner.formats.journal import JournalEntry
from bundle_runner.formats.manifest import MANIFEST, DataSet
from bundler.backends.script import prepare_script
from bundler.jobs.housekeeping import runs_root_marker
from bundler.jobs.job_records import Work
from bundler.launch.fitting import FittedJob, tasks_to_run
from bundler.launch.planning import Shipment
from bundler.launch.preparing import provide_venv
from bundler.launch.request import JobDescription, Progress
from bundler.transfer.send import link_listing, send_listing
from bundler.transport.agent import Agent
from bundler.transport.base import Host, Upload
from bundler.transport.connect import with_reconnect

_LONGEST_SILENCE = 10  # The most seconds between two touches of a job's mark in its hold.


class KnownCall(NamedTuple):
    """An earlier call's success, and the folder of the task that made it."""

    entry: JournalEntry
    folder: str


KnownCalls = Mapping[int, KnownCall]


def stage(fitted: FittedJob, known: KnownCalls, progress: Progress) -> rundir.RunSpec:
    """Returns the spec, with whatever had to be sent for the venv."""
    job, shipment = fitted.job, fitted.shipment
    host, places, manifest = job.site.host, shipment.places, job.manifest

    def send() -> rundir.RunSpec:
        with host.together():
            # The run directory comes first, so that no clean-up removes what is sent for it.
            host.put([*runs_root_marker(places), *_run_directory(job, shipment)])
            tell_hold(fitted)
            _write_known_calls(host, job.work, known, shipment.folder)
            sent = send_listing(
                manifest.files, job.contents.files(), host, places, progress.sending
            )
            link_listing(manifest.code_files, host, places)
            progress.done("upload", sent)
            return provide_venv(job, shipment, progress)

    spec = with_reconnect(send, progress.doing)
    # The data goes after the venv, so that a bad pin is found before a long upload.
    send_models_and_data(fitted, progress)
    return spec


def send_models_and_data(fitted: FittedJob, progress: Progress) -> None:
    job, shipment, host = fitted.job, fitted.shipment, fitted.job.site.host

    def send(data: DataSet) -> str:
        from bundler.transfer.data import send_data

        if not isinstance(host, Agent):
            raise BundleError(f"{job.cluster.name} keeps no --data", "use --include instead")
        tell_hold(fitted)  # A lost connection has ended the agent that was told before.
        return send_data(data, job.site.project.root, host, shipment.places, progress.sending)

    if job.manifest.models:
        from bundler.launch.models import provide_models

        provide = functools.partial(provide_models, fitted, progress, [])
        progress.done("models", with_reconnect(provide, progress.doing))
    for data in (each for each in job.manifest.data if each.place in shipment.spec.data):
        progress.done("data", with_reconnect(functools.partial(send, data), progress.doing))


def tell_hold(fitted: FittedJob) -> None:
    """Keeps the job's hold from counting as idle, until the job is queued or given up."""
    hold, host, shipment = fitted.job.hold, fitted.job.site.host, fitted.shipment
    if hold and isinstance(host, Agent):
        mark = f"{hold.folder}/{rundir.HOLD_QUEUE}/{shipment.spec.id}{rundir.EXPECTED}"
        pause = min((hold.work.hold_seconds or 1) / 4, _LONGEST_SILENCE)
        host.keep_touching(mark, f"{shipment.folder}/{rundir.RECORD}", pause)


def spec_files(shipment: Shipment) -> dict[str, bytes]:
    script = os.fsencode(prepare_script(shipment.common))
    return {rundir.SPEC: records.encode(shipment.spec), rundir.PREPARE_SCRIPT: script}


def uploads_to(folder: str, files: Mapping[str, bytes | None]) -> list[Upload]:
    return [Upload.of(f"{folder}/{name}", data) for name, data in files.items() if data is not None]


def _run_directory(job: JobDescription, shipment: Shipment) -> Iterator[Upload]:
    inputs, calls = job.inputs, job.work.calls
    files = {
        MANIFEST: job.contents.raw_manifest,
        **spec_files(shipment),
        rundir.left_out_file(job.manifest.id): inputs.guard_table or None,
        rundir.STDIN: inputs.stdin,
        rundir.OVERRIDES: inputs.overrides,
    }
    # NFS would remember these as missing, if one host looked before the other had made them.
    first = rundir.task_folder(0) if shipment.spec.tasks == 1 else rundir.TASKS
    files[f"{first}/{rundir.PROBE}"] = b""
    if job.work.is_worker:
        files |= {f"{rundir.INBOXES}/0": b"", rundir.HEARTBEAT: b""}
    yield from uploads_to(shipment.folder, files)
    if calls and calls.count:
        for task in range(calls.tasks):
            chunks = [
                *(inputs.orders.pickled[call] for call in calls.of_task(task)),
                journal.CLOSING,
            ]
            path = f"{shipment.folder}/{rundir.INBOXES}/{task}"
            yield Upload(path, sum(map(len, chunks)), chunks)


def _write_known_calls(host: Host, work: Work, known: KnownCalls, folder: str) -> None:
    """Calls that the cache answers are written as done, so that no task makes them."""
    calls = work.calls
    if calls is None or not known:
        return
    journals: dict[int, list[bytes]] = {}
    files = {}
    for call, (entry, origin) in sorted(known.items()):
        task, name = calls.task_of(call), entry.file and f"{journal.RESULT_PREFIX}{call}.pkl"
        journals.setdefault(task, []).append(
            records.encode(replace(entry, call=call, round=0, file=name)) + b"\n"
        )
        if name:
            files[f"{rundir.task_folder(task)}/{name}"] = f"{origin}/{entry.file}"
    if files:
        host.link(folder, files)
    done, to_run = records.encode(rundir.Outcome("succeeded")), set(tasks_to_run(work, known))
    uploads = []
    for task, lines in journals.items():
        place = f"{folder}/{rundir.task_folder(task)}"
        uploads.append(Upload.of(f"{place}/{rundir.JOURNAL}", b"".join(lines)))
        uploads += [] if task in to_run else [Upload.of(f"{place}/{rundir.OUTCOME}", done)]
    host.put(uploads)
