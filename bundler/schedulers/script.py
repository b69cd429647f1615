"""The shell lines that every scheduler's script shares."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from bundle_runner import rundir
from bundler.schedulers.seams import Task


def job_script(task: Task, header: Sequence[str] = (), launcher: Sequence[str] = ()) -> str:
    command = shlex.join([*launcher, *task.runner, "run", task.folder])
    exports = [f"export {name}={shlex.quote(value)}" for name, value in task.resources.env.items()]
    if task.teardown:
        # The empty trap makes the shell outlive a cancellation, so that it gets to the teardown.
        body = ["trap : TERM", command, "status=$?", *task.teardown, 'exit "$status"']
    else:
        body = [f"exec {command}"]
    if task.resources.secrets:  # The runner removes them, if the script gets that far.
        removal = shlex.join(["rm", "-f", f"{task.folder}/{rundir.SECRETS}"])
        header = [*header, "", f"trap {shlex.quote(removal)} EXIT"]
    return _script(task, header, exports + body)


def prepare_script(task: Task) -> str:
    """With the job's own setup and modules, so that the venv is made as it will be used."""
    return _script(task, (), [f"exec {shlex.join([*task.runner, 'prepare', task.folder])}"])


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
