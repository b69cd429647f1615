"""From a bundle and a request to all that will be sent. No I/O, so `--dry-run` shows the truth."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import CALL, FUNCTION, RUNNER, DataSet, Manifest
from bundle_runner.scripts.data_store import FILES
from bundler.backends.scheduler import Capabilities, Dependency, Plan, Scheduler, Task
from bundler.backends.script import prepare_script, pull_script, shell_for
from bundler.config.clusters import LOCAL, Cluster
from bundler.config.resources import Resources
from bundler.config.slurm_spellings import with_signal_read
from bundler.config.units import parse_mem, parse_signal, parse_time
from bundler.jobs.request import Input, Places, Prerequisite, Request
from bundler.jobs.submitting.validate import refuse_open_ray, refuse_unsupported
from bundler.jobs.work import Hold, ImportOnly, RunCommand, Shell, StoredWork, Work, calls_of
from bundler.project.inventory import is_environment
from bundler.project.variables import describes_machine
from bundler.transport.base import Command

PLACEHOLDERS = Places("<ROOT>", "<RUNS>")
_RENTED_PLATFORM = "linux-x86_64"
_LONGEST_TITLE = 40


@dataclass(frozen=True)
class Round:
    """The first submission of a run, or a retry of some of its tasks."""

    job_id: str
    number: int = 0
    tasks: Sequence[int] | None = None  # None is all.
    array_size: int | None = None


@dataclass(frozen=True)
class Shipment:
    """What one submission sends to the host, and where."""

    places: Places
    folder: str
    platform: str  # The compute nodes'.
    spec: rundir.RunSpec
    tasks: tuple[Task, ...]  # One for each of the spec's arrays.
    plan: Plan  # Of the first.
    prepare_script: str
    prepare: Command
    pull: Command | None  # Fetches the image alone, where the job makes its own venv.


def plan_shipment(
    manifest: Manifest, request: Request, scheduler: Scheduler, places: Places, round: Round
) -> Shipment:
    cluster, capabilities = request.cluster, scheduler.capabilities
    work = StoredWork.of(request.work)
    resources = cluster.complete(request.resources)
    resources = resources if request.has_old_runner else with_signal_read(resources)
    refuse_unsupported(request, resources, capabilities)
    if capabilities.is_rented and manifest.data:
        message = f"{cluster.name} is {capabilities.title}, which keeps no --data between jobs"
        raise BundleError(message, "send it with --include instead")
    # A machine is not rented just to learn that the bundle must be built again.
    usual = _RENTED_PLATFORM if capabilities.is_rented else manifest.platform
    platform = cluster.platform_for(resources) or places.platform or usual
    _check_platform(manifest, cluster.name, platform)
    folder, code = f"{places.runs}/{round.job_id}", f"{places.root}/code/{manifest.code_id}"
    blobs = {member.path: places.blob(member.sha256) for member in manifest.files}
    is_hold = bool(work.hold_seconds)
    has_ray = not is_hold and starts_ray(
        manifest, resources, is_command=bool(work.command or manifest.entry.command)
    )
    if has_ray:
        refuse_open_ray(manifest, request, resources, capabilities)
    # A venv from the login node would not run on a compute node of another kind.
    differs = cluster.install != "login" and places.platform not in (None, platform)
    overrides = [f"{folder}/{rundir.OVERRIDES}"] if work.has_overrides else []
    signal, lead = parse_signal(resources.signal) if resources.signal else (None, None)
    is_on_every_node = (resources.nodes or 1) > 1 and (has_ray or resources.per in ("node", "gpu"))
    # On several nodes the runner is in a step, and so is told of a preemption itself.
    is_watched = (resources.retries or signal) and not is_on_every_node
    stage_env = None if resources.venv or request.lacks_staging or is_hold else cluster.stage_env
    launched_nodes = 0 if is_on_every_node or not stage_env else resources.nodes or 1
    spec = rundir.RunSpec(
        id=round.job_id,
        root=places.root,
        code=code,
        arguments=(blobs[CALL], *overrides),
        function=blobs.get(FUNCTION),
        command=work.command,
        terminal=work.terminal,
        calls=work.calls,
        homes=work.homes,
        log_copy=request.log_copy,
        round=round.number,
        arrays=_arrays(request, resources, round),
        retries=resources.retries or 0,
        packages=_packages(request, resources),
        variables=capabilities.variables,
        ray=has_ray,
        ray_shape=_ray_shape(resources),
        per=resources.per,
        nodes=(resources.nodes or 1) if has_ray or resources.per else 1,
        cpus=resources.cpus,
        gpus=resources.gpus,
        mem_mib=resources.mem_mib,
        seconds=resources.seconds,
        enforce_seconds=not capabilities.enforces_time,
        env=tuple(resources.env),
        mounts={name: places.paths.get(path, path) for name, path in resources.mounts.items()},
        workdir=places.paths.get(resources.workdir or "", resources.workdir),
        venv=resources.venv,
        queue=_queue(cluster) if capabilities.has_runner_queue and not request.hold else None,
        after=tuple(map(_awaited, request.after)),
        rebuild_env=bool(resources.rebuild_env),
        install_in_job=cluster.install == "job" or differs or is_hold or not capabilities.prepares,
        import_only=work.import_only,
        preflight=_has_preflight(manifest, request, resources),
        hidden_path=_hidden_path(capabilities.has_runner_queue) if cluster.name == LOCAL else (),
        ranks_per_node=resources.tasks or 1,
        task_launcher=capabilities.task_launcher,
        signal=signal,
        signal_seconds=lead,
        data={
            each.place: _path_on_host(each, places) for each in data_to_link(manifest, resources)
        },
        preemption_watch=capabilities.preemption_watch if is_watched else (),
        stage_env=stage_env,
        node_launcher=_node_launcher(launched_nodes, resources, capabilities),
        launched_nodes=launched_nodes,
        hold_seconds=work.hold_seconds,
        is_attached=request.is_attached and not work.calls and "shell" not in capabilities.refuses,
        escalates=bool(resources.escalate),
        is_guarded=_is_guarded(resources, work),
        is_on_laptop=cluster.name == LOCAL,
        laptop_root="" if resources.workdir else "".join(request.project.spellings[:1]),
        relocations=_relocations(manifest, request),
        hidden_variables=_hidden_variables(resources) if cluster.name == LOCAL else (),
        secrets=resources.secrets,
        stdin=_stdin(request.input),
        splits_output=request.splits_output,
    )
    python = _python(cluster, resources, places, capabilities.applies_image, platform)
    pulled = None if capabilities.applies_image else _pulled_image(resources, places, platform)
    common = Task(
        id=spec.id,
        entry=_job_name(manifest, request.work),
        folder=folder,
        runner=(*python, f"{code}/{RUNNER}"),
        resources=resources,
        setup=cluster.setup,
        teardown=cluster.teardown,
        on_every_node=is_on_every_node,
        after=tuple(d for each in request.after for d in _dependencies(each)),
        throttle=work.throttle,
        is_whole_run=spec.tasks == 1 and not resources.workers,
        gpu_request=cluster.gpu_request,
        mem_request=cluster.mem_request,
        pulled_image=pulled,
        is_hold=is_hold,
        awaited=spec.after,
    )
    tasks = tuple(_task(common, name, array) for name, array in spec.arrays.items())
    prepare = Command((*shell_for(common), rundir.PREPARE_SCRIPT), folder)
    is_pulled_first = pulled and capabilities.prepares
    pull = Command((*shell_for(common), "-c", pull_script(common))) if is_pulled_first else None
    plan = scheduler.plan(tasks[0])
    return Shipment(
        places, folder, platform, spec, tasks, plan, prepare_script(common), prepare, pull
    )


def data_to_link(manifest: Manifest, resources: Resources) -> list[DataSet]:
    """A `--mount` in a data set's place stands for it."""
    mounted = {posixpath.normpath(f"{manifest.cwd}/{name}") for name in resources.mounts}
    for data in manifest.data:
        if inner := next((m for m in mounted if m.startswith(f"{data.place}/")), None):
            message = f"--mount {inner} lies inside --data {data.path}, which is read-only"
            raise BundleError(message, "mount it elsewhere, or give --data the folders beside it")
    return [d for d in manifest.data if not any(f"{d.place}/".startswith(f"{m}/") for m in mounted)]


def _node_launcher(nodes: int, resources: Resources, capabilities: Capabilities) -> tuple[str, ...]:
    if nodes < 2:
        return ()
    if resources.image or not capabilities.node_launcher:
        where = "inside an --image" if resources.image else f"on {capabilities.title}"
        message = f"stage_env would not reach the job's other nodes {where}"
        raise BundleError(message, "add --per node, or set stage_env = false in the profile")
    return tuple(word.format(nodes=nodes) for word in capabilities.node_launcher)


def _path_on_host(data: DataSet, places: Places) -> str:
    tree = f"{places.data(data)}/{FILES}"
    return tree if data.is_folder else f"{tree}/{posixpath.basename(data.path)}"


def title_of(manifest: Manifest, work: Work) -> str:
    if isinstance(work, (Shell, Hold)):
        return "a shell" if isinstance(work, Shell) else "a hold"
    is_own = not isinstance(work, RunCommand) or work.words == manifest.entry.command
    return manifest.entry.name if is_own else shlex.join(StoredWork.of(work).command)


def _job_name(manifest: Manifest, work: Work) -> str:
    if isinstance(work, (Shell, Hold)):
        return type(work).__name__.lower()
    is_command = isinstance(work, RunCommand) or manifest.entry.command
    return title_of(manifest, work)[: _LONGEST_TITLE if is_command else None]


def _has_preflight(manifest: Manifest, request: Request, resources: Resources) -> bool:
    is_wanted = request.cluster.preflight if resources.preflight is None else resources.preflight
    # Loading a function for `check --imports` makes those imports anyway.
    is_redundant = isinstance(request.work, ImportOnly) and not manifest.entry.command
    return is_wanted and not is_redundant and not isinstance(request.work, Shell)


def _is_guarded(resources: Resources, work: StoredWork) -> bool:
    """Shells and notebooks are not guarded, since their user sees what is missing."""
    is_interactive = work.terminal or rundir.JUPYTER_RUNNER in work.command
    return resources.guard is not False and not (is_interactive or work.import_only)


def _relocations(manifest: Manifest, request: Request) -> dict[str, str]:
    outside = (each for each in manifest.data if each.path.startswith(("/", "~/")))
    places = dict.fromkeys(request.project.spellings, manifest.project)
    return places | {os.path.expanduser(each.path): each.place for each in outside}


def _stdin(given: Input) -> Literal["sent", "withheld"] | None:
    if given.data is not None:
        return "sent"
    return "withheld" if given.is_withheld else None


def _hidden_variables(resources: Resources) -> tuple[str, ...]:
    inherited = os.environ.keys() - {*resources.env, *resources.secrets}
    return tuple(sorted(name for name in inherited if not describes_machine(name)))


def _hidden_path(with_programs: bool) -> tuple[str, ...]:
    """This machine's PYTHONPATH, and the folders of venvs and conda environments on its PATH."""
    folders = map(os.path.normpath, os.get_exec_path() if with_programs else ())
    imports = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return (
        *(f for f in folders if is_environment(Path(f).parent)),
        *map(os.path.normpath, imports),
    )


def _arrays(request: Request, resources: Resources, round: Round) -> dict[str, rundir.Array]:
    calls = calls_of(request.work)
    tasks = tuple(range(calls.tasks if calls else 1) if round.tasks is None else round.tasks)
    ranks = tuple(range(1, (resources.workers or 0) + 1))
    size = round.array_size or max(len(tasks), len(ranks))
    arrays = [
        rundir.Array(members[start : start + size], members is ranks)
        for members in (tasks, ranks)
        for start in range(0, len(members), size)
    ]
    return {f"{round.number}-{number}": array for number, array in enumerate(arrays)}


def _task(common: Task, name: str, array: rundir.Array) -> Task:
    task = replace(common, array=name, elements=len(array.members), tasks=array.members)
    asked = common.resources
    if array.of_ray_workers or not asked.workers:
        return task
    head = Resources(cpus=asked.head_cpus or None, gpus=asked.head_gpus, mem=asked.head_mem)
    if asked.head_cpus == 0:  # Ray is told of none, and the function still needs one.
        head = replace(head, cpus=1)
    return replace(task, resources=head.over(asked))


def _awaited(prerequisite: Prerequisite) -> rundir.Awaited:
    record, call, must_succeed, gives_files = prerequisite
    calls = record.work.calls
    tasks = range(record.tasks) if call is None or not calls else [calls.task_of(call)]
    name = record.id if call is None else f"{record.id}.{call}"
    tickets = () if record.ended else tuple(record.tickets)
    return rundir.Awaited(
        name, record.folder, tuple(tasks), call, tickets, must_succeed, gives_files
    )


def _dependencies(prerequisite: Prerequisite) -> list[Dependency]:
    """Only the runner, which looks at the outcomes too, can tell one call from the job's others."""
    record, call, must_succeed, _ = prerequisite
    return [
        Dependency(each.ticket, "succeeded" if must_succeed and call is None else "ended")
        for each in record.submissions
        if each.ticket and not record.ended and not each.array.of_ray_workers
    ]


def _ray_shape(resources: Resources) -> rundir.RayShape:
    head_mib, store_mib = (
        parse_mem(m) if m else None for m in (resources.head_mem, resources.object_store)
    )
    seconds = parse_time(resources.join_within) if resources.join_within else None
    counts = (resources.workers or 0, resources.head_cpus, resources.head_gpus)
    return rundir.RayShape(*counts, head_mib, store_mib, seconds)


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


def _python(
    cluster: Cluster, resources: Resources, places: Places, is_in_image: bool, platform: str
) -> list[str]:
    """The command that starts the runner's Python."""
    if not resources.image or is_in_image:
        return [
            cluster.python or (sys.executable if _uses_our_tools(cluster, resources) else "python3")
        ]
    links = [link for link in cluster.find_links if link.startswith("/")]
    given = [path for name, path in places.paths.items() if name != resources.image]
    given += filter(None, [cluster.stage_env])
    binds = dict.fromkeys([places.root, places.runs, *links, *given, *cluster.binds])
    is_amd = re.match(r"(amd|mi\d)", resources.gpu_type or "", re.IGNORECASE)
    gpus = ["--rocm" if is_amd else "--nv"] if resources.gpus else []
    image = _pulled_image(resources, places, platform) or places.paths.get(
        resources.image, resources.image
    )
    return ["apptainer", "exec", *gpus, *(f"--bind={path}" for path in binds), image, "python3"]


def _pulled_image(resources: Resources, places: Places, platform: str) -> str | None:
    """Apptainer asks the registry even for an image that it has cached, so a file is kept."""
    if "://" not in (resources.image or ""):
        return None
    processor = "arm64" if platform.endswith("aarch64") else "amd64"
    return f"{places.root}/{rundir.IMAGES}/{processor}/{records.identify(resources.image)}.sif"


def starts_ray(manifest: Manifest, resources: Resources, is_command: bool = False) -> bool:
    if resources.ray is not None:
        return resources.ray
    # A command that does not import Ray has a launcher of its own, or wants --per.
    is_spread = ((resources.nodes or 1) > 1 and not is_command) or bool(resources.workers)
    return not (resources.per or resources.tasks) and (manifest.uses_ray or is_spread)


def _check_platform(manifest: Manifest, cluster_name: str, platform: str) -> None:
    if not manifest.portable and manifest.platform != platform:
        entry, flags = manifest.entry, ["--platform", platform]
        words = [*flags, "--", *entry.command] if entry.command else [entry.name, *flags]
        command = shlex.join(["bundle", "build", *words])
        raise WrongPlatform(
            f"the bundle is pinned for {manifest.platform}, and {cluster_name} is {platform}",
            f"build it again, with its other options: {command}",
            platform,
        )


class WrongPlatform(BundleError):
    """The bundle is pinned for another platform than the cluster's, which is `platform`."""

    def __init__(self, message: str, hint: str | None = None, platform: str = "") -> None:
        super().__init__(message, hint)
        self.platform = platform
