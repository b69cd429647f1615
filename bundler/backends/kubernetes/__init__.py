"""Kubernetes: Jobs through kubectl, and files through a pod that mounts their volume."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from functools import cached_property

from bundle_runner.errors import BundleError, HostError
from bundler.backends.base import Backend, Credentials, Rental
from bundler.backends.kubernetes.files_pod import (
    PodFinder,
    with_context,
)
from bundler.backends.kubernetes.kubectl import ExecLink, LocalCommand, PodHost, Run
from bundler.backends.kubernetes.manifests import FILES_LABEL, claim_manifest, files_manifest
from bundler.backends.kubernetes.own_cluster import RentedCluster, is_gone, settings_for
from bundler.backends.kubernetes.pods import Object
from bundler.backends.kubernetes.queue import KubernetesQueue
from bundler.backends.kubernetes.refusals import run_past_conflicts
from bundler.backends.kubernetes.scheduler import Kubernetes
from bundler.backends.kubernetes.settings import KubernetesSettings
from bundler.config.clusters import Address
from bundler.transport.base import Host, Pipe, Reply


class KubernetesBackend(Backend):
    scheduler_type = Kubernetes

    @cached_property
    def settings(self) -> KubernetesSettings:
        given = self.read_settings(KubernetesSettings)
        kept = self.address.with_settings(settings_for(given, None))
        return Backend(kept).read_settings(KubernetesSettings)

    @property
    def scheduler(self) -> Kubernetes:
        return Kubernetes(self.settings)

    def check(self) -> None:
        self.refuse_ssh_settings("user")
        given = self.read_settings(KubernetesSettings)
        clashes = {
            "kubeconfig": given.kubeconfig,
            "context": given.context,
            "mount": given.has_cluster_per_job and given.mount != KubernetesSettings.mount,
        }
        if given.create and (key := next(filter(clashes.get, clashes), None)):
            message = f"backend.create makes a cluster, so backend.{key} does not apply"
            raise BundleError(message, "keep one of the two")
        if given.uses_node_disk and given.run_as_user:  # `fsGroup` does not apply to a host path.
            raise BundleError(
                "a new cluster of one node keeps its files in a folder that only root can write to",
                "remove backend.run_as_user, or set backend.storage_class",
            )
        if given.create:
            for file in given.create.manifests:
                if "://" not in file and not os.path.exists(os.path.expanduser(file)):
                    message = f"backend.create.manifests names {file}, which does not exist"
                    raise BundleError(message, "give its full path")

    def connect(self, credentials: Credentials) -> Host:
        finder = _Finder(self.address.name, self.settings, credentials.python or "python3")
        link = _Link(finder, credentials.variables, self.settings)
        return PodHost(self.address.name, link, credentials.python, self.settings.mount)

    def queue(self, host: Host) -> KubernetesQueue:
        assert isinstance(host, PodHost)
        return KubernetesQueue(self.scheduler, host.exec_link.run)

    def recover(self, host: Host, receipt: str, marker: str) -> str | None:
        return self.find_marked(host, marker)

    def provision(self, rental: Rental) -> Address:
        variables = rental.credentials.variables
        if not self.settings.create:
            return with_context(self.address, self.settings, variables)
        address = self.address.with_settings(settings_for(self.settings, rental.job_id))
        settings = KubernetesBackend(address).settings
        RentedCluster(settings, rental.job_id, variables).bring_up(rental)
        return address

    def release(self, host: Host, job_id: str, folder: str | None) -> None:
        assert isinstance(host, PodHost)
        if not self.settings.has_cluster_per_job:
            if folder:  # Should this fail, the Jobs go by themselves within a week.
                self.queue(host).clean_up(job_id)
        elif not is_gone(self.settings):
            cluster = RentedCluster(self.settings, job_id, host.exec_link.variables)
            if folder:
                cluster.copy_home(host, folder)
            host.hang_up()
            cluster.delete()


class _Finder(PodFinder):
    def __init__(self, cluster: str, settings: KubernetesSettings, python: str) -> None:
        super().__init__(cluster, settings)
        self._scheduler, self._manifest = Kubernetes(settings), files_manifest(settings, python)

    def candidates(self, run: Run) -> list[Object]:
        label = self._manifest["metadata"]["labels"][FILES_LABEL]
        return self.get(run, "pods", f"--selector={FILES_LABEL}={label}")

    def start(self, run: Run) -> str:
        self._provide_claims(run)
        made = self.checked(run_past_conflicts(run, self._scheduler.create(self._manifest)))
        return made.strip().partition("/")[2]

    def discard(self, pod_or_maker: str, run: Run) -> None:
        job = "-".join(pod_or_maker.split("-")[:3])
        run(self._scheduler.deletion(job))

    def _provide_claims(self, run: Run) -> None:
        settings = self._scheduler.settings
        there = {each["metadata"]["name"] for each in self.get(run, "persistentvolumeclaims")}
        for claim in (claim for claim in settings.claims if claim not in there):
            if claim == settings.volume and settings.storage_class:
                reply = run_past_conflicts(run, self._scheduler.create(claim_manifest(settings)))
                if "AlreadyExists" not in reply.output:  # Another process may have made it.
                    self.checked(reply)
            elif claim != settings.volume or not settings.uses_node_disk:
                known = f"name one of {', '.join(sorted(there))}" if there else "check `namespace`"
                ours = (
                    "; or set `storage_class` to have it made" if claim == settings.volume else ""
                )
                raise HostError(f"{self.cluster} has no volume claim {claim!r}", known + ours)


class _Link(ExecLink):
    """Once a job's own cluster has gone, it leads to the copy on this machine."""

    def __init__(self, finder: _Finder, variables: Mapping[str, str], settings: KubernetesSettings):
        super().__init__(finder, variables)
        self._cluster, self._settings = finder.cluster, settings

    def run(self, command: LocalCommand) -> Reply:
        if is_gone(self._settings):
            return Reply(0, "")
        if self._settings.create and not os.path.exists(self._settings.kubeconfig or ""):
            raise BundleError(
                f"{self._cluster} has no cluster at present",
                "shipping a job makes one, which stays if backend.create.keep is true",
            )
        return super().run(command)

    def open(self, command: str) -> Pipe:
        return (
            self.start(shlex.split(command)) if is_gone(self._settings) else super().open(command)
        )
