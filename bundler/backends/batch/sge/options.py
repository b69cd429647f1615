"""A task as the options of `qsub`."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator
from typing import Literal

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.frozen import frozen
from bundler.backends.scheduler import Task
from bundler.config.resources import Resources

# Grid Engine kills a job outright at h_rt, so the runner keeps the time and h_rt comes later.
_SECONDS_TO_STOP = 60
# What --option may add. After a misread option, qsub would take the next word for the command.
_SWITCHES = ("h", "V")
_WITH_VALUES = (
    "l",
    "A",
    "a",
    "ar",
    "binding",
    "js",
    "m",
    "M",
    "masterq",
    "hold_jid",
    "p",
    "R",
    "w",
)


@frozen
class GridEngineSettings:
    """The names that each site chooses for itself."""

    single_node_pe: str = "smp"
    multi_node_pe: str | None = None  # In it, {cpus} stands for the slots on each node.
    memory_resource: str = "mem_free"
    memory_per: Literal["slot", "host"] = "slot"
    gpu_resource: str = "gpu"


def qsub_options(task: Task, settings: GridEngineSettings) -> list[str]:
    asked, is_array = task.resources, task.elements > 1
    # `-w e` rejects a job that no queue can run, and wrongly any that asks for a load value.
    can_be_verified = not (asked.mem or asked.constraint or asked.options)
    options = [
        ("N", _name(task)),
        ("q", asked.partition),
        ("P", asked.account),
        *(("l", request) for request in _requests(asked, settings)),
        ("t", is_array and f"1-{task.elements}"),
        ("tc", is_array and task.throttle),
        # This waits only for their end. The runner then checks that they succeeded.
        ("hold_jid", ",".join(dict.fromkeys(each.ticket for each in task.after))),
        # A queue may be set to call the function a second time after a host fails.
        ("r", "y" if asked.retries else "n"),
        ("w", "e" if can_be_verified else None),
        ("o", rundir.LOG),
        ("j", "y"),
    ]
    words = [word for key, value in options if value for word in (f"-{key}", str(value))]
    words += shlex.split(asked.as_written.get("sge mem", ""))
    return [*words, *_parallel_environment(asked, settings), *_users_options(asked)]


def _name(task: Task) -> str:
    """It ends with the marker, because `qstat` lists no other text of ours."""
    label = re.sub(r"[^A-Za-z0-9_.-]", "_", task.resources.name or task.entry)[:100]
    return f"{label}.{task.marker}" if label[:1].isalpha() else f"_{label}.{task.marker}"


def _requests(asked: Resources, settings: GridEngineSettings) -> Iterator[str]:
    if asked.seconds:
        yield f"h_rt={asked.seconds + _SECONDS_TO_STOP}"
    if asked.mem_mib and "sge mem" not in asked.as_written:
        shares = (asked.cpus or 1) if settings.memory_per == "slot" else 1
        yield f"{settings.memory_resource}={math.ceil(asked.mem_mib / shares)}M"
    if asked.gpus:
        yield f"{settings.gpu_resource}={asked.gpus}"
    if asked.constraint:
        yield asked.constraint


def _parallel_environment(asked: Resources, settings: GridEngineSettings) -> list[str]:
    nodes, cpus = asked.nodes or 1, asked.cpus or 1
    if "sge cpus" in asked.as_written:
        return shlex.split(asked.as_written["sge cpus"])
    if nodes == 1:
        return ["-pe", settings.single_node_pe, str(cpus)] if cpus > 1 else []
    if asked.gpus:
        message = "Grid Engine cannot reserve --gpus on each of several --nodes"
        raise BundleError(message, "ask for one node")
    if asked.retries:  # It would wait for "clean up of a previous run" on its further hosts.
        message = "Grid Engine cannot requeue a job on several --nodes, as --retries needs"
        raise BundleError(message, "give --retries 0, and use `bundle retry` if it fails")
    if not settings.multi_node_pe:
        hint = "set multi_node_pe in the profile's `backend` table; `qconf -spl` lists them"
        raise BundleError("--nodes needs one of the site's parallel environments", hint)
    return ["-pe", settings.multi_node_pe.replace("{cpus}", str(cpus)), str(nodes * cpus)]


def _users_options(asked: Resources) -> Iterator[str]:
    for key, value in asked.options.items():
        key = key.lstrip("-")
        if key in _SWITCHES and not value:
            yield f"-{key}"
        elif key in _WITH_VALUES and value:
            yield from (f"-{key}", value)
        else:
            forms = [*_SWITCHES, *(f"{name}=VALUE" for name in _WITH_VALUES)]
            given = f"{key}={value}" if value else key
            message = f"--option {given} cannot be passed to Grid Engine"
            raise BundleError(message, f"use our own flags, or one of: {', '.join(forms)}")
