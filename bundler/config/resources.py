"""What a job asks for: the RESOURCES flags."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.rundir import parse_array
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.config.options import Option, layered, options_of, with_texts_split
from bundler.config.project import read_table
from bundler.config.units import parse_gpus, parse_mem, parse_mem_or_all, parse_signal, parse_time

USUAL_IDLE_TIME = "15m"  # After which a hold with no work ends.
_GPUS = regex(r"gpu(?::([\w.+-]*[^\d:][\w.+-]*|\d+(?=:)))?(?::(\d+))?")

_LAYOUT = (
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu"),
    "sge cpus",
)
# For each resource, the keys of `Resources.as_written` that it replaces when it is given anew.
_WRITTEN_AS = {
    **dict.fromkeys(("nodes", "cpus", "tasks", "per", "ray", "workers"), _LAYOUT),
    "mem": ("mem", "mem-per-cpu", "mem-per-gpu", "lsf mem", "sge mem"),
    "gpus": ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"),
    "time": ("time",),
    "name": ("job-name",),
    "retries": ("requeue",),
}
# What sbatch, submitit and other tools call our options.
_OURS_FOR = {
    "time": "timeout_min timeout time_limit walltime runtime",
    "gpus": "gpus_per_node gpus_per_task gres num_gpus ngpus",
    "cpus": "cpus_per_task cpus_per_gpu cores num_cpus ncpus",
    "mem": "mem_gb mem_per_cpu mem_per_gpu memory",
    "tasks": "ntasks ntasks_per_node tasks_per_node",
    "nodes": "node_nbr num_nodes",
    "name": "job_name",
    "partition": "queue",
    "account": "project",
    "after": "dependency",
    "throttle": "array_parallelism max_concurrent",
    "retries": "requeue max_num_timeout",
    "signal": "signal_delay_s",
    "workdir": "chdir folder",
    "env": "export environment",
    "options": "additional_parameters exclusive nodelist reservation mail_type mail_user comment",
}


@frozen
class Resources:
    """None leaves a choice to the site. CPUs, GPUs and memory count per node."""

    nodes: Annotated[
        int | None, Option("N", "Number of nodes. A function gets Ray across them.", least=1)
    ] = None
    cpus: Annotated[int | None, Option("N", "CPUs per node.", least=1)] = None
    gpus: Annotated[
        int | None, Option("[TYPE:]N", "GPUs per node, as 2 or a100:2.", least=0, split=parse_gpus)
    ] = None
    mem: Annotated[
        str | None, Option("SIZE", "Memory per node, as 64G, or all.", parse=parse_mem_or_all)
    ] = None
    time: Annotated[
        str | None, Option("TIME", "Time limit, as 90m, 2h or 01:30:00.", parse=parse_time)
    ] = None
    partition: Annotated[str | None, Option("NAME", "The scheduler's partition.")] = None
    account: Annotated[str | None, Option("NAME", "The account to charge.")] = None
    qos: Annotated[str | None, Option("NAME", "Quality of service.")] = None
    constraint: Annotated[str | None, Option("FEATURES", "Features that the nodes must have.")] = (
        None
    )
    name: Annotated[str | None, Option("NAME", "The job's name, which then stands for its id.")] = (
        None
    )
    array: Annotated[
        str | None,
        Option("SPEC", "Run a command once for each index, as 1-10 or 0-99%8.", parse=parse_array),
    ] = None
    modules: Annotated[
        tuple[str, ...],
        Option("NAME", "Load this module, or this version of a profile's or script's.", "--module"),
    ] = ()
    env: Annotated[
        dict[str, str], Option("NAME=VALUE", "Set a variable in the job.", "--setenv")
    ] = field(default_factory=dict)
    secrets: Annotated[
        tuple[str, ...], Option("NAME", "Pass this variable's value in a private file.", "--secret")
    ] = ()
    mounts: Annotated[
        dict[str, str],
        Option("NAME=HOSTPATH", "Link the host's data into the working folder.", "--mount"),
    ] = field(default_factory=dict)
    workdir: Annotated[str | None, Option("HOSTPATH", "Work in this existing folder instead.")] = (
        None
    )
    image: Annotated[
        str | None, Option("IMAGE", "Run inside this Apptainer image, or docker://NAME.")
    ] = None
    venv: Annotated[
        str | None, Option("NAME|HOSTPATH", "Use this existing venv or conda environment.")
    ] = None
    rebuild_env: Annotated[bool | None, Option(None, "Make the venv again.")] = None
    preflight: Annotated[
        bool | None,
        Option(
            None,
            "Check imports and programs on the host, before queueing. [default: on]",
            is_negatable=True,
        ),
    ] = None
    ray: Annotated[
        bool | None,
        Option(None, "Start Ray. [default: if imported, or several nodes]", is_negatable=True),
    ] = None
    retries: Annotated[
        int | None, Option("N", "Requeue it after a time limit or preemption.", least=0)
    ] = None
    per: Annotated[
        Literal["node", "gpu", "task"] | None,
        Option(None, "Start the code once per node, GPU or MPI rank."),
    ] = None
    workers: Annotated[
        int | None, Option("N", "Ray workers, each a job that joins as it starts.", least=1)
    ] = None
    head_cpus: Annotated[
        int | None, Option("N", "For Ray's head, in place of --cpus.", least=0)
    ] = None
    head_gpus: Annotated[
        int | None, Option("N", "For Ray's head, in place of --gpus.", least=0)
    ] = None
    head_mem: Annotated[
        str | None, Option("SIZE", "For Ray's head, in place of --mem.", parse=parse_mem)
    ] = None
    object_store: Annotated[
        str | None,
        Option("SIZE", "Ray's object store, per node. [default: 30% of --mem]", parse=parse_mem),
    ] = None
    join_within: Annotated[
        str | None, Option("TIME", "Fail unless every worker has joined by then.", parse=parse_time)
    ] = None
    options: Annotated[
        dict[str, str],
        Option(
            "KEY[=VALUE]",
            "Pass on any other option, as one of sbatch's.",
            "--option",
            has_bare_keys=True,
        ),
    ] = field(default_factory=dict)
    tasks: Annotated[int | None, Option("N", "MPI ranks per node, for --per task.", least=1)] = None
    signal: Annotated[
        str | None,
        Option(
            "NAME[@TIME]",
            "Send the code this signal before a time limit or preemption.",
            parse=parse_signal,
        ),
    ] = None
    on: Annotated[
        str | None, Option("JOB", "Start at once, in this allocation from `bundle hold`.")
    ] = None
    cache: Annotated[
        bool | None, Option(None, "Reuse an earlier job's result, if nothing has changed.")
    ] = None
    escalate: Annotated[
        bool | None, Option(None, "With --retries, double the memory or time that ran out.")
    ] = None
    guard: Annotated[
        bool | None,
        Option(
            None,
            "Stop the job if it looks for what only this machine has. [default: on]",
            is_negatable=True,
        ),
    ] = None
    pull: Annotated[
        bool | None,
        Option(None, "Fetch the files that the job wrote, when it ends.", is_negatable=True),
    ] = None
    metrics: Annotated[
        tuple[str, ...],
        Option("GLOB", "Read results from these JSON, CSV or TensorBoard files."),
    ] = ()
    gpu_type: str | None = None  # From --gpus TYPE:N. A profile may set it alone, as a default.
    # Not a setting: a header's own words for the amounts above, which its scheduler gets instead.
    as_written: dict[str, str] = field(default_factory=dict)

    @property
    def relies_on_host(self) -> bool:
        """Whether the job runs in a folder or an environment that a build cannot see."""
        return bool(self.workdir or self.venv or self.image)

    def __post_init__(self) -> None:
        for option in options_of(Resources):
            value = getattr(self, option.name)
            if value is not None and option.least is not None and value < option.least:
                raise BundleError(
                    f"{option.flag} cannot be {value}", f"give {option.least} or more"
                )
            if value is not None and option.parse:
                option.parse(value, option.flag)
        check_metrics(self.metrics)
        for variable in (*self.env, *self.secrets):
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
                raise BundleError(
                    f"{variable.partition('=')[0]!r} is not just a variable's name",
                    "write --setenv NAME=VALUE, or --secret NAME with its value in the environment",
                )
        if "/usr/bin" not in self.env.get("PATH", "/usr/bin"):
            hint = 'to add to it, put export PATH="DIR:$PATH" in the cluster\'s `setup`'
            raise BundleError("--setenv PATH would hide the host's own programs", hint)
        places = [PurePosixPath(name) for name in self.mounts]
        for place, (name, path) in zip(places, self.mounts.items(), strict=True):
            is_outside = place.is_absolute() or ".." in place.parts or not place.parts
            if is_outside or not path or any(other in place.parents for other in places):
                message = f"--mount {name}={path} names no free place inside the working folder"
                raise BundleError(message, "write it as --mount data=/scratch/me/data")
        for path in filter(None, (*self.mounts.values(), self.workdir)):
            if not path.startswith(("/", "~", "$")):
                raise BundleError(f"{path} is a relative path", "give its full path on the host")
        words = [self.partition, self.account, self.qos, self.constraint, self.name, *self.modules]
        words.append(self.gpu_type)
        for text in filter(
            None, (*words, *self.as_written.values(), *self.options, *self.options.values())
        ):
            if not text.isprintable():
                raise BundleError(
                    f"{text!r} holds a line break or a control character", "remove it"
                )

    @property
    def mem_mib(self) -> int | None:
        return None if self.mem is None else parse_mem_or_all(self.mem)

    @property
    def wants_all_memory(self) -> bool:
        return self.mem is not None and self.mem_mib is None

    @property
    def seconds(self) -> int | None:
        return None if self.time is None else parse_time(self.time)

    def over(self, base: Resources) -> Resources:
        given = {
            name for name, value in vars(self).items() if value is not None and value is not False
        }
        replaced = {key for name in given & _WRITTEN_AS.keys() for key in _WRITTEN_AS[name]}
        if replaced & base.as_written.keys():
            kept = {key: value for key, value in base.as_written.items() if key not in replaced}
            base = replace(base, as_written=kept)
        return layered(self, base)

    @property
    def has_free_layout(self) -> bool:
        """Whether Slurm chooses how many nodes the tasks get. Our amounts are then their sum."""
        nodes = self.as_written.get("nodes", "1")
        return "ntasks" in self.as_written and (not self.nodes or not nodes.isdecimal())

    def over_earlier(self, earlier: Resources) -> Resources:
        """As `over`, with each secret named once, however often a job is shipped again."""
        merged, metrics = self.over(earlier), self.metrics or earlier.metrics
        return replace(merged, secrets=tuple(dict.fromkeys(merged.secrets)), metrics=metrics)

    def without(self, base: Resources) -> Resources:
        """What has to be laid over `base` to give these."""
        differing: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, dict):
                differing[name] = {
                    k: v for k, v in value.items() if getattr(base, name).get(k) != v
                }
            elif value != getattr(base, name):
                differing[name] = value
        return Resources(**differing)


def check_metrics(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        from bundle_runner.scripts.metric_files import matcher  # Few jobs need it.

        hint = "name files inside the project, as results.json, 'runs/*.csv' or runs/"
        if not pattern.strip("./") or pattern.startswith(("/", "~", "../")):
            raise BundleError(f"--metrics {pattern!r} names none of a job's outputs", hint)
        try:
            matcher([pattern])
        except re.error as error:
            raise BundleError(
                f"--metrics {pattern!r} is a bad pattern: {error.msg}", hint
            ) from None


def read_resources(table: Mapping[str, object], origin: str, where: str = "") -> Resources:
    """From a config file or from keyword arguments, where values need not be text."""
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in table.items()}
    for key in plain.keys() - (vars(Resources()).keys() - {"as_written"}):
        name, known = f"{where}.{key}".lstrip("."), [each.name for each in options_of(Resources)]
        raise BundleError(f"{origin}: {name} is not a known key", hint_for_option(key, known))
    plain = {key: value for key, value in plain.items() if value is not None}
    if isinstance(plain.get("metrics"), str):
        plain["metrics"] = [plain["metrics"]]
    if "on" in plain:  # It may be a Job.
        plain["on"] = getattr(plain["on"], "id", plain["on"])
    plain = with_texts_split(Resources, plain)
    for option in options_of(Resources):
        value = plain.get(option.name)
        if option.kind is dict and isinstance(value, Mapping):
            plain[option.name] = _as_text(value, option.has_bare_keys)
        elif option.parse and value is not None:
            plain[option.name] = str(value)
    return read_table(Resources, plain, origin, where)


def our_name_for(name: str) -> str | None:
    """For another tool's name of an option. submitit puts `slurm_` before most of its own."""
    plain = name.lstrip("-").replace("-", "_").lower().removeprefix("slurm_")
    return next(
        (ours for ours, theirs in _OURS_FOR.items() if plain in (ours, *theirs.split())), None
    )


def hint_for_option(name: str, known: Collection[str]) -> str:
    """For a keyword or a key that is not one of `known`."""
    ours = our_name_for(name)
    if ours and ours in known:
        declared = (each.help for each in options_of(Resources) if each.name == ours)
        return f"here that is {ours!r}. {next(declared, '')}".strip()
    return suggest(
        name.removeprefix("slurm_"), known, f"the options are: {', '.join(sorted(known))}"
    )


def flag_of(name: str) -> str:
    """How the command line spells a resource, or any other keyword."""
    flags = {option.name: option.flag for option in options_of(Resources)}
    return flags.get(name, f"--{name.replace('_', '-')}")


def as_flags(resources: Resources) -> dict[str, list[str]]:
    """By name, the words that ask for each resource that is set."""
    flags = {}
    for option in options_of(Resources):
        flag, value = option.flag, getattr(resources, option.name)
        if option.name == "gpus" and value and resources.gpu_type:
            value = f"{resources.gpu_type}:{value}"
        if isinstance(value, dict):
            value = tuple(
                k if option.has_bare_keys and not v else f"{k}={v}" for k, v in value.items()
            )
        if value is True:
            flags[option.name] = [flag]
        elif value is False:
            if option.is_negatable:
                flags[option.name] = [f"--no-{flag[2:]}"]
        elif value not in (None, ()):
            values = value if isinstance(value, tuple) else (value,)
            flags[option.name] = [word for each in values for word in (flag, str(each))]
    return flags


def _as_text(table: Mapping[str, object], has_bare_keys: bool) -> dict[str, str]:
    if has_bare_keys:  # True is the key alone, and False leaves it out.
        return {k: "" if v is True else str(v) for k, v in table.items() if v is not False}
    return {k: str(int(v) if isinstance(v, bool) else v) for k, v in table.items()}


def with_gpus_read(asked: Resources) -> Resources:
    """GPUs bring their partition and modules."""
    parts = asked.options.get("gres", "").split(",")
    found = list(filter(None, map(_GPUS.fullmatch, parts)))
    if len(found) != 1:
        return asked
    kind, count = found[0][1], int(found[0][2] or 1)
    is_other_type = asked.gpus and kind and asked.gpu_type not in (None, kind)
    if asked.gpus not in (None, count) or is_other_type:
        flag = ":".join(filter(None, (asked.gpu_type, str(asked.gpus or 0))))
        message = f"the option gres={found[0][0]} contradicts --gpus {flag}"
        raise BundleError(message, "keep one of the two; the option may come from the profile")
    options = {key: value for key, value in asked.options.items() if key != "gres"}
    if others := ",".join(part for part in parts if part != found[0][0]):
        options["gres"] = others
    return replace(asked, gpus=count, gpu_type=kind or asked.gpu_type, options=options)


def with_signal_read(asked: Resources) -> Resources:
    """Takes over sbatch's --signal, since Slurm's own would never reach the function."""
    found = re.fullmatch(r"(?:B:)?(\w+)(?:@(\d+))?", asked.options.get("signal", ""))
    if not found:
        return asked
    options = {key: value for key, value in asked.options.items() if key != "signal"}
    try:
        signal = asked.signal or f"{found[1]}@{found[2] or 60}"
        return replace(asked, signal=signal, options=options)
    except BundleError:  # We do not know this form of --signal, so Slurm gets it.
        return asked
