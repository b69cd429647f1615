"""Refuses a request that could never be granted, which a scheduler may keep waiting for ever."""

from __future__ import annotations

from collections.abc import Sequence

from bundle_runner.errors import HostError, suggest
from bundler.backends.scheduler import NodeGroup
from bundler.config.resources import Resources
from bundler.config.units import counted, show_mem, show_time


def is_worth_checking(asked: Resources) -> bool:
    return any((asked.nodes, asked.cpus, asked.gpus, asked.mem, asked.time, asked.partition))


def refuse_impossible(asked: Resources, groups: Sequence[NodeGroup], cluster: str) -> None:
    names = sorted({group.partition for group in groups})
    wanted = asked.partition.split(",") if asked.partition else names
    if unknown := set(wanted).difference(names):
        name = min(unknown)
        hint = suggest(name, names, f"give --partition one of {', '.join(names)}")
        raise HostError(f"{cluster} has no partition {name!r}", hint)
    if not any(_grants(asked, groups, name) for name in wanted):
        offers = "".join(f"\n  {describe_group(g)}" for g in groups if g.partition in wanted)
        able = _able(asked, groups)
        hint = f"ask for less, or use --partition {able[0]}" if able else "ask for less"
        raise HostError(
            f"{cluster} can never grant {_describe_request(asked)}; it has{offers}", hint
        )


def in_requested_partitions(asked: Resources, groups: Sequence[NodeGroup]) -> list[NodeGroup]:
    """A job that names no partition gets the default partition's nodes."""
    named = (asked.partition or "").split(",")
    return [g for g in groups if g.partition in named or (g.is_default and not asked.partition)]


def doubt_default(asked: Resources, groups: Sequence[NodeGroup]) -> str | None:
    """Returns a warning and does not refuse, since many sites choose a partition themselves."""
    default = next((group.partition for group in groups if group.is_default), None)
    if asked.partition or default is None or _grants(asked, groups, default):
        return None
    able = " or ".join(_able(asked, groups))
    return (
        f"the default partition, {default}, can never grant {_describe_request(asked)}; "
        f"if the job is refused or never starts, use --partition {able}"
    )


def describe_group(group: NodeGroup) -> str:
    each = f"{counted(group.cpus, 'CPU')}, {show_mem(group.mem_mib)}, {counted(group.gpus, 'GPU')}"
    if group.gpus_by_type:
        each += f" ({', '.join(f'{kind}:{n}' for kind, n in group.gpus_by_type.items())})"
    limit = f", for up to {show_time(group.seconds)}" if group.seconds else ""
    return (
        f"{group.partition}: {counted(group.nodes, 'node')} of {each}{limit}"
        if group.partition
        else each
    )


def _able(asked: Resources, groups: Sequence[NodeGroup]) -> list[str]:
    names = sorted({group.partition for group in groups})
    return [name for name in names if _grants(asked, groups, name)]


def _grants(asked: Resources, groups: Sequence[NodeGroup], partition: str) -> bool:
    # A quality of service or a reservation may lift the partition's time limit.
    seconds = None if asked.qos or "reservation" in asked.options else asked.seconds
    fitting = (
        group.nodes
        for group in groups
        if group.partition == partition
        and group.cpus >= (asked.cpus or 0)
        and _gpus_in(group, asked) >= (asked.gpus or 0)
        and group.mem_mib >= (asked.mem_mib or 0)
        and not (seconds and group.seconds and seconds > group.seconds)
    )
    return sum(fitting) >= (asked.nodes or 1)


def _gpus_in(group: NodeGroup, asked: Resources) -> int:
    is_typed = asked.gpu_type and group.gpus_by_type
    return group.gpus_by_type.get(asked.gpu_type or "", 0) if is_typed else group.gpus


def _describe_request(asked: Resources) -> str:
    given = {name: getattr(asked, name) for name in ("nodes", "cpus", "gpus", "mem", "time")}
    if asked.gpus and asked.gpu_type:
        given["gpus"] = f"{asked.gpu_type}:{asked.gpus}"
    return " ".join(f"--{name} {value}" for name, value in given.items() if value)
