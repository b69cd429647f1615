"""Tries each step towards a job on a cluster, and ends with a tiny real one."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError, HostError
from bundle_runner.frozen import frozen
from bundler.backends.capacity import refuse_impossible
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.contents.code import Code, ForJob
from bundler.contents.gathering import gather_contents
from bundler.jobs.gpu_cards import describe_cards, known_cards, learn_from_description
from bundler.jobs.handle import JobHandle
from bundler.jobs.site import Site
from bundler.jobs.status import job_error
from bundler.jobs.survey import backend_of, modules_named, node_groups, scheduler_of
from bundler.launch.request import Progress, Request
from bundler.launch.steps import launch
from bundler.scan.modules.environment import project_environment
from bundler.scan.workspace import open_workspace
from bundler.transport.base import Upload

_FUNCTION = """import platform
def hello():
    return f"ran on {platform.node()} with Python {platform.python_version()}"
"""
_TINY = Resources(nodes=1, gpus=0, time="2m", ray=False, cache=False)


@frozen
class Check:
    """How one step of `cluster doctor` went."""

    step: str
    ok: bool
    message: str
    hint: str | None = None


def examine(site: Site, wait_seconds: float) -> Iterator[Check]:
    """Stops at a failure that the later steps could not get past."""
    checks = _SiteChecks(site, wait_seconds)
    steps: list[tuple[str, Callable[[], str], bool]] = [
        ("login", checks.log_in, True),
        ("storage", checks.write, True),
        ("scheduler", checks.ask_scheduler, False),
        ("modules", checks.find_modules, False),
        ("submit", checks.submit, True),
        ("job", checks.await_job, True),
        ("gpus", checks.learn_gpus, False),
    ]
    for name, step, is_required in steps:
        try:
            yield Check(name, True, step())
        except BundleError as error:
            yield Check(name, False, error.message, error.hint)
            if is_required:
                return


class _SiteChecks:
    def __init__(self, site: Site, wait_seconds: float) -> None:
        self._site, self._seconds = site, wait_seconds
        self._host, self._cluster = site.host, site.cluster

    def log_in(self) -> str:
        self._places = self._site.find_places()
        return f"{self._cluster.host} is {self._places.platform}"

    def write(self) -> str:
        probes = [f"{folder}/.doctor" for folder in (self._places.root, self._places.runs)]
        self._host.put(Upload.of(path, bytes(1 << 20)) for path in probes)
        self._host.remove(probes)
        return f"{self._places.root} can be written"

    def ask_scheduler(self) -> str:
        host, cluster = self._host, self._cluster
        if groups := node_groups(host, cluster):
            for gpus in (0, 1) if cluster.gpu_partition else (0,):
                refuse_impossible(cluster.complete(Resources(gpus=gpus)), groups, cluster.name)
        # A site may hide its nodes. The job that follows shows whether the scheduler works.
        return scheduler_of(host, cluster) + ("" if groups else ", which lists no nodes")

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
        project = self._site.project
        environment = project_environment(project)
        python = open_workspace(project, environment, project.content).target.python
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "doctor.py").write_text(_FUNCTION)
            empty = Project(Path(folder), Path(folder), {})
            code = Code(empty, Content(python=python), "doctor:hello", environment=environment)
            bundle = gather_contents(code, ForJob()).copied()
        code = Code(project, environment=environment)
        self._request = Request(self._site, code, _TINY).with_bundle(bundle)
        self._job: JobHandle = launch(self._request, Progress())
        return f"job {self._job.id} is queued, for Python {python}"

    def await_job(self) -> str:
        try:
            status = self._job.wait(self._seconds)
            if status.state != "succeeded":
                raise job_error(self._job.id, status)
            return self._job.view().text
        except TimeoutError:
            raise HostError(
                f"job {self._job.id} did not end within {self._seconds:.0f} s, and is cancelled",
                "the queue may be busy: try again with a longer --wait",
            ) from None
        finally:
            self._job.cancel()

    def learn_gpus(self) -> str:
        """A site seldom says which driver it has, so a tiny job asks each partition with GPUs."""
        site, jobs, unasked = self._site, [], []
        learn_from_description(site)
        can = backend_of(self._host, self._cluster).scheduler.capabilities
        # A host with no scheduler has just listed its cards, and a rented GPU would cost money.
        is_asked = not (can.has_runner_queue or can.is_rented)
        groups = node_groups(self._host, self._cluster) if is_asked else []
        try:
            for partition in dict.fromkeys(group.partition for group in groups if group.gpus):
                given = replace(_TINY, gpus=1, partition=partition or None)
                try:
                    jobs.append(launch(replace(self._request, given=given), Progress()))
                except BundleError:  # The user need not be allowed into every partition.
                    unasked.append(partition)
            deadline = time.monotonic() + self._seconds
            for job in jobs:
                try:
                    job.wait(max(deadline - time.monotonic(), 0.1))
                except TimeoutError:
                    unasked.append(job.record.resources.partition or "")
        finally:
            for job in jobs:
                job.cancel()
        known = "; ".join(describe_cards(known_cards(site.address))) or "none is known"
        return known + (f"; no job started on {', '.join(unasked)}" if unasked else "")
