"""Puts a job's models on the host: the login node fetches what it can, and the laptop the rest."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from bundle_runner.downloads.libraries import LIBRARIES, folders_of
from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Member, Model
from bundle_runner.venvs.report import VenvReport
from bundler.backends.script import fetch_script, shell_for
from bundler.config.units import counted, show_size
from bundler.contents.listing import Chunks, Payload
from bundler.launch.fitting import FittedJob
from bundler.launch.request import JobDescription, Progress
from bundler.pin.models.hub import Hub, NoAnswer, Refused
from bundler.scan.modules.environment import project_environment
from bundler.transfer.send import send_listing
from bundler.transport.base import Command

ASKS_ABOVE_BYTES = 10 * 10**9


def provide_models(fitted: FittedJob, progress: Progress, is_agreed: list[bool]) -> str:
    """Returns a summary. `is_agreed` remembers the user's answer when the connection is lost."""
    job, spec = fitted.job, fitted.shipment.spec
    models = [m for m in job.manifest.models if m.library != "hub" or not spec.fetches_models]
    lacking = at_first = _lacking(fitted, models)
    if _size(lacking) > ASKS_ABOVE_BYTES and not is_agreed and sys.stdin and sys.stdin.isatty():
        names = ", ".join(m.flag for m in models if set(m.files) & lacking)
        if not progress.confirm(
            f"Put {show_size(_size(lacking))} on {job.cluster.name} for {names}?"
        ):
            raise BundleError("nothing was submitted", "go without a model with --exclude NAME")
        is_agreed.append(True)
    from_hub = {
        file for model in models if model.library == "hub" for file in model.files
    } & lacking
    if from_hub and not spec.install_in_job:
        _fetch_on_host(fitted, _size(from_hub), progress)
        lacking = _lacking(fitted, models)
    steps = [f"{job.cluster.name} fetched {show_size(_size(at_first - lacking))}"] * (
        lacking != at_first
    )
    if lacking:
        files, places = _copies_here(job, models, lacking), fitted.shipment.places
        sent = send_listing(list(lacking), files, job.site.host, places, progress.sending)
        steps.append(f"sent {sent}")
    names = ", ".join(model.flag for model in job.manifest.models)
    count = counted(len(job.manifest.models), "download")
    return f"{names if len(names) < 80 else count}: {'; '.join(steps) or 'nothing new'}"


def _lacking(fitted: FittedJob, models: list[Model]) -> set[Member]:
    files = [file for model in models for file in model.files]
    blobs = [fitted.shipment.places.blob(file.sha256) for file in files]
    sizes = fitted.job.site.host.touch(blobs)
    return {file for file, size in zip(files, sizes, strict=True) if size != file.size}


def _size(files: set[Member]) -> int:
    return sum({file.sha256: file.size for file in files}.values())


def _fetch_on_host(fitted: FittedJob, total: int, progress: Progress) -> None:
    def listen(line: str) -> None:
        if (report := VenvReport.parse(line)) and report.fetched:
            progress.sending(min(report.fetched, total), total, "download")

    task = fitted.shipment.common
    fitted.job.site.host.run(Command((*shell_for(task), "-c", fetch_script(task))), listen)
    progress.sending(total, total, "download")


def _copies_here(
    job: JobDescription, models: list[Model], lacking: set[Member]
) -> Iterator[tuple[Member, Chunks]]:
    """All are found before any is sent, so that the connection does not wait for a download."""
    hub, payloads = Hub(job.site.project.variables), []
    for model, file in ((m, file) for m in models for file in m.files if file in lacking):
        path = _fetch_here(hub, model, file) if model.library == "hub" else _find(job, model, file)
        payload = Payload.of(file.path, path)
        if payload.member.sha256 != file.sha256:
            hint = "if it is damaged, remove it; if it is newer, build again"
            raise BundleError(f"{path} is not the file that the bundle has pinned", hint)
        payloads.append(payload)
    return ((payload.member, payload.chunks()) for payload in payloads)


def _fetch_here(hub: Hub, model: Model, file: Member) -> Path:
    try:
        return hub.fetch(model.name, model.kind, model.commit, file.path)
    except Refused as error:
        raise BundleError(f"the host lacks {model.flag}, {error.message}", error.hint) from None
    except NoAnswer as error:
        hint = "ship it from a machine that reaches the Hub"
        raise BundleError(f"the host lacks {model.flag}: {error.message}", hint) from None


def _find(job: JobDescription, model: Model, file: Member) -> Path:
    project = job.site.project
    venv = str(project_environment(project).programs.parent)
    folders = folders_of(LIBRARIES[model.library], project.variables, venv)
    for path in (Path(folder, file.path) for folder in folders):
        if os.path.isfile(path):
            return path
    message = f"the host lacks {model.flag}, and {folders[0]} has no {file.path}"
    raise BundleError(message, "run the code here once, so that the library downloads it")
