"""The Hub's Jobs API as a queue."""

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
from bundle_runner.formats.rundir import Failure
from bundler.backends.huggingface import scheduler
from bundler.backends.huggingface.bucket import Bucket
from bundler.backends.huggingface.hub import Hub, Refused
from bundler.backends.huggingface.scheduler import Flavor, HuggingFace
from bundler.backends.queue import JobQueue
from bundler.backends.scheduler import Report, Reports, SchedulerJobId, Task
from bundler.config.units import parse_mem
from bundler.transport.base import Command, ConnectionLost, HostFacts, Pipe, Reply, Upload

if TYPE_CHECKING:
    from huggingface_hub import JobHardwareInfo, JobInfo


_UNITS_AN_HOUR = {"second": 3600, "minute": 60, "hour": 1}


class HubHost(Bucket):
    def __init__(self, hub: Hub, bucket: str) -> None:
        super().__init__(hub, bucket)
        self.secrets: dict[str, dict[str, str]] = {}  # By run directory, until it is submitted.

    @property
    def has_started(self) -> bool:
        return self.hub.has_answered

    def facts(self) -> HostFacts:
        return HostFacts("linux-x86_64", "python3")

    def put(self, uploads: Iterable[Upload]) -> None:
        """Secrets never reach the bucket: they go to the service with the submission."""

        def others() -> Iterator[Upload]:
            for upload in uploads:
                folder, name = posixpath.split(upload.path)
                if name == rundir.SECRETS:
                    self.secrets[folder] = json.loads(b"".join(upload.chunks))
                else:
                    yield upload

        super().put(others())

    def run(self, command: Command, on_line: Callable[[str], None] | None = None) -> Reply:
        raise _no_shell()

    def open(self, argv: Sequence[str]) -> Pipe:
        raise _no_shell()


def _no_shell() -> HostError:
    return HostError("Hugging Face Jobs have no host to run a command on", "ship a job instead")


class HubQueue(JobQueue):
    def __init__(self, host: HubHost, planner: HuggingFace, startup_seconds: int | None) -> None:
        self._host, self._hub = host, host.hub
        self._planner, self._startup_seconds = planner, startup_seconds

    def submit(self, task: Task, receipt: str) -> str:
        # The label serves as the receipt: a request whose answer was lost may have been taken.
        if earlier := self.find(task.marker):
            return earlier
        arguments = self._planner.run_arguments(task)
        if arguments["flavor"] == scheduler.NO_FLAVOR:
            raise BundleError("no price was agreed on this machine for the job", "ship it again")
        from huggingface_hub import Volume

        sync = (files("bundle_runner.scripts") / scheduler.SYNC_SCRIPT).read_bytes()
        self._host.put([Upload.of(f"{task.folder}/{scheduler.SYNC_SCRIPT}", sync)])
        secrets = self._host.secrets.get(task.folder, {})
        try:
            with self._hub.asking() as api:
                volume = Volume(type="bucket", source=self._host.id, mount_path=scheduler.MOUNT)
                job = api.run_job(
                    **arguments,
                    secrets=secrets,
                    volumes=[volume],
                    scheduling_timeout=self._startup_seconds,
                    namespace=self._hub.namespace,
                )
        except HostError as error:
            message = _without(secrets.values(), error.message)
            if isinstance(error, Refused):
                is_about_account = error.status in (401, 402, 403)
                hint = error.hint if is_about_account else "check --image and the profile"
                raise HostError(f"the job was refused: {message}", hint) from None
            raise type(error)(message, error.hint) from None
        self._host.secrets.pop(task.folder, None)
        return job.id

    def reports(self, ids: Sequence[SchedulerJobId]) -> Reports:
        return {job.id: self._report(job) for each in ids if (job := self._inspect(each.id))}

    def cancel(self, job: SchedulerJobId) -> str | None:
        namespace = self._hub.namespace
        try:
            with self._hub.asking() as api:
                api.cancel_job(job_id=job.id, namespace=namespace)
        except Refused as error:
            return error.message
        return None

    def find(self, marker: str) -> str | None:
        return next((job.id for job in self._labelled(scheduler.MARKER_LABEL, marker)), None)

    def rescue_log(self, job_id: str, folder: str) -> None:
        """Copies the service's log, since a container that was killed uploaded none or part."""
        path = f"{folder}/{rundir.LOG}"
        jobs = self._labelled(scheduler.JOB_LABEL, job_id)
        latest = max(jobs, key=lambda job: str(job.created_at), default=None)
        if latest and latest.status.stage == "ERROR":
            said = self._log_of(latest.id)
            with suppress(Refused):
                if len(said) > (self._host.sizes([path])[0] or 0):
                    self._host.put([Upload.of(path, said)])

    def _log_of(self, hub_id: str) -> bytes:
        """As much as arrives: the stream may break off where the container did."""
        lines, namespace = [], self._hub.namespace
        with suppress(Refused, ConnectionLost), self._hub.asking() as api:
            for line in api.fetch_job_logs(job_id=hub_id, namespace=namespace):
                lines.append(line.removesuffix("\n") + "\n")
        return "".join(lines).encode(errors="replace")

    def _report(self, job: JobInfo) -> Report:
        stage, message = job.status.stage, job.status.message or ""
        has_not_run = job.durations and job.durations.running_secs is None and not job.started_at
        if stage == "ERROR" and has_not_run:
            hint = "check --image; if no hardware was free, raise `startup_timeout` or set `flavor`"
            if "volume mount" in message.lower():
                hint = "the service could not mount the bucket; `bundle retry` tries again"
            why = f"its container never started: {message or job.url}"
            return Report("failed", failure=Failure("environment", why, hint=hint))
        return self._planner.report(stage, message, job.url)

    def _labelled(self, label: str, value: str) -> list[JobInfo]:
        namespace = self._hub.namespace
        with self._hub.asking() as api:
            jobs = api.list_jobs(labels={label: value}, namespace=namespace)
            return [job for job in jobs if (job.labels or {}).get(label) == value]

    def _inspect(self, hub_id: str) -> JobInfo | None:
        namespace = self._hub.namespace
        try:
            with self._hub.asking() as api:
                return api.inspect_job(job_id=hub_id, namespace=namespace)
        except Refused as error:
            if error.status != 404:
                raise
            return None


def flavors(hub: Hub) -> dict[Flavor, bool]:
    """Each with whether a job would get it soon."""
    with hub.asking() as api:
        listed = api.list_jobs_hardware()
    return {_flavor(each): each.availability != "not_available" for each in listed}


def _without(secrets: Iterable[str], text: str) -> str:
    """A refusal may quote the request, as it is or escaped."""
    for secret in secrets:
        escaped = (json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret))
        for form in (*(each[1:-1] for each in escaped), *secret.splitlines()):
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
