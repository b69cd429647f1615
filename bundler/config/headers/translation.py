"""What a header's directives ask for, as our resources and as the runner's options."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Directive, JobScript
from bundle_runner.formats.rundir import ScriptOptions, parse_array
from bundler.config.headers import SCHEDULERS
from bundler.config.headers.sbatch import COMMAND_LINE
from bundler.config.resources import Resources
from bundler.config.units import parse_mem, show_time, slurm_seconds

T = TypeVar("T")

_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_GPUS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
# The resource that each option sets, which is the flag that replaces it.
_RESOURCES = {
    **{
        name: name
        for name in ("account", "array", "constraint", "nodes", "partition", "qos", "time")
    },
    **dict.fromkeys(_MEMORY, "mem"),
    **dict.fromkeys(_GPUS, "gpus"),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu"), "tasks"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "cpus"),
    **dict.fromkeys(("requeue", "no-requeue"), "retries"),
    "job-name": "name",
    "export": "env",
    "signal": "signal",
}
_OF_THE_RUNNER = ("output", "error", "input", "open-mode", "chdir", "wrap")
# These change how sbatch itself behaves, or ask for what a job has anyway.
_WITHOUT_EFFECT = ("get-user-env", "ignore-pbs", "parsable", "quiet", "verbose", "wait")
_REFUSED = {
    **dict.fromkeys(("help", "usage", "version"), "run sbatch on the cluster for that"),
    **dict.fromkeys(("uid", "gid"), "log in as that user"),
    **dict.fromkeys(("container", "container-id"), "give the image with --image"),
    "test-only": "use --dry-run",
    "export-file": "give each variable with --setenv",
    "nodefile": "name the nodes with --nodelist",
    "bbf": "give its content with --bb",
}
_MOST_REQUEUES = 100  # Slurm sets no bound, and ours is a count.


class Header(NamedTuple):
    resources: Resources
    options: ScriptOptions
    exported: tuple[str, ...] | None  # With `--export` and no ALL, the only variables that travel.


def chosen_directives(script: JobScript, scheduler: str | None = None) -> list[Directive]:
    """Of a script with several headers: the scheduler's own, or else the first that we read."""
    has = {each.scheduler for each in script.header}
    chosen = next((name for name in (scheduler, *SCHEDULERS) if name in has), None)
    if any(each.where == COMMAND_LINE for each in script.header):
        chosen = "slurm"
    if script.header and not chosen:
        first = script.header[0]
        raise BundleError(
            f"{first.where} has a header for a scheduler that bundle does not know: {first.text}",
            f"ask for the same with flags, and go without it: -- sbatch --ignore-pbs {script.path}",
        )
    return [each for each in script.header if each.scheduler == chosen]


def resource_of(directive: Directive) -> str | None:
    """Returns "options" for one that is passed on, and None for one that no flag replaces."""
    name = directive.name
    if name in (*_OF_THE_RUNNER, *_WITHOUT_EFFECT):
        return None
    is_other_gres = name == "gres" and not re.search(r"(^|,)gpu\b", directive.value or "")
    return "options" if is_other_gres else _RESOURCES.get(name, "options")


def translate(directives: Sequence[Directive], script: JobScript) -> Header:
    """As in sbatch, a later option replaces an earlier one of its name."""
    given = _Given(directives)
    for each in directives:
        if each.name in _REFUSED:
            raise BundleError(
                f"{each.where} has {each.text}, which cannot be shipped", _REFUSED[each.name]
            )
    amounts, written = _amounts(given)
    names: dict[str, Any] = {
        _RESOURCES[n]: given.text(n)
        for n in ("partition", "account", "qos", "constraint", "job-name")
    }
    if not names["name"]:
        written["job-name"] = posixpath.basename(script.path) or "wrap"
    seconds = given.read("time", slurm_seconds)
    if seconds == 0:  # It asks for no limit.
        written["time"] = given.text("time") or ""
    may_requeue = given.last("requeue", "no-requeue")
    retries = 0 if may_requeue else None
    if may_requeue.name == "requeue" if may_requeue else script.requeues_itself:
        retries, written["requeue"] = _MOST_REQUEUES, ""
    given.read("array", parse_array)
    resources = Resources(
        **amounts,
        **names,
        time=show_time(-(-seconds // 60) * 60) if seconds else None,
        array=given.text("array"),
        env=given.read("export", _exported) or {},
        options=_passed_on(directives),
        retries=retries,
        ray=False,  # A script that wants Ray across its nodes starts it itself.
        as_written=written,
    )
    output = given.text("output")
    options = ScriptOptions(
        directives[0].scheduler if directives else None,
        output=output,
        error=given.text("error") or output,
        input=given.text("input"),
        appends=(given.text("open-mode") or "").lower().startswith("a"),
        signals_shell=bool(re.match(r"(?i)R?BR?:", given.text("signal") or "")),
    )
    listed = (given.text("export") or "ALL").split(",")
    is_all = options.scheduler != "slurm" or "ALL" in map(str.upper, listed)
    return Header(resources, options, None if is_all else tuple(listed))


class _Given:
    def __init__(self, directives: Sequence[Directive]) -> None:
        self.directives = directives

    def last(self, *names: str) -> Directive | None:
        return next((each for each in reversed(self.directives) if each.name in names), None)

    def text(self, name: str) -> str | None:
        return self.read(name, str)

    def read(self, name: str, parse: Callable[[str], T]) -> T | None:
        directive = self.last(name)
        if not (directive and directive.value):
            return None
        with _naming(directive):
            if not directive.value.isprintable():
                raise BundleError(
                    "it holds a control character, or is not UTF-8",
                    "remove that character, or save the script as UTF-8",
                )
            return parse(directive.value)


@contextmanager
def _naming(directive: Directive) -> Iterator[None]:
    try:
        yield
    except BundleError as error:
        message = f"{directive.where} has {directive.text}: {error.message}"
        raise BundleError(message, error.hint) from None


def _amounts(given: _Given) -> tuple[dict[str, Any], dict[str, str]]:
    """Our amounts for each node, and the header's own words, which its scheduler gets instead."""
    total, per_node, per_gpu, per_task, cpus_per_gpu = (
        given.read(name, _count)
        for name in ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu")
    )
    nodes = given.read("nodes", lambda text: _count(re.split("[-,]", text)[0]))
    if total and nodes and nodes > total:  # sbatch lowers the nodes to the tasks.
        nodes = total
    nodes = nodes or (-(-total // per_node) if total and per_node else None)
    tasks = -(-total // (nodes or 1)) if total else per_node or 1
    gpus, gpu_type = _gpus(given, nodes or 1, tasks)
    tasks = per_gpu * (gpus or 1) if per_gpu and not total else tasks
    cpus = tasks * (per_task or 1) if per_task or tasks > 1 else None
    if cpus_per_gpu and gpus:
        cpus = -(-cpus_per_gpu * gpus // tasks) * tasks
    mem = _memory(given, cpus or 1, gpus or 1)
    counts = {"nodes": nodes, "tasks": tasks if tasks > 1 else None, "cpus": cpus, "gpus": gpus}
    amounts = {**counts, "gpu_type": gpu_type, "mem": mem}
    return amounts, _as_written(given, has_cpus=bool(cpus))


def _as_written(given: _Given, has_cpus: bool) -> dict[str, str]:
    """An empty value stands for an option that the header lacks, so that ours is left out too."""
    written = {"ntasks-per-node": "", "nodes": "", **({"cpus-per-task": ""} if has_cpus else {})}
    memory = given.last(*_MEMORY)
    for each in given.directives:
        resource = resource_of(each)
        if resource in ("nodes", "tasks", "cpus", "gpus") or each is memory:
            unsaid = {"mem": ("mem",), "gpus": ("gres",)}.get(resource or "", ())
            written = dict.fromkeys(unsaid, "") | written | {each.name: each.value or ""}
        if each.scheduler != "slurm" and (resource == "mem" or each.text.startswith("-pe")):
            key = f"{each.scheduler} {resource}"
            written[key] = f"{written.get(key, '')} {each.text}".strip()
    return written


def _count(text: str) -> int:
    found = re.fullmatch(r"0*([1-9][0-9]{0,8})([kK]?)", text)
    if not found:
        raise BundleError("that is no count", "give a whole number, 1 or more")
    return int(found[1]) * (1024 if found[2] else 1)


def _gpus(given: _Given, nodes: int, tasks: int) -> tuple[int | None, str | None]:
    def of_type(text: str) -> list[tuple[str, int]]:
        found = [re.fullmatch(r"(?:([\w.+-]+):)?([0-9]{1,6})", part) for part in text.split(",")]
        if not all(found):
            raise BundleError("that is no number of GPUs", "write 2, or a100:2 for two of one type")
        return [(each[1] or "", int(each[2])) for each in found if each]

    def of_gres(text: str) -> list[tuple[str, int]]:
        parts = (
            re.fullmatch(r"gpu(?::(\w*[^\d:][^:]*|\d+(?=:)))?(?::(.*))?", p)
            for p in text.split(",")
        )
        return [
            kind for p in parts if p for kind in of_type(f"{p[1] + ':' if p[1] else ''}{p[2] or 1}")
        ]

    for name in _GPUS:
        if kinds := given.read(name, of_gres if name == "gres" else of_type):
            count = sum(number for _, number in kinds)
            per_node = {"gpus": -(-count // nodes), "gpus-per-task": count * tasks}
            return per_node.get(name, count), (kinds[0][0] or None) if len(kinds) == 1 else None
    return None, None


def _memory(given: _Given, cpus: int, gpus: int) -> str | None:
    last = given.last(*_MEMORY)
    if last is None:
        return None
    is_in_header = last.scheduler == "slurm" and last.where != COMMAND_LINE
    if is_in_header and (other := given.last(*(name for name in _MEMORY if name != last.name))):
        message = f"{last.where} has {last.text}, and sbatch refuses that beside {other.text}"
        raise BundleError(message, "keep one of the two, or give --mem")
    mib = given.read(last.name, lambda text: _mib(text, last.scheduler))
    times = {"mem-per-cpu": cpus, "mem-per-gpu": gpus}.get(last.name, 1)
    if not mib:
        return None if mib is None else "all"
    return f"{mib * times // 1024}G" if mib * times % 1024 == 0 else f"{mib * times}M"


def _mib(text: str, scheduler: str) -> int:
    if re.fullmatch(r"0+[a-zA-Z]{0,2}", text):
        return 0
    if scheduler == "slurm" and not re.fullmatch(r"(?i)[0-9]+([kmgt]b?)?", text):
        raise BundleError("that is no amount of memory", "give a whole number and a unit: 1500M")
    return parse_mem(f"{text}M" if text.isdecimal() else text, "the memory")


def _exported(text: str) -> dict[str, str]:
    """A variable that is only named, or that ALL stands for, travels if the job reads it."""
    assignments = re.findall(r"""(?:^|,)\s*([A-Za-z_]\w*)=((?:"[^"]*"|'[^']*'|[^,])*)""", text)
    return {name: re.sub(r"""^(["'])(.*)\1$""", r"\2", value) for name, value in assignments}


def _passed_on(directives: Sequence[Directive]) -> dict[str, str]:
    options: dict[str, str] = {}
    for each in directives:
        key, value = each.name.removeprefix("-"), each.value or ""
        is_given = each.value != "" and (resource_of(each) == "options" or key == "signal")
        if is_given and key in options and each.name in ("mail-type", "-l", "-R"):  # These add up.
            value = (" " if key == "R" else ",").join([options[key], value])
        if is_given:
            options[key] = value
    return options
