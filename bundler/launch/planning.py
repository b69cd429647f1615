"""From a job's description to all that will be sent. With no I/O, --dry-run shows the same."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import CALL, FUNCTION, RUNNER, DataSet, Manifest
from bundle_runner.frozen import frozen
from bundler.backends.scheduler import Capabilities, Dependency, Scheduler, Task
from bundler.config.clusters import LOCAL, Cluster
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.config.units import parse_mem, parse_signal, parse_time
from bundler.jobs.job_records import Work
from bundler.launch.request import JobDescription, Prerequisite, RunInputs, WrongPlatform
from bundler.launch.validate import check_job
from bundler.project.inventory import is_environment
from bundler.project.variables import describes_machine
from bundler.transfer.send import Places

PLACEHOLDERS = Places("<ROOT>", "<RUNS>")
_RENTED_PLATFORM = "linux-x86_64"
_LONGEST_TITLE = 40


@frozen
class Round:
    """The first submission of a run, or a retry of some of its tasks."""

    job_id: str
    number: int = 0
    tasks: Sequence[int] | None = None  # None is all.
    array_size: int | None = None


@frozen
class Shipment:
    """What one submission sends to the host, and where."""

    places: Places
    platform: str  # The compute nodes'.
    spec: rundir.RunSpec
    common: Task  # What the tasks share, which also says how the venv is prepared.
    tasks: tuple[Task, ...]  # One for each of the spec's arrays.

    @property
    def folder(self) -> str:
        return self.common.folder


def check_offline(job: JobDescription) -> None:
    """Raises for whatever can be refused without a login."""
    _ = job.secrets
    backend = job.backend()
    backend.check()
    if not job.cluster.scheduler:  # A scheduler's own options mean nothing until it is detected.
        cluster = replace(job.cluster, resources=Resources(), gpu_options={})
        asked = replace(job.resources, options={})
        job = replace(job, site=replace(job.site, cluster=cluster), asked=asked)
    check_job(job, backend.scheduler.capabilities)
    data_to_link(job.manifest, job.resources)
    backend.scheduler.plan(first_task(job, backend.scheduler, PLACEHOLDERS, Round("<JOB>")))


def first_task(job: JobDescription, scheduler: Scheduler, places: Places, round: Round) -> Task:
    """How the first of the job's arrays would be submitted."""
    common = _common_task(job, scheduler.capabilities, places, round.job_id)
    return _task(common, *next(iter(_arrays(job, round).items())))


def plan_shipment(
    job: JobDescription, scheduler: Scheduler, places: Places, round: Round
) -> Shipment:
    can = scheduler.capabilities
    check_job(job, can)
    common, platform = _common_task(job, can, places, round.job_id), _platform(job, can, places)
    spec = rundir.RunSpec(
        **vars(_work_spec(job, places, round)),
        **vars(_environment_spec(job, can, places, platform)),
        **vars(_allocation_spec(job, can)),
        **vars(_laptop_spec(job, can)),
        **vars(_script_spec(job, can)),
    )
    tasks = tuple(_task(common, name, array) for name, array in spec.arrays.items())
    return Shipment(places, platform, spec, common, tasks)


def _common_task(job: JobDescription, can: Capabilities, places: Places, job_id: str) -> Task:
    cluster, resources, work = job.cluster, job.resources, job.work
    platform = _platform(job, can, places)
    python = _python(cluster, resources, places, can.applies_image, platform)
    return Task(
        id=job_id,
        entry=_job_name(job.manifest, work),
        folder=f"{places.runs}/{job_id}",
        runner=(*python, f"{places.folder_for(job.manifest.code_files)}/{RUNNER}"),
        resources=resources,
        setup=cluster.setup,
        teardown=cluster.teardown,
        on_every_node=_is_on_every_node(job),
        after=tuple(d for each in job.after for d in _dependencies(each)),
        throttle=work.throttle,
        is_whole_run=not (resources.workers or (work.calls and work.calls.tasks > 1)),
        gpu_request=cluster.gpu_request,
        mem_request=cluster.mem_request,
        pulled_image=None if can.applies_image else _pulled_image(resources, places, platform),
        is_hold=bool(work.hold_seconds),
        awaited=tuple(map(_awaited, job.after)),
    )


def _work_spec(job: JobDescription, places: Places, round: Round) -> rundir.WorkSpec:
    work, resources, manifest = job.work, job.resources, job.manifest
    blobs = {member.path: places.blob(member.sha256) for member in manifest.files}
    overrides = [f"{places.runs}/{round.job_id}/{rundir.OVERRIDES}"] if work.has_overrides else []
    return rundir.WorkSpec(
        id=round.job_id,
        root=places.root,
        code=places.folder_for(manifest.code_files),
        arguments=(blobs[CALL], *overrides),
        function=blobs.get(FUNCTION),
        command=work.command,
        terminal=work.terminal,
        import_only=work.import_only,
        hold_seconds=work.hold_seconds,
        calls=work.calls,
        homes=work.homes,
        log_copy=work.log_copy,
        round=round.number,
        arrays=_arrays(job, round),
        after=tuple(map(_awaited, job.after)),
        after_points=work.after_points,
        retries=resources.retries or 0,
        escalates=bool(resources.escalate),
    )


def _environment_spec(
    job: JobDescription, can: Capabilities, places: Places, platform: str
) -> rundir.EnvironmentSpec:
    cluster, resources, is_hold = job.cluster, job.resources, bool(job.work.hold_seconds)
    # A venv from the login node would not run on a compute node of another kind.
    differs = cluster.install != "login" and places.platform not in (None, platform)
    is_staged = not (resources.venv or is_hold or "stage_env" in job.runner_lacks)
    is_staged &= not resources.has_free_layout  # Nothing would tell which nodes need a copy.
    stage_env = cluster.stage_env if is_staged else None
    launched_nodes = 0 if _is_on_every_node(job) or is_hold else resources.nodes or 1
    launcher = _node_launcher(launched_nodes, resources, can)
    if stage_env and launched_nodes > 1 and not launcher:
        where = "inside an --image" if resources.image else f"on {can.title}"
        message = f"stage_env would not reach the job's other nodes {where}"
        raise BundleError(message, "add --per node, or set stage_env = false in the profile")
    linked = data_to_link(job.manifest, resources)
    return rundir.EnvironmentSpec(
        packages=_packages(job),
        venv=resources.venv,
        rebuild_env=bool(resources.rebuild_env),
        install_in_job=cluster.install == "job" or differs or is_hold or not can.prepares,
        preflight=_has_preflight(job),
        stage_env=stage_env,
        node_launcher=launcher,
        launched_nodes=launched_nodes,
        env=tuple(resources.env),
        secrets=resources.secrets,
        mounts={name: places.paths.get(path, path) for name, path in resources.mounts.items()},
        workdir=places.paths.get(resources.workdir or "", resources.workdir),
        data={each.place: _path_on_host(each, places) for each in linked},
        fetches_models=can.is_rented,
    )


def _allocation_spec(job: JobDescription, can: Capabilities) -> rundir.AllocationSpec:
    resources = job.resources
    signal, lead = parse_signal(resources.signal) if resources.signal else (None, None)
    # On several nodes the runner is in a step, and so is told of a preemption itself.
    is_watched = (resources.retries or signal) and not _is_on_every_node(job)
    return rundir.AllocationSpec(
        variables=can.variables,
        queue=_queue(job.cluster) if can.has_runner_queue and not job.hold else None,
        nodes=(resources.nodes or 1) if job.has_ray or resources.per else 1,
        cpus=resources.cpus,
        gpus=resources.gpus,
        gpu_checks=_gpu_checks(job),
        partition=resources.partition or "",
        mem_mib=resources.mem_mib,
        seconds=resources.seconds,
        enforce_seconds=not can.enforces_time,
        ray=job.has_ray,
        ray_shape=_ray_shape(resources),
        per=resources.per,
        ranks_per_node=resources.tasks or 1,
        task_launcher=can.task_launcher,
        signal=signal,
        signal_seconds=lead,
        preemption_watch=can.preemption_watch if is_watched else (),
    )


def _gpu_checks(job: JobDescription) -> tuple[rundir.GpuCheck, ...]:
    """A shell or a notebook is where one looks into a GPU that does not work."""
    work, resources = job.work, job.resources
    is_interactive = work.terminal or work.is_notebook or work.hold_seconds
    if not resources.gpus or is_interactive or work.import_only or resources.preflight is False:
        return ()
    from bundler.launch.gpus import gpu_checks

    return gpu_checks(job.manifest, has_own_venv=not resources.venv)


def _laptop_spec(job: JobDescription, can: Capabilities) -> rundir.LaptopSpec:
    resources, project, is_local = job.resources, job.site.project, job.cluster.name == LOCAL
    git = job.contents.provenance.git
    return rundir.LaptopSpec(
        is_attached=job.is_attached and not job.work.calls and "shell" not in can.refuses,
        is_guarded=is_guarded(resources, job.work),
        is_on_laptop=is_local,
        laptop_root="" if resources.workdir else "".join(project.spellings[:1]),
        relocations=_relocations(job.manifest, project),
        hidden_path=_hidden_path(can.has_runner_queue) if is_local else (),
        hidden_variables=_hidden_variables(resources) if is_local else (),
        stdin=_stdin(job.inputs),
        splits_output=job.splits_output,
        commit=git.commit if git else "",
        remote_url=git.remote_url if git else "",
    )


def _script_spec(job: JobDescription, can: Capabilities) -> rundir.ScriptSpec:
    resources, whole_array = job.resources, job.work.whole_array
    if not job.script:
        return rundir.ScriptSpec(job.asked.array, scheduler=can.header, whole_array=whole_array)
    modules = (name.partition("=") for name in job.asked.over(job.cluster.resources).modules)
    return rundir.ScriptSpec(
        job.asked.array,
        job.work.script or rundir.ScriptOptions(),
        can.header,
        shape=_shape(resources, posixpath.basename(job.script.path)),
        replaced_modules={
            old if is_pair else old.partition("/")[0]: new if is_pair else old
            for old, is_pair, new in modules
        },
        leaves_requeueing="requeue" in resources.as_written,
        whole_array=whole_array,
    )


def _shape(asked: Resources, name: str) -> dict[str, str]:
    """What a job script is told of its job, where no scheduler of its own does that."""
    written, nodes, per_node = asked.as_written, asked.nodes or 1, asked.tasks or 1
    per_task = asked.cpus // per_node if asked.cpus else None
    per_cpu = written.get("mem-per-cpu")
    shape = {
        "name": asked.name or name,
        "nodes": nodes,
        "tasks": written.get("ntasks") or nodes * per_node,
        "tasks_per_node": per_node,
        "cpus_per_task": written.get("cpus-per-task", per_task),
        "cpus": asked.cpus or per_node,
        "gpus": asked.gpus,
        "mem": not per_cpu and asked.mem_mib,
        "mem_per_cpu": per_cpu and (per_cpu if per_cpu.isdecimal() else parse_mem(per_cpu)),
    }
    return {fact: str(value) for fact, value in shape.items() if value}


def _is_on_every_node(job: JobDescription) -> bool:
    return (job.resources.nodes or 1) > 1 and (job.has_ray or job.resources.per in ("node", "gpu"))


def data_to_link(manifest: Manifest, resources: Resources) -> list[DataSet]:
    """A `--mount` in a data set's place stands for it."""
    mounted = {posixpath.normpath(f"{manifest.cwd}/{name}") for name in resources.mounts}
    for data in manifest.data:
        if inner := next((m for m in mounted if m.startswith(f"{data.place}/")), None):
            message = f"--mount {inner} lies inside --data {data.path}, which is read-only"
            raise BundleError(message, "mount it elsewhere, or give --data the folders beside it")
    return [d for d in manifest.data if not any(f"{d.place}/".startswith(f"{m}/") for m in mounted)]


def _node_launcher(nodes: int, resources: Resources, capabilities: Capabilities) -> tuple[str, ...]:
    if nodes < 2 or resources.image:
        return ()
    return tuple(word.format(nodes=nodes) for word in capabilities.node_launcher)


def _path_on_host(data: DataSet, places: Places) -> str:
    tree = f"{places.data(data)}/{rundir.DATA_FILES}"
    return tree if data.is_folder else f"{tree}/{posixpath.basename(data.path)}"


def title_of(manifest: Manifest, work: Work) -> str:
    if work.terminal or work.hold_seconds:
        return "a shell" if work.terminal else "a hold"
    is_own = work.command in ((), manifest.entry.command)
    return manifest.entry.name if is_own else shlex.join(work.command)


def _job_name(manifest: Manifest, work: Work) -> str:
    if work.terminal or work.hold_seconds:
        return "shell" if work.terminal else "hold"
    is_command = work.command or manifest.entry.command
    return title_of(manifest, work)[: _LONGEST_TITLE if is_command else None]


def _has_preflight(job: JobDescription) -> bool:
    asked = job.resources.preflight
    # Loading a function for `check --imports` makes those imports anyway.
    is_redundant = job.work.import_only and not job.manifest.entry.command
    is_wanted = job.cluster.preflight if asked is None else asked
    return is_wanted and not is_redundant and not job.work.terminal


def is_guarded(resources: Resources, work: Work) -> bool:
    """Shells and notebooks are not guarded, since their user sees what is missing."""
    return resources.guard is not False and not (
        work.terminal or work.is_notebook or work.import_only
    )


def _relocations(manifest: Manifest, project: Project) -> dict[str, str]:
    outside = (each for each in manifest.data if each.path.startswith(("/", "~/")))
    places = dict.fromkeys(project.spellings, manifest.project)
    return places | {os.path.expanduser(each.path): each.place for each in outside}


def _stdin(inputs: RunInputs) -> Literal["sent", "withheld"] | None:
    if inputs.stdin is not None:
        return "sent"
    return "withheld" if inputs.withholds_stdin else None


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


def _arrays(job: JobDescription, round: Round) -> dict[str, rundir.Array]:
    calls, resources = job.work.calls, job.resources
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
    record, call, *_ = prerequisite
    calls = record.work.calls
    tasks = range(record.tasks) if call is None or not calls else [calls.task_of(call)]
    name = record.name_of(call)
    tickets = () if record.ended else tuple(record.tickets)
    return rundir.Awaited(name, record.folder, tuple(tasks), call, tickets, *prerequisite[2:])


def _dependencies(prerequisite: Prerequisite) -> list[Dependency]:
    """Only the runner, which looks at the outcomes too, can tell one call from the job's others."""
    record, call, must_succeed, *_ = prerequisite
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


def _packages(job: JobDescription) -> rundir.Packages:
    cluster, resources = job.cluster, job.resources
    pythons, uv = tuple(filter(None, [cluster.python])), None
    if _uses_our_tools(cluster, resources):
        from uv import find_uv_bin

        pythons, uv = pythons + job.pythons, find_uv_bin()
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


def _platform(job: JobDescription, can: Capabilities, places: Places) -> str:
    """The compute nodes' platform. Raises if the bundle is pinned for another."""
    manifest = job.manifest
    # A machine is not rented just to learn that the bundle must be built again.
    usual = _RENTED_PLATFORM if can.is_rented else manifest.platform
    platform = job.cluster.platform_for(job.resources) or places.platform or usual
    if not manifest.portable and manifest.platform != platform:
        entry, flags = manifest.entry, ["--platform", platform]
        words = [*flags, "--", *entry.command] if entry.command else [entry.name, *flags]
        command = shlex.join(["bundle", "build", *words])
        raise WrongPlatform(
            f"the bundle is pinned for {manifest.platform}, and {job.cluster.name} is {platform}",
            f"build it again, with its other options: {command}",
            platform,
        )
    return platform
