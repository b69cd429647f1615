"""Writes a job's run directory and has its venv made, sending whatever the host proves to lack."""

from __future__ import annotations

import math
import operator
import os
import pickle
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

from bundle_runner.errors import NO_SPACE, BundleError, HostError, is_full_disk_text, quoted
from bundle_runner.formats import journal, records, rundir
from bundle_runner.formats.manifest import MANIFEST, Manifest
from bundle_runner.venvs.indexes import Lacking
from bundle_runner.venvs.preflight import CannotRun
from bundle_runner.venvs.report import VenvReport
from bundler.archive.reader import BundleFile
from bundler.config.folders import cache_folder
from bundler.config.machine import Machine
from bundler.jobs.housekeeping import runs_root_marker
from bundler.jobs.job_records import Record
from bundler.jobs.progress import Progress
from bundler.jobs.request import Request, host_glibc
from bundler.jobs.submitting.left_out import list_left_out
from bundler.jobs.submitting.offline_wheels import (
    send_conda_packages,
    send_pip,
    send_private_wheels,
    send_wheels,
)
from bundler.jobs.submitting.planning import Shipment
from bundler.jobs.tracking.not_sent import fix_for_module
from bundler.jobs.work import ServeCalls, calls_of
from bundler.scan.package_sources import build_of
from bundler.transport.base import Command, DiskFull, Host, Upload

_FRESH_SECONDS = 60
_LACKS = {
    "wheels": "reaches no package index",
    "private": "cannot use a package's own index",
    "pip": "has no pip",
    "conda": "cannot fetch the conda packages",
}
_KILLED = 128  # A shell adds the signal's number to it.
# For each connection and environment: until when its venv counts as checked, and its name.
_FRESH_VENVS: WeakKeyDictionary[Host, dict[object, tuple[float, str]]] = WeakKeyDictionary()


def write_run_directory(
    host: Host, bundle: BundleFile, request: Request, shipment: Shipment
) -> None:
    files = {
        MANIFEST: bundle.raw_manifest,
        rundir.SPEC: records.encode(shipment.spec),
        rundir.PREPARE_SCRIPT: os.fsencode(shipment.prepare_script),
    }
    files |= guard_table(bundle, request, shipment.spec)
    if request.input.data is not None:
        files[rundir.STDIN] = request.input.data
    if request.overrides or request.earlier_overrides:
        files[rundir.OVERRIDES] = pickled_overrides(request)
    host.put(
        [
            *runs_root_marker(shipment.places),
            *uploads_to(shipment.folder, files),
            *_inboxes(request, shipment),
            *_made_ahead(request, shipment),
        ]
    )


def guard_table(bundle: BundleFile, request: Request, spec: rundir.RunSpec) -> dict[str, bytes]:
    """The guard's table, keyed by its file's name in the run directory."""
    if not (spec.is_guarded and bundle.manifest.runner) or spec.hold_seconds:
        return {}
    is_repeated = request.left_out is not None
    content = request.left_out if is_repeated else list_left_out(bundle, request)
    return {rundir.left_out_file(bundle.manifest.id): content} if content else {}


def pickled_overrides(request: Request) -> bytes:
    """An earlier job's are not unpickled here, so the job itself merges the two."""
    earlier = request.earlier_overrides
    if earlier and not request.overrides:
        return earlier.pickled
    if earlier:
        return pickle.dumps(
            _Call(operator.or_, _Call(pickle.loads, earlier.pickled), request.overrides), 5
        )
    return pickle.dumps(request.overrides, 5)


class _Call:
    def __init__(self, function: object, *arguments: object) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


def uploads_to(folder: str, files: Mapping[str, bytes]) -> list[Upload]:
    return [Upload.of(f"{folder}/{name}", data) for name, data in files.items()]


def provide_venv(
    host: Host, manifest: Manifest, request: Request, shipment: Shipment, progress: Progress
) -> rundir.RunSpec:
    """Gives the spec, with whatever had to be sent for it."""
    spec, install, places = shipment.spec, request.cluster.install, shipment.places
    supplied: set[str] = set()
    target, project = Machine(manifest.python, shipment.platform), request.project
    target = replace(target, glibc=host_glibc(host, request) or target.glibc)

    private = [pin for pin in manifest.pins(with_ray=False) if pin.index]
    if spec.install_in_job:
        # It could not ask for them later. PyTorch's are public, and it may build what has no wheel.
        private = [replace(pin, optional=True) for pin in private if not build_of(pin.index or "")]

    def supply(what: str) -> None:
        nonlocal spec
        supplied.add(what)
        if what == "pip":
            packages = replace(spec.packages, pip=send_pip(host, places, progress))
        elif what == "conda":
            folder = send_conda_packages(manifest, host, places, progress)
            packages = replace(spec.packages, conda=folder)
        elif what == "private":
            folder = send_private_wheels(private, target, project, host, places, progress)
            packages = replace(spec.packages, private=folder)
        else:
            folder = send_wheels(manifest, spec.ray, target, project, host, places, progress)
            packages = replace(spec.packages, uploaded=folder)
        spec = replace(spec, packages=packages)
        host.put([Upload.of(f"{shipment.folder}/{rundir.SPEC}", records.encode(spec))])

    if install == "upload" and not spec.venv:
        supply("wheels")
    elif spec.install_in_job and not spec.venv and private:
        supply("private")
    has_local_channel = any(pin.url.startswith("file:") for pin in manifest.conda)
    if manifest.conda and not spec.venv and (install == "upload" or has_local_channel):
        supply("conda")
    if spec.install_in_job and shipment.pull:
        _pull_image(host, shipment.pull)
    while not spec.install_in_job:
        try:
            summary = _prepare_unless_fresh(host, manifest, shipment, request.hold, progress)
            progress.done("venv", summary)
            break
        except CannotRun as error:
            fix = error.module and fix_for_module(error.module, request.project)
            raise CannotRun(error.message, fix or error.hint) from None
        except Lacking as error:
            may_upload = install == "auto" and not request.cluster.is_here
            if error.what in supplied or (error.what in ("wheels", "conda") and not may_upload):
                raise
            progress.doing(
                f"{request.cluster.name} {_LACKS[error.what]}, so it is supplied from here"
            )
            supply(error.what)
    return spec


def secrets_of(request: Request) -> dict[str, str]:
    variables = request.project.variables
    names = request.cluster.complete(request.resources).secrets
    for name in names:
        if name not in variables:
            hint = f"set {name} in the environment or in .env"
            raise BundleError(f"--secret {name} has no value here", hint)
    return {name: variables[name] for name in names}


def _inboxes(request: Request, shipment: Shipment) -> Iterator[Upload]:
    calls = calls_of(request.work)
    if calls and calls.count:
        for task in range(calls.tasks):
            chunks = [*(request.orders[call] for call in calls.of_task(task)), journal.CLOSING]
            path = f"{shipment.folder}/{rundir.INBOXES}/{task}"
            yield Upload(path, sum(map(len, chunks)), chunks)


def _pull_image(host: Host, pull: Command) -> None:
    reply = host.run(pull)
    if reply.status:
        raise HostError(f"the image could not be pulled{quoted(reply.output)}", "check --image")


def _made_ahead(request: Request, shipment: Shipment) -> list[Upload]:
    """NFS would remember these as missing, if one host looked before the other had made them."""
    first = rundir.task_folder(0) if shipment.spec.tasks == 1 else rundir.TASKS
    names = [f"{first}/{rundir.PROBE}"]
    if isinstance(request.work, ServeCalls):
        names += [f"{rundir.INBOXES}/0", rundir.HEARTBEAT]
    return uploads_to(shipment.folder, dict.fromkeys(names, b""))


def _prepare_unless_fresh(
    host: Host, manifest: Manifest, shipment: Shipment, hold: Record | None, progress: Progress
) -> str:
    """Asking takes most of a submission's time, and the job will check its venv anyway.

    A job in a hold starts at once and so fails at once. The host is asked only once per hold.
    """
    spec, task, fresh = shipment.spec, shipment.tasks[0], _FRESH_VENVS.setdefault(host, {})
    key = (
        manifest.environment_id,
        spec.ray,
        spec.root,
        spec.packages,
        spec.stage_env,
        records.identify(list(map(manifest.inputs_of, manifest.extensions))),
        task.setup,
        task.runner[:-1],
        spec.preflight and (manifest.sure_imports, manifest.host_programs, spec.command[:1]),
        manifest.host_inputs,
    )
    until, name = fresh.get(key, (0.0, ""))
    memo = cache_folder("holds") / records.identify([hold.id, key]) if hold else None
    if memo and memo.exists():
        until, name = math.inf, memo.read_text()
    if time.time() < until and not spec.rebuild_env and not spec.venv:
        host.put([Upload.of(f"{shipment.folder}/{rundir.VENVS}/{name}", b"")])
        return "reused"
    report = _prepare(host, shipment, progress)
    if report.venv:
        fresh[key] = (time.time() + _FRESH_SECONDS, report.venv)
    if report.venv and memo:
        records.publish(memo, report.venv.encode())
    return str(report.ready)


def _prepare(host: Host, shipment: Shipment, progress: Progress) -> VenvReport:
    report, has_begun = VenvReport(), False

    def listen(line: str) -> None:
        nonlocal report, has_begun
        heard = VenvReport.parse(line)
        has_begun |= heard is not None
        if heard and heard.progress:
            progress.doing(heard.progress)
        elif heard:
            report = heard

    reply = host.run(shipment.prepare, listen)
    report.raise_if_failed()
    if report.ready is not None:
        return report
    said = quoted("".join(x for x in reply.output.splitlines(True) if not VenvReport.parse(x)), 30)
    if is_full_disk_text(said):
        raise DiskFull(f"the venv could not be made{said}", NO_SPACE)
    if has_begun or reply.status < 0 or reply.status > _KILLED:
        raise HostError(
            f"the login node ended the process that makes the venv (status {reply.status}){said}",
            'it may limit memory or CPU time: set install = "job" in the profile',
        )
    raise HostError(
        f"the cluster's setup lines, modules or image failed{said}",
        "choose modules that exist with --module NAME/VERSION, or fix `setup` or --image",
    )
