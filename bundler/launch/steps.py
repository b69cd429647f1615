"""The path from a request to a queued job, which every front end takes."""

from __future__ import annotations

import functools
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundler.backends.base import Rental
from bundler.backends.scheduler import Plan, QueueFull
from bundler.config.files import locked
from bundler.config.resources import as_flags
from bundler.contents.code import ForJob
from bundler.contents.gathering import gather_contents
from bundler.contents.listing import Contents
from bundler.jobs import job_records
from bundler.jobs.handle import JobHandle
from bundler.jobs.housekeeping import tidy_in_passing
from bundler.jobs.job_records import Record
from bundler.jobs.survey import scheduler_of
from bundler.launch.describing import describe_job
from bundler.launch.fitting import MOST_JOBS, FittedJob, fit_to_site, tasks_to_run
from bundler.launch.planning import PLACEHOLDERS, Round, check_offline, plan_shipment
from bundler.launch.queueing import enqueue
from bundler.launch.request import JobDescription, Progress, Request, WrongPlatform
from bundler.launch.staging import KnownCalls, stage, uploads_to
from bundler.project.inventory import Inventory
from bundler.project.variables import describe_variables
from bundler.scan.findings import AbsentFile
from bundler.scan.workspace import data_paths
from bundler.transport.base import ConnectionLost
from bundler.transport.connect import with_reconnect


def launch(request: Request, progress: Progress) -> JobHandle:
    request = with_scheduler_known(with_resumed_job(request, progress))
    with explaining_header(request, progress):
        request.site.connect_early(request.hold)
        inventory = take_inventory(request)
        contents = choose_contents(request, inventory, progress)
        try:
            job = describe_job(request, contents, inventory)
            return submit(job, progress)
        except WrongPlatform as error:  # Only the host can say that its platform differs.
            request = request.for_platform(error)
    return launch(request, progress)


def dry_run(request: Request, progress: Progress) -> tuple[Plan, Contents]:
    """As `launch`, but it contacts nothing, and returns what would be submitted."""
    request = with_resumed_job(request, progress)
    with explaining_header(request, progress):
        inventory = take_inventory(request)
        contents = choose_contents(request, inventory, progress, may_log_in=False)
        job = describe_job(request, contents, inventory)
        check_offline(job)
        scheduler = job.backend().scheduler
        shipment = plan_shipment(job, scheduler, PLACEHOLDERS, Round("<JOB>"))
        return scheduler.plan(shipment.tasks[0]), contents


def with_resumed_job(request: Request, progress: Progress) -> Request:
    if request.to_resume is None:
        return request
    from bundler.launch.resuming import resuming

    return resuming(request, request.to_resume, progress)


def with_scheduler_known(request: Request) -> Request:
    """What a header means depends on the scheduler, so one that no profile names is detected."""
    site = request.site
    if site.cluster.scheduler or not (request.script and request.script.header):
        return request
    cluster = replace(site.cluster, scheduler=scheduler_of(site.host, site.cluster))
    return replace(request, site=replace(site, cluster=cluster))


@contextmanager
def explaining_header(request: Request, progress: Progress) -> Iterator[None]:
    """Says what a job script's header comes to, and adds its lines to an error that they cause."""
    if not (header := request.header):
        yield
        return
    from bundler.launch.header import with_lines

    for note in header.notes:
        progress.note(note)
    try:
        yield
    except BundleError as error:
        raise with_lines(error, header, request.given) from None


def take_inventory(request: Request) -> Inventory:
    """What is here. Its folders are listed, and git is asked, when a later step first looks."""
    project = request.code.project
    data = () if request.bundle else request.code.content.over(project.content).data
    return Inventory(project.root, list(data_paths(project, data)))


def choose_contents(
    request: Request, inventory: Inventory, progress: Progress, may_log_in: bool = True
) -> Contents:
    """What travels: a bundle that was built before, or what the code needs now."""
    if request.bundle:
        if request.resources.gpus:
            from bundler.launch.gpus import refuse_unfit_bundle

            refuse_unfit_bundle(request, request.bundle.manifest)
        _check_command_of_bundle(request, request.bundle)
        return request.bundle
    job = ForJob(request.resources, any(each.gives_files for each in request.after))
    if may_log_in:
        job = replace(job, host_glibc=functools.partial(request.site.glibc, request.resources))
    if request.resources.gpus and not request.resources.venv:
        from bundler.jobs.gpu_cards import cards_for

        cards = functools.partial(cards_for, request.site, request.resources, may_log_in)
        job = replace(job, gpus=functools.cache(cards))
    try:
        contents = gather_contents(request.code_for_site, job, inventory)
    except AbsentFile as error:
        raise _with_writer_named(error, request) if may_log_in else error from None
    if request.resumed_files:
        from bundler.launch.resumed_files import refuse_unclear_files

        refuse_unclear_files(contents, request.resumed_files, request.code)
    progress.built(contents)
    return contents


def _with_writer_named(error: AbsentFile, request: Request) -> BundleError:
    from bundler.jobs.writers import hint_for_output

    site, is_sweep = request.site, bool(request.work.homes)
    with suppress(BundleError):  # The build's own error matters more than our hint.
        error.hint = (
            hint_for_output(site.host, site.cluster.name, error.file, is_sweep) or error.hint
        )
    return error


def _check_command_of_bundle(request: Request, bundle: Contents) -> None:
    """Only now is the command whole. A job that is repeated as it was needs no check."""
    command = request.work.command or (() if request.earlier else bundle.manifest.entry.command)
    if command and bundle.manifest.entry.command and request.work.is_single:
        from bundler.contents.command_check import command_findings

        command_findings(bundle, command, request.site.project, is_for_job=True).raise_errors()


def build_ahead(request: Request) -> Contents:
    """The first two steps alone, for contents that several jobs are to share."""
    return choose_contents(request, take_inventory(request), Progress())


def submit(job: JobDescription, progress: Progress) -> JobHandle:
    check_offline(job)
    work = job.work
    # A profile may turn the cache on for every job, and work that cannot be cached ignores that.
    can_be_cached = (work.is_single or work.is_map) and not (work.homes or work.is_notebook)
    if not (job.resources.cache and can_be_cached) or job.asked.array:
        return _submit_in_room(job, {}, progress)
    from bundler.launch.cache import look_up
    from bundler.launch.cache_keys import key_of

    key = key_of(job)
    say_why = functools.partial(progress.doing, "waiting for an equal ship, to reuse its job")
    with locked(f"cache-{key.shared}", on_wait=say_why):
        earlier, known = look_up(job, key, progress)
        if earlier:
            return earlier
        handle = _submit_in_room(job, known, progress)
        key.remember(handle.record.id)
    return handle


def renew(worker: Record, job: JobDescription) -> None:
    """Gives an Executor's worker that is already queued the bundle of `job`."""
    job, progress = replace(job, site=replace(job.site, rented=worker.address)), Progress()
    # The venv is made in a run of its own, so that the worker never sees half a change.
    spare = fit_to_site(job, Round(os.urandom(4).hex()), progress)
    with _discarding_on_failure(spare):
        spec = stage(spare, {}, progress)
    name, host = f"manifest-{job.manifest.id}.json", job.site.host
    spec = replace(spec, id=worker.id, manifest=name, later_variables=job.asked.env)
    files = {
        rundir.left_out_file(job.manifest.id): job.inputs.guard_table or None,
        name: job.contents.raw_manifest,
        rundir.SPEC: records.encode(spec),
    }
    with_reconnect(lambda: host.put(uploads_to(worker.folder, files)))
    with_reconnect(lambda: host.remove([spare.record.folder]))


def _submit_in_room(job: JobDescription, known: KnownCalls, progress: Progress) -> JobHandle:
    """A map that the queue has no room for is packed into half as many jobs, and tried again."""
    if job.script and job.script.header:
        flags = as_flags(replace(job.asked, env={}, ray=None)).values()
        progress.done(
            "asks", shlex.join(word for words in flags for word in words) or "for the defaults"
        )
    if job.asked.env:
        progress.done("variables", describe_variables(job.asked.env))
    most = job.work.calls.tasks if job.work.calls and not job.work.homes else 1
    while True:
        try:
            return _submit(job, known, progress)
        except QueueFull:
            most = min(most, job.cluster.max_jobs or MOST_JOBS) // 2
            if not most:
                raise
            site = replace(job.site, cluster=replace(job.cluster, max_jobs=most))
            job = replace(job, site=site)


def _submit(job: JobDescription, known: KnownCalls, progress: Progress) -> JobHandle:
    job_id = os.urandom(4).hex()
    with _provisioned(job, job_id, progress) as job:
        fitted = fit_to_site(job, Round(job_id), progress, known)
        with _discarding_on_failure(fitted):
            stage(fitted, known, progress)
            record = enqueue(fitted, progress, is_done=not tasks_to_run(fitted.job.work, known))
    if job.cluster.retention_days:
        tidy_in_passing(job.site, fitted.shipment.places, job.cluster.retention_days)
    handle = JobHandle(record, origin=job.contents.provenance.origin)
    handle.follow(is_fresh=True)
    return handle


@contextmanager
def _provisioned(job: JobDescription, job_id: str, progress: Progress) -> Iterator[JobDescription]:
    """Rents a machine, if the back end does that, and gives it back if no job gets queued."""
    rental = Rental(job_id, job.resources, job.site.credentials, progress.doing, progress.confirm)
    address = job.backend().provision(rental)
    if address != job.site.address:
        job = replace(job, site=replace(job.site, rented=address))
    try:
        yield job
    except BaseException:
        if not job_records.recorded(job_id):
            job.backend().release(job.site.host, job_id, None)
        raise


@contextmanager
def _discarding_on_failure(fitted: FittedJob) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A job that is on record may be queued.
        if not isinstance(error, ConnectionLost) and not job_records.recorded(fitted.record.id):
            with suppress(BundleError):
                fitted.job.site.host.remove([fitted.record.folder])
        raise
