"""Connect, upload, prepare the venv, queue. Every front end comes through `submit`."""

from __future__ import annotations

import json
import os
import pickle
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from bundle_runner import records, rundir
from bundle_runner.errors import BundleError, HostError, quoted, suggest
from bundle_runner.manifest import MANIFEST, Manifest
from bundler.archive.reader import Bundle
from bundler.config.clusters import known_clusters
from bundler.config.machine import parse_platform
from bundler.jobs import ledger
from bundler.jobs.ledger import Record
from bundler.jobs.planning import (
    PLACEHOLDERS,
    Places,
    Request,
    Shipment,
    cautions,
    check_platform,
    plan_shipment,
)
from bundler.jobs.progress import Progress
from bundler.jobs.upload import upload_bundle
from bundler.schedulers import scheduler_named
from bundler.schedulers.seams import Scheduler
from bundler.transport.agent import Agent
from bundler.transport.connect import connect
from bundler.transport.seams import ConnectionLost, HostFacts, UnknownHost, Upload


def dry_run(manifest: Manifest, request: Request) -> Shipment:
    """A scheduler that is still to be detected is shown as Slurm."""
    cluster = request.cluster
    if cluster.platform:
        check_platform(manifest, cluster.name, parse_platform(cluster.platform))
    _secrets(request)
    scheduler = scheduler_named(cluster.scheduler or "slurm")
    return plan_shipment(manifest, request, scheduler, PLACEHOLDERS, "<JOB>")


def host_of(request: Request) -> Agent:
    return connect(request.cluster.address, request.project.variables, request.cluster.python)


def submit(bundle: Bundle, request: Request, progress: Progress) -> Record:
    manifest, cluster = bundle._manifest, request.cluster
    dry_run(manifest, request)  # Whatever can fail without a login fails before it.
    host = host_of(request)
    facts = _greet(host, request)
    # A profile's platform is that of its compute nodes, which may differ from the login node's.
    check_platform(
        manifest,
        cluster.name,
        parse_platform(cluster.platform) if cluster.platform else facts.platform,
    )
    scheduler_name = cluster.scheduler or ("slurm" if "sbatch" in facts.programs else "host")
    scheduler = scheduler_named(scheduler_name)
    places = _places(host, request)
    progress.done("connect", cluster.name)
    for caution in cautions(manifest, request, scheduler):
        progress.warn(caution)

    shipment = plan_shipment(manifest, request, scheduler, places, os.urandom(4).hex())
    sent = upload_bundle(bundle, host, places, shipment.spec.code, progress)
    record = Record(
        id=shipment.spec.id,
        entry=manifest.entry.name,
        bundle=manifest.id,
        submitted=time.time(),
        address=cluster.address,
        host_python=cluster.python,
        scheduler=scheduler_name,
        folder=shipment.folder,
        project=str(request.project.cwd),
        cwd=manifest.cwd,
    )
    with _discarding_on_failure(host, record):
        host.put(
            Upload.of(f"{shipment.folder}/{name}", data)
            for name, data in _run_files(manifest, request, shipment)
        )
        progress.done("upload", sent)
        if not shipment.spec.install_in_job:
            progress.done("venv", _prepare(host, shipment, progress))
    with _signals_held():
        return _queue(host, scheduler, shipment, record, progress)


def _greet(host: Agent, request: Request) -> HostFacts:
    try:
        return host.facts()
    except UnknownHost as error:
        others = [name for name in known_clusters(request.project) if name != request.cluster.name]
        raise HostError(
            error.message, suggest(request.cluster.name, others, error.hint or "")
        ) from None


def _places(host: Agent, request: Request) -> Places:
    cluster = request.cluster
    resources = cluster.complete(request.resources)
    expected = list(filter(None, (*resources.mounts.values(), resources.workdir)))
    root, runs, *paths = host.resolve(
        [cluster.root, cluster.runs_root or f"{cluster.root}/runs", *expected]
    )
    for folder in (root, runs):
        if re.search(r"[:\\\n]", folder):  # Neither PYTHONPATH nor Slurm can carry them.
            raise BundleError(
                f"{folder!r} holds a colon, a backslash or a line break", "set another `root`"
            )
    for path, size in zip(paths, host.sizes(paths) if paths else (), strict=True):
        if size is None:
            raise BundleError(
                f"{path} does not exist on {cluster.name}", "check --mount and --workdir"
            )
    return Places(root, runs)


def _secrets(request: Request) -> dict[str, str]:
    variables = request.project.variables
    names = request.cluster.complete(request.resources).secrets
    for name in names:
        if name not in variables:
            raise BundleError(
                f"--secret {name} has no value here", f"set {name} in the environment or in .env"
            )
    return {name: variables[name] for name in names}


def _run_files(
    manifest: Manifest, request: Request, shipment: Shipment
) -> Iterator[tuple[str, bytes]]:
    yield MANIFEST, records.encode(manifest)
    yield rundir.SPEC, records.encode(shipment.spec)
    yield rundir.PREPARE_SCRIPT, os.fsencode(shipment.prepare_script)
    yield rundir.JOB_SCRIPT, os.fsencode(shipment.plan.script)
    if request.overrides:
        yield rundir.OVERRIDES, pickle.dumps(request.overrides, 5)
    if secrets := _secrets(request):
        yield rundir.SECRETS, json.dumps(secrets).encode()


def _prepare(host: Agent, shipment: Shipment, progress: Progress) -> str:
    report: dict[str, str] = {}

    def listen(line: str) -> None:
        if line.startswith(rundir.REPORT_PREFIX):
            report.update(json.loads(line.removeprefix(rundir.REPORT_PREFIX)))
            if "progress" in report:
                progress.doing(report.pop("progress"))

    reply = host.run(shipment.prepare, listen)
    if "error" in report:
        raise HostError(report["error"], report["hint"])
    if "ready" not in report:
        raise HostError(
            f"the cluster's setup lines or modules failed{quoted(reply.output, 30)}",
            "choose modules that exist with --module NAME/VERSION, or fix the cluster's `setup`",
        )
    return report["ready"]


def _queue(
    host: Agent, scheduler: Scheduler, shipment: Shipment, record: Record, progress: Progress
) -> Record:
    ledger.save(record)  # First, so that a job that was queued can always be found.
    try:
        reply = host.run(shipment.plan.submit)
    except ConnectionLost as error:
        hint = (
            f"the job may have been queued: see `bundle status {record.id}` before shipping again"
        )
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
                host.remove(record.folder)
        raise


@contextmanager
def _signals_held() -> Iterator[None]:
    """Between `sbatch` and writing its answer down, an interruption would lose the job."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    numbers = [
        getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
    ]
    handlers = {n: signal.signal(n, lambda number, _: held.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held[:1]:
            signal.raise_signal(number)
