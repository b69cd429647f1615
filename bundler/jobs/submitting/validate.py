"""What cannot be done as it was asked, and what can be but is probably not what was meant."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace

from packaging.version import Version

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Manifest
from bundle_runner.formats.rundir import JUPYTER_RUNNER
from bundler.backends.scheduler import Capabilities
from bundler.config.clusters import LOCAL, Cluster
from bundler.config.project import Content
from bundler.config.resources import Resources, flag_of
from bundler.jobs.request import Request
from bundler.jobs.work import Hold, ManyCalls, OneCall, ServeCalls, Shell, StoredWork, calls_of

_FIRST_RAY_WITH_TOKENS = Version("2.52")
_SPREADERS = ("srun", "mpirun", "mpiexec")
_OF_RAY = ("workers", "head_cpus", "head_gpus", "head_mem", "object_store")
_FEATURES = {
    "map": "maps or batches",
    "sweep": "sweeps",
    "executor": "Executor",
    "shell": "shell",
    "dashboard": "dashboard",
    "hold": "hold",
    "forward": "forwarding",
    "notebook": "notebook",
    "gpu_type": "--gpus TYPE:N",
    "all_memory": "--mem all",
}
# A back end that refuses the second feature cannot offer the first, which works the same way.
_NEEDS = {"forward": "shell", "notebook": "shell", "hold": "executor"}
_LIGHTNING = {"lightning", "pytorch-lightning"}
_SIGNALLING_MODULE = "bundle_runner/supervision/signalling.py"
SHELLS_MODULE = "bundle_runner/supervision/shells.py"
_STAGING_MODULE = "bundle_runner/venvs/node_copies.py"


def spelled(name: str) -> str:
    return _FEATURES.get(name) or flag_of(name)


def refuse(name: str, cluster: str, capabilities: Capabilities) -> None:
    if _NEEDS.get(name, name) in capabilities.refuses:
        raise BundleError(
            f"{cluster} is {capabilities.title}, which has no {spelled(name)}",
            "leave it out, or name another cluster with --cluster",
        )


def refuse_unsupported(request: Request, resources: Resources, capabilities: Capabilities) -> None:
    cluster, work = request.cluster, request.work
    asked = {
        **vars(resources),
        "nodes": (resources.nodes or 1) > 1,
        "after": any(capabilities.is_rented or not each.record.ended for each in request.after),
        "map": isinstance(work, ManyCalls),
        "sweep": isinstance(work, ManyCalls) and work.homes,
        "executor": isinstance(work, ServeCalls),
        "shell": isinstance(work, Shell),
        "hold": isinstance(work, Hold),
        "notebook": JUPYTER_RUNNER in StoredWork.of(work).command,
    }
    for name in sorted(filter(asked.get, asked)):
        refuse(name, cluster.name, capabilities)
    optional = {
        "gpu_type": resources.gpus and resources.gpu_type,
        "all_memory": resources.wants_all_memory,
        "tasks": resources.tasks,
    }
    for name in filter(optional.get, sorted(optional.keys() - capabilities.supports)):
        message = f"{cluster.name} is {capabilities.title}, which has no {spelled(name)}"
        raise BundleError(message, "leave it out, or use --option or the profile's own settings")
    has_own_root = cluster.root != Cluster.root or cluster.runs_root
    if capabilities.is_rented and has_own_root and not request.rented:
        message = f"{cluster.name} is {capabilities.title}, which has no `root` or `runs_root`"
        raise BundleError(message, "remove them from the profile")
    for record, *_ in request.after:
        if record.address.name != cluster.name or not (record.ticket or record.ended):
            message = f"job {record.id} is not queued on {cluster.name}, so it cannot be waited for"
            raise BundleError(message, f"ship to {record.address.name}, or leave it out")
    for record, call, _, gives_files in request.after:
        if gives_files and call is None and record.tasks > 1:
            message = f"--inputs-from {record.id} has {record.tasks} working folders"
            raise BundleError(message, f"name one call, as {record.id}.0")
        if gives_files and (resources.workdir or record.resources.workdir):
            hint = "the files are there already: use --after"
            raise BundleError("--inputs-from does not apply with --workdir", hint)
    _refuse_contradictions(resources, bool(calls_of(work)))
    _refuse_for_holds(request, resources, capabilities)
    _refuse_for_reruns(request, resources)
    _refuse_wrong_tasks(resources, StoredWork.of(work).command)


def _refuse_for_holds(request: Request, asked: Resources, capabilities: Capabilities) -> None:
    hold = request.hold
    if asked.on and not hold:
        raise BundleError("`on` cannot be a profile's default", "give --on to each job")
    if hold and capabilities.applies_image and asked.image != hold.resources.image:
        message = f"a job in the hold {hold.id} cannot have another --image"
        raise BundleError(message, "give it to `bundle hold`")
    for_jobs = ["retries", "signal", "per", "ray", "workers", "secrets", "on", "cache", "escalate"]
    for_jobs += [] if capabilities.applies_image else ["image"]
    for name in for_jobs:
        if isinstance(request.work, Hold) and getattr(request.resources, name):
            raise BundleError(f"a hold takes no {spelled(name)}", "give it to each job in the hold")
    for record, *_ in request.after:
        if not record.ended and (record.resources.escalate or (record.resources.on and not hold)):
            why = (
                "may be queued anew by --escalate" if record.resources.escalate else "is in a hold"
            )
            message = f"the scheduler cannot wait for job {record.id}, which {why}"
            raise BundleError(message, f"wait for it first, with `bundle result {record.id}`")


def _refuse_for_reruns(request: Request, asked: Resources) -> None:
    work = request.work
    if asked.escalate and (calls_of(work) or request.hold):
        raise BundleError("--escalate is for one call, in a job of its own", "leave it out")
    if asked.escalate and not (asked.retries is not None and (asked.mem or asked.time)):
        hint = "give --retries N, and the --mem or --time to start from"
        raise BundleError("--escalate has nothing to double, or no retry to do it in", hint)
    is_sweep = isinstance(work, ManyCalls) and work.homes
    if request.resources.cache and (is_sweep or isinstance(work, (ServeCalls, Shell))):
        hint = "a sweep skips its finished points anyway; for many calls, use .map"
        raise BundleError("--cache is for calls, commands, maps and batches", hint)


def _refuse_wrong_tasks(asked: Resources, command: tuple[str, ...]) -> None:
    if asked.per == "task" and not asked.tasks:
        raise BundleError("--per task needs --tasks", "give the ranks per node, as --tasks 4")
    if asked.tasks and asked.per != "task" and (asked.per or asked.ray or not command):
        hint = "add --per task; only a command that runs mpiexec or srun itself goes without"
        raise BundleError("--tasks is for MPI ranks, and nothing here would start them", hint)
    if asked.per == "task" and (first := " ".join(command).partition(" ")[0]) in _SPREADERS:
        message = f"--per task would start {first} once for each rank"
        raise BundleError(message, "leave one of the two out")
    if asked.tasks and asked.cpus and asked.cpus % asked.tasks:
        message = f"--cpus {asked.cpus} cannot be shared out evenly among --tasks {asked.tasks}"
        raise BundleError(message, f"--cpus counts per node: give a multiple of {asked.tasks}")


def with_runner_checked(request: Request, read_runner: Callable[[], bytes]) -> Request:
    """A bundle has its own runner, which would ignore what it has never heard of."""
    asked = request.cluster.complete(request.resources)
    flags = {
        "--signal": asked.signal,
        "--per task": asked.per == "task",
        "--inputs-from": request.has_inputs,
    }
    flag = next(filter(flags.get, flags), None)
    if not (flag or "signal" in asked.options or request.cluster.stage_env or asked.escalate):
        return request
    modules = runner_modules(read_runner())
    if asked.escalate and SHELLS_MODULE not in modules:  # Runners got both at the same time.
        raise BundleError("the bundle was built before --escalate existed", "build it again")
    if request.cluster.stage_env and _STAGING_MODULE not in modules:
        request = replace(request, lacks_staging=True)
    if _SIGNALLING_MODULE in modules:
        return request
    if flag:
        raise BundleError(f"the bundle was built before {flag} existed", "build it again")
    return replace(request, has_old_runner=True)


def runner_modules(runner: bytes) -> list[str]:
    return zipfile.ZipFile(io.BytesIO(runner)).namelist()


def _refuse_contradictions(asked: Resources, has_many_calls: bool) -> None:
    shaping = [spelled(name) for name in _OF_RAY if getattr(asked, name) is not None]
    clashes = {
        "--per gpu needs --gpus": asked.per == "gpu" and not asked.gpus,
        "--per makes a call on every node, and --ray one on the first": asked.per and asked.ray,
        "--per is for one call, and this job has many": asked.per and has_many_calls,
        f"{', '.join(shaping)} is for Ray, which this job does not start": shaping
        and (asked.per or asked.ray is False),
        "--workers are jobs of one node each, so --nodes does not apply": asked.workers
        and (asked.nodes or 1) > 1,
        "--workers cannot be requeued with their head, so --retries does not apply": asked.workers
        and asked.retries,
        "--workers serve one call, and this job has many": asked.workers and has_many_calls,
    }
    if found := [message for message, is_so in clashes.items() if is_so]:
        raise BundleError(found[0], "change one of the two")
    for name in ("cpus", "gpus") if not asked.workers else ():
        if (getattr(asked, f"head_{name}") or 0) > (getattr(asked, name) or 0):
            hint = "with --workers N, the head is a job of its own, and may be larger"
            raise BundleError(f"--head-{name} is above --{name}, which each node has", hint)


def dropped_options(manifest: Manifest, request: Request) -> Iterator[str]:
    """A cluster's default does not count, since the decorator would have overridden it."""
    if request.lacks_staging:
        yield "the bundle was built before stage_env existed, so its venv is on the shared disk"
    work, given = request.work, vars(Content()) | vars(request.resources)
    names = [name for name in manifest.entry.unapplied if given.get(name, True) in (None, (), {})]
    if names and isinstance(work, (OneCall, ManyCalls, ServeCalls)):
        fix = f"give {', '.join(map(spelled, names))}, or the same keywords in Python"
        if isinstance(work, ManyCalls) and work.homes:
            fix = "set resources in the sweep's file, and content under [tool.bundle]"
        yield (
            f"this job does not get the options that @bundler.remote gives {manifest.entry.name}: "
            f"{', '.join(names)}; {fix}"
        )


def cautions(
    manifest: Manifest, resources: Resources, capabilities: Capabilities, has_ray: bool
) -> Iterator[str]:
    flags = [spelled(name) for name in sorted(capabilities.advisory) if getattr(resources, name)]
    if flags:
        yield f"{capabilities.title} cannot enforce {', '.join(flags)}"
    is_on_one_of_many = (resources.nodes or 1) > 1 and not (
        has_ray or resources.per or resources.tasks
    )
    is_spreading = any(program.name in _SPREADERS for program in manifest.host_programs)
    if is_on_one_of_many and resources.ray is False and not manifest.entry.command:
        yield "with --no-ray the function runs on the first node, and must use the others itself"
    elif is_on_one_of_many and not is_spreading:
        yield "the command starts on the first node alone; --per node starts it on each"
    if not has_ray and resources.object_store:
        yield "--object-store is for Ray, which this job does not start; add --ray"
    versions = {pin.name: pin.version for pin in manifest.pins(has_ray)}
    if resources.per == "node" and (resources.gpus or 0) > 1 and _LIGHTNING & versions.keys():
        yield "Lightning wants one process for each GPU: use --per gpu in place of --per node"
    if resources.gpus and versions.get("torch", "").endswith("+cpu"):
        yield f"torch {versions['torch']} cannot use GPUs; install a CUDA build, and build again"
    if has_ray and (version := _ray_without_tokens(manifest)):
        yield f"Ray {version} has no tokens, so whoever reaches its ports could run code as you"


def refuse_open_ray(
    manifest: Manifest, request: Request, resources: Resources, capabilities: Capabilities
) -> None:
    held = request.hold.resources.options if request.hold else {}
    has_own_nodes = capabilities.is_rented or request.cluster.name == LOCAL
    has_own_nodes |= "exclusive" in (*resources.options, *held)
    if (version := _ray_without_tokens(manifest)) and not has_own_nodes:
        raise BundleError(
            f"Ray {version} has no tokens, so others on a shared node could run code as you",
            f"install Ray {_FIRST_RAY_WITH_TOKENS} or later, or on Slurm add --option exclusive",
        )


def _ray_without_tokens(manifest: Manifest) -> str | None:
    version = next((pin.version for pin in manifest.pins(True) if pin.name == "ray"), None)
    return version if version and Version(version) < _FIRST_RAY_WITH_TOKENS else None
