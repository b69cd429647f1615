"""The shell lines that every scheduler's script shares."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from bundler.schedulers.seams import Task


def job_script(task: Task, header: Sequence[str] = (), launcher: Sequence[str] = ()) -> str:
    command = shlex.join([*launcher, *task.runner, "run", task.folder])
    exports = [f"export {name}={shlex.quote(value)}" for name, value in task.resources.env.items()]
    if task.teardown:
        # The empty trap makes the shell outlive a cancellation, so that it gets to the teardown.
        body = ["trap : TERM", command, "status=$?", *task.teardown, 'exit "$status"']
    else:
        body = [f"exec {command}"]
    return _script(task, header, exports + body)


def prepare_script(task: Task) -> str:
    """With the job's own setup and modules, so that the venv is made as it will be used."""
    return _script(task, (), [f"exec {shlex.join([*task.runner, 'prepare', task.folder])}"])


def shell_for(task: Task) -> list[str]:
    return ["bash", "-l"] if task.resources.modules or task.setup else ["bash"]


def _script(task: Task, header: Sequence[str], body: Sequence[str]) -> str:
    # There is no `set -eu`: sites' own shell functions, such as dcsrsoft, fail under it.
    lines = (line.strip() for line in task.setup)
    setup = [
        f"{{ {line}\n}} || exit 3" for line in lines if line and not re.fullmatch(r"#.*", line)
    ]
    if modules := task.resources.modules:
        names = shlex.join(module.partition("/")[0] for module in modules)
        setup.append(f"module load {shlex.join(modules)} || {{ module -t avail {names}; exit 3; }}")
    sections = ([f"#!/bin/{' '.join(shell_for(task))}", *header], setup, body)
    return "\n".join("".join(f"{line}\n" for line in lines) for lines in sections if lines)
