"""The Hub as a host: a bucket for files, and the Jobs API for the scheduler's commands."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import TYPE_CHECKING

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundler.backends.huggingface import scheduler
from bundler.backends.huggingface.bucket import Bucket
from bundler.backends.huggingface.hub import Hub, Refused
from bundler.backends.huggingface.scheduler import Flavor
from bundler.backends.huggingface.settings import HuggingFaceSettings
from bundler.config.units import parse_mem
from bundler.transport.base import Command, HostFacts, Pipe, Reply, Upload

if TYPE_CHECKING:
    from huggingface_hub import JobHardwareInfo, JobInfo

_UNITS_AN_HOUR = {"second": 3600, "minute": 60, "hour": 1}


class Jobs(Bucket):
    def __init__(self, hub: Hub, settings: HuggingFaceSettings) -> None:
        super().__init__(hub, settings.bucket)
        self._settings = settings
        self._secrets: dict[str, dict[str, str]] = {}  # By run directory, until it is submitted.

    @property
    def has_started(self) -> bool:
        return self.hub.has_answered

    def facts(self) -> HostFacts:
        return HostFacts("linux-x86_64", "python3", ())

    def put(self, uploads: Iterable[Upload]) -> None:
        """Secrets never reach the bucket: the service has a safe of its own."""

        def others() -> Iterator[Upload]:
            for upload in uploads:
                folder, name = posixpath.split(upload.path)
                if name == rundir.SECRETS:
                    self._secrets[folder] = json.loads(b"".join(upload.chunks))
                else:
                    yield upload

        super().put(others())

    def run(self, command: Command, on_line: Callable[[str], None] | None = None) -> Reply:
        if isinstance(command, scheduler.RunJob):
            return self._submit(command)
        if isinstance(command, scheduler.FindJobs):
            return _listed(self._labelled(scheduler.MARKER_LABEL, command.argv[-1]))
        if isinstance(command, scheduler.InspectJobs):
            return _listed(filter(None, map(self._inspect, command.argv[3:])))
        if isinstance(command, scheduler.CancelJob):
            return self._cancel(command.argv[-1])
        raise _no_shell()

    def open(self, argv: Sequence[str]) -> Pipe:
        raise _no_shell()

    def flavors(self) -> list[Flavor]:
        with self.hub.asking() as api:
            return list(map(_flavor, api.list_jobs_hardware()))

    def rescue_log(self, job_id: str, folder: str) -> None:
        """A container that never began, or was killed, has said more than the bucket knows."""
        path, namespace = f"{folder}/{rundir.LOG}", self.hub.namespace
        jobs = self._labelled(scheduler.JOB_LABEL, job_id)
        latest = max(jobs, key=lambda job: str(job.created_at), default=None)
        if latest and latest.status.stage == "ERROR":
            with suppress(Refused), self.hub.asking() as api:
                lines = api.fetch_job_logs(job_id=latest.id, namespace=namespace)
                said = "".join(line.removesuffix("\n") + "\n" for line in lines).encode()
                if len(said) > (self.sizes([path])[0] or 0):
                    self.put([Upload.of(path, said)])

    def _submit(self, command: scheduler.RunJob) -> Reply:
        # The label serves as the receipt: a request whose answer was lost may have been taken.
        marker = command.arguments["labels"][scheduler.MARKER_LABEL]
        if earlier := self._labelled(scheduler.MARKER_LABEL, marker):
            return _listed(earlier)
        if command.arguments["flavor"] == scheduler.NO_FLAVOR:
            raise BundleError("no price was agreed on this machine for the job", "ship it again")
        from huggingface_hub import Volume

        ferry = (files("bundle_runner.scripts") / scheduler.FERRY).read_bytes()
        self.put([Upload.of(f"{command.folder}/{scheduler.FERRY}", ferry)])
        secrets = self._secrets.get(command.folder, {})
        try:
            with self.hub.asking() as api:
                job = api.run_job(
                    **command.arguments,
                    secrets=secrets,
                    volumes=[Volume(type="bucket", source=self.id, mount_path=scheduler.MOUNT)],
                    scheduling_timeout=self._settings.startup_seconds,
                    namespace=self.hub.namespace,
                )
        except HostError as error:
            message = _without(secrets.values(), error.message)
            if isinstance(error, Refused):
                return Reply(error.status, message)
            raise type(error)(message, error.hint) from None
        self._secrets.pop(command.folder, None)
        return _listed([job])

    def _labelled(self, label: str, value: str) -> list[JobInfo]:
        namespace = self.hub.namespace
        with self.hub.asking() as api:
            jobs = api.list_jobs(labels={label: value}, namespace=namespace)
            return [job for job in jobs if (job.labels or {}).get(label) == value]

    def _inspect(self, ticket: str) -> JobInfo | None:
        namespace = self.hub.namespace
        try:
            with self.hub.asking() as api:
                return api.inspect_job(job_id=ticket, namespace=namespace)
        except Refused as error:
            if error.status != 404:
                raise
            return None

    def _cancel(self, ticket: str) -> Reply:
        namespace = self.hub.namespace
        try:
            with self.hub.asking() as api:
                api.cancel_job(job_id=ticket, namespace=namespace)
        except Refused as error:
            return Reply(error.status, error.message)
        return Reply(0, "")


def _listed(jobs: Iterable[JobInfo]) -> Reply:
    rows = [
        {"id": job.id, "stage": job.status.stage, "message": job.status.message, "url": job.url}
        for job in jobs
    ]
    return Reply(0, json.dumps(rows))


def _without(secrets: Iterable[str], text: str) -> str:
    """A refusal may quote the request, as it is or escaped."""
    for secret in secrets:
        for form in (json.dumps(secret)[1:-1], repr(secret)[1:-1], *secret.splitlines()):
            text = text.replace(form.strip(), "***") if form.strip() else text
    return text


def _flavor(hardware: JobHardwareInfo) -> Flavor:
    cpus, gpu = re.match(r"\d+", hardware.cpu), hardware.accelerator
    try:
        return Flavor(
            hardware.name,
            int(cpus[0] if cpus else hardware.cpu),
            parse_mem(hardware.ram),
            int(gpu.quantity) if gpu else 0,
            gpu.model if gpu else "",
            hardware.unit_cost_usd * _UNITS_AN_HOUR[hardware.unit_label],
        )
    except (BundleError, KeyError, ValueError):
        message = f"the size or price of the flavor {hardware.name} cannot be read: {hardware}"
        raise HostError(message, "upgrade function-bundler") from None


def _no_shell() -> HostError:
    return HostError("Hugging Face Jobs have no host to run a command on", "ship a job instead")
