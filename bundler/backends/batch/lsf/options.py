"""A task as the options of `bsub`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import Literal

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import rundir
from bundle_runner.lazy import regex
from bundler.backends.scheduler import Task
from bundler.config.resources import Resources

MemoryPer = Literal["host", "slot"]

REPORT = "lsf.log"  # Without a file for its report on the job, LSF mails it.

_DEPENDENCIES = {"succeeded": "done", "ended": "ended", "started": "started"}
_NOT_IN_A_NAME = regex(r"""[\[\]%*"'/]""")  # LSF reads them as an array or a pattern.
# What --option may add. bsub has no way to tell the two kinds apart, and after a misread option
# it would take the next word for the command.
_SWITCHES = ("exclusive", "x", "B", "N", "H", "hl")
_WITH_VALUES = (
    *("R", "gpu", "m", "G", "g", "sla", "app", "U", "u", "b", "t", "sp", "a", "Lp"),
    *("E", "Ep", "c", "We", "v", "C", "S", "alloc_flags"),
)


def bsub_options(task: Task, memory_per: MemoryPer) -> list[str]:
    asked = task.resources
    nodes, slots = asked.nodes or 1, asked.cpus or 1
    added = dict(_users_options(asked))
    gpu = [f"num={asked.gpus}", added.pop("gpu", "")] if asked.gpus else []
    options = [
        ("J", _name(task)),
        ("Jd", task.marker),
        ("q", asked.partition),
        ("P", asked.account),
        ("n", nodes * slots),
        ("R", asked.constraint and f"select[{asked.constraint}]"),
        ("R", f"span[ptile={slots}]" if nodes > 1 else "span[hosts=1]"),
        *_memory(asked, memory_per),
        ("gpu", ":".join(filter(None, gpu))),
        ("W", asked.seconds and -(-asked.seconds // 60)),
        ("Q", asked.retries and rundir.REQUEUE_STATUS),
        ("o", REPORT),
    ]
    words = [word for key, value in options if value for word in (f"-{key}", str(value))]
    words += shlex.split(asked.as_written.get("lsf mem", ""))
    # A queue may be set to call the function a second time after a host fails.
    words.append("-r" if asked.retries else "-rn")
    if asked.mem and nodes > 1:  # Or the limit would be on the sum over all hosts.
        added["hl"] = ""
    if task.after:
        waits = (f"{_DEPENDENCIES[until]}({ticket})" for ticket, until in task.after)
        # Without -ti, a job whose dependency has failed waits for ever.
        words += ["-w", " && ".join(dict.fromkeys(waits)), "-ti"]
    return words + [word for key, value in added.items() for word in (f"-{key}", value) if word]


def is_exclusive(asked: Resources) -> bool:
    return "x" in dict(_users_options(asked))


def _name(task: Task) -> str:
    name = task.resources.name
    if name and (found := _NOT_IN_A_NAME.search(name)):
        raise BundleError(f"--name {name} holds {found[0]}, which LSF would misread", "remove it")
    name = name or _NOT_IN_A_NAME.sub("_", " ".join(task.entry.split()))
    if task.elements == 1:
        return name
    throttle = f"%{task.throttle}" if task.throttle else ""
    return f"{name}[1-{task.elements}]{throttle}"


def _memory(asked: Resources, per: MemoryPer) -> list[tuple[str, str]]:
    """One reserves it and the other limits it. A bare number would be in the site's own unit."""
    if not asked.mem_mib or "lsf mem" in asked.as_written:
        return []
    if per == "host":
        return [("R", f"rusage[mem={asked.mem_mib}MB/host]"), ("M", f"{asked.mem_mib}MB")]
    share = -(-asked.mem_mib // (asked.cpus or 1))
    return [("R", f"rusage[mem={share}MB]"), ("M", f"{share}MB")]


def _users_options(asked: Resources) -> Iterator[tuple[str, str]]:
    known = (*_SWITCHES, *_WITH_VALUES)
    for key, value in asked.options.items():
        key = key.lstrip("-")
        if key not in known:
            hint = suggest(key, known[:1], f"use our own flags, or one of: {', '.join(known)}")
            raise BundleError(f"--option {key} cannot be passed to LSF", hint)
        if key in _SWITCHES and value:
            raise BundleError(f"--option {key} takes no value", f"write --option {key}")
        if key in _WITH_VALUES and not value:
            raise BundleError(f"--option {key} needs a value", f"write --option {key}=VALUE")
        if key == "gpu" and (not asked.gpus or "num=" in value):
            hint = "give their number with --gpus, and the rest as --option gpu=mode=shared"
            raise BundleError("--option gpu only says what kind the GPUs of --gpus are", hint)
        yield ("x" if key == "exclusive" else key), value
