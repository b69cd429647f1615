"""What the back ends share that pay for a machine, job by job."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, replace
from typing import Any, TypeVar

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundler.backends.seams import Backend, Rental
from bundler.config.clusters import Address
from bundler.config.project import read_table

T = TypeVar("T")

_FACTS = "what was rented"  # Its key in a job's address, beside the profile's own settings.


class RentingBackend(Backend):
    def read_settings(self, kind: type[T]) -> T:
        table = json.loads(self.address.backend)
        table.pop(_FACTS, None)
        return read_table(kind, table, f"clusters.{self.address.name}.backend")

    def read_facts(self, kind: type[T]) -> T | None:
        """None for a profile's address, as against a job's."""
        facts = json.loads(self.address.backend).get(_FACTS)
        return None if facts is None else records.from_plain(kind, facts)

    def with_facts(self, facts: Any, **settings: object) -> Address:
        table = json.loads(self.address.backend) | settings | {_FACTS: asdict(facts)}
        return replace(self.address, backend=json.dumps(table, sort_keys=True))

    def refuse_a_login(self) -> None:
        address = self.address
        is_named = address.host not in (address.name, "unset") or address.port or address.ssh_config
        if is_named and _FACTS not in json.loads(address.backend):
            raise BundleError(
                f"clusters.{address.name} names a host, and its machines are rented for each job",
                "remove `host`, `port` and `ssh_config`",
            )


def ask_consent(rental: Rental, terms: str) -> None:
    """The terms are shown also to a user who has agreed beforehand."""
    if os.environ.get("BUNDLE_YES") == "1":
        rental.say(terms)
    if not rental.confirm(f"{terms} Go ahead?"):
        raise BundleError("nothing was rented", "ship it again and answer yes")
