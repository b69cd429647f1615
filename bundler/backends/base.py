"""What a back end is: a scheduler, the way to its files, and for some a machine to rent."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import ClassVar, TypeVar

from bundle_runner.errors import BundleError, HostError
from bundle_runner.frozen import frozen
from bundler.backends.queue import CommandQueue, JobQueue
from bundler.backends.scheduler import Scheduler
from bundler.config.clusters import LOCAL, Address
from bundler.config.project import read_table
from bundler.config.resources import Resources
from bundler.transport.agent import Agent
from bundler.transport.base import Command, Host
from bundler.transport.connect import link_to

T = TypeVar("T")
FACTS = "what was rented"  # Its key in a job's address, beside the profile's own settings.


@frozen
class Credentials:
    """What connecting may need that a job's record must not hold."""

    variables: Mapping[str, str]  # The environment, over `.env`.
    python: str | None = None
    password: str | None = None


@frozen
class Rental:
    """What a back end that makes machines is asked for."""

    job_id: str
    resources: Resources
    credentials: Credentials
    say: Callable[[str], None]
    confirm: Callable[[str], bool]  # Raises where there is nobody to ask.


class Backend:
    """By default, a host that a shell reaches, here or over SSH. Making one does no I/O."""

    scheduler_type: ClassVar[type[Scheduler]]
    detected_by: ClassVar[str | None] = None  # A program that shows a host to have this scheduler.
    accounts_script: ClassVar[str | None] = None  # Prints the user's accounts, one on each line.
    # Prints `rundir.LIST_CARDS`'s lines, or PARTITION|TEXT where the text may name its GPUs.
    gpus_script: ClassVar[str | None] = None

    def __init__(self, address: Address) -> None:
        self.address = address

    @property
    def scheduler(self) -> Scheduler:
        return self.scheduler_type()

    def read_settings(self, kind: type[T]) -> T:
        """The profile's `backend` table."""
        table = {key: value for key, value in self.address.settings.items() if key != FACTS}
        return read_table(kind, table, f"clusters.{self.address.name}.backend")

    def check(self) -> None:
        """Raises if the profile cannot be used, before anything is contacted."""
        if self.address.backend != "{}":
            raise BundleError(
                f"clusters.{self.address.name}.backend is set, and its scheduler takes no settings",
                "remove that table, or set `scheduler`",
            )

    def refuse_ssh_settings(self, *more: str) -> None:
        """For a back end with no host to log in to."""
        address = self.address
        given = {key: getattr(address, key) for key in ("port", "ssh_config", *more)}
        given["host"] = address.names_host
        key = next(filter(given.get, given), None)
        if key and FACTS not in address.settings:
            message = f"clusters.{address.name}.{key} is set, and {address.scheduler} has no login"
            raise BundleError(message, "remove it; its own settings go in the `backend` table")

    def connect(self, credentials: Credentials) -> Host:
        """Nothing is to be contacted until the first request."""
        is_local = self.address.host == LOCAL
        link = link_to(self.address, credentials.variables, credentials.password)
        python = sys.executable if is_local else credentials.python
        return Agent(self.address.name, link, python, is_local)

    def queue(self, host: Host) -> JobQueue:
        """`host` is what `connect` gave."""
        return CommandQueue(self.scheduler, host)

    def provision(self, rental: Rental) -> Address:
        """Makes what a job needs, and gives the address that the job's record then keeps."""
        return self.address

    def release(self, host: Host, job_id: str, folder: str | None) -> None:
        """The job has ended, or with no `folder` was never queued. It may be called again.

        Its run directory must stay readable through `connect` afterwards, as from a copy here.
        """

    def recover(self, host: Host, receipt: str, marker: str) -> str | None:
        """The id of a submission whose submitter died before saving it, if it was made."""
        # If nothing has claimed the receipt yet this does, so that nothing can afterwards.
        reply = host.run(Command(("false",), receipt=receipt))
        with suppress(HostError):
            return self.scheduler.submitted(reply)
        return self.find_marked(host, marker)

    def find_marked(self, host: Host, marker: str) -> str | None:
        return self.queue(host).find(marker)


def tell(text: str) -> None:
    """Neither connecting nor releasing is given a way to report progress."""
    print(text, file=sys.stderr, flush=True)
