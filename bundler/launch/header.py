"""Fits a job script's header to the flags and to the scheduler that the job goes to."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Directive, JobScript
from bundle_runner.formats.rundir import ScriptOptions
from bundle_runner.system import hardware
from bundler.backends.scheduler import Capabilities
from bundler.config.clusters import LOCAL, Cluster
from bundler.config.headers.sbatch import KNOWN
from bundler.config.headers.translation import chosen_directives, resource_of, translate
from bundler.config.resources import Resources, flag_of

_OF_THE_QUEUE = ("partition", "account", "qos", "constraint")
# The amounts depend on each other, so the header's are worked out before a flag replaces one.
_MERGED = ("nodes", "tasks", "cpus", "env")
_OF_MAIL = ("mail-type", "mail-user", "-B", "-N", "-u", "-m", "-M")


class FittedHeader(NamedTuple):
    resources: Resources  # The flags, over what the job keeps of the header.
    options: ScriptOptions
    kept: list[Directive]
    notes: list[str]
    exported: tuple[str, ...] | None


def fit_header(
    script: JobScript, given: Resources, cluster: Cluster, can: Capabilities
) -> FittedHeader:
    directives = [d for d in chosen_directives(script, can.header) if not _is_replaced(d, given)]
    has_queue = given.on is None and not (can.has_runner_queue or can.shares_nodes)
    left = [each for each in directives if _is_left(each, can, has_queue)]
    kept = [each for each in directives if each not in left]
    restated, given = _with_layout_flags(kept, given)
    resources, options, exported = translate(restated, script)
    if can.has_runner_queue:
        resources, lacking = _on_one_machine(resources, cluster.name == LOCAL)
        left += [each for each in kept if resource_of(each) in lacking]
    where = f"the hold {given.on}" if given.on else cluster.name
    texts = " ".join(dict.fromkeys(each.text for each in directives if each in left))
    notes = [f"{where} leaves these of the header: {texts}"] if left else []
    scheduler = chosen_directives(script, can.header)[0].scheduler
    others = {
        each.scheduler: each for each in reversed(script.header) if each.scheduler != scheduler
    }
    notes += (
        f"{each.where} starts another scheduler's header, which is left" for each in others.values()
    )
    notes += _moved_files(kept)
    if given.gpus is not None:
        resources = replace(resources, gpu_type=None)
    merged = _without_empty(given, script.header).over(resources)
    return FittedHeader(merged, replace(options, scheduler=scheduler), kept, notes, exported)


def with_lines(error: BundleError, header: FittedHeader, given: Resources) -> BundleError:
    """Adds the header's lines that have asked for what the error names."""
    said = f"{error.message} {error.hint}"
    blamed = [
        each
        for each in header.kept
        if (resource := resource_of(each))
        and (resource == "options" or not getattr(given, resource))
        and re.search(rf"(?<![\w-])({'|'.join(_names_of(each))})(?![\w-])", said)
    ]
    if not blamed:
        return error
    lines = "".join(f"\n  {each.where} has {each.text}" for each in blamed)
    flags = list(dict.fromkeys(map(_flag_for, blamed)))
    fix = f"{', '.join(flags)} {'replace the lines' if flags[1:] else 'replaces the line'}"
    if droppable := [each for each in blamed if resource_of(each) in (*_OF_THE_QUEUE, "options")]:
        fix += f", and {_flag_to_drop(droppable[0])} drops it"
    return type(error)(error.message + lines, f"{error.hint}\n        {fix}" if error.hint else fix)


def _with_layout_flags(
    directives: list[Directive], given: Resources
) -> tuple[list[Directive], Resources]:
    """`--nodes` and `--tasks` become directives, so that the header's other counts stay."""
    if given.per or given.ray or not any(resource_of(d) in ("tasks", "cpus") for d in directives):
        return directives, given
    kept = [each for each in directives if not (given.tasks and resource_of(each) == "tasks")]
    for name, count in (("nodes", given.nodes), ("ntasks-per-node", given.tasks)):
        kept += [replace(directives[0], name=name, value=str(count), text="")] if count else []
    return kept, replace(given, nodes=None, tasks=None)


def _names_of(directive: Directive) -> tuple[str, ...]:
    """Patterns for how an error names it: by a flag, or as in "no partition 'x'"."""
    name = re.escape(directive.name)
    return _flag_for(directive), f"--{name}", f"no {name}"


def _flag_for(directive: Directive) -> str:
    resource = resource_of(directive) or ""
    return f"--option {_key(directive)}" if resource == "options" else flag_of(resource)


def _flag_to_drop(directive: Directive) -> str:
    return _flag_for(directive) + ("=" if resource_of(directive) == "options" else " ''")


def _key(directive: Directive) -> str:
    return directive.name.removeprefix("-")


def _is_replaced(directive: Directive, given: Resources) -> bool:
    resource = resource_of(directive)
    if resource == "options":
        return _key(directive) in given.options
    return resource not in (None, *_MERGED) and getattr(given, resource or "") is not None


def _without_empty(given: Resources, header: Sequence[Directive]) -> Resources:
    """A flag with an empty value only drops the header's line."""
    dropped = {_key(each) for each in header if each.value or each.name not in KNOWN}
    options = {key: value for key, value in given.options.items() if value or key not in dropped}
    empty = {name: None for name in _OF_THE_QUEUE if getattr(given, name) == ""}
    return replace(given, options=options, **empty)  # type: ignore[arg-type]


def _is_left(directive: Directive, can: Capabilities, has_queue: bool) -> bool:
    """Raises for an option that would matter here, and that this scheduler cannot be given."""
    resource = resource_of(directive)
    if resource != "options":
        return resource in _OF_THE_QUEUE and not has_queue
    if has_queue and directive.scheduler == can.header:
        return False
    is_known = directive.name in KNOWN or directive.name.startswith("-")
    waits = directive.name in ("dependency", "-w", "-hold_jid")
    if directive.name in _OF_MAIL or (is_known and not has_queue and not waits):
        return True
    instead = "wait with --after, and " if waits else ""
    raise BundleError(
        f"{directive.where} has {directive.text}, which {can.title} cannot be given",
        f"{instead}drop it with {_flag_to_drop(directive)}",
    )


def _on_one_machine(asked: Resources, is_laptop: bool) -> tuple[Resources, set[str]]:
    """All tasks share the machine. Also returns the resources that it lacks."""
    nodes, lacking = asked.nodes or 1, set()
    if nodes > 1:
        lacking.add("nodes")
        tasks = int(asked.as_written.get("ntasks") or (asked.tasks or 1) * nodes)
        cpus = asked.cpus and asked.cpus // (asked.tasks or 1) * tasks
        asked = replace(asked, tasks=tasks, cpus=cpus)
    asked = replace(asked, nodes=None)
    if is_laptop:
        has = {
            "cpus": hardware.cpu_count,
            "gpus": lambda: len(hardware.gpus()),
            "mem": hardware.memory_mib,
        }
        wants = {"cpus": asked.cpus, "gpus": asked.gpus, "mem": asked.mem_mib}
        short = {name for name, amount in wants.items() if amount and amount > has[name]()}
        asked = replace(asked, gpu_type=None, **dict.fromkeys(short))  # type: ignore[arg-type]
        lacking |= short
    return asked, lacking


def _moved_files(directives: Sequence[Directive]) -> Iterator[str]:
    for each in directives:
        path = each.value or ""
        if each.name in ("output", "error") and path.startswith(("/", "~")) and path != "/dev/null":
            yield f"{each.where} {each.text} is written in the job's own folder, for `bundle pull`"
