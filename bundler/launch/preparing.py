"""Has a job's venv made on the host, and sends whatever the host proves to lack for that."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from bundle_runner.errors import NO_SPACE, HostError, is_full_disk_text, quoted
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import Manifest, Pin
from bundle_runner.venvs.indexes import Indexes, Lacking
from bundle_runner.venvs.report import CannotRun, VenvReport
from bundler.backends.scheduler import Task
from bundler.backends.script import pull_script, shell_for
from bundler.config.files import cache_folder
from bundler.config.machine import Machine
from bundler.contents.listing import Payload, listed_files
from bundler.launch.planning import Shipment
from bundler.launch.request import JobDescription, Progress
from bundler.scan.modules.installed import Installed
from bundler.scan.package_sources import build_of
from bundler.transfer.send import link_listing, send_listing
from bundler.transport.base import Command, DiskFull, Host, Upload

_FRESH_SECONDS = 60
_PIP_ZIP = "pip.pyz"
_LACKS = {
    "wheels": "reaches no package index",
    "private": "cannot use a package's own index",
    "pip": "has no pip",
    "conda": "cannot fetch the conda packages",
}
_KILLED = range(128 + 1, 128 + 65)  # A shell adds the signal's number to 128.
# For each connection and environment: until when its venv counts as checked, and its name.
_FRESH_VENVS: WeakKeyDictionary[Host, dict[object, tuple[float, str]]] = WeakKeyDictionary()


def provide_venv(job: JobDescription, shipment: Shipment, progress: Progress) -> rundir.RunSpec:
    """Returns the spec, with whatever had to be sent for the venv."""
    cluster, supplied = job.cluster, _known_lacks(job, shipment.spec)
    for what in supplied:
        shipment = _supply(what, job, shipment, progress)
    task = shipment.common
    if shipment.spec.install_in_job:
        if task.pulled_image and job.backend().scheduler.capabilities.prepares:
            _pull_image(job.site.host, task)
        return shipment.spec
    may_upload = cluster.install == "auto" and not cluster.is_here
    while True:
        try:
            progress.done("venv", _prepare_unless_fresh(job, shipment, progress))
            return shipment.spec
        except CannotRun as error:
            from bundler.jobs.results import fix_for_module

            fix = error.module and fix_for_module(error.module, job.site.project)
            raise CannotRun(error.message, fix or error.hint) from None
        except Lacking as error:
            if error.what in supplied or (error.what in ("wheels", "conda") and not may_upload):
                raise
            lack = f"cannot install {', '.join(error.pins)}" if error.pins else _LACKS[error.what]
            progress.doing(f"{cluster.name} {lack}, so it is supplied from here")
            supplied.append(error.what)
            shipment = _supply(error.what, job, shipment, progress, error.pins)


def _known_lacks(job: JobDescription, spec: rundir.RunSpec) -> list[str]:
    """What is sent without waiting for the host to ask."""
    if spec.venv:
        return []
    lacks, is_upload = [], job.cluster.install == "upload"
    if is_upload:
        lacks.append("wheels")
    elif spec.install_in_job and _private_pins(job.manifest, spec, ()):
        lacks.append("private")
    if any(is_upload or pin.url.startswith("file:") for pin in job.manifest.conda):
        lacks.append("conda")
    return lacks


def _private_pins(manifest: Manifest, spec: rundir.RunSpec, names: Sequence[str]) -> list[Pin]:
    """Those that the host has named, or else those with a source of their own.

    If one cannot be had here either, the host says why it has failed there.
    """
    pins = [replace(pin, optional=True) for pin in manifest.pip_pins(spec.ray)]
    if names:
        return [pin for pin in pins if pin.key in names and pin.key not in manifest.wheels]
    # A job that makes its own venv cannot ask later. It can reach PyTorch's public indexes.
    pins = [pin for pin in pins if not (spec.install_in_job and build_of(pin.index or ""))]
    return [pin for pin in pins if pin.url or pin.index]


def _supply(
    what: str,
    job: JobDescription,
    shipment: Shipment,
    progress: Progress,
    names: Sequence[str] = (),
) -> Shipment:
    """Sends one of `_LACKS`, and tells the job's spec where that is."""
    from bundler.pin import supplies

    manifest, spec, host, project = job.manifest, shipment.spec, job.site.host, job.site.project
    target = Machine(
        manifest.python, shipment.platform, job.site.glibc(job.resources) or Machine.glibc
    )
    target = replace(target, is_free_threaded=manifest.is_free_threaded)
    indexes = Indexes.of_this_machine().adding(manifest.indexes)
    installed = Installed(job.contents.provenance.import_path)
    fetcher = supplies.Fetcher(target, indexes, project, installed)
    if what == "pip":
        payloads = [Payload.of(_PIP_ZIP, supplies.pip_zip())]
    else:
        if what == "conda":
            progress.doing("fetching the conda packages here")
            files = supplies.conda_packages(manifest)
        elif what == "private":
            files = list(fetcher.wheels_for(_private_pins(manifest, spec, names)).values())
        else:
            progress.doing(f"fetching wheels for {target.platform} here")
            files = supplies.all_wheels(manifest, spec.ray, fetcher)
        payloads = [Payload.of(name, file) for name, file in {f.name: f for f in files}.items()]
    listing, places = [payload.member for payload in payloads], shipment.places
    sent = send_listing(listing, listed_files(payloads), host, places, progress.sending)
    folder = link_listing(listing, host, places)
    progress.done("wheels" if what == "private" else what, sent)
    where: dict[str, Any] = {
        "uploaded" if what == "wheels" else what: f"{folder}/{_PIP_ZIP}"
        if what == "pip"
        else folder
    }
    spec = replace(spec, packages=replace(spec.packages, **where))
    host.put([Upload.of(f"{shipment.folder}/{rundir.SPEC}", records.encode(spec))])
    return replace(shipment, spec=spec)


def _pull_image(host: Host, task: Task) -> None:
    reply = host.run(Command((*shell_for(task), "-c", pull_script(task))))
    if reply.status:
        raise HostError(f"the image could not be pulled{quoted(reply.output)}", "check --image")


def _prepare_unless_fresh(job: JobDescription, shipment: Shipment, progress: Progress) -> str:
    """Asking takes most of a submission's time, and the job will check its venv anyway.

    A job in a hold starts at once and so fails at once. The host is asked only once per hold.
    """
    host, manifest, hold = job.site.host, job.manifest, job.hold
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
        records.identify([manifest.script, spec.replaced_modules]),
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

    reply = host.run(
        Command((*shell_for(shipment.common), rundir.PREPARE_SCRIPT), shipment.folder), listen
    )
    report.raise_if_failed()
    if report.ready is not None:
        return report
    said = quoted("".join(x for x in reply.output.splitlines(True) if not VenvReport.parse(x)), 30)
    if is_full_disk_text(said):
        raise DiskFull(f"the venv could not be made{said}", NO_SPACE)
    if has_begun or reply.status < 0 or reply.status in _KILLED:
        raise HostError(
            f"the login node ended the process that makes the venv (status {reply.status}){said}",
            'it may limit memory or CPU time: set install = "job" in the profile',
        )
    raise HostError(
        f"the cluster's setup lines, modules or image failed{said}",
        "choose modules that exist with --module NAME/VERSION, or fix `setup` or --image",
    )
