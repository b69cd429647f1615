"""From a bundle and a request to all that will be sent. No I/O, so `--dry-run` shows the truth."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from packaging.version import Version

from bundle_runner import rundir
from bundle_runner.errors import BundleError
from bundle_runner.manifest import CALL, FUNCTION, RUNNER, Manifest
from bundler.config.clusters import LOCAL, Cluster
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.schedulers.script import prepare_script, shell_for
from bundler.schedulers.seams import Plan, Scheduler, Task
from bundler.transport.seams import Command

_FIRST_RAY_WITH_TOKENS = Version("2.52")


@dataclass(frozen=True)
class Request:
    project: Project
    cluster: Cluster
    resources: Resources
    overrides: dict[int | str, object] = field(default_factory=dict)  # Of the bundle's arguments.
    pythons: tuple[str, ...] = ()  # Interpreters on this machine, for a job that stays here.
    import_only: bool = False


@dataclass(frozen=True)
class Places:
    """What only the host knows."""

    root: str
    runs: str

    def blob(self, sha256: str) -> str:
        return f"{self.root}/blobs/{sha256}"


PLACEHOLDERS = Places("<ROOT>", "<RUNS>")


@dataclass(frozen=True)
class Shipment:
    folder: str
    spec: rundir.RunSpec
    plan: Plan
    prepare_script: str
    prepare: Command


def plan_shipment(
    manifest: Manifest, request: Request, scheduler: Scheduler, places: Places, job_id: str
) -> Shipment:
    cluster, capabilities = request.cluster, scheduler.capabilities
    resources = cluster.complete(request.resources)
    _refuse_unsupported(resources, scheduler, cluster)
    folder, code = f"{places.runs}/{job_id}", f"{places.root}/code/{manifest.code_id}"
    blobs = {member.path: places.blob(member.sha256) for member in manifest.files}
    has_ray = starts_ray(manifest, resources)
    is_here = cluster.host == LOCAL
    pythons = (
        *filter(None, [cluster.python]),
        *(request.pythons if is_here and not resources.modules else ()),
    )
    spec = rundir.RunSpec(
        id=job_id,
        root=places.root,
        code=code,
        arguments=(blobs[CALL], *[f"{folder}/{rundir.OVERRIDES}"] * bool(request.overrides)),
        function=blobs.get(FUNCTION),
        packages=rundir.Packages(
            cluster.find_links,
            cluster.index_url,
            resources.modules,
            pythons,
            _own_uv() if is_here else None,
        ),
        variables=capabilities.variables,
        ray=has_ray,
        nodes=(resources.nodes or 1) if has_ray else 1,
        cpus=resources.cpus,
        gpus=resources.gpus,
        mem_mib=resources.mem_mib,
        seconds=resources.seconds,
        enforce_seconds=not capabilities.enforces_time,
        env=tuple(resources.env),
        mounts=resources.mounts,
        workdir=resources.workdir,
        rebuild_env=bool(resources.rebuild_env),
        install_in_job=cluster.install == "job",
        import_only=request.import_only,
    )
    python = cluster.python or (sys.executable if is_here and not resources.modules else "python3")
    runner = (python, f"{code}/{RUNNER}")
    task = Task(
        job_id,
        manifest.entry.name,
        folder,
        runner,
        resources,
        cluster.setup,
        cluster.teardown,
        spec.nodes > 1,
    )
    prepare = Command((*shell_for(task), rundir.PREPARE_SCRIPT), folder)
    return Shipment(folder, spec, scheduler.plan(task), prepare_script(task), prepare)


def starts_ray(manifest: Manifest, resources: Resources) -> bool:
    if resources.ray is not None:
        return resources.ray
    return manifest.uses_ray or (resources.nodes or 1) > 1


def cautions(manifest: Manifest, request: Request, scheduler: Scheduler) -> Iterator[str]:
    resources = request.cluster.complete(request.resources)
    if given := [
        name for name in sorted(scheduler.capabilities.advisory) if getattr(resources, name)
    ]:
        flags = ", ".join(f"--{name}" for name in given)
        yield f"{scheduler.capabilities.title} cannot enforce {flags}; only Ray keeps to that"
    has_ray = starts_ray(manifest, resources)
    for pin in manifest.pins(has_ray):
        if pin.name == "torch" and pin.version.endswith("+cpu") and resources.gpus:
            yield f"torch {pin.version} cannot use GPUs; install a CUDA build, and build again"
        if (
            pin.name == "ray"
            and has_ray
            and pin.version
            and Version(pin.version) < _FIRST_RAY_WITH_TOKENS
        ):
            yield f"Ray {pin.version} has no tokens, so others on its nodes could run code as you"


def check_platform(manifest: Manifest, cluster_name: str, platform: str) -> None:
    if not manifest.portable and manifest.platform != platform:
        command = shlex.join(["bundle", "build", manifest.entry.name, "--platform", platform])
        raise WrongPlatform(
            f"the bundle is pinned for {manifest.platform}, and {cluster_name} is {platform}",
            f"build it again, with its other options: {command}",
            platform,
        )


class WrongPlatform(BundleError):
    def __init__(self, message: str, hint: str | None = None, platform: str = "") -> None:
        super().__init__(message, hint)
        self.platform = platform


def _refuse_unsupported(resources: Resources, scheduler: Scheduler, cluster: Cluster) -> None:
    for name in sorted(scheduler.capabilities.refuses):
        if getattr(resources, name) not in (None, 1, {}):
            flag = "--option" if name == "options" else f"--{name}"
            raise BundleError(
                f"{cluster.name} is {scheduler.capabilities.title}, which has no {flag}",
                "leave it out, or name a Slurm cluster with --cluster",
            )


def _own_uv() -> str:
    import uv

    return uv.find_uv_bin()
