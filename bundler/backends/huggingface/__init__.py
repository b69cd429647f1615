"""Hugging Face Jobs: a container for each job, and a bucket for its files."""

from __future__ import annotations

from bundle_runner.formats import rundir
from bundler.backends.base import Credentials, Rental
from bundler.backends.huggingface.host import HubHost
from bundler.backends.huggingface.hub import Hub
from bundler.backends.huggingface.jobs import HubQueue, flavors
from bundler.backends.huggingface.scheduler import Flavor, HuggingFace, choose_flavor, describe_wait
from bundler.backends.huggingface.settings import HuggingFaceSettings
from bundler.backends.rented import RentingBackend, ask_consent
from bundler.config.clusters import Address
from bundler.config.units import parse_time
from bundler.transport.base import Host


class HuggingFaceBackend(RentingBackend):
    scheduler_type = HuggingFace

    @property
    def settings(self) -> HuggingFaceSettings:
        return self.read_settings(HuggingFaceSettings)

    @property
    def scheduler(self) -> HuggingFace:
        return HuggingFace(self.read_facts(Flavor), parse_time(self.settings.timeout))

    def check(self) -> None:
        self.refuse_ssh_settings()
        _ = self.settings

    def connect(self, credentials: Credentials) -> HubHost:
        settings = self.settings
        return HubHost(Hub(settings.namespace, credentials.variables), settings.bucket)

    def queue(self, host: Host) -> HubQueue:
        assert isinstance(host, HubHost)
        return HubQueue(host, self.scheduler, self.settings.startup_seconds)

    def provision(self, rental: Rental) -> Address:
        """Nothing is paid for yet: the container comes with the submission."""
        hub = self.connect(rental.credentials).hub
        namespace = hub.namespace
        offered = flavors(hub)
        flavor = choose_flavor(list(offered), self.settings.flavor, rental.resources)
        address = self.with_facts(flavor, namespace=namespace)
        scheduler = HuggingFaceBackend(address).scheduler
        terms = scheduler.describe_terms(rental.resources, namespace)
        ask_consent(rental, terms + describe_wait(flavor, offered, rental.resources))
        return address

    def release(self, host: Host, job_id: str, folder: str | None) -> None:
        """The container ends by itself, once its files are in the bucket."""
        if folder and host.sizes([f"{folder}/{rundir.task_folder(0)}/{rundir.OUTCOME}"]) == [None]:
            self.queue(host).rescue_log(job_id, folder)

    def recover(self, host: Host, receipt: str, marker: str) -> str | None:
        return self.find_marked(host, marker)
