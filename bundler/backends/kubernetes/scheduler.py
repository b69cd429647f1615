"""Kubernetes, through kubectl on this machine. Each submission is one indexed Job."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bundle_runner.errors import HostError, quoted
from bundler.backends.kubernetes import pods
from bundler.backends.kubernetes.kubectl import ENTER, PendingCall
from bundler.backends.kubernetes.manifests import HOLD_NOTE, JOB_LABEL, NODES_NOTE, job_manifest
from bundler.backends.kubernetes.pods import Object, objects_in, of_kind
from bundler.backends.kubernetes.settings import KubernetesSettings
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
    element_of,
)
from bundler.transport.base import Reply

SILENCE = re.compile(
    r"Unable to connect|connection (to .* was )?refused|timeout|deadline exceeded|no such host"
    r"|ServiceUnavailable|TooManyRequests|unreachable",
    re.IGNORECASE,
)
_HINTS = (
    ("unauthorized|logged in|credentials", "log in to the cluster again"),
    ("namespaces? .* not found", "check the profile's `namespace`"),
    ("context", "check the profile's `context`; `kubectl config get-contexts` lists them"),
    ("forbidden", "ask for the `edit` role in the namespace, or name another `namespace`"),
    ("unknown field", "the cluster must run Kubernetes 1.29 or later"),
)
_INDEX = "batch.kubernetes.io/job-completion-index"


def hint_for(output: str) -> str:
    hints = (hint for sign, hint in _HINTS if re.search(sign, output, re.IGNORECASE))
    return next(hints, "check the flags and the profile's `backend` table")


class Kubernetes(Scheduler):
    capabilities = Capabilities(
        title="Kubernetes",
        refuses=frozenset({"partition", "account", "modules", "options"}),
        advisory=frozenset(),
        enforces_time=False,  # A Job's own deadline would count the time in the queue.
        has_runner_queue=False,
        variables=pods.VARIABLES,
        tested_against="Its real API server, Job controller and scheduler (1.34), with a stand-in "
        "kubelet; stand-ins for eksctl, gcloud and az",
        prepares=False,  # Only the job's own pod is sure to have the job's image.
        applies_image=True,
        after_caveat="Kubernetes cannot start one job after another by itself: this one starts "
        "when a bundle command that follows it, or asks about it, sees that its turn has come",
    )

    def __init__(self, settings: KubernetesSettings | None = None) -> None:
        self.settings = settings or KubernetesSettings()
        if self.settings.has_cluster_per_job:
            self.capabilities = replace(
                self.capabilities,
                title="Kubernetes with a new cluster for each job",
                refuses=self.capabilities.refuses | {"after", "executor", "sweep"},
                is_rented=True,
            )

    def plan(self, task: Task) -> Plan:
        import yaml

        pods.check_on_volume(task, self.settings)
        manifest = job_manifest(task, self.settings)
        shown = ["This Job starts it:", *yaml.safe_dump(manifest, sort_keys=False).splitlines()]

        def excuse(reply: Reply) -> str | None:
            return f"job.batch/{task.marker}" if "AlreadyExists" in reply.output else None

        submit = replace(self.create(manifest), excuse=excuse)
        return Plan(pods.pod_script(task, task.elements, shown), submit)

    def create(self, manifest: Object) -> PendingCall:
        errand = self._kubectl("create", "--filename=-", "--output=name")
        return replace(errand, stdin=json.dumps(manifest))

    def submitted(self, reply: Reply) -> str:
        if reply.status == 0 and (names := re.findall(r"^job\.batch/(\S+)", reply.output, re.M)):
            return str(names[0])
        if SILENCE.search(reply.output):
            message = f"Kubernetes did not answer{quoted(reply.output)}"
            raise Unanswered(message, "check the network, and try again")
        message = f"Kubernetes rejected the job{quoted(reply.output)}"
        raise HostError(message, hint_for(reply.output))

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        """About all of our jobs in the namespace, so that a chain of them moves on as well."""
        names = {ticket.id for ticket in tickets}

        def follow_up(reply: Reply) -> list[PendingCall]:
            queue = _Queue(objects_in(reply.output))
            errands = [self._let_go(job) for job in queue.jobs.values() if queue.is_due(job)]
            is_stuck = any(map(queue.may_be_stuck, names & queue.jobs.keys()))
            return errands + [pods.warnings_of(self.settings)] * is_stuck

        def parse(reply: Reply) -> Reports:
            if reply.status:
                return None
            queue = _Queue(objects_in(reply.output))
            return dict(pair for name in names & queue.jobs.keys() for pair in queue.reports(name))

        return Question(replace(self._list(JOB_LABEL), then=follow_up), parse)

    def ask_marked(self, marker: str) -> Question[str | None]:
        errand = self._kubectl("get", "job", marker, "--output=name")
        return Question(errand, lambda reply: None if reply.status else marker)

    def cancel(self, ticket: SchedulerJobId) -> PendingCall:
        # The Job stays until its pods have gone, so that it never seems over while they run.
        flags = ("--cascade=foreground", "--wait=false", "--ignore-not-found")
        return self._kubectl("delete", "job", ticket.id, *flags)

    def clean_up(self, job_id: str) -> PendingCall:
        """Removes an ended run's Jobs. Pods that still run may be at the `teardown` lines."""

        def removals(reply: Reply) -> list[PendingCall]:
            queue = _Queue(objects_in(reply.output))
            return [
                self._patch(name, {"spec": {"ttlSecondsAfterFinished": 0}})
                if "Running" in queue.phases(name) and "Pending" not in queue.phases(name)
                else self.cancel(SchedulerJobId(name, job_id))
                for name in queue.jobs
            ]

        return replace(self._list(f"{JOB_LABEL}={job_id}"), then=removals)

    def enter(self, ticket: SchedulerJobId, node: str) -> Sequence[str]:
        return (ENTER, node)

    def _list(self, selector: str) -> PendingCall:
        return self._kubectl("get", "jobs,pods", f"--selector={selector}", "--output=json")

    def _let_go(self, job: Object) -> PendingCall:
        patch = {
            "metadata": {"annotations": {HOLD_NOTE: None}},
            "spec": {"parallelism": _hold(job)["parallelism"]},
        }
        return self._patch(job["metadata"]["name"], patch)

    def _patch(self, name: str, patch: Object) -> PendingCall:
        words = ("--type=merge", f"--patch={json.dumps(patch)}", "--output=json")
        errand = self._kubectl("patch", "job", name, *words)
        return replace(errand, excuse=lambda reply: "" if "NotFound" in reply.output else None)

    def _kubectl(self, *words: str) -> PendingCall:
        return pods.kubectl(self.settings, *words)


class _Queue:
    def __init__(self, objects: Sequence[Object]) -> None:
        self.jobs = {job["metadata"]["name"]: job for job in of_kind("Job", objects)}
        self._events = of_kind("Event", objects)
        self._pods: dict[str, dict[int, Object]] = defaultdict(dict)  # The latest of each index.
        for pod in of_kind("Pod", objects):
            index = int(pod["metadata"]["annotations"][_INDEX])
            self._pods[pod["metadata"]["labels"]["job-name"]][index] = pod

    def phases(self, name: str) -> set[str]:
        return {pod["status"].get("phase") for pod in self._pods[name].values()}

    def may_be_stuck(self, name: str) -> bool:
        phases = self.phases(name)
        return not _hold(self.jobs[name]) and ("Pending" in phases or "Running" not in phases)

    def is_due(self, job: Object) -> bool:
        return bool(_hold(job)) and not self._awaited(job)

    def reports(self, name: str) -> Iterator[tuple[str, Report]]:
        job = self.jobs[name]
        nodes = int(job["metadata"]["annotations"][NODES_NOTE])
        own = {n: pods.pod_report(pod, self._events) for n, pod in self._pods[name].items()}
        others = self._without_pod(job, list(own.values()))
        yield name, others
        failed = _indexes(job["status"].get("failedIndexes", ""))
        for element in {index // nodes for index in own}:
            indexes = range(element * nodes, (element + 1) * nodes)
            report = pods.together([own[index] for index in indexes if index in own])
            is_final = report.failure or _has_ended(job) or failed.intersection(indexes)
            if report.state == "failed" and not is_final:  # Another pod may take its place.
                report = Report("pending", report.detail)
            yield element_of(name, element), report
        for index in failed - own.keys():
            yield element_of(name, index // nodes), Report("failed", "its pod was deleted")

    def _without_pod(self, job: Object, others: Sequence[Report]) -> Report:
        if ended := _has_ended(job):
            return Report("succeeded" if ended["type"] == "Complete" else "failed", _why(ended))
        if awaited := self._awaited(job):
            return Report("pending", f"it waits for job {awaited.split('-')[1]}")
        # Under a throttle, pods that can never start keep the rest from being made.
        if self._is_doomed(job["metadata"]["name"]):
            return pods.together(others)
        return Report("pending", pods.complaint(job, self._events) or "it waits for a pod")

    def _is_doomed(self, name: str) -> bool:
        waiting = [p for p in self._pods[name].values() if p["status"].get("phase") == "Pending"]
        failures = [pods.pod_report(pod).failure for pod in waiting]
        return bool(failures) and all(failures) and "Running" not in self.phases(name)

    def _awaited(self, job: Object) -> str | None:
        """Whether they have succeeded is left to the runner, which sees their outcomes."""
        for name, until in _hold(job).get("after", ()):
            is_over = name not in self.jobs or _has_ended(self.jobs[name]) or self._is_doomed(name)
            if not is_over and not (until == "started" and "Running" in self.phases(name)):
                return str(name)
        return None


def _hold(job: Object) -> Object:
    return dict(json.loads(job["metadata"]["annotations"].get(HOLD_NOTE, "{}")))


def _has_ended(job: Object) -> Object | None:
    """The condition that says so."""
    conditions = (each for each in job["status"].get("conditions", ()) if each["status"] == "True")
    return next((each for each in conditions if each["type"] in ("Complete", "Failed")), None)


def _why(condition: Object) -> str:
    return str(condition.get("message") or condition.get("reason", ""))


def _indexes(text: str) -> set[int]:
    """As `1,3-5`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}
