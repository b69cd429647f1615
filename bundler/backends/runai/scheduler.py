"""Run:AI: workloads through the profile's commands, and their pods through kubectl.

Each pod is a workload of its own, which any site's wrapper can submit, and is told its index.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bundle_runner.errors import BundleError, HostError, quoted
from bundler.backends.kubernetes import pods
from bundler.backends.kubernetes.kubectl import ENTER, PendingCall
from bundler.backends.kubernetes.pods import Object, objects_in, of_kind
from bundler.backends.kubernetes.scheduler import SILENCE
from bundler.backends.runai.settings import RunaiSettings
from bundler.backends.runai.template import fill, placeholders_in
from bundler.backends.scheduler import (
    Capabilities,
    Plan,
    Question,
    Report,
    Reports,
    Scheduler,
    SchedulerJobId,
    Task,
    Unanswered,
)
from bundler.config.resources import Resources
from bundler.transport.base import Reply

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
_NOT_FOUND = re.compile(r"not found|no workload|does not exist|could ?n.t find", re.IGNORECASE)
_WORKLOAD = re.compile(r"bundle-\w+-\d+-\d+-p\d+")
_TICKET = "@ticket "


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
        nodes = pods.nodes_of(task)
        lanes = min(task.elements, task.throttle or max(self.settings.max_pods // nodes, 1))
        ticket = ticket_of(task.marker, lanes, nodes)
        first, *rest = (
            self.submission(name, ["bash", task.script, str(index)], task.resources)
            for index, name in enumerate(workloads(ticket))
        )
        # What the command prints is not documented, and a wrapper's is its own.
        answer = f"{_TICKET}{ticket}\n"
        submit = replace(
            first,
            answer=answer,
            excuse=lambda reply: None if _made_before(reply) is None else answer,
            then=lambda reply: rest,
            undo=self.cancel(SchedulerJobId(ticket, task.id)),
        )
        return Plan(pods.pod_script(task, lanes), submit)

    def submission(self, name: str, command: Sequence[str], asked: Resources) -> PendingCall:
        settings, options = self.settings, {k.lstrip("-"): v for k, v in asked.options.items()}
        fraction = _fraction(options.pop(FRACTION, None), asked.gpus)
        for key in (key for key in options if key in _OURS or not re.fullmatch(r"\w[\w-]+", key)):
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
        return PendingCall(fill(settings.submit, values), excuse=_made_before)

    def submitted(self, reply: Reply) -> str:
        if not reply.status and reply.output.startswith(_TICKET):
            return reply.output.split()[1]
        if SILENCE.search(reply.output):
            message = f"Run:AI did not answer{quoted(reply.output)}"
            raise Unanswered(message, "check the network, and try again")
        is_login = re.search(r"token|log ?in|unauthorized", reply.output, re.IGNORECASE)
        hint = "run `runai login`" if is_login else "check `project`, `submit` and each --option"
        raise HostError(f"Run:AI rejected the job{quoted(reply.output)}", hint)

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        names = [name for ticket in tickets for name in workloads(ticket.id)]

        def follow_up(reply: Reply) -> list[PendingCall]:
            latest = latest_pods(objects_in(reply.output))
            is_stuck = any(
                latest[n]["status"].get("phase") == "Pending" for n in names if n in latest
            )
            asking = [self._describe(name) for name in names if name not in latest]
            return asking + [pods.warnings_of(self.settings)] * is_stuck

        def parse(reply: Reply) -> Reports:
            return None if reply.status else dict(_reports(tickets, objects_in(reply.output)))

        return Question(replace(self.listing, then=follow_up), parse)

    @property
    def listing(self) -> PendingCall:
        return pods.kubectl(self.settings, "get", "pods", "--output=json")

    def cancel(self, ticket: SchedulerJobId) -> PendingCall:
        first, *rest = map(self.deletion, workloads(ticket.id))
        return replace(first, then=lambda reply: rest)

    def deletion(self, name: str) -> PendingCall:
        return PendingCall(self._command(self.settings.delete, name), excuse=_absent)

    def enter(self, ticket: SchedulerJobId, node: str) -> Sequence[str]:
        return (ENTER, node)

    def _describe(self, name: str) -> PendingCall:
        """A workload with no pod may be about to get one, or have been deleted."""
        known = f'{{"kind": "Workload", "metadata": {{"name": "{name}"}}}}'
        return PendingCall(
            self._command(self.settings.describe, name), answer=known, excuse=_absent
        )

    def _command(self, template: str, name: str) -> tuple[str, ...]:
        return fill(template, {"name": [name], "project": [self.settings.project]})


def ticket_of(marker: str, lanes: int, nodes: int) -> str:
    return marker + f":{lanes}x{nodes}" * (lanes * nodes > 1)


def workloads(ticket: str) -> list[str]:
    lanes, nodes = _shape(ticket)
    return [f"{ticket.partition(':')[0]}-p{index}" for index in range(lanes * nodes)]


def _shape(ticket: str) -> tuple[int, int]:
    """How many groups of pods share the elements, and how many pods each group has."""
    lanes, _, nodes = (ticket.partition(":")[2] or "1x1").partition("x")
    return int(lanes), int(nodes)


def latest_pods(objects: Sequence[Object]) -> dict[str, Object]:
    """By workload, which is told from a pod's name, since a wrapper may pass no labels on."""
    found = ((_WORKLOAD.match(pod["metadata"]["name"]), pod) for pod in of_kind("Pod", objects))
    return {match[0]: pod for match, pod in found if match}


def _reports(
    tickets: Sequence[SchedulerJobId], objects: Sequence[Object]
) -> Iterator[tuple[str, Report]]:
    latest, events = latest_pods(objects), of_kind("Event", objects)
    known = {each["metadata"]["name"] for each in of_kind("Workload", objects)}
    for ticket in tickets:
        reports = [
            _report(latest[name], events) if name in latest else Report("pending", "it has no pod")
            for name in workloads(ticket.id)
            if name in latest or name in known
        ]
        # The pods of one call fail together. Those of a map each go on with their own share.
        is_shared_out = _shape(ticket.id)[0] > 1
        for state in ("running", "pending") if is_shared_out else ():
            reports = [report for report in reports if report.state == state] or reports
        if reports:
            yield ticket.id, pods.together(reports)


def _report(pod: Object, events: Sequence[Object]) -> Report:
    if "deletionTimestamp" in pod["metadata"]:  # Run:AI starts a preempted workload again.
        return Report("pending", "its pod is being stopped")
    return pods.pod_report(pod, events)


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


def _made_before(reply: Reply) -> str | None:
    return "" if "already exists" in reply.output else None


def _absent(reply: Reply) -> str | None:
    return "" if _NOT_FOUND.search(reply.output) else None
