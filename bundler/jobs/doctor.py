"""Tries each step towards a job on a cluster, and ends with a tiny real one."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bundle_runner.errors import BundleError, HostError
from bundler.archive.arguments import Call
from bundler.archive.builder import BuildRequest, build_bundle
from bundler.backends.capacity import refuse_impossible
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.jobs.handle import JobHandle
from bundler.jobs.progress import Progress
from bundler.jobs.request import Request, find_places, host_of
from bundler.jobs.submitting.submit import submit
from bundler.jobs.survey import modules_named, node_groups, scheduler_of
from bundler.jobs.tracking.endings import job_error
from bundler.scan.modules.environment import project_environment
from bundler.scan.workspace import open_workspace
from bundler.transport.base import Upload

_FUNCTION = """import platform
def hello():
    return f"ran on {platform.node()} with Python {platform.python_version()}"
"""


@dataclass(frozen=True)
class Check:
    step: str
    ok: bool
    message: str
    hint: str | None = None


def examine(request: Request, patience: float) -> Iterator[Check]:
    """Stops at a failure that the later steps could not get past."""
    patient = _Patient(request, patience)
    steps: list[tuple[str, Callable[[], str], bool]] = [
        ("login", patient.log_in, True),
        ("storage", patient.write, True),
        ("scheduler", patient.ask_scheduler, False),
        ("modules", patient.find_modules, False),
        ("submit", patient.submit, True),
        ("job", patient.await_job, True),
    ]
    for name, step, is_vital in steps:
        try:
            yield Check(name, True, step())
        except BundleError as error:
            yield Check(name, False, error.message, error.hint)
            if is_vital:
                return


class _Patient:
    def __init__(self, request: Request, patience: float) -> None:
        self._request, self._cluster, self._patience = request, request.cluster, patience
        self._host = host_of(request)

    def log_in(self) -> str:
        self._places = find_places(self._host, self._request)
        return f"{self._cluster.host} is {self._places.platform}"

    def write(self) -> str:
        probes = [f"{folder}/.doctor" for folder in (self._places.root, self._places.runs)]
        self._host.put(Upload.of(path, bytes(1 << 20)) for path in probes)
        self._host.remove(probes)
        return f"{self._places.root} can be written"

    def ask_scheduler(self) -> str:
        name, groups = (
            scheduler_of(self._host, self._cluster),
            node_groups(self._host, self._cluster),
        )
        if name == "slurm" and not groups:
            raise HostError(
                "sinfo does not answer", "check that Slurm works in a login shell there"
            )
        for gpus in ((0, 1) if self._cluster.gpu_partition else (0,)) if groups else ():
            refuse_impossible(
                self._cluster.complete(Resources(gpus=gpus)), groups, self._cluster.name
            )
        return name

    def find_modules(self) -> str:
        cluster = self._cluster
        modules = cluster.complete(Resources(gpus=1)).modules
        for module in modules:
            known = modules_named(self._host, cluster, module.partition("/")[0])
            if not any(f"{other}/".startswith((f"{module}/", f"{module}.")) for other in known):
                hint = f"put one that exists in the profile: {', '.join(known) or '`module avail`'}"
                raise HostError(f"there is no module {module}", hint)
        return ", ".join(modules) or "none are set"

    def submit(self) -> str:
        project = self._request.project
        environment = project_environment(project)
        python = open_workspace(project, environment, project.content).target.python
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "doctor.py").write_text(_FUNCTION)
            empty = Project(Path(folder), Path(folder), {})
            bundle = build_bundle(
                BuildRequest(empty, environment, "doctor:hello", Call(), Content(python=python)),
                None,
            )
        tiny = Resources(nodes=1, gpus=0, time="2m", ray=False)
        request = replace(self._request, resources=tiny, pythons=(environment.base_python,))
        self._job: JobHandle = JobHandle(submit(bundle, request, Progress()))
        return f"job {self._job.id} is queued, for Python {python}"

    def await_job(self) -> str:
        try:
            status = self._job.wait(self._patience)
            if status.state != "succeeded":
                raise job_error(self._job.id, status)
            return self._job.view().text
        except TimeoutError:
            message = (
                f"job {self._job.id} did not end within {self._patience:.0f} s, and is cancelled"
            )
            raise HostError(
                message, "the queue may be busy: try again with a longer --wait"
            ) from None
        finally:
            self._job.cancel()
