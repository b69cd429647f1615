"""Run:AI: Kubernetes underneath, where every pod must come from the site's own command."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from functools import cached_property

from bundle_runner.formats import records
from bundler.backends.base import Backend, Credentials, Rental
from bundler.backends.kubernetes.files_pod import PodFinder, with_context
from bundler.backends.kubernetes.kubectl import ExecLink, PodHost, Run
from bundler.backends.kubernetes.pods import Object
from bundler.backends.runai.queue import RunaiQueue
from bundler.backends.runai.scheduler import Runai, rejection
from bundler.backends.runai.settings import RunaiSettings
from bundler.config.clusters import Address
from bundler.config.resources import Resources
from bundler.transport.base import Host

# Sites' wrappers mangle anything more complex. After the hour, a client starts another pod.
_FILES_COMMAND = ("sleep", "3600")
_TEARDOWN_SECONDS = 60  # For the lines that follow the runner, before its workload is deleted.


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
