"""Run:AI: Kubernetes underneath, where every pod must come from the site's own command."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from bundle_runner.formats import records
from bundle_runner.lazy import regex
from bundler.backends.base import Backend, Credentials, Rental
from bundler.backends.kubernetes import pods
from bundler.backends.kubernetes.files_pod import PodFinder, with_context
from bundler.backends.kubernetes.kubectl import ExecLink, PodHost, Run
from bundler.backends.kubernetes.pods import Object, objects_in, of_kind
from bundler.backends.queue import JobQueue
from bundler.backends.runai.scheduler import (
    Runai,
    RunaiSettings,
    id_of,
    rejection,
    shape_of,
    workloads,
)
from bundler.backends.scheduler import Report, Reports, SchedulerJobId, Task
from bundler.config.clusters import Address
from bundler.config.resources import Resources
from bundler.transport.base import Host

_NOT_FOUND = regex(r"not found|no workload|does not exist|could ?n.t find", re.IGNORECASE)
_WORKLOAD = regex(r"bundle-\w+-\d+-\d+-p\d+")
# Sites' wrappers mangle anything more complex. After the hour, a client starts another pod.
_FILES_COMMAND = ("sleep", "3600")
_TEARDOWN_SECONDS = 60  # For the lines that follow the runner, before its workload is deleted.


class RunaiQueue(JobQueue):
    def __init__(self, scheduler: Runai, run: Run) -> None:
        self._scheduler, self._run = scheduler, run

    def submit(self, task: Task, receipt: str) -> str:
        """What the command prints is not documented, so the id is one of our own making."""
        id = self._scheduler.id_for(task)
        for index, command in enumerate(self._scheduler.submissions(task)):
            if error := rejection(self._run(command)):
                if index:
                    self.cancel(SchedulerJobId(id, task.id))
                raise error
        return id

    def reports(self, ids: Sequence[SchedulerJobId]) -> Reports:
        latest = self._latest_pods()
        if latest is None:
            return None
        names = [name for each in ids for name in workloads(each.id)]
        is_stuck = any(latest[n]["status"].get("phase") == "Pending" for n in names if n in latest)
        events = pods.warnings_of(self._scheduler.settings, self._run) if is_stuck else []
        known = {name: _report(latest[name], events) for name in names if name in latest}
        # A workload with no pod may be about to get one, or have been deleted.
        for name in (name for name in names if name not in latest):
            reply = self._run(self._scheduler.description(name))
            if not reply.status:
                known[name] = Report("pending", "it has no pod")
            elif not _NOT_FOUND.search(reply.output):
                return None
        return {each.id: report for each in ids if (report := _summarize(each.id, known))}

    def cancel(self, job: SchedulerJobId) -> str | None:
        for name in workloads(job.id):
            reply = self._run(self._scheduler.deletion(name))
            if reply.status and not _NOT_FOUND.search(reply.output):
                return reply.output
        return None

    def find(self, marker: str) -> str | None:
        count = len(self.phases(f"{marker}-"))
        return id_of(marker, count, 1) if count else None

    def can_find(self, marker: str) -> bool:
        """`find` sees only workloads that have a pod, which a new one may not have yet."""
        return False

    def phases(self, prefix: str) -> dict[str, str]:
        """Of the latest pod of each workload whose name starts so."""
        latest = self._latest_pods() or {}
        return {n: pod["status"].get("phase") for n, pod in latest.items() if n.startswith(prefix)}

    def _latest_pods(self) -> dict[str, Object] | None:
        """By workload, which is told from a pod's name, since a wrapper may pass no labels on."""
        reply = self._run(pods.kubectl(self._scheduler.settings, "get", "pods", "--output=json"))
        if reply.status:
            return None
        listed = of_kind("Pod", objects_in(reply.output))
        return {
            name[0]: pod for pod in listed if (name := _WORKLOAD.match(pod["metadata"]["name"]))
        }


def _summarize(id: str, known: dict[str, Report]) -> Report | None:
    reports = [known[name] for name in workloads(id) if name in known]
    # The pods of one call fail together. Those of a map each go on with their own share.
    is_shared_out = shape_of(id)[0] > 1
    if is_shared_out:
        for state in ("running", "pending"):
            reports = [report for report in reports if report.state == state] or reports
    return pods.together(reports) if reports else None


def _report(pod: Object, events: Sequence[Object]) -> Report:
    if "deletionTimestamp" in pod["metadata"]:  # Run:AI starts a preempted workload again.
        return Report("pending", "its pod is being stopped")
    return pods.pod_report(pod, events)


class RunaiBackend(Backend):
    scheduler_type = Runai

    @cached_property
    def settings(self) -> RunaiSettings:
        given = self.read_settings(RunaiSettings)
        return replace(given, namespace=given.namespace or f"runai-{given.project}")

    @property
    def scheduler(self) -> Runai:
        return Runai(self.settings)

    def check(self) -> None:
        self.refuse_ssh_settings("user")
        _ = self.scheduler

    def connect(self, credentials: Credentials) -> Host:
        link = ExecLink(_Finder(self.address.name, self.scheduler), credentials.variables)
        return PodHost(self.address.name, link, credentials.python, self.settings.mount)

    def queue(self, host: Host) -> RunaiQueue:
        assert isinstance(host, PodHost)
        return RunaiQueue(self.scheduler, host.exec_link.run)

    def provision(self, rental: Rental) -> Address:
        return with_context(self.address, self.settings, rental.credentials.variables)

    def release(self, host: Host, job_id: str, folder: str | None) -> None:
        assert isinstance(host, PodHost)
        deadline = time.monotonic() + _TEARDOWN_SECONDS
        while phases := self.queue(host).phases(f"bundle-{job_id}-") if folder else {}:
            is_ending = "Running" in phases.values() and "Pending" not in phases.values()
            if not is_ending or time.monotonic() > deadline:
                break
            time.sleep(0.5)
        for name in phases:
            host.exec_link.run(self.scheduler.deletion(name))

    def recover(self, host: Host, receipt: str, marker: str) -> str | None:
        return self.find_marked(host, marker)


class _Finder(PodFinder):
    def __init__(self, cluster: str, scheduler: Runai) -> None:
        super().__init__(cluster, scheduler.settings)
        self._scheduler = scheduler
        # A project's members each need their own, since a pod may run as whoever submits it.
        shape = (
            os.path.expanduser("~"),
            scheduler.submission("", _FILES_COMMAND, Resources()).argv,
        )
        self._prefix = f"bundle-files-{records.identify(shape)[:8]}-"

    def candidates(self, run: Run) -> list[Object]:
        return [p for p in self.get(run, "pods") if p["metadata"]["name"].startswith(self._prefix)]

    def start(self, run: Run) -> str:
        for spent in self.candidates(run):
            if spent["status"].get("phase") in ("Succeeded", "Failed"):
                self.discard(spent["metadata"]["name"], run)
        name = self._prefix + os.urandom(2).hex()
        if error := rejection(run(self._scheduler.submission(name, _FILES_COMMAND, Resources()))):
            raise error
        return name

    def discard(self, pod_or_maker: str, run: Run) -> None:
        run(self._scheduler.deletion("-".join(pod_or_maker.split("-")[:4])))
