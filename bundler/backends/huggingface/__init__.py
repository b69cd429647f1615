"""Hugging Face Jobs: a container for each job, and a bucket for its files."""

from __future__ import annotations

import re

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.frozen import frozen
from bundler.backends.base import Credentials, Rental
from bundler.backends.huggingface.hub import Hub
from bundler.backends.huggingface.jobs import HubHost, HubQueue, flavors
from bundler.backends.huggingface.scheduler import Flavor, HuggingFace, choose_flavor, describe_wait
from bundler.backends.rented import RentingBackend, ask_consent
from bundler.config.clusters import Address
from bundler.config.units import parse_time
from bundler.transport.base import Host

_NAME = r"\w[\w.-]*"


@frozen
class HuggingFaceSettings:
    flavor: str | None = None  # Otherwise the cheapest that has the job's resources.
    namespace: str | None = None  # Who pays: the token's user, or one of their organizations.
    bucket: str = "bundle-jobs"  # In that namespace.
    timeout: str = "24h"  # For a job with no `--time`. The service's own default is 30 minutes.
    startup_timeout: str | None = None

    def __post_init__(self) -> None:
        for name in ("flavor", "namespace", "bucket"):
            if (text := getattr(self, name)) is not None and not re.fullmatch(_NAME, text):
                hint = "use only letters, digits and . _ -; a bucket's owner goes in `namespace`"
                raise BundleError(f"{name} {text!r} is not a name", hint)
        parse_time(self.timeout, "timeout")
        if not 5 <= (self.startup_seconds or 5) <= 86400:
            raise BundleError("startup_timeout is out of range", "give from 5s to 1d")

    @property
    def startup_seconds(self) -> int | None:
        text = self.startup_timeout
        return None if text is None else parse_time(text, "startup_timeout")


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
