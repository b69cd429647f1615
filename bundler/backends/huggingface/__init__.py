"""Hugging Face Jobs: a container for each job, and a bucket for its files."""

from __future__ import annotations

from bundle_runner.formats import rundir
from bundler.backends.base import Credentials, Rental
from bundler.backends.huggingface.hub import Hub
from bundler.backends.huggingface.jobs import Jobs
from bundler.backends.huggingface.scheduler import Flavor, HuggingFace, choose_flavor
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

    def connect(self, credentials: Credentials) -> Jobs:
        settings = self.settings
        return Jobs(Hub(settings.namespace, credentials.variables), settings)

    def provision(self, rental: Rental) -> Address:
        """Nothing is paid for yet: the container comes with the submission."""
        jobs = self.connect(rental.credentials)
        namespace = jobs.hub.namespace
        flavor = choose_flavor(jobs.flavors(), self.settings.flavor, rental.resources)
        address = self.with_facts(flavor, namespace=namespace)
        scheduler = HuggingFaceBackend(address).scheduler
        ask_consent(rental, scheduler.describe_terms(rental.resources, namespace))
        return address

    def release(self, host: Host, job_id: str, folder: str | None) -> None:
        """The container ends by itself, once its files are in the bucket."""
        assert isinstance(host, Jobs)
        if folder and host.sizes([f"{folder}/{rundir.task_folder(0)}/{rundir.OUTCOME}"]) == [None]:
            host.rescue_log(job_id, folder)

    def recover(self, host: Host, receipt: str, marker: str) -> str | None:
        return self.find_marked(host, marker)
