"""Pods, whoever makes them: the script that they run, and what their status says."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Failure
from bundle_runner.lazy import regex
from bundler.backends.kubernetes.kubectl import LocalCommand, Run
from bundler.backends.kubernetes.settings import PodSettings
from bundler.backends.scheduler import Report, Task
from bundler.backends.script import ELEMENT, RANK, job_script
from bundler.config.resources import Resources

Object = dict[str, Any]  # As the API server has it.

CONTAINER = "bundle"
VARIABLES = rundir.Variables(rank=RANK, element=ELEMENT)
DELETED = Report("lost", "its pod was deleted")

# Kubernetes signals only a container's first process, and forgets a log with its pod.
_FIRST_PROCESS = """
# With the pod's index, this starts itself for each of that pod's elements.
if [ $# -gt 0 ]; then
  exec >>{log} 2>&1
  trap 'stopped=1; kill -TERM -- "-$!"' TERM
  for ((element = $1 / {nodes}; element < {elements} && !stopped; element += {lanes})); do
    set -m
    {rank}=$(($1 % {nodes})) {element}=$element bash "$0" &
    set +m
    while wait "$!"; status=$?; kill -0 "$!" 2>/dev/null; do :; done
  done
  exit "$status"
fi"""

_PULLS = ("ErrImagePull", "ImagePullBackOff")
_BAD_IMAGES = ("InvalidImageName", "ErrImageNeverPull", "SignatureValidationFailed")
_BARE_BACK_OFF = regex(r'Back-off pulling image "[^"]*"')
_PASSING = regex(
    r"timeout|timed out|too ?many ?requests|\b(429|50[0234]|EOF)\b|reset by|canceled|QPS exceeded"
    r"|deadline exceeded|registry ?(is )?unavailable|is reserved|server misbehaving",
    re.IGNORECASE,
)
_NAMES = regex(r'"[^"\s]*"|\S*/\S*')  # Of images, Secrets and URLs.
_BAD_CONTAINERS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_IMAGE_HINT = "check --image or the profile's `image`, and the registry's credentials"
_CONTAINER_HINT = "the image needs bash and python3, and each Secret must be in the namespace"
_ADDED_HINT = "the cluster added that container: tell its administrator"
_TAKEN_HINT = "`bundle retry` runs it again, from its checkpoint if it has one"
_DEADLINE_HINT = "the cluster set that limit, not --time; `bundle retry` goes on from a checkpoint"


def kubectl(settings: PodSettings, *words: str) -> LocalCommand:
    kubeconfig = settings.kubeconfig and os.path.expanduser(settings.kubeconfig)
    given = {"kubeconfig": kubeconfig, "context": settings.context, "namespace": settings.namespace}
    flags = [f"--{flag}={value}" for flag, value in given.items() if value]
    # Left to itself it would wait for ever on a network that has gone. But in a pod, where no
    # context is known, this flag would keep it from finding the cluster.
    if (settings.context or kubeconfig) and words[0] not in ("exec", "wait", "config"):
        flags.append("--request-timeout=60s")
    return LocalCommand(("kubectl", *flags, *words))


def objects_in(output: str) -> list[Object]:
    """From any number of JSON documents, each a list or one object."""
    found: list[Object] = []
    rest, decoder = output.strip(), json.JSONDecoder()
    while rest:
        document, end = decoder.raw_decode(rest)
        found += document.get("items", [document])
        rest = rest[end:].lstrip()
    return found


def of_kind(kind: str, objects: Iterable[Object]) -> list[Object]:
    """The oldest first."""
    chosen = (each for each in objects if each["kind"] == kind)
    return sorted(chosen, key=lambda each: each["metadata"].get("creationTimestamp") or "")


def image_of(asked: Resources, settings: PodSettings) -> str:
    """Apptainer's spelling will do too, so that one command serves every cluster."""
    return (asked.image or settings.image).removeprefix("docker://")


def nodes_of(task: Task) -> int:
    if task.on_every_node and task.resources.retries:
        raise BundleError(
            "the pods of one job cannot be restarted together, so --retries does not apply",
            "leave it out, and use `bundle retry`; or use --nodes 1",
        )
    return (task.resources.nodes or 1) if task.on_every_node else 1


def pod_script(task: Task, lanes: int, comments: Sequence[str] = ()) -> str:
    """`lanes` pods, or groups of pods, share the task's elements."""
    first = _FIRST_PROCESS.format(
        log=shlex.quote(f"{task.folder}/{rundir.LOG}"),
        nodes=nodes_of(task),
        elements=task.elements,
        lanes=lanes,
        rank=RANK,
        element=ELEMENT,
    )
    header = [*(f"# {line}" for line in comments), *first.split("\n")]
    return job_script(task, header, requeue='exec bash "$0"')


def check_on_volume(task: Task, settings: PodSettings) -> None:
    mounts = tuple(f"{path}/" for path in settings.claims.values())
    for path in (task.folder, task.runner[-1]):
        if path.startswith("/") and not path.startswith(mounts):  # A dry run has placeholders.
            raise BundleError(
                f"{path} is on no volume, so the job's pods would not see it",
                f"put `root` and `runs_root` below ~, which is the volume at {settings.mount}",
            )


def pod_report(pod: Object, events: Sequence[Object] = ()) -> Report:
    phase = phase_of(pod)
    if report := _fatal_ending(pod):
        return report
    if phase == "Succeeded":
        return Report("succeeded")
    if phase == "Failed":  # Its containers may still show what they last waited for.
        return _failed(pod)
    if phase == "Running":
        granted = " ".join(f"{name}={amount}" for name, amount in _limits(pod).items())
        where = f"pod {pod['metadata']['name']} on {pod['spec'].get('nodeName', '')}"
        if "deletionTimestamp" in pod["metadata"]:  # On a node that has died, it stays so.
            where += f" has been told to stop: {_disruption(pod) or 'it was deleted'}"
        return Report("running", where, granted)
    for container in (*pod["spec"].get("initContainers", ()), _own_container(pod)):
        if report := _obstacle(pod, container, events):
            return report
    if pod["spec"].get("schedulingGates"):  # The scheduler has not looked at it yet.
        gates = ", ".join(gate["name"] for gate in pod["spec"]["schedulingGates"])
        return Report("pending", f"its pod is held back by {gates}")
    for why in _conditions(pod, "PodScheduled", "False"):
        return Report("pending", f"its pod is unschedulable: {why}")
    return Report("pending", complaint(pod, events) or "its pod is starting")


def phase_of(pod: Object) -> str:
    """As it would be without the sidecars that a cluster may add."""
    phase, state = pod.get("status", {}).get("phase", ""), _state(pod, _own_container(pod))
    if is_kept_by_sidecar(pod):
        return "Failed" if state["terminated"]["exitCode"] else "Succeeded"
    return "Running" if phase == "Pending" and "running" in state else str(phase)


def is_kept_by_sidecar(pod: Object) -> bool:
    """Our container has ended, and Kubernetes will neither count that nor replace the pod."""
    is_live = pod.get("status", {}).get("phase") in ("Pending", "Running")
    if not is_live or "deletionTimestamp" in pod["metadata"] or _disruption(pod):
        return False
    has_ended = "terminated" in _state(pod, _own_container(pod))
    return has_ended and any("terminated" not in _state(pod, c) for c in pod["spec"]["containers"])


def past_deadline(said: str) -> Report:
    """We set no deadline, but a cluster's policy may."""
    return Report("timeout", failure=Failure("killed", said, hint=_DEADLINE_HINT))


def complaint(about: Object, events: Iterable[Object], start: str = "") -> str:
    """Only an event tells of a quota that is used up, or of a volume that will not mount."""
    uid = about["metadata"]["uid"]
    own = (each for each in events if each["involvedObject"].get("uid") == uid)
    said = [each.get("message", "") for each in sorted(own, key=last_seen)]
    return next((message for message in reversed(said) if message.startswith(start)), "")


def last_seen(event: Object) -> str:
    """An event that happens again is updated, and keeps the time of its creation."""
    return str(event.get("lastTimestamp") or event["metadata"].get("creationTimestamp") or "")


def warnings_of(settings: PodSettings, run: Run) -> list[Object]:
    """The result is empty for a user who may not read events."""
    reply = run(
        kubectl(settings, "get", "events", "--field-selector=type=Warning", "--output=json")
    )
    return [] if reply.status else of_kind("Event", objects_in(reply.output))


def together(reports: Sequence[Report]) -> Report:
    """Of pods that serve one call."""
    order = ("out_of_memory", "timeout", "failed", "lost", "pending", "running", "succeeded")
    return min(reports, key=lambda report: (not report.failure, order.index(report.state)))


def _fatal_ending(pod: Object) -> Report | None:
    ended = _state(pod, _own_container(pod)).get("terminated", {})
    has_not_started = ended.get("reason") in ("StartError", "ContainerCannotRun")
    # The reason is given also where only a child was killed, and the container went on.
    was_killed = ended.get("reason") == "OOMKilled" and ended["exitCode"]
    if was_killed or (has_not_started and "OOM-killed" in ended.get("message", "")):
        limit = _limits(pod).get("memory")
        at = f" at {limit}" if limit else ""
        message = f"the kernel killed its pod on {pod['spec'].get('nodeName', '')}{at}"
        return Report("out_of_memory", failure=Failure("killed", message))
    if has_not_started:
        return _doomed("its container could not start", ended, _CONTAINER_HINT)
    return None


def _failed(pod: Object) -> Report:
    status, state = pod["status"], _state(pod, _own_container(pod))
    # A pod has a reason of its own only if it was evicted, turned away or stopped by its node.
    said = status.get("message") or status.get("reason") or _disruption(pod)
    if status.get("reason") == "DeadlineExceeded":
        return past_deadline(said)
    if said:
        message = f"Kubernetes stopped its pod: {said.strip()}"
        return Report("lost", failure=Failure("killed", message, hint=_TAKEN_HINT))
    if "deletionTimestamp" in pod["metadata"]:
        return DELETED
    if "terminated" in state:
        return Report("failed", f"its pod exited with {state['terminated']['exitCode']}")
    for container in pod["spec"].get("initContainers", ()):
        if code := _state(pod, container).get("terminated", {}).get("exitCode"):
            message = f"its pod's init container {container['name']} exited with {code}"
            return Report("failed", failure=Failure("environment", message, hint=_ADDED_HINT))
    return Report("failed", "its pod failed")


def _obstacle(pod: Object, container: Object, events: Sequence[Object]) -> Report | None:
    waiting, image = _state(pod, container).get("waiting", {}), container["image"]
    reason, said = waiting.get("reason"), waiting.get("message", "")
    if reason in _BAD_CONTAINERS:
        what, hint = "its container cannot be made", _CONTAINER_HINT
    elif reason in _PULLS + _BAD_IMAGES:
        what, hint = f"the image {image} cannot be pulled", _IMAGE_HINT
    else:
        return Report("pending", said) if said else None
    if _BARE_BACK_OFF.fullmatch(said):  # Before 1.32, only an event keeps the cause.
        said = complaint(pod, events, "Failed to pull image") or said
    may_pass = _BARE_BACK_OFF.fullmatch(said) or _PASSING.search(_NAMES.sub("", said))
    if may_pass and reason not in _BAD_IMAGES:
        return Report("pending", f"{what} yet: {said}")
    is_ours = container is _own_container(pod)
    return _doomed(what, {**waiting, "message": said}, hint if is_ours else _ADDED_HINT)


def _doomed(what: str, state: Object, hint: str) -> Report:
    why = state.get("message") or state["reason"]
    return Report("failed", failure=Failure("environment", f"{what}: {why}", hint=hint))


def _conditions(pod: Object, kind: str, value: str) -> Iterator[str]:
    for each in pod.get("status", {}).get("conditions", ()):
        if (each["type"], each["status"]) == (kind, value):
            yield each.get("message") or each.get("reason", "")


def _disruption(pod: Object) -> str:
    return next(_conditions(pod, "DisruptionTarget", "True"), "")


def _own_container(pod: Object) -> Object:
    """A service mesh may put its own first. Run:AI names ours itself."""
    containers: list[Object] = pod["spec"]["containers"]
    return next((each for each in containers if each.get("name") == CONTAINER), containers[0])


def _state(pod: Object, container: Object) -> Object:
    status = pod.get("status", {})
    listed = (*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ()))
    own = (each for each in listed if each.get("name") == container.get("name"))
    return next((each.get("state", {}) for each in own), {})


def _limits(pod: Object) -> dict[str, str]:
    return dict(_own_container(pod).get("resources", {}).get("limits", {}))
