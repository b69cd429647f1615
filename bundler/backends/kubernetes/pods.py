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
from bundler.backends.kubernetes.kubectl import LocalCommand, Run
from bundler.backends.kubernetes.settings import PodSettings
from bundler.backends.scheduler import Report, Task
from bundler.backends.script import ELEMENT, RANK, job_script
from bundler.config.resources import Resources

Object = dict[str, Any]  # As the API server has it.

VARIABLES = rundir.Variables(rank=RANK, element=ELEMENT)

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

_PULLS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_PASSING = re.compile(
    r"timeout|timed out|too ?many ?requests|\b(429|50[0234])\b|reset by|EOF|canceled|QPS exceeded"
    r'|^Back-off pulling image "[^"]*"$',  # Before 1.32, it did not repeat the reason.
    re.IGNORECASE,
)
_BAD_CONTAINERS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_IMAGE_HINT = "check --image or the profile's `image`, and the registry's credentials"
_CONTAINER_HINT = "the image needs bash and python3, and each Secret must be in the namespace"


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


def pod_report(pod: Object, events: Iterable[Object] = ()) -> Report:
    status, node = pod.get("status", {}), pod["spec"].get("nodeName", "")
    states = [each.get("state", {}) for each in status.get("containerStatuses", ())]
    endings = [state["terminated"] for state in states if "terminated" in state]
    for ended in endings:
        if ended.get("reason") == "OOMKilled":
            limit = _limits(pod).get("memory")
            at = f" at {limit}" if limit else ""
            message = f"the kernel killed its pod on {node}{at}"
            return Report("out_of_memory", failure=Failure("killed", message))
        if ended.get("reason") in ("StartError", "ContainerCannotRun"):
            return _doomed("its container could not start", ended, _CONTAINER_HINT)
    for waiting in (state["waiting"] for state in states if "waiting" in state):
        if waiting.get("reason") in _PULLS:
            what = f"the image {pod['spec']['containers'][0]['image']} cannot be pulled"
            if _PASSING.search(waiting.get("message", "")):
                return Report("pending", f"{what} yet: {waiting['message']}")
            return _doomed(what, waiting, _IMAGE_HINT)
        if waiting.get("reason") in _BAD_CONTAINERS:
            return _doomed("its container could not be made", waiting, _CONTAINER_HINT)
    phase = status.get("phase")
    if phase == "Running":
        granted = " ".join(f"{name}={amount}" for name, amount in _limits(pod).items())
        return Report("running", f"pod {pod['metadata']['name']} on {node}", granted)
    if phase == "Succeeded":
        return Report("succeeded")
    if phase == "Failed":
        said = [status.get("message"), *_conditions(pod, "DisruptionTarget", "True")]
        said += [f"its pod exited with {each['exitCode']}" for each in endings]
        return Report("failed", next(filter(None, said), "its pod failed"))
    for why in _conditions(pod, "PodScheduled", "False"):
        return Report("pending", f"its pod is unschedulable: {why}")
    return Report("pending", complaint(pod, events) or "its pod is starting")


def complaint(about: Object, events: Iterable[Object]) -> str:
    """Only an event tells of a quota that is used up, or of a volume that will not mount."""
    uid = about["metadata"]["uid"]
    said = [each["message"] for each in events if each["involvedObject"].get("uid") == uid]
    return said[-1] if said else ""


def warnings_of(settings: PodSettings, run: Run) -> list[Object]:
    """Empty for a user who may not read events."""
    reply = run(
        kubectl(settings, "get", "events", "--field-selector=type=Warning", "--output=json")
    )
    return [] if reply.status else of_kind("Event", objects_in(reply.output))


def together(reports: Sequence[Report]) -> Report:
    """Of pods that serve one call."""
    order = ("out_of_memory", "failed", "pending", "running", "succeeded")
    return min(reports, key=lambda report: (not report.failure, order.index(report.state)))


def _doomed(what: str, state: Object, hint: str) -> Report:
    why = state.get("message") or state["reason"]
    return Report("failed", failure=Failure("environment", f"{what}: {why}", hint=hint))


def _conditions(pod: Object, kind: str, value: str) -> Iterator[str]:
    for each in pod.get("status", {}).get("conditions", ()):
        if (each["type"], each["status"]) == (kind, value):
            yield each.get("message") or each.get("reason", "")


def _limits(pod: Object) -> dict[str, str]:
    return dict(pod["spec"]["containers"][0].get("resources", {}).get("limits", {}))
