"""A job as sbatch's options, and as the script that they head."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundler.backends.scheduler import Task
from bundler.backends.script import job_script
from bundler.config.resources import Resources, flag_of, our_name_for

GRANTED_VARIABLE = "BUNDLE_GRANTED"

_OURS = (
    *("output", "error", "chdir", "array", "wrap", "wait", "quiet", "test-only", "open-mode"),
    *("ntasks", "ntasks-per-node", "nodes", "cpus-per-task", "requeue", "time", "mem"),
)
_DEPENDENCIES = {"succeeded": "afterok", "ended": "afterany", "started": "after"}


def sbatch_options(task: Task) -> dict[str, str]:
    asked = task.resources
    seconds = asked.seconds
    throttle = f"%{task.throttle}" if task.throttle else ""
    options = {
        "job-name": asked.name or task.entry,
        "partition": asked.partition,
        "account": asked.account,
        "qos": asked.qos,
        "constraint": asked.constraint,
        "nodes": asked.nodes or 1,
        "ntasks-per-node": asked.tasks or 1,
        "cpus-per-task": _cpus_per_task(asked),
        **_gpu_options(task),
        **_memory_options(task),
        "time": seconds and _clock(seconds),
        # Slurm reads `%` in this path as a pattern, also in the folder of a relative one.
        "output": f"{task.folder.replace('%', '%%')}/{rundir.LOG}",
        "array": task.elements > 1 and f"0-{task.elements - 1}{throttle}",
    }
    given = {key: str(value) for key, value in (options | _as_written(task)).items() if value}
    # Left to itself, Slurm would call the function a second time after a node fails.
    given |= {"open-mode": "append", "requeue" if asked.retries else "no-requeue": ""}
    if task.after:
        waits = (
            f"{_DEPENDENCIES[until]}:{ticket.partition(';')[0]}" for ticket, until in task.after
        )
        given |= {"dependency": ",".join(dict.fromkeys(waits)), "kill-on-invalid-dep": "yes"}
    for key, value in asked.options.items():
        key = key.lstrip("-")
        _refuse_other_tools_name(key)
        # sbatch takes the start of a name for the whole.
        if any(name.startswith(key) for name in _OURS) or not re.fullmatch(r"[a-z][a-z0-9-]+", key):
            hint = "give sbatch's long name, and use our own flags for nodes, CPUs, memory and time"
            raise BundleError(f"--option {key} cannot be passed to Slurm", hint)
        adds_up = key == "dependency" or (key == "gres" and not re.search(r"(^|,)gpu\b", value))
        if adds_up and key in given:
            value = f"{given.pop(key)},{value}"
        if given.get(key, value) != value:
            message = f"the option {key}={value} contradicts {key}={given[key]}, which a flag sets"
            raise BundleError(message, "keep one of the two; the option may come from the profile")
        given[key] = value
    return given | {"comment": f"{task.marker} {given.get('comment', '')}".strip()}


def slurm_script(task: Task, header: Sequence[str]) -> str:
    launcher, asked = [], task.resources
    if task.on_every_node:
        # Some releases do not pass --cpus-per-task on. With --wait, a runner that has died
        # takes the others with it.
        cpus = [f"--cpus-per-task={asked.cpus}"] if asked.cpus else []
        launcher = ["srun", "--export=ALL", *cpus, "--unbuffered", "--wait=60"]
    # An array's last element has the id of the whole, so an element is named by its place.
    job = '"${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' if task.elements > 1 else '"$SLURM_JOB_ID"'
    squeue, before = f"squeue --noheader --jobs={job}", []
    if (asked.retries or asked.signal or task.is_hold) and not asked.time:
        before.append(f"export {rundir.TIME_LEFT_VARIABLE}=$({squeue} --format=%L)")
    if asked.gpus and not asked.mem:  # Under DefMemPerGPU, no variable tells the job its memory.
        before.append(f"export {GRANTED_VARIABLE}=$({squeue} --Format=tres-alloc:500)")
    requeue = f"scontrol requeue {job}"
    # Only from 24.05 does Slurm itself requeue a job that leaves within its grace time. In any
    # state but RUNNING, Slurm or the job's own code has decided already.
    is_recent = '[[ $(squeue --version | cut -d" " -f2) > 24.04 ]]'
    unless_done = f'{is_recent} || [ "$({squeue} --format=%T)" != RUNNING ] || {requeue}'
    return job_script(task, header, launcher, before, requeue, unless_done)


def _refuse_other_tools_name(key: str) -> None:
    if ours := our_name_for(key):
        from bundler.config.headers.sbatch import KNOWN

        if not any(name.startswith(key) for name in KNOWN):
            raise BundleError(f"{key} is no option of sbatch", f"here that is {flag_of(ours)}")


def _as_written(task: Task) -> dict[str, str]:
    """A header's own options, except where the profile says that the site wants another form."""
    other_forms = {"mem": task.mem_request != "node", "gpus": task.gpu_request != "gres"}
    return {
        key: value
        for key, value in task.resources.as_written.items()
        if " " not in key and not other_forms.get(key.replace("gres", "gpus").partition("-")[0])
    }


def _cpus_per_task(asked: Resources) -> int | None:
    return asked.cpus and asked.cpus // (asked.tasks or 1)


def _gpu_options(task: Task) -> dict[str, str]:
    asked = task.resources
    if not asked.gpus or task.gpu_request == "none":
        return {}
    amount = f"{asked.gpu_type}:{asked.gpus}" if asked.gpu_type else str(asked.gpus)
    return {"gres": f"gpu:{amount}"} if task.gpu_request == "gres" else {"gpus-per-node": amount}


def _memory_options(task: Task) -> dict[str, str]:
    asked = task.resources
    if not asked.mem or task.mem_request == "none":
        return {}
    if asked.mem_mib is None:
        return {"mem": "0"}
    if task.mem_request == "node":
        return {"mem": f"{asked.mem_mib}M"}
    return {"mem-per-cpu": f"{-(-asked.mem_mib // (asked.cpus or asked.tasks or 1))}M"}


def _clock(seconds: int) -> str:
    days, minutes = divmod(-(-seconds // 60), 24 * 60)
    clock = f"{minutes // 60:02}:{minutes % 60:02}:00"
    return f"{days}-{clock}" if days else clock
