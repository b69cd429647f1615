"""Inside the venv, in place of a function: a command."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bundle_runner.calls.outcomes import CommandFailed
from bundle_runner.context import Requeue, context, mark, was_signalled
from bundle_runner.formats import rundir
from bundle_runner.relocation import relocate
from bundle_runner.run import Run
from bundle_runner.supervision.laptop_paths import relocated_text
from bundle_runner.supervision.slurm_queue import is_being_stopped

_ACCELERATE_FLAGS = {
    "num_machines": "WORLD_SIZE",
    "machine_rank": "NODE_RANK",
    "main_process_ip": "MASTER_ADDR",
    "main_process_port": "MASTER_PORT",
}


def run_job(job: Run, call: int = 0) -> int:
    """In an array, `call` is the task's place among the indices."""
    # A scheduler signals every process, and this one must outlast the command while that saves.
    signal.signal(signal.SIGTERM, lambda *_: mark(job.task / rundir.SIGNALLED))
    if job.spec.signal not in (None, "SIGTERM"):  # It may be sent to the whole process group.
        signal.signal(signal.Signals[job.spec.signal or ""], lambda *_: None)
    words = _with_machine_flags(job, _located(job))
    # An MPI rank reaches its launcher through an inherited descriptor.
    close_fds = job.spec.per != "task"
    if not (job.script or job.spec.array):
        return _run_in_job(job, words, close_fds=close_fds)
    from bundle_runner.job_scripts.streams import redirections
    from bundle_runner.job_scripts.variables import facts_of, scheduler_variables

    facts, folder = facts_of(job, call), _start_folder(job)
    os.environ.update(scheduler_variables(job, facts))
    if job.script and folder != job.cwd:
        words = [str(job.cwd / word) if word == job.script.path else word for word in words]
    is_first = not context().attempt and not job.spec.per  # Ranks share the files.
    with redirections(job, folder, facts, is_first) as streams:
        return _run_in_job(job, words, close_fds=close_fds, cwd=folder, **streams)


def run(command: Sequence[str], **how: Any) -> int:
    """One word is a line for the shell. Several are a program and its arguments, as they are."""
    line = shlex.join(command) if command[1:] else command[0]
    # Without `exec`, a bash that has read BASH_ENV would stay between us and the command.
    line = f"exec {line}" if command[:1] == ["bash"] else line
    status = subprocess.run(["bash", "-c", line], **how).returncode
    if was_signalled():
        raise Requeue
    if status < 0:
        raise CommandFailed(f"the command was ended by {signal.Signals(-status).name}")
    if status:
        raise CommandFailed(f"the command exited with status {status}")
    return status


def _run_in_job(job: Run, command: Sequence[str], **how: Any) -> int:
    try:
        return run(command, **how)
    finally:
        # Each rank, or each short call of a map, would be too many questions for Slurm.
        may_ask = job.script or not (job.spec.per or job.spec.calls)
        if may_ask and is_being_stopped(job):
            raise Requeue


def _start_folder(run: Run) -> Path:
    if not (run.script and run.script.folder) or run.spec.workdir:
        return run.cwd
    folder = run.cwd / os.path.expanduser(relocate(run.script.folder, run.relocations))
    return Path(os.path.normpath(folder))


def _located(run: Run) -> list[str]:
    """In a folder of the host's, a script that is not there is taken from the bundle."""

    def located(word: str) -> str:
        ours = run.work / run.manifest.cwd / word
        is_script = word.endswith((".py", ".sh", ".ipynb")) and os.path.isfile(ours)
        return str(ours) if is_script and not os.path.exists(word) else word

    if not run.spec.command[1:]:
        return [relocated_text(run.spec.command[0], run)]
    first, *rest = (relocate(word, run.relocations) for word in run.spec.command)
    return [first, *map(located, rest)]


def _with_machine_flags(run: Run, words: list[str]) -> list[str]:
    """`accelerate launch` reads these from no variable. The user's own come later, and so win."""
    if words[:2] != ["accelerate", "launch"] or run.spec.per != "node" or run.spec.nodes == 1:
        return words
    flags = [f"--{flag}={os.environ[name]}" for flag, name in _ACCELERATE_FLAGS.items()]
    return [*words[:2], *flags, *words[2:]]
