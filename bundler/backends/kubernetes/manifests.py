"""The objects that are sent to the API server."""

from __future__ import annotations

import json
import re

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundler.backends.kubernetes.pods import CONTAINER, Object, image_of, nodes_of
from bundler.backends.kubernetes.settings import TOLERATION, KubernetesSettings
from bundler.backends.scheduler import Task
from bundler.config.resources import Resources
from bundler.config.units import parse_mem

JOB_LABEL = "function-bundler/job"
FILES_LABEL = "function-bundler/files"
NODES_NOTE = "function-bundler/nodes"
HOLD_NOTE = "function-bundler/hold"

_KEPT_SECONDS = 7 * 86400  # For a job whose end nobody has looked at: its pods say how it died.
_IDLE_SECONDS = 600
# Each `kubectl exec` is a process beside this one. As process 1 it must ask for SIGTERM, and it
# inherits the daily clean-up, which would stay as a zombie unless SIGCHLD is ignored.
_STAY_WHILE_USED = """import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
idle = 0
while idle < int(sys.argv[1]):
    time.sleep(1)
    idle = 0 if sum(map(str.isdigit, os.listdir("/proc"))) > 1 else idle + 1
"""


def job_manifest(task: Task, settings: KubernetesSettings) -> Object:
    asked, nodes = task.resources, nodes_of(task)
    labels = {JOB_LABEL: task.id}
    # In a command, Kubernetes expands $(NAME), and reads $$ as one $.
    command = ["bash", task.script.replace("$", "$$"), "$(JOB_COMPLETION_INDEX)"]
    pod = _pod(settings, image_of(asked, settings), command)
    container, amounts = pod["containers"][0], _amounts(asked, settings)
    container["resources"] = {"requests": amounts, "limits": dict(amounts)}
    container["envFrom"] = [{"secretRef": {"name": name}} for name in settings.secrets]
    # Ray and PyTorch need more than the 64 MB that a container gets there.
    container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    pod["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    pod["nodeSelector"] = settings.node_selector | _selector(asked.constraint)
    pod["priorityClassName"] = asked.qos
    pod["terminationGracePeriodSeconds"] = 60
    at_once = min(task.throttle or task.elements, task.elements) * nodes
    notes = {"function-bundler/name": asked.name or task.entry, NODES_NOTE: str(nodes)}
    if task.after:
        # With no pods, it takes up nothing while it waits.
        notes[HOLD_NOTE] = json.dumps({"after": task.after, "parallelism": at_once})
    spec = {
        "completionMode": "Indexed",
        "completions": task.elements * nodes,
        "parallelism": 0 if task.after else at_once,
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        **_restarts(task),
    }
    return _job({"name": task.marker, "annotations": notes}, labels, spec, pod, settings)


def files_manifest(settings: KubernetesSettings, python: str) -> Object:
    """A Job, which unlike a bare pod removes itself. Profiles that need the same pod share it."""
    command = [python.replace("$", "$$"), "-c", _STAY_WHILE_USED, str(_IDLE_SECONDS)]
    pod = _pod(settings, settings.image, command)
    pod["containers"][0]["resources"] = {
        "requests": {"cpu": "50m", "memory": "128Mi"},
        "limits": {"cpu": "1", "memory": "512Mi"},
    }
    labels = {FILES_LABEL: records.identify(_pruned(pod))[:12]}
    spec = {"backoffLimit": 0, "ttlSecondsAfterFinished": 60}  # Time to see why it failed.
    return _job({"generateName": "bundle-files-"}, labels, spec, pod, settings)


def claim_manifest(settings: KubernetesSettings) -> Object:
    spec = {
        "accessModes": ["ReadWriteMany"],
        "storageClassName": settings.storage_class,
        "resources": {"requests": {"storage": f"{parse_mem(settings.volume_size)}Mi"}},
    }
    metadata = {"name": settings.volume}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def _restarts(task: Task) -> Object:
    """Left to itself, a Job would call a function that raises seven times."""
    if task.elements == 1 and task.on_every_node:
        return {"backoffLimit": 0}  # A pod that fails takes the others with it.
    rules = [
        {"action": "Count", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailIndex", "onExitCodes": {"operator": "NotIn", "values": [0]}},
    ]
    retries = task.resources.retries or 0
    return {"backoffLimitPerIndex": retries, "podFailurePolicy": {"rules": rules}}


def _job(
    metadata: Object, own: dict[str, str], spec: Object, pod: Object, settings: KubernetesSettings
) -> Object:
    pod["containers"][0] = _pruned(pod["containers"][0])
    # Or `kubectl exec` would enter the first container, which may be a service mesh's.
    notes = {"kubectl.kubernetes.io/default-container": CONTAINER}
    of_pods = {"labels": settings.labels | own, "annotations": notes}
    template = {"metadata": of_pods, "spec": _pruned(pod)}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {**metadata, "labels": settings.labels | own},
        "spec": {**spec, "template": template},
    }


def _pod(settings: KubernetesSettings, image: str, command: list[str]) -> Object:
    volumes: list[Object] = []
    mounts = []
    for number, (claim, path) in enumerate(settings.claims.items()):
        source: Object = {"persistentVolumeClaim": {"claimName": claim}}
        if settings.uses_node_disk and claim == settings.volume:
            source = {"hostPath": {"path": "/var/lib/bundle", "type": "DirectoryOrCreate"}}
        volumes.append({"name": f"volume-{number}", **source})
        mounts.append({"name": f"volume-{number}", "mountPath": path})
    container: Object = {"name": CONTAINER, "image": image, "command": command}
    container["volumeMounts"], security = mounts, None
    if (user := settings.run_as_user) is not None:
        # OnRootMismatch, or each start would go through every venv.
        security = {"runAsUser": user, "fsGroup": user, "fsGroupChangePolicy": "OnRootMismatch"}
    if security and user:  # All that the `restricted` Pod Security Standard asks for.
        security |= {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        dropped = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        container["securityContext"] = dropped
    return {
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": volumes,
        "nodeSelector": settings.node_selector,
        "tolerations": list(map(_toleration, settings.tolerations)),
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
        "serviceAccountName": settings.service_account,
        "securityContext": security,
        "enableServiceLinks": False,  # A Service named `ray` would set variables that Ray reads.
    }


def _amounts(asked: Resources, settings: KubernetesSettings) -> dict[str, str]:
    memory = asked.mem_mib and f"{asked.mem_mib}Mi"
    amounts = {"cpu": asked.cpus, "memory": memory, settings.gpu_resource: asked.gpus}
    return {name: str(amount) for name, amount in amounts.items() if amount}


def _selector(constraint: str | None) -> dict[str, str]:
    selector = {}
    if constraint:
        for pair in constraint.split(","):
            if not (match := re.fullmatch(r"\s*([\w./-]+)=([\w.-]*)\s*", pair)):
                raise BundleError(
                    f"--constraint {constraint} is not a node selector",
                    "write LABEL=VALUE,LABEL=VALUE; `kubectl get nodes --show-labels` lists them",
                )
            selector[match[1]] = match[2]
    return selector


def _toleration(taint: str) -> Object:
    key, value, effect = TOLERATION.findall(taint)[0]
    operator = "Equal" if "=" in taint else "Exists"
    return _pruned({"key": key, "operator": operator, "value": value, "effect": effect})


def _pruned(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}
