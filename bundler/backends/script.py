"""The shell lines that every scheduler's script shares."""

from __future__ import annotations

import posixpath
import shlex
from collections.abc import Sequence

from bundle_runner.formats import rundir
from bundler.backends.scheduler import Task

# For a script that must tell the runner what its scheduler does not.
RANK, ELEMENT, RESTARTS = "BUNDLE_RANK", "BUNDLE_ELEMENT", "BUNDLE_RESTARTS"


def job_script(
    task: Task,
    header: Sequence[str] = (),
    launcher: Sequence[str] = (),
    before: Sequence[str] = (),
    requeue: str | None = None,
    requeue_interrupted: str | None = None,
) -> str:
    """`before` are lines just ahead of the runner, and `requeue` one that starts the job again.

    `requeue_interrupted` is run after a signal, unless the scheduler sees to that by itself.
    """
    array = [] if task.array == rundir.FIRST_ARRAY else [task.array]
    command = shlex.join([*launcher, *task.runner, "run", task.folder, *array])
    lines = [*_exports(task), *_pull(task, again=False), *before]
    if task.resources.time:
        lines.append(f"export {rundir.ELAPSED_VARIABLE}=$SECONDS")
    ending = list(task.teardown)
    requeues = {rundir.REQUEUE_STATUS: requeue, rundir.INTERRUPTED_STATUS: requeue_interrupted}
    for status, line in requeues.items():
        if line and task.resources.retries:
            ending.append(f'if [ "$status" = {status} ]; then {line}; fi')
    if ending:
        # The empty trap makes the shell outlive a cancellation, so that it gets to the teardown.
        lines += ["trap : TERM USR1", command, "status=$?", *ending, 'exit "$status"']
    else:
        lines.append(f"exec {command}")
    if task.resources.secrets and task.is_whole_run and not task.resources.retries:
        # The runner removes them, if the script gets that far.
        removal = shlex.join(["rm", "-f", f"{task.folder}/{rundir.SECRETS}"])
        header = [*header, "", f"trap {shlex.quote(removal)} EXIT"]
    return _script(task, header, lines)


def self_restarting_script(task: Task, launcher: Sequence[str]) -> str:
    """For a job that no scheduler would requeue."""
    again = shlex.join(script_command(task))
    return job_script(task, (), launcher, requeue=f"{RESTARTS}=$(({RESTARTS} + 1)) exec {again}")


def prepare_script(task: Task) -> str:
    """With the job's setup, modules and variables, so that the venv is tried as it will be used."""
    command = shlex.join([*task.runner, "prepare", task.folder])
    pull = _pull(task, again=bool(task.resources.rebuild_env))
    return _script(task, (), [*_exports(task), *pull, f"exec {command}"])


def fetch_script(task: Task) -> str:
    """Also with the job's setup, which may name a proxy."""
    command = shlex.join([*task.runner, "fetch", task.folder])
    return _script(task, (), [*_exports(task), f"exec {command}"])


def pull_script(task: Task) -> str:
    return _script(task, (), [*_exports(task), *_pull(task, bool(task.resources.rebuild_env))])


def _pull(task: Task, again: bool) -> list[str]:
    if not task.pulled_image:
        return []
    file, folder = (
        shlex.quote(path) for path in (task.pulled_image, posixpath.dirname(task.pulled_image))
    )
    processor = posixpath.basename(posixpath.dirname(task.pulled_image))
    image = shlex.quote(task.resources.image or "")
    pull = f"apptainer --silent pull --arch {processor} {file}.$$ {image}"
    fetch = f"{{ mkdir -p {folder} && {pull} && mv -f {file}.$$ {file}; }}"
    return [f"{'' if again else f'[ -e {file} ] || '}{fetch} || {{ rm -f {file}.$$; exit 3; }}"]


def _exports(task: Task) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in task.resources.env.items()]


def script_command(task: Task) -> tuple[str, ...]:
    return (*shell_for(task), task.script)


def shell_for(task: Task) -> list[str]:
    return ["bash", "-l"] if task.resources.modules or task.setup else ["bash"]


def _script(task: Task, header: Sequence[str], body: Sequence[str]) -> str:
    # There is no `set -eu`: sites' own shell functions, such as dcsrsoft, fail under it.
    setup = ["trap 'exit 3' ERR", *task.setup, "trap - ERR"] if task.setup else []
    if modules := task.resources.modules:
        names = shlex.join(module.partition("/")[0] for module in modules)
        setup.append(f"module load {shlex.join(modules)} || {{ module -t avail {names}; exit 3; }}")
    sections = ([f"#!/bin/{' '.join(shell_for(task))}", *header], setup, body)
    return "\n".join("".join(f"{line}\n" for line in lines) for lines in sections if lines)
