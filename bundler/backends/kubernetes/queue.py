"""The Jobs of a namespace as a queue, through kubectl on this machine."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from bundler.backends.kubernetes import pods
from bundler.backends.kubernetes.kubectl import Run
from bundler.backends.kubernetes.manifests import HOLD_NOTE, JOB_LABEL, NODES_NOTE, job_manifest
from bundler.backends.kubernetes.pods import Object, objects_in, of_kind
from bundler.backends.kubernetes.refusals import remedy_for, run_past_conflicts
from bundler.backends.kubernetes.scheduler import SILENCE, Kubernetes
from bundler.backends.queue import JobQueue
from bundler.backends.scheduler import Limits, Report, Reports, SchedulerJobId, Task, element_of
from bundler.transport.base import Reply

_INDEX = "batch.kubernetes.io/job-completion-index"
_MOST_INDEXES = 100_000  # The API server refuses a Job that has more, with our restart rules.


class KubernetesQueue(JobQueue):
    def __init__(self, scheduler: Kubernetes, run: Run) -> None:
        self._scheduler, self._settings, self._run = scheduler, scheduler.settings, run

    def submit(self, task: Task, receipt: str) -> str:
        creation = self._scheduler.create(job_manifest(task, self._settings))
        reply = run_past_conflicts(self._run, creation)
        if reply.status and "AlreadyExists" in reply.output:
            return task.marker
        return self._scheduler.submitted(reply)

    def reports(self, ids: Sequence[SchedulerJobId]) -> Reports:
        """Lists all of our jobs in the namespace, and starts those whose turn has come."""
        reply = self._list(JOB_LABEL)
        if reply.status:
            return None
        objects = objects_in(reply.output)
        listed = _Listing(objects)
        names = {each.id for each in ids} & listed.jobs.keys()
        if any(map(listed.may_be_stuck, names | listed.prerequisites)):
            objects += pods.warnings_of(self._settings, self._run)
            listed = _Listing(objects)
        refusals = {}
        for job in filter(listed.is_due, listed.jobs.values()):
            reply = self._start(job)
            if not reply.status:
                objects += objects_in(reply.output)
            elif SILENCE.search(reply.output):
                return None
            else:  # It may be another user's, and must not hide the state of ours.
                refusals[job["metadata"]["name"]] = reply.output.strip()
        listed = _Listing(objects, refusals)
        return dict(pair for name in names for pair in listed.reports(name))

    def cancel(self, job: SchedulerJobId) -> str | None:
        reply = self._run(self._scheduler.deletion(job.id))
        return reply.output if reply.status else None

    def find(self, marker: str) -> str | None:
        return None if self._kubectl("get", "job", marker, "--output=name").status else marker

    def limits(self) -> Limits:
        return Limits(array_size=_MOST_INDEXES)

    def clean_up(self, job_id: str) -> None:
        """Removes an ended job's Jobs. Pods that still run may be at the `teardown` lines."""
        reply = self._list(f"{JOB_LABEL}={job_id}")
        listed = _Listing([] if reply.status else objects_in(reply.output))
        for name in listed.jobs:
            if "Running" in listed.phases(name) and "Pending" not in listed.phases(name):
                self._patch(name, {"spec": {"ttlSecondsAfterFinished": 0}})
            else:
                self._run(self._scheduler.deletion(name))

    def _list(self, selector: str) -> Reply:
        return self._kubectl("get", "jobs,pods", f"--selector={selector}", "--output=json")

    def _start(self, job: Object) -> Reply:
        patch = {
            "metadata": {"annotations": {HOLD_NOTE: None}},
            "spec": {"parallelism": _hold(job)["parallelism"]},
        }
        return self._patch(job["metadata"]["name"], patch)

    def _patch(self, name: str, patch: Object) -> Reply:
        words = ("--type=merge", f"--patch={json.dumps(patch)}", "--output=json")
        return self._kubectl("patch", "job", name, *words)

    def _kubectl(self, *words: str) -> Reply:
        return self._run(pods.kubectl(self._settings, *words))


class _Listing:
    def __init__(
        self, objects: Sequence[Object], refusals: Mapping[str, str] | None = None
    ) -> None:
        self._start_refusals = refusals or {}
        self.jobs = {job["metadata"]["name"]: job for job in of_kind("Job", objects)}
        self._events = of_kind("Event", objects)
        self._pods: dict[str, dict[int, Object]] = defaultdict(dict)  # The latest of each index.
        for pod in of_kind("Pod", objects):
            index = int(pod["metadata"]["annotations"][_INDEX])
            self._pods[pod["metadata"]["labels"]["job-name"]][index] = pod

    def phases(self, name: str) -> set[str]:
        return set(map(pods.phase_of, self._pods[name].values()))

    @property
    def prerequisites(self) -> set[str]:
        awaited = {name for job in self.jobs.values() for name, _ in _hold(job).get("after", ())}
        return awaited & self.jobs.keys()

    def may_be_stuck(self, name: str) -> bool:
        job, own = self.jobs[name], self._pods[name].values()
        running = sum(pods.phase_of(pod) == "Running" for pod in own)
        spec = job["spec"]
        lacks_pods = running < spec["parallelism"] and len(own) < spec["completions"]
        return not _hold(job) and (lacks_pods or not running or "Pending" in self.phases(name))

    def is_due(self, job: Object) -> bool:
        return bool(_hold(job)) and not self._awaited(job)

    def reports(self, name: str) -> Iterator[tuple[str, Report]]:
        job = self.jobs[name]
        nodes = _nodes(job)
        own = {n: pods.pod_report(pod, self._events) for n, pod in self._pods[name].items()}
        others = self._without_pod(job, list(own.values()))
        yield name, others
        failed = _indexes(job["status"].get("failedIndexes", ""))
        accounted_for = own.keys() | failed | _indexes(job["status"].get("completedIndexes", ""))
        kept = {n for n, pod in self._pods[name].items() if pods.is_kept_by_sidecar(pod)}
        for element in {index // nodes for index in own}:
            indexes = range(element * nodes, (element + 1) * nodes)
            parts = [own[index] for index in indexes if index in own]
            # A quota may let in only some of a call's pods, which then wait for the rest.
            if not accounted_for.issuperset(indexes) and not job["status"].get("failed"):
                parts.append(others)
            report = pods.together(parts)
            if report == pods.DELETED:
                report = _deleted(job)
            is_final = _has_ended(job) or failed.intersection(indexes) or kept.intersection(indexes)
            may_be_replaced = report.state == "lost" or (
                report.state == "failed" and not report.failure
            )
            if may_be_replaced and not is_final:
                why = report.failure.message if report.failure else report.detail
                report = Report("pending", why)
            yield element_of(name, element), report
        for element in {index // nodes for index in failed} - {index // nodes for index in own}:
            yield element_of(name, element), _deleted(job)

    def _without_pod(self, job: Object, others: Sequence[Report]) -> Report:
        if ended := _has_ended(job):
            # A pod that fails by itself stays, so one that is missing was taken away.
            return (
                Report("succeeded", _why(ended)) if ended["type"] == "Complete" else _deleted(job)
            )
        if awaited := self._awaited(job):
            return Report("pending", f"it waits for job {awaited.split('-')[1]}")
        if said := self._start_refusals.get(job["metadata"]["name"]):
            return Report("pending", f"its turn has come, but it could not be started: {said}")
        # Under a throttle, pods that can never start keep the rest from being made.
        if self._can_never_start(job["metadata"]["name"]):
            return pods.together(others)
        if job["spec"].get("suspend"):
            return Report("pending", "its Job is suspended, as by a queue that has not admitted it")
        refusal = self._refusal(job)
        if remedy := remedy_for(refusal, _nodes(job)):
            return Report("pending", f"{refusal}; {remedy}")
        return Report("pending", refusal or "it waits for a pod")

    def _refusal(self, job: Object) -> str:
        """Why no more pods are made. What was said before the newest one no longer holds."""
        own = self._pods[job["metadata"]["name"]].values()
        newest = max((pod["metadata"].get("creationTimestamp", "") for pod in own), default="")
        return pods.complaint(job, (e for e in self._events if pods.last_seen(e) >= newest))

    def _can_never_start(self, name: str) -> bool:
        waiting = [p for p in self._pods[name].values() if pods.phase_of(p) == "Pending"]
        failures = [pods.pod_report(pod, self._events).failure for pod in waiting]
        return bool(failures) and all(failures) and "Running" not in self.phases(name)

    def _awaited(self, job: Object) -> str | None:
        """Whether they have succeeded is left to the runner, which sees their outcomes."""
        for name, until in _hold(job).get("after", ()):
            is_over = (
                name not in self.jobs or _has_ended(self.jobs[name]) or self._can_never_start(name)
            )
            if not is_over and not (until == "started" and "Running" in self.phases(name)):
                return str(name)
        return None


def _hold(job: Object) -> Object:
    return dict(json.loads(job["metadata"]["annotations"].get(HOLD_NOTE, "{}")))


def _nodes(job: Object) -> int:
    return int(job["metadata"]["annotations"][NODES_NOTE])


def _has_ended(job: Object) -> Object | None:
    """The condition that says so."""
    conditions = (each for each in job["status"].get("conditions", ()) if each["status"] == "True")
    return next((each for each in conditions if each["type"] in ("Complete", "Failed")), None)


def _deleted(job: Object) -> Report:
    """Of a call whose pod was deleted, which the controller itself does at a deadline."""
    for each in job["status"].get("conditions", ()):
        if (each.get("reason"), each["status"]) == ("DeadlineExceeded", "True"):
            return pods.past_deadline(_why(each))
    return pods.DELETED


def _why(condition: Object) -> str:
    return str(condition.get("message") or condition.get("reason", ""))


def _indexes(text: str) -> set[int]:
    """As `1,3-5`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}
