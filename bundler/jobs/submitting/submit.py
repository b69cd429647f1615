"""Connect, upload, prepare the venv, queue. Every front end comes through `submit`."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import RUNNER, Manifest
from bundler.archive.arguments import spelled_out
from bundler.archive.reader import BundleFile, members
from bundler.backends.base import Backend, Rental
from bundler.backends.capacity import doubt_default, is_worth_checking, refuse_impossible
from bundler.backends.registry import ASSUMED
from bundler.backends.scheduler import QueueFull
from bundler.config.resources import Resources
from bundler.jobs import job_records
from bundler.jobs.housekeeping import tidy_in_passing
from bundler.jobs.job_records import Record
from bundler.jobs.progress import Progress
from bundler.jobs.request import Request, backend_for, find_places, host_of
from bundler.jobs.submitting.data_upload import send_data
from bundler.jobs.submitting.holds import in_hold, keep_hold_open
from bundler.jobs.submitting.known_calls import tasks_to_run, write_known_calls
from bundler.jobs.submitting.planning import PLACEHOLDERS, Round, Shipment, plan_shipment, title_of
from bundler.jobs.submitting.queueing import enqueue
from bundler.jobs.submitting.site_limits import MOST_JOBS, fit, pack
from bundler.jobs.submitting.staging import (
    guard_table,
    provide_venv,
    secrets_of,
    uploads_to,
    write_run_directory,
)
from bundler.jobs.submitting.upload import send_bundle
from bundler.jobs.submitting.validate import cautions, dropped_options, with_runner_checked
from bundler.jobs.submitting.variables import with_variables
from bundler.jobs.survey import node_groups, scheduler_of
from bundler.jobs.work import Hold, ManyCalls, OneCall, RunCommand, StoredWork
from bundler.project.variables import describe_variables
from bundler.scan.entries.command_line import refuse_secrets
from bundler.transport.agent import Agent
from bundler.transport.base import ConnectionLost, Host
from bundler.transport.connect import with_reconnect


def dry_run(manifest: Manifest, request: Request) -> Shipment:
    """A scheduler that is still to be detected is shown as the usual one."""
    request = with_variables(manifest, _with_entry_command(manifest, in_hold(request)))
    secrets_of(request)
    backend = backend_of(request)
    backend.check()
    return plan_shipment(manifest, request, backend.scheduler, PLACEHOLDERS, Round("<JOB>"))


def checked(bundle: BundleFile, request: Request) -> Request:
    """Whatever can fail without a login fails here."""
    request = _with_entry_command(bundle.manifest, in_hold(request))
    request = with_variables(bundle.manifest, request)
    # The command and the arguments may have been given after the build, which checks its own.
    refuse_secrets(StoredWork.of(request.work).command or [""], request.project.variables)
    for name, value in request.overrides.items():
        refuse_secrets([repr(value)], request.project.variables, f"the argument {name!r}")
    dry_run(bundle.manifest, request if request.cluster.scheduler else _without_options(request))
    runners = (b"".join(data) for each, data in members(bundle, False) if each.path == RUNNER)
    return with_runner_checked(request, lambda: next(runners))


def submit(bundle: BundleFile, request: Request, progress: Progress) -> Record:
    request = checked(bundle, request)
    if request.resources.env:
        progress.done("variables", describe_variables(request.resources.env))
    work = request.work
    most = work.calls.tasks if isinstance(work, ManyCalls) and not work.homes else 1
    while True:
        try:
            return _submit(bundle, request, progress)
        except QueueFull:
            # The room has gone since it was measured, or the scheduler could not be asked for it.
            most = min(most, request.cluster.max_jobs or MOST_JOBS) // 2
            if not most:
                raise
            request = replace(request, cluster=replace(request.cluster, max_jobs=most))


def _submit(bundle: BundleFile, request: Request, progress: Progress) -> Record:
    manifest, job_id = bundle.manifest, os.urandom(4).hex()
    with _rented(request, job_id, progress) as request:
        host = host_of(request)
        request, shipment, record = arrange(host, manifest, request, Round(job_id), progress)
        record = replace(record, arguments=_arguments(bundle, request), git=bundle.git)
        with _discarding_on_failure(host, record):
            _stage(host, bundle, request, shipment, progress)
            record = enqueue(host, request, shipment, record, progress)
    if request.cluster.retention_days:
        tidy_in_passing(host, shipment.places, request.cluster.retention_days)
    return record


def _arguments(bundle: BundleFile, request: Request) -> dict[str, str]:
    stored = {each.name: each.summary for each in bundle.manifest.arguments} | bundle.arguments
    earlier = request.earlier_overrides.texts if request.earlier_overrides else {}
    return {**stored, **earlier, **spelled_out(request.overrides)}


def arrange(
    host: Host, manifest: Manifest, request: Request, round: Round, progress: Progress
) -> tuple[Request, Shipment, Record]:
    """Asks the host all that planning needs. It writes nothing there, except to a hold."""
    has_image_file = not backend_of(request).scheduler.capabilities.applies_image
    places = with_reconnect(lambda: find_places(host, request, has_image_file), progress.doing)
    cluster, scheduler_name = request.cluster, scheduler_of(host, request.cluster)
    backend, resources = backend_for(request, scheduler_name), cluster.complete(request.resources)
    scheduler, queue = backend.scheduler, backend.queue(host).for_job(resources)
    fitted = with_reconnect(lambda: fit(host, request, manifest.python), progress.doing)
    first = plan_shipment(manifest, fitted, scheduler, places, round).tasks[0]
    packing = functools.partial(pack, queue, fitted, round, first, progress)
    fitted, round = with_reconnect(packing, progress.doing)
    if unknown := request.known and tasks_to_run(fitted):
        round = replace(round, tasks=unknown)
    shipment = plan_shipment(manifest, fitted, scheduler, places, round)
    progress.done("connect", cluster.name)
    if request.hold:
        keep_hold_open(request.hold, round.job_id, progress)
    for caution in cautions(manifest, resources, scheduler.capabilities, shipment.spec.ray):
        if not isinstance(request.work, Hold):
            progress.warn(caution)
    for caution in dropped_options(manifest, request):
        progress.warn(caution)
    if shipment.tasks[0].after and scheduler.capabilities.after_caveat:
        progress.warn(scheduler.capabilities.after_caveat)
    if is_worth_checking(resources) and not request.hold:
        groups = with_reconnect(lambda: node_groups(host, cluster, resources), progress.doing)
        for task in shipment.tasks if groups else ():
            refuse_impossible(task.resources, groups, cluster.name)
        if doubt := doubt_default(shipment.tasks[0].resources, groups):
            progress.warn(doubt)
    record = Record(
        id=round.job_id,
        entry=title_of(manifest, request.work),
        bundle=manifest.id,
        code=manifest.code_id,
        submitted=time.time(),
        address=request.address,
        host_python=cluster.python,
        scheduler=scheduler_name,
        folder=shipment.folder,
        project=str(request.project.cwd),
        cwd=manifest.cwd,
        resources=replace(
            fitted.resources,
            on=request.hold.id if request.hold else None,
            escalate=resources.escalate,
        ),
        work=StoredWork.of(fitted.work, request.log_copy),
        after=shipment.spec.after,
        retries=shipment.spec.retries,
        round=round.number,
        stdout_files=shipment.spec.nodes if request.splits_output else 0,
    )
    return fitted, shipment, record


def renew(record: Record, bundle: BundleFile, request: Request, progress: Progress) -> None:
    """Gives a worker that is already queued another bundle, for the orders that name it."""
    request = with_variables(bundle.manifest, replace(request, rented=record.address))
    host, manifest = host_of(request), bundle.manifest
    # The venv is made in a run of its own, so that the worker never sees half a change.
    request, trial, spare = arrange(host, manifest, request, Round(os.urandom(4).hex()), progress)
    with _discarding_on_failure(host, spare):
        spec = _stage(host, bundle, request, trial, progress)
    name = f"manifest-{manifest.id}.json"
    spec = replace(spec, id=record.id, manifest=name, later_variables=request.resources.env)
    files = guard_table(bundle, request, spec)
    files |= {name: bundle.raw_manifest, rundir.SPEC: records.encode(spec)}
    with_reconnect(lambda: host.put(uploads_to(record.folder, files)))
    with_reconnect(lambda: host.remove([spare.folder]))


def _stage(
    host: Host, bundle: BundleFile, request: Request, shipment: Shipment, progress: Progress
) -> rundir.RunSpec:
    manifest, places, code = bundle.manifest, shipment.places, shipment.spec.code

    def stage() -> rundir.RunSpec:
        with host.together():
            # The run comes first, so that no clean-up takes what is then sent for it.
            write_run_directory(host, bundle, request, shipment)
            write_known_calls(host, request, shipment.folder)
            progress.done("upload", send_bundle(bundle, host, places, code, progress))
            return provide_venv(host, manifest, request, shipment, progress)

    spec = with_reconnect(stage, progress.doing)
    # After the venv, so that a bad pin is found before a long upload.
    for data in (each for each in manifest.data if each.place in spec.data):
        if not isinstance(host, Agent):
            raise BundleError(f"{request.cluster.name} keeps no --data", "use --include instead")
        send = functools.partial(send_data, data, request.project.root, host, places, progress)
        progress.done("data", with_reconnect(send, progress.doing))
    return spec


def _without_options(request: Request) -> Request:
    """They mean nothing until the scheduler has been detected."""
    cluster, asked = request.cluster, request.cluster.complete(request.resources)
    cluster = replace(cluster, resources=Resources(), gpu_options={})
    return replace(request, cluster=cluster, resources=replace(asked, options={}))


def _with_entry_command(manifest: Manifest, request: Request) -> Request:
    if isinstance(request.work, OneCall) and manifest.entry.command:
        return replace(request, work=RunCommand(manifest.entry.command))
    return request


def backend_of(request: Request) -> Backend:
    return backend_for(request, request.cluster.scheduler or ASSUMED)


@contextmanager
def _rented(request: Request, job_id: str, progress: Progress) -> Iterator[Request]:
    resources = request.cluster.complete(request.resources)
    rental = Rental(job_id, resources, request.credentials, progress.doing, progress.confirm)
    request = replace(request, rented=backend_of(request).provision(rental))
    try:
        yield request
    except BaseException:
        if not job_records.recorded(job_id):
            backend_of(request).release(host_of(request), job_id, None)
        raise


@contextmanager
def _discarding_on_failure(host: Host, record: Record) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A job that is on record may be queued.
        if not isinstance(error, ConnectionLost) and not job_records.recorded(record.id):
            with suppress(BundleError):
                host.remove([record.folder])
        raise
