"""sbatch's options as the body of a submission to slurmrestd, for each version of its API."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

from bundle_runner.errors import BundleError, suggest
from bundle_runner.frozen import frozen
from bundle_runner.supervision.stopping import parse_clock
from bundler.config.units import parse_mem, parse_time

OLDEST, NEWEST = 38, 46  # The N of v0.0.N.

Fields = dict[str, Any]


@frozen
class Dialect:
    version: int = NEWEST
    release: tuple[int, int] = (99, 0)  # Slurm's own, which serves several versions.


@frozen
class Description:
    """A job. Over REST, nothing reads a script's #SBATCH lines."""

    options: Mapping[str, str]  # By sbatch's long names; "" is a bare flag.
    script: str
    cwd: str
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)


def login_script(command: str) -> str:
    """sbatch hands on the environment of a login, and a job from slurmrestd has none."""
    return f'#!/bin/bash\nexport HOME=~ USER="$(id -un)" LOGNAME="$(id -un)"\nexec {command}\n'


def payload(job: Description, dialect: Dialect) -> Fields:
    # An empty environment is rejected.
    environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", **job.environment}
    fields: Fields = {"current_working_directory": job.cwd, "environment": environment}
    if dialect.version > 38:
        fields["environment"] = [f"{name}={value}" for name, value in environment.items()]
    for key, value in job.options.items():
        if key not in _OPTIONS:
            hint = suggest(key, _ADDABLE, f"over REST there are: {', '.join(_ADDABLE)}")
            raise BundleError(f"--option {key} cannot be passed to slurmrestd", hint)
        try:
            added = _OPTIONS[key](value, dialect)
        except ValueError:
            hint = "see `man sbatch`; some of its rarer forms have no counterpart over REST"
            raise BundleError(f"--option {key} cannot be {value!r}", hint) from None
        if flags := added.pop("flags", None):
            fields.setdefault("flags", []).extend(flags)
        fields |= added
    if {"memory_per_node", "memory_per_cpu"} <= fields.keys():  # One would silently win.
        raise BundleError("--option mem-per-cpu contradicts --mem", "keep one of the two")
    if dialect.version > 40:
        return {"job": fields | {"script": job.script}}
    return {"job": fields, "script": job.script}


Rule = Callable[[str, Dialect], Fields]


def _field(name: str, convert: Callable[[str], object] = str) -> Rule:
    def rule(value: str, dialect: Dialect) -> Fields:
        if not value:
            raise ValueError
        return {name: convert(value)}

    return rule


def _since_39(before: Rule, after: Rule) -> Rule:
    """Version 38 has sbatch's own parser behind it, and the later ones the controller's record."""
    return lambda value, dialect: (after if dialect.version > 38 else before)(value, dialect)


def _amount(name: str, convert: Callable[[str], int]) -> Rule:
    def wrapped(value: str) -> Fields:
        return {"set": True, "infinite": False, "number": convert(value)}

    return _since_39(_field(name, convert), _field(name, wrapped))


def _switch(**fields: object) -> Rule:
    def rule(value: str, dialect: Dialect) -> Fields:
        if value:
            raise ValueError
        return fields

    return rule


def _minutes(text: str) -> int:
    return int(text) if text.isdecimal() else -(-(parse_clock(text) or parse_time(text)) // 60)


def _mib(text: str) -> int:
    return int(text) if text.isdecimal() else parse_mem(text, "--option mem-per-cpu")


def _tres(value: str, dialect: Dialect) -> Fields:
    if not value:
        raise ValueError
    prefix = "gres/" if dialect.release >= (23, 11) else "gres:"
    return {"tres_per_node": ",".join(prefix + part for part in value.split(","))}


def _gpus_as_tres(value: str, dialect: Dialect) -> str:
    if dialect.version < 39:
        raise ValueError
    return str(_tres(f"gpu:{value}", dialect)["tres_per_node"])


def _hosts(text: str) -> list[str]:
    return re.split(r",(?![^\[]*\])", text)  # Not inside node[1,3].


def _binding(text: str) -> list[str]:
    if text != "enforce-binding":
        raise ValueError
    return ["GRES_BINDING_ENFORCED"]


def _mail_types(text: str) -> list[str]:
    names = text.upper().replace("ALL", "BEGIN,END,FAIL,REQUEUE").split(",")
    if not set(names) <= {"BEGIN", "END", "FAIL", "REQUEUE", "ARRAY_TASKS"}:
        raise ValueError
    return names


_ADDABLE: dict[str, Rule] = {
    "acctg-freq": _field("account_gather_frequency"),
    "comment": _field("comment"),
    "dependency": _field("dependency"),
    "exclude": _since_39(_field("exclude_nodes"), _field("excluded_nodes", _hosts)),
    "exclusive": _since_39(_switch(exclusive="exclusive"), _switch(shared=["none"])),
    "gres": _since_39(_field("gres"), _tres),
    "gres-flags": _since_39(_field("gres_flags"), _field("flags", _binding)),
    "hold": _switch(hold=True),
    "licenses": _field("licenses"),
    "mail-type": _since_39(_field("mail_type"), _field("mail_type", _mail_types)),
    "mail-user": _field("mail_user"),
    "mem-per-cpu": _amount("memory_per_cpu", _mib),
    "nice": _field("nice", int),
    "nodelist": _since_39(_field("nodelist"), _field("required_nodes", _hosts)),
    "prefer": _field("prefer"),
    "reservation": _field("reservation"),
    "wckey": _field("wckey"),
}
_OPTIONS: dict[str, Rule] = _ADDABLE | {
    "account": _field("account"),
    "array": _field("array"),
    "constraint": _field("constraints"),
    "cpus-per-task": _field("cpus_per_task", int),
    "gpus-per-node": lambda value, dialect: _OPTIONS["gres"](f"gpu:{value}", dialect),
    "gpus": lambda value, dialect: {"tres_per_job": _gpus_as_tres(value, dialect)},
    "job-name": _field("name"),
    "kill-on-invalid-dep": _since_39(
        _field("kill_on_invalid_dependency", "yes".__eq__),
        _field("flags", lambda value: ["KILL_INVALID_DEPENDENCY"] if value == "yes" else []),
    ),
    "mem": _amount("memory_per_node", _mib),
    # Version 38 reads `"requeue": false` as true.
    "no-requeue": _since_39(_switch(no_requeue=True), _switch(requeue=False)),
    "nodes": _field("nodes"),  # Version 38 documents a list, and then grants one node.
    "ntasks": _field("tasks", int),
    "ntasks-per-node": _field("tasks_per_node", int),
    "open-mode": _since_39(_field("open_mode"), _field("open_mode", lambda mode: [mode.upper()])),
    "output": _field("standard_output"),
    "partition": _field("partition"),
    "qos": _field("qos"),
    "requeue": _switch(requeue=True),
    "time": _amount("time_limit", _minutes),
}
