"""Programs that a job script gets in place of the host's: Slurm's, and those that copy files."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from typing import BinaryIO, NoReturn

from bundle_runner.job_scripts.streams import file_name

_LONG_NAMES = {"n": "ntasks", "D": "chdir", "o": "output", "e": "error", "c": "cpus-per-task"}
_SHORT_WITH_VALUES = "AbBcCdDeFGiJLmMnNopqrStTwWx"
_LONG_SWITCHES = {
    *("contiguous", "disable-status", "exact", "exclusive", "immediate", "kill-on-bad-exit"),
    *("label", "multi-prog", "nice", "no-kill", "overcommit", "overlap", "oversubscribe"),
    *("preserve-env", "propagate", "pty", "quiet", "quit-on-interrupt", "resv-ports"),
    *("spread-job", "unbuffered", "verbose", "whole"),
}
# Gives each task its number, which is MPI's own if `mpiexec` has started it.
_AS_TASK = (
    "rank=${PMI_RANK:-${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID}}; "
    'SLURM_PROCID=$rank SLURM_LOCALID=$rank exec "$@"'
)


def srun(arguments: list[str]) -> int | str:
    """Starts a step's tasks on this machine. Its options for placing them have no effect."""
    options, command = _read_options(arguments)
    count = options.get("ntasks") or options.get("ntasks-per-node")
    count = count or os.environ.get("SLURM_NTASKS", "1")
    if "multi-prog" in options or ":" in command[:1] or not (command and count.isdecimal()):
        return "srun: error: without Slurm, only `srun [OPTIONS] COMMAND` can be run"
    names = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE")
    variables = {**os.environ, **dict.fromkeys(names, count), "SLURM_STEP_ID": "0"}
    variables |= re.findall(r"(\w+)=([^,]*)", options.get("export", ""))
    if "cpus-per-task" in options:
        variables["SLURM_CPUS_PER_TASK"] = options["cpus-per-task"]
    command, ranks = ["sh", "-c", _AS_TASK, "srun", *command], int(count)
    if ranks > 1 and shutil.which("mpiexec"):  # An MPI program's ranks must find each other.
        variables["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
        variables["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
        command, ranks = ["mpiexec", "-n", count, *command], 1
    with ExitStack() as stack:
        opened: dict[str, BinaryIO] = {}

        def stream(pattern: str | None, rank: int) -> BinaryIO | None:
            facts = {
                "job": "SLURM_JOB_ID",
                "index": "SLURM_ARRAY_TASK_ID",
                "name": "SLURM_JOB_NAME",
            }
            known = {fact: variables[name] for fact, name in facts.items() if name in variables}
            name = file_name(pattern or "", known | {"rank": str(rank)})
            if name and name not in opened:
                opened[name] = stack.enter_context(open(name, "wb"))
            return opened.get(name)

        tasks = [
            subprocess.Popen(
                command,
                cwd=options.get("chdir"),
                env=variables | {"SLURM_PROCID": str(rank)},
                stdout=stream(options.get("output"), rank),
                stderr=stream(options.get("error") or options.get("output"), rank),
            )
            for rank in range(ranks)
        ]

        def pass_on(number: int, frame: object) -> None:
            for task in tasks:
                task.send_signal(number)

        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            signal.signal(number, pass_on)
        statuses = [task.wait() for task in tasks]
    return max(128 - status if status < 0 else status for status in statuses)


def scontrol(arguments: list[str]) -> int | str:
    if arguments[:2] not in (["show", "hostname"], ["show", "hostnames"]):
        return f"scontrol: error: without Slurm, `scontrol {' '.join(arguments)}` cannot be run"
    print("localhost")
    return 0


def follow_links(program: str, links: list[str], arguments: list[str]) -> NoReturn:
    """Runs `cp`, `rsync`, `tar` or `find` so that it takes the job's links to data for the data.

    A copy of a link would lead back to the original, which a later `rm -r copy/*` would empty.
    """
    name = os.path.basename(program)
    operands = [word for word in arguments if not word.startswith("-")]
    is_target_last = name in ("cp", "rsync") and "-t" not in arguments
    sources = operands[:-1] if is_target_last else [*operands, "."]
    tops = [os.path.join(os.path.abspath(word), "") for word in sources]
    makes_link = name == "cp" and any(re.fullmatch(r"-\w*s\w*", word) for word in arguments)
    is_unpacking = name == "tar" and not re.match(r"-?\w*c|--create", "".join(arguments[:1]))
    if any(f"{link}/".startswith(tuple(tops)) for link in links) and not (
        makes_link or is_unpacking
    ):
        # Of two options that disagree, the later counts. BSD's `cp` takes none after an operand.
        position = arguments.index("--") if "--" in arguments else len(arguments)
        if name == "find" or (name == "cp" and sys.platform == "darwin"):
            position = 0 if name == "find" else min(position, arguments.index(operands[0]))
        arguments.insert(position, "--dereference" if name == "tar" else "-L")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and would pass that on.
    os.execv(program, [name, *arguments])


def _read_options(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    options, rest = {}, list(arguments)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            needs_value = not has_value and name not in _LONG_SWITCHES
        else:
            letters = word[1:].lstrip("EHlOQsuvXZ")  # These are switches.
            name, value = _LONG_NAMES.get(letters[:1], letters[:1]), letters[1:]
            needs_value = len(letters) == 1 and letters in _SHORT_WITH_VALUES
        options[name] = rest.pop(0) if needs_value and rest else value
    return options, rest
