"""What cannot be done as it was asked, and what can be but is probably not what was meant."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.version import Version

from bundle_runner.errors import INSTEAD_OF_SUBMITTING, BundleError
from bundle_runner.formats.manifest import Manifest
from bundler.backends.scheduler import Capabilities
from bundler.config.clusters import LOCAL, Cluster
from bundler.config.project import Content
from bundler.config.resources import Resources, flag_of
from bundler.launch.request import JobDescription, Prerequisite

_FIRST_RAY_WITH_TOKENS = Version("2.52")
_SPREADERS = ("srun", "mpirun", "mpiexec")
_OF_RAY = ("workers", "head_cpus", "head_gpus", "head_mem", "object_store")
_FEATURES = {
    "map": "maps, batches or --array",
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
_NEEDS |= dict.fromkeys(("after_any", "inputs_from", "resume"), "after")
_LIGHTNING = {"lightning", "pytorch-lightning"}


def spelled(name: str) -> str:
    return _FEATURES.get(name) or flag_of(name)


def refuse(name: str, cluster: str, capabilities: Capabilities) -> None:
    if _NEEDS.get(name, name) in capabilities.refuses:
        raise BundleError(
            f"{cluster} is {capabilities.title}, which has no {spelled(name)}",
            "leave it out, or name another cluster with --cluster",
        )


def check_job(job: JobDescription, capabilities: Capabilities) -> None:
    """Raises for what this scheduler, or the bundle's own runner, cannot do as it is asked."""
    _refuse_unsupported(job, capabilities)
    _refuse_wrong_prerequisites(job)
    _refuse_wrong_metrics(job)
    _refuse_contradictions(job.resources, bool(job.work.calls))
    _refuse_for_holds(job, capabilities)
    _refuse_for_reruns(job)
    _refuse_wrong_tasks(job.resources, job.work.command or job.manifest.entry.command)
    _refuse_for_arrays(job)
    _refuse_submitting(job, capabilities)
    _refuse_for_old_runner(job)
    _refuse_open_ray(job, capabilities)


def _flag_behind(earlier: Prerequisite) -> str:
    if earlier.gives_files:
        return "resume" if earlier.is_resumed else "inputs_from"
    return "after" if earlier.must_succeed else "after_any"


def _refuse_unsupported(job: JobDescription, capabilities: Capabilities) -> None:
    cluster, work, resources = job.cluster, job.work, job.resources
    waits = (each for each in job.after if capabilities.is_rented or not each.record.ended)
    asked = {
        **vars(resources),
        "nodes": (resources.nodes or 1) > 1,
        **{_flag_behind(each): True for each in waits},
        "map": work.is_map,
        "sweep": work.homes,
        "executor": work.is_worker,
        "shell": work.terminal,
        "hold": work.hold_seconds,
        "notebook": work.is_notebook,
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
    if capabilities.is_rented and has_own_root and not job.site.rented:
        message = f"{cluster.name} is {capabilities.title}, which has no `root` or `runs_root`"
        raise BundleError(message, "remove them from the profile")
    if capabilities.is_rented and job.manifest.data:
        message = f"{cluster.name} is {capabilities.title}, which keeps no --data between jobs"
        raise BundleError(message, "send it with --include instead")
    closed = [model.name for model in job.manifest.models if model.needs_token]
    if capabilities.is_rented and closed and "HF_TOKEN" not in resources.secrets:
        message = f"{capabilities.title} downloads {closed[0]} itself, which takes a token"
        raise BundleError(message, "add --secret HF_TOKEN")


def _refuse_wrong_prerequisites(job: JobDescription) -> None:
    cluster, resources = job.cluster, job.resources
    for record, *_ in job.after:
        if record.address.name != cluster.name or not (record.ticket or record.ended):
            message = f"job {record.id} is not queued on {cluster.name}, so it cannot be waited for"
            raise BundleError(message, f"ship to {record.address.name}, or leave it out")
    for record, call, _, gives_files, _ in job.after:
        if gives_files and call is None and record.has_several_folders:
            message = f"--inputs-from {record.id} has several working folders"
            raise BundleError(message, f"name one call, as {record.name_of(0)}")
        if gives_files and (resources.workdir or record.resources.workdir):
            hint = "the files are there already: use --after"
            raise BundleError("--inputs-from does not apply with --workdir", hint)
    for point in job.work.after_points:
        if point.cluster != cluster.name:
            message = f"the point {point.name} is not on {cluster.name}, so it cannot be waited for"
            raise BundleError(message, f"ship to {point.cluster}, or leave it out")
        if point.gives_files and resources.workdir:
            raise BundleError(
                "--inputs-from does not apply with --workdir", "leave one of the two out"
            )


def _refuse_wrong_metrics(job: JobDescription) -> None:
    if job.asked.metrics and job.resources.workdir:
        message = "--metrics cannot tell a job's files from the others in its --workdir"
        raise BundleError(message, "leave one of the two out")


def _refuse_for_holds(job: JobDescription, capabilities: Capabilities) -> None:
    hold, asked = job.hold, job.resources
    if asked.on and not hold:
        raise BundleError("`on` cannot be a profile's default", "give --on to each job")
    if hold and capabilities.applies_image and asked.image != hold.resources.image:
        message = f"a job in the hold {hold.id} cannot have another --image"
        raise BundleError(message, "give it to `bundle hold`")
    for_jobs = ["retries", "signal", "per", "ray", "workers", "secrets", "on", "cache", "escalate"]
    for_jobs += ["pull", "metrics", *([] if capabilities.applies_image else ["image"])]
    for name in for_jobs:
        if job.work.hold_seconds and getattr(job.asked, name):
            raise BundleError(f"a hold takes no {spelled(name)}", "give it to each job in the hold")
    for record, *_ in job.after:
        if not record.ended and (record.resources.escalate or (record.resources.on and not hold)):
            why = (
                "may be queued anew by --escalate" if record.resources.escalate else "is in a hold"
            )
            message = f"the scheduler cannot wait for job {record.id}, which {why}"
            raise BundleError(message, f"wait for it first, with `bundle result {record.id}`")


def _refuse_for_reruns(job: JobDescription) -> None:
    work, asked = job.work, job.resources
    if asked.escalate and (work.calls or job.hold):
        raise BundleError("--escalate is for one call, in a job of its own", "leave it out")
    if asked.escalate and not (asked.retries is not None and (asked.mem or asked.time)):
        hint = "give --retries N, and the --mem or --time to start from"
        raise BundleError("--escalate has nothing to double, or no retry to do it in", hint)
    if job.asked.pull and (work.homes or work.is_worker):
        hint = "use `bundle pull FILE` for a sweep, and `future.job.pull()` for an Executor"
        raise BundleError("--pull is for calls, commands, maps and batches", hint)
    if job.asked.cache and (work.homes or work.is_worker or work.terminal):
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


def _refuse_for_arrays(job: JobDescription) -> None:
    if job.cluster.resources.array:
        raise BundleError("`array` cannot be a profile's default", "give --array to each job")
    if job.asked.array and job.asked.cache:
        hint = "leave it out; `bundle retry` repeats only the tasks that failed"
        raise BundleError("--cache does not apply to an --array", hint)
    calls, script = job.work.calls, job.script
    if not (job.asked.array and calls and script):
        return
    if script.uses_job_id and (job.hold or calls.per_task > 1):
        why = "in a hold" if job.hold else "with the jobs that the site allows"
        raise BundleError(
            f"the job uses SLURM_JOB_ID, which {why} several tasks would share",
            "ask for fewer indices at a time, or use SLURM_ARRAY_JOB_ID with SLURM_ARRAY_TASK_ID",
        )
    if script.controls_tasks:
        raise BundleError(
            f"{script.path} gives Slurm a task's index, and Slurm's own indices are others",
            "name the task's job as $SLURM_JOB_ID",
        )


def _refuse_submitting(job: JobDescription, capabilities: Capabilities) -> None:
    """The job's files and venv would not be kept for the jobs that it queues."""
    is_entry = job.work.command or not job.manifest.entry.command or job.work.homes
    for each in job.manifest.submitters if is_entry and not job.work.terminal else ():
        if each.name != "submitit" or capabilities.header == "slurm":
            message = f"{each.where} queues jobs of its own with {each.name}"
            raise BundleError(f"{message}, which nothing would follow", INSTEAD_OF_SUBMITTING)


def _refuse_for_old_runner(job: JobDescription) -> None:
    """A bundle has its own runner, which would ignore an option that came after it."""
    asked = job.resources
    needs = {
        "--escalate": asked.escalate and "escalate",
        "--signal": asked.signal and "signals",
        "--per task": asked.per == "task" and "signals",
        "--inputs-from": any(each.gives_files for each in job.after) and "signals",
    }
    if asked.array and job.manifest.runner < 2:
        raise BundleError("the bundle was built before --array existed", "build it again")
    if job.manifest.runner < 4 and (job.work.after_points or any(e.is_resumed for e in job.after)):
        message = "the bundle was built before a job could resume another, or follow a sweep"
        raise BundleError(message, "build it again")
    for flag, feature in needs.items():
        if feature in job.runner_lacks:
            raise BundleError(f"the bundle was built before {flag} existed", "build it again")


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
    for name in ("cpus", "gpus"):
        if not asked.workers and (getattr(asked, f"head_{name}") or 0) > (
            getattr(asked, name) or 0
        ):
            hint = "with --workers N, the head is a job of its own, and may be larger"
            raise BundleError(f"--head-{name} is above --{name}, which each node has", hint)


def dropped_options(job: JobDescription) -> Iterator[str]:
    """Yields a warning for the decorator's options that no flag gives. Defaults do not count."""
    if job.cluster.stage_env and "stage_env" in job.runner_lacks:
        yield "the bundle was built before stage_env existed, so its venv is on the shared disk"
    work, entry, given = job.work, job.manifest.entry, vars(Content()) | vars(job.asked)
    names = [name for name in entry.unapplied if given.get(name, True) in (None, (), {})]
    if names and (work.calls or (work.is_single and not work.command)):
        fix = f"give {', '.join(map(spelled, names))}, or the same keywords in Python"
        if work.homes:
            fix = "set resources in the sweep's file, and content under [tool.bundle]"
        yield (
            f"this job does not get the options that @bundler.remote gives {entry.name}: "
            f"{', '.join(names)}; {fix}"
        )


def cautions(job: JobDescription, capabilities: Capabilities) -> Iterator[str]:
    manifest, resources, has_ray = job.manifest, job.resources, job.has_ray
    flags = [spelled(name) for name in sorted(capabilities.advisory) if getattr(resources, name)]
    if flags:
        yield f"{capabilities.title} cannot enforce {', '.join(flags)}"
    is_on_one_of_many = (resources.nodes or 1) > 1 and not (
        has_ray or resources.per or resources.tasks
    )
    is_spreading = any(program.name in _SPREADERS for program in manifest.host_programs)
    is_spreading |= bool(job.script and (job.script.header or job.script.uses_slurm))
    if is_on_one_of_many and resources.ray is False and not manifest.entry.command:
        yield "with --no-ray the function runs on the first node, and must use the others itself"
    elif is_on_one_of_many and not is_spreading:
        yield "the command starts on the first node alone; --per node starts it on each"
    if not has_ray and resources.object_store:
        yield "--object-store is for Ray, which this job does not start; add --ray"
    versions = {pin.name: pin.version for pin in manifest.pins(has_ray)}
    if resources.per == "node" and (resources.gpus or 0) > 1 and _LIGHTNING & versions.keys():
        yield "Lightning wants one process for each GPU: use --per gpu in place of --per node"
    if has_ray and (version := _ray_without_tokens(manifest)):
        yield f"Ray {version} has no tokens, so whoever reaches its ports could run code as you"


def _refuse_open_ray(job: JobDescription, capabilities: Capabilities) -> None:
    held = job.hold.resources.options if job.hold else {}
    has_own_nodes = capabilities.is_rented or job.cluster.name == LOCAL
    has_own_nodes |= "exclusive" in (*job.resources.options, *held)
    if job.has_ray and not has_own_nodes and (version := _ray_without_tokens(job.manifest)):
        raise BundleError(
            f"Ray {version} has no tokens, so others on a shared node could run code as you",
            f"install Ray {_FIRST_RAY_WITH_TOKENS} or later, or on Slurm add --option exclusive",
        )


def _ray_without_tokens(manifest: Manifest) -> str | None:
    version = next((pin.version for pin in manifest.pins(True) if pin.name == "ray"), None)
    return version if version and Version(version) < _FIRST_RAY_WITH_TOKENS else None
