"""What the back ends share that pay for a machine, job by job."""

from __future__ import annotations

import os
from dataclasses import asdict, replace
from typing import Any, TypeVar

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundler.backends.base import FACTS, Backend, Rental
from bundler.backends.scheduler import Task
from bundler.config.clusters import Address

T = TypeVar("T")

AGREEMENT_VARIABLE = "BUNDLE_YES"


class RentingBackend(Backend):
    """Keeps what was rented for a job in that job's address."""

    def read_facts(self, kind: type[T]) -> T | None:
        """Returns None for a profile's address, as against a job's."""
        facts = self.address.settings.get(FACTS)
        return None if facts is None else records.from_plain(kind, facts)

    def with_facts(self, facts: Any, **settings: object) -> Address:
        return self.address.with_settings({**settings, FACTS: asdict(facts)})


def ask_consent(rental: Rental, terms: str) -> None:
    """The terms are shown also to a user who has agreed beforehand."""
    if os.environ.get(AGREEMENT_VARIABLE) == "1":
        rental.say(terms)
    if not rental.confirm(f"{terms} Go ahead?"):
        raise BundleError("nothing was rented", "ship it again and answer yes")


def in_turns(task: Task, has_gpus: bool, cpus: int | None = None) -> Task:
    """A machine that was chosen to fit one task has no room for a second."""
    asked = task.resources
    fills_it = has_gpus or asked.cpus or asked.mem or task.on_every_node
    return replace(task, throttle=task.throttle or (1 if fills_it else cpus))
