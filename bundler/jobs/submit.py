"""Connect, upload, prepare the venv, queue. Every front end comes through `submit`."""

from __future__ import annotations

import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from bundle_runner.errors import BundleError, HostError, suggest
from bundle_runner.manifest import Manifest
from bundler.archive.reader import Bundle
from bundler.config.clusters import known_clusters
from bundler.jobs import ledger
from bundler.jobs.endings import job_error
from bundler.jobs.housekeeping import tidy_in_passing
from bundler.jobs.ledger import Record
from bundler.jobs.planning import PLACEHOLDERS, Places, Request, Shipment, cautions, plan_shipment
from bundler.jobs.progress import Progress
from bundler.jobs.staging import provide_venv, secrets_of, send_job_script, write_run_directory
from bundler.jobs.status import observe
from bundler.jobs.survey import node_groups, scheduler_of, with_python_module
from bundler.jobs.upload import send_bundle
from bundler.schedulers import scheduler_named
from bundler.schedulers.capacity import is_worth_checking, refuse_impossible
from bundler.schedulers.seams import Scheduler
from bundler.transport.agent import Agent
from bundler.transport.connect import connect
from bundler.transport.seams import ConnectionLost, UnknownHost


def dry_run(manifest: Manifest, request: Request) -> Shipment:
    """A scheduler that is still to be detected is shown as Slurm."""
    secrets_of(request)
    scheduler = scheduler_named(request.cluster.scheduler or "slurm")
    return plan_shipment(manifest, request, scheduler, PLACEHOLDERS, "<JOB>")


def host_of(request: Request) -> Agent:
    variables, python = request.project.variables, request.cluster.python
    return connect(request.address, variables, python, request.password)


def submit(bundle: Bundle, request: Request, progress: Progress) -> Record:
    manifest = bundle._manifest
    dry_run(manifest, request)  # Whatever can fail without a login fails before it.
    host = host_of(request)
    places = find_places(host, request)
    request = _fitted(host, request, manifest.python)
    cluster, scheduler_name = request.cluster, scheduler_of(host, request.cluster)
    scheduler = scheduler_named(scheduler_name)
    shipment = plan_shipment(manifest, request, scheduler, places, os.urandom(4).hex())
    progress.done("connect", cluster.name)
    for caution in cautions(manifest, request, scheduler):
        progress.warn(caution)
    resources = cluster.complete(request.resources)
    if is_worth_checking(resources) and (groups := node_groups(host, cluster)):
        refuse_impossible(resources, groups, cluster.name)

    record = Record(
        id=shipment.spec.id,
        entry=manifest.entry.name,
        bundle=manifest.id,
        submitted=time.time(),
        address=request.address,
        host_python=cluster.python,
        scheduler=scheduler_name,
        folder=shipment.folder,
        project=str(request.project.cwd),
        cwd=manifest.cwd,
    )
    with _discarding_on_failure(host, record):
        # The run comes first, so that no clean-up takes what is then sent for it.
        write_run_directory(host, manifest, request, shipment)
        progress.done("upload", send_bundle(bundle, host, places, shipment.spec.code, progress))
        provide_venv(host, manifest, request, shipment, progress)
        send_job_script(host, request, shipment)
    with _signals_held():
        record = _queue(host, scheduler, shipment, record, progress)
    if cluster.retention_days:
        tidy_in_passing(host, places, cluster.retention_days)
    return record


def find_places(host: Agent, request: Request) -> Places:
    """The first words with the host."""
    cluster = request.cluster
    try:
        platform = host.facts().platform
    except UnknownHost as error:
        others = [name for name in known_clusters(request.project) if name != cluster.name]
        raise HostError(error.message, suggest(cluster.name, others, error.hint or "")) from None
    resources = cluster.complete(request.resources)
    image = resources.image if "://" not in (resources.image or "") else None
    expected = list(filter(None, (*resources.mounts.values(), resources.workdir, image)))
    named = [cluster.root, cluster.runs_root or f"{cluster.root}/runs", *expected]
    root, runs, *paths = host.resolve(named)
    for folder in (root, runs):
        if re.search(r"[:\\\n]", folder):  # Neither PYTHONPATH nor Slurm can carry them.
            message = f"{folder!r} holds a colon, a backslash or a line break"
            raise BundleError(message, "set another `root`")
    for path, size in zip(paths, host.sizes(paths) if paths else (), strict=True):
        if size is None:
            hint = "check --mount, --workdir and --image"
            raise BundleError(f"{path} does not exist on {cluster.name}", hint)
    return Places(root, runs, platform, dict(zip(expected, paths, strict=True)))


def _fitted(host: Agent, request: Request, python: str) -> Request:
    """With the host's own Python module, and without waiting for jobs that have succeeded."""
    cluster = request.cluster
    chosen = request.resources.over(cluster.resources).modules
    awaited = []
    statuses = observe(host, request.after) if request.after else []
    for record, status in zip(request.after, statuses, strict=True):
        if not status.has_ended:
            awaited.append(record)
        elif status.state != "succeeded":
            reason = job_error(record.id, status).message
            raise BundleError(f"this job could never start: {reason}", "leave it out of --after")
    cluster = with_python_module(host, cluster, chosen, python)
    return replace(request, cluster=cluster, after=tuple(awaited))


def _queue(
    host: Agent, scheduler: Scheduler, shipment: Shipment, record: Record, progress: Progress
) -> Record:
    ledger.save(record)  # First, so that a job that was queued can always be found.
    try:
        reply = host.run(shipment.plan.submit)
    except ConnectionLost as error:
        hint = f"it may have been queued: see `bundle status {record.id}` before shipping again"
        raise HostError(error.message, hint) from None
    with _discarding_on_failure(host, record):
        record = replace(record, ticket=scheduler.submitted(reply))
    ledger.save(record)
    progress.queued(record)
    return record


@contextmanager
def _discarding_on_failure(host: Agent, record: Record) -> Iterator[None]:
    """Also stops a job that the scheduler took while saying that it had not: it finds no folder."""
    try:
        yield
    except BaseException as error:
        ledger.forget(record)
        if not isinstance(error, ConnectionLost):
            with suppress(BundleError):
                host.remove([record.folder])
        raise


@contextmanager
def _signals_held() -> Iterator[None]:
    """Between `sbatch` and writing its answer down, an interruption would lose the job."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    numbers = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    handlers = {n: signal.signal(n, lambda number, _: held.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for first in held[:1]:
            signal.raise_signal(first)
