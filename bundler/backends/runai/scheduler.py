"""Run:AI: workloads through the profile's commands, and their pods through kubectl.

Each pod is a workload of its own, which any site's wrapper can submit, and is told its index.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from bundle_runner.errors import BundleError, HostError, quoted, suggest
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.backends.kubernetes import pods
from bundler.backends.kubernetes.kubectl import ENTER, LocalCommand
from bundler.backends.kubernetes.scheduler import SILENCE
from bundler.backends.kubernetes.settings import PodSettings, check_name
from bundler.backends.scheduler import (
    Capabilities,
    Plan,
    Scheduler,
    SchedulerJobId,
    Task,
    Unanswered,
)
from bundler.config.resources import Resources
from bundler.transport.base import Command, Reply

# For version 2 of the command line.
SUBMIT = (
    "runai training submit {name} --project {project} --image {image} --backoff-limit 0 --large-shm"
    " --cpu-core-request {cpus} --cpu-memory-request {mem} --cpu-memory-limit {mem}"
    " --gpu-devices-request {gpus} --gpu-portion-request {gpu_fraction}"
    " --node-pools {node_pool} --node-type {node_type} --existing-pvc {pvc}"
    " --auto-deletion-time-after-completion 168h {options} --command -- {command}"
)
FRACTION = "gpu-fraction"

# For each placeholder, those that can stand in for it, and what gives it a value.
_NEEDS = {
    "command": (("command_line",), "every job"),
    "cpus": ((), "--cpus"),
    "mem": ((), "--mem"),
    "gpus": (("gpu",), "--gpus"),
    "gpu_fraction": (("gpu",), f"--option {FRACTION}"),
    "node_pool": ((), "--partition or `node_pools`"),
    "node_type": ((), "--constraint"),
    "options": ((), "--option or `arguments`"),
}
_PLACEHOLDERS = ("name", "project", "image", "pvc", "pvc_pair", "gpu", "command_line", *_NEEDS)
_OURS = ("project", "image", "command", "attach", "parallelism", "completions", "runs")
_PLACEHOLDER = regex(r"\{(\w+)\}")
_STANDING_ALONE = ("{name}", "{options}", "{command}")  # A flag before one of these is not its own.


@frozen
class RunaiSettings(PodSettings):
    project: str = ""
    node_pools: tuple[str, ...] = ()  # In order of preference.
    max_pods: int = 16  # For one map.
    arguments: tuple[str, ...] = ()  # More words for every submission.
    submit: str = SUBMIT
    describe: str = "runai training describe {name} --project {project}"
    delete: str = "runai training delete {name} --project {project}"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.project:
            raise BundleError(
                "backend.project is missing", "name one of those that `runai project list` shows"
            )
        check_name("project", self.project)
        if self.max_pods < 1:
            raise BundleError("backend.max_pods is below 1", "give 1 or more")


class Runai(Scheduler):
    capabilities = Capabilities(
        title="Run:AI",
        refuses=frozenset({"account", "qos", "modules", "after", "workers"}),
        advisory=frozenset(),
        enforces_time=False,
        has_runner_queue=False,
        variables=pods.VARIABLES,
        tested_against="A stand-in `runai`, built from its docs, on Kubernetes' real API server",
        prepares=False,
        applies_image=True,
    )

    def __init__(self, settings: RunaiSettings) -> None:
        self.settings = settings
        self._offered = placeholders_in("submit", settings.submit, _PLACEHOLDERS)
        for key in ("describe", "delete"):
            placeholders_in(key, getattr(settings, key), ("name", "project"))

    def plan(self, task: Task) -> Plan:
        pods.check_on_volume(task, self.settings)
        # Run:AI joins a command's words and splits them again, and then Kubernetes expands them.
        if not re.fullmatch(r"[\w./<>-]+", task.script):
            message = f"Run:AI cannot be trusted to pass on the path {task.script!r}"
            raise BundleError(message, "keep `root` and `mount` to letters, digits and ._-")
        lanes, _ = shape_of(self.id_for(task))
        return Plan(pods.pod_script(task, lanes), Command(self.submissions(task)[0].argv))

    def id_for(self, task: Task) -> str:
        nodes = pods.nodes_of(task)
        lanes = min(task.elements, task.throttle or max(self.settings.max_pods // nodes, 1))
        return id_of(task.marker, lanes, nodes)

    def submissions(self, task: Task) -> list[LocalCommand]:
        return [
            self.submission(name, ["bash", task.script, str(index)], task.resources)
            for index, name in enumerate(workloads(self.id_for(task)))
        ]

    def submission(self, name: str, command: Sequence[str], asked: Resources) -> LocalCommand:
        settings, options = self.settings, {k.lstrip("-"): v for k, v in asked.options.items()}
        fraction = _fraction(options.pop(FRACTION, None), asked.gpus)
        if refused := [k for k in options if k in _OURS or not re.fullmatch(r"\w[\w-]+", k)]:
            key = refused[0]
            hint = "give the long name of a flag, and use our own for the image and the nodes"
            raise BundleError(f"--option {key} cannot be passed to Run:AI", hint)
        flags = [f"--{key}={value}" if value else f"--{key}" for key, value in options.items()]
        claims = settings.claims.items()
        values = {
            "name": [name],
            "project": [settings.project],
            "image": [pods.image_of(asked, settings)],
            "cpus": _given(asked.cpus),
            "mem": _given(asked.mem_mib and f"{asked.mem_mib}Mi"),
            "gpus": _given(None if fraction else asked.gpus),
            "gpu_fraction": _given(fraction),
            "gpu": _given(fraction or asked.gpus),
            "node_pool": asked.partition.split(",") if asked.partition else settings.node_pools,
            "node_type": _given(asked.constraint),
            "pvc": [f"claimname={claim},path={path}" for claim, path in claims],
            "pvc_pair": [f"{claim}:{path}" for claim, path in claims],
            "options": [*settings.arguments, *flags],
            "command": command,
            "command_line": [shlex.join(command)],
        }
        # A wrapper may well bring the project, the image and the volume of its own accord.
        needs = _NEEDS | ({"image": ((), "--image")} if asked.image else {})
        for key, (others, source) in needs.items():
            if values[key] and not self._offered.intersection((key, *others)):
                message = f"backend.submit lacks {{{key}}}, which {source} needs"
                raise BundleError(message, "add it to that template")
        return LocalCommand(fill(settings.submit, values))

    def deletion(self, name: str) -> LocalCommand:
        return self._command(self.settings.delete, name)

    def description(self, name: str) -> LocalCommand:
        return self._command(self.settings.describe, name)

    def enter(self, ticket: SchedulerJobId, node: str) -> Sequence[str]:
        return (ENTER, node)

    def _command(self, template: str, name: str) -> LocalCommand:
        return LocalCommand(fill(template, {"name": [name], "project": [self.settings.project]}))


def rejection(reply: Reply) -> HostError | None:
    """Why a submission failed. Returns None if the workload exists, even from an earlier try."""
    if not reply.status or "already exists" in reply.output:
        return None
    if SILENCE.search(reply.output):
        message = f"Run:AI did not answer{quoted(reply.output)}"
        return Unanswered(message, "check the network, and try again")
    is_login = re.search(r"token|log ?in|unauthorized", reply.output, re.IGNORECASE)
    hint = "run `runai login`" if is_login else "check `project`, `submit` and each --option"
    return HostError(f"Run:AI rejected the job{quoted(reply.output)}", hint)


def id_of(marker: str, lanes: int, nodes: int) -> str:
    return f"{marker}:{lanes}x{nodes}" if lanes * nodes > 1 else marker


def workloads(id: str) -> list[str]:
    lanes, nodes = shape_of(id)
    return [f"{id.partition(':')[0]}-p{index}" for index in range(lanes * nodes)]


def shape_of(id: str) -> tuple[int, int]:
    """How many groups of pods share the elements, and how many pods each group has."""
    lanes, _, nodes = (id.partition(":")[2] or "1x1").partition("x")
    return int(lanes), int(nodes)


def _fraction(text: str | None, gpus: int | None) -> str | None:
    if text is not None and not (re.fullmatch(r"0?\.\d+", text) and float(text)):
        message = f"--option {FRACTION}={text} is not a part of a GPU"
        raise BundleError(message, "give a number between 0 and 1, or use --gpus for whole ones")
    if text and gpus not in (None, 1):
        message = f"--option {FRACTION} is part of one GPU, and --gpus is {gpus}"
        raise BundleError(message, "keep one of the two")
    return text and str(float(text))


def _given(value: object) -> list[str]:
    return [str(value)] if value else []


def placeholders_in(key: str, template: str, known: Collection[str]) -> set[str]:
    try:
        words = shlex.split(template)
    except ValueError as error:
        raise BundleError(f"backend.{key} cannot be read: {error}", "check its quotes") from None
    names = {name for word in words for name in _PLACEHOLDER.findall(word)}
    if unknown := names.difference(known):
        name = min(unknown)
        hint = suggest(name, known, f"there are {', '.join(f'{{{each}}}' for each in known)}")
        raise BundleError(f"backend.{key} holds {{{name}}}, which is no placeholder", hint)
    if "name" not in names:
        raise BundleError(f"backend.{key} lacks {{name}}", "put it where the workload is named")
    return names


def fill(template: str, values: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """A word comes once for each value of its placeholder, and so does a flag just before it."""
    groups: list[list[str]] = []
    for word in shlex.split(template):
        follows_flag = groups and re.fullmatch(r"--?\w[\w-]*", groups[-1][-1])
        is_value = _PLACEHOLDER.search(word) and not word.startswith("-")
        if follows_flag and is_value and word not in _STANDING_ALONE:
            groups[-1].append(word)
        else:
            groups.append([word])
    return tuple(
        word for *flag, last in groups for value in _spread(last, values) for word in (*flag, value)
    )


def _spread(word: str, values: Mapping[str, Sequence[str]]) -> list[str]:
    filled = [""]
    for number, part in enumerate(_PLACEHOLDER.split(word)):
        choices = values[part] if number % 2 else [part]
        filled = [start + choice for start in filled for choice in choices]
    return filled
