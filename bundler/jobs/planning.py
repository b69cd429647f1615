"""From a bundle and a request to all that will be sent. No I/O, so `--dry-run` shows the truth."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from packaging.version import Version

from bundle_runner import rundir
from bundle_runner.errors import BundleError
from bundle_runner.manifest import CALL, FUNCTION, RUNNER, Manifest
from bundler.config.clusters import Address, Cluster, variable_prefix
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.config.units import parse_mem
from bundler.jobs.ledger import Record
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
    after: tuple[Record, ...] = ()  # Jobs that must succeed first.
    pythons: tuple[str, ...] = ()  # Interpreters on this machine, for a job that stays here.
    import_only: bool = False
    password: str | None = field(default=None, repr=False)

    @property
    def address(self) -> Address:
        """With the user that the environment names, so that the job can be found without it."""
        address = self.cluster.address
        named = self.project.variables.get(f"{variable_prefix(address.name)}_USERNAME")
        return replace(address, user=address.user or named)


@dataclass(frozen=True)
class Places:
    """What only the host knows."""

    root: str
    runs: str
    platform: str | None = None  # The login node's.
    paths: dict[str, str] = field(default_factory=dict)  # The user's, made absolute.

    def blob(self, sha256: str) -> str:
        return f"{self.root}/blobs/{sha256}"


PLACEHOLDERS = Places("<ROOT>", "<RUNS>")


@dataclass(frozen=True)
class Shipment:
    places: Places
    folder: str
    platform: str  # The compute nodes'.
    spec: rundir.RunSpec
    plan: Plan
    prepare_script: str
    prepare: Command


def plan_shipment(
    manifest: Manifest, request: Request, scheduler: Scheduler, places: Places, job_id: str
) -> Shipment:
    cluster, capabilities = request.cluster, scheduler.capabilities
    resources = cluster.complete(request.resources)
    _refuse_unsupported(request, resources, scheduler)
    platform = cluster.platform_for(resources) or places.platform or manifest.platform
    _check_platform(manifest, cluster.name, platform)
    folder, code = f"{places.runs}/{job_id}", f"{places.root}/code/{manifest.code_id}"
    blobs = {member.path: places.blob(member.sha256) for member in manifest.files}
    has_ray = starts_ray(manifest, resources)
    # A venv from the login node would not run on a compute node of another kind.
    differs = cluster.install != "login" and places.platform not in (None, platform)
    spec = rundir.RunSpec(
        id=job_id,
        root=places.root,
        code=code,
        arguments=(blobs[CALL], *[f"{folder}/{rundir.OVERRIDES}"] * bool(request.overrides)),
        function=blobs.get(FUNCTION),
        packages=_packages(request, resources),
        variables=capabilities.variables,
        ray=has_ray,
        nodes=(resources.nodes or 1) if has_ray else 1,
        cpus=resources.cpus,
        gpus=resources.gpus,
        mem_mib=resources.mem_mib,
        seconds=resources.seconds,
        enforce_seconds=not capabilities.enforces_time,
        env=tuple(resources.env),
        mounts={name: places.paths.get(path, path) for name, path in resources.mounts.items()},
        workdir=places.paths.get(resources.workdir or "", resources.workdir),
        venv=resources.venv,
        queue=_queue(cluster) if capabilities.has_runner_queue else None,
        after={record.folder: record.ticket or "" for record in request.after},
        rebuild_env=bool(resources.rebuild_env),
        install_in_job=cluster.install == "job" or differs,
        import_only=request.import_only,
    )
    task = Task(
        id=job_id,
        entry=manifest.entry.name,
        folder=folder,
        runner=(*_python(cluster, resources, places), f"{code}/{RUNNER}"),
        resources=resources,
        setup=cluster.setup,
        teardown=cluster.teardown,
        on_every_node=spec.nodes > 1,
        after=tuple(record.ticket or "" for record in request.after),
    )
    prepare = Command((*shell_for(task), rundir.PREPARE_SCRIPT), folder)
    plan = scheduler.plan(task)
    return Shipment(places, folder, platform, spec, plan, prepare_script(task), prepare)


def _uses_our_tools(cluster: Cluster, resources: Resources) -> bool:
    return cluster.is_here and not resources.modules and not resources.image


def _packages(request: Request, resources: Resources) -> rundir.Packages:
    cluster, pythons, uv = request.cluster, tuple(filter(None, [request.cluster.python])), None
    if _uses_our_tools(cluster, resources):
        from uv import find_uv_bin

        pythons, uv = pythons + request.pythons, find_uv_bin()
    origin = (cluster.find_links, cluster.index_url)
    return rundir.Packages(*origin, resources.modules, pythons, uv, image=resources.image)


def _queue(cluster: Cluster) -> rundir.HostQueue:
    mem_mib = parse_mem(cluster.total_mem) if cluster.total_mem else None
    return rundir.HostQueue(cluster.queue, cluster.total_cpus, mem_mib, cluster.slurmray_ledger)


def _python(cluster: Cluster, resources: Resources, places: Places) -> list[str]:
    """The command that starts the runner's Python."""
    if not resources.image:
        return [
            cluster.python or (sys.executable if _uses_our_tools(cluster, resources) else "python3")
        ]
    links = [link for link in cluster.find_links if link.startswith("/")]
    given = [path for name, path in places.paths.items() if name != resources.image]
    binds = dict.fromkeys([places.root, places.runs, *links, *given, *cluster.binds])
    gpus = ["--nv"] if resources.gpus else []
    image = places.paths.get(resources.image, resources.image)
    return ["apptainer", "exec", *gpus, *(f"--bind={path}" for path in binds), image, "python3"]


def starts_ray(manifest: Manifest, resources: Resources) -> bool:
    if resources.ray is not None:
        return resources.ray
    return manifest.uses_ray or (resources.nodes or 1) > 1


def cautions(manifest: Manifest, request: Request, scheduler: Scheduler) -> Iterator[str]:
    resources = request.cluster.complete(request.resources)
    capabilities = scheduler.capabilities
    flags = [f"--{name}" for name in sorted(capabilities.advisory) if getattr(resources, name)]
    if flags:
        yield f"{capabilities.title} cannot enforce {', '.join(flags)}"
    has_ray = starts_ray(manifest, resources)
    if (resources.nodes or 1) > 1 and not has_ray:
        yield "with --no-ray the function runs on the first node, and must use the others itself"
    versions = {pin.name: pin.version for pin in manifest.pins(has_ray)}
    if resources.gpus and versions.get("torch", "").endswith("+cpu"):
        yield f"torch {versions['torch']} cannot use GPUs; install a CUDA build, and build again"
    if has_ray and versions.get("ray") and Version(versions["ray"]) < _FIRST_RAY_WITH_TOKENS:
        yield f"Ray {versions['ray']} has no tokens, so others on its nodes could run code as you"


def _check_platform(manifest: Manifest, cluster_name: str, platform: str) -> None:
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


def _refuse_unsupported(request: Request, resources: Resources, scheduler: Scheduler) -> None:
    cluster, asked = request.cluster, {**vars(resources), "after": request.after}
    for name in sorted(scheduler.capabilities.refuses):
        if asked[name] not in (None, 1, {}, ()):
            flag = "--option" if name == "options" else f"--{name}"
            raise BundleError(
                f"{cluster.name} is {scheduler.capabilities.title}, which has no {flag}",
                "leave it out, or name a Slurm cluster with --cluster",
            )
    for record in request.after:
        if record.address.name != cluster.name or not record.ticket:
            message = f"job {record.id} is not queued on {cluster.name}, so it cannot be waited for"
            raise BundleError(message, f"ship to {record.address.name}, or leave --after out")
