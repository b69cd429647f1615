"""Chooses among this machine's jobs, and describes each."""

from __future__ import annotations

import fnmatch
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import get_args

from bundle_runner.errors import BundleError, suggest, warn
from bundle_runner.formats import rundir
from bundle_runner.frozen import frozen
from bundler.config.clusters import Address
from bundler.config.project import Project
from bundler.config.units import parse_time
from bundler.jobs.job_records import Record
from bundler.jobs.poller import observe
from bundler.jobs.status import Status


@frozen
class JobFilter:
    name: str | None = None  # A glob for a job's name or its entry.
    states: tuple[str, ...] = ()
    here: bool = False  # Only this project's.
    since: str | None = None  # A length of time, or a date.

    def apply(self, records: Sequence[Record]) -> list[tuple[Record, Status]]:
        known = get_args(rundir.State)
        for state in self.states:
            if state not in known:
                hint = suggest(state, known, f"the states are: {', '.join(known)}")
                raise BundleError(f"there is no state {state!r}", hint)
        root, earliest = Project.around().root if self.here else "/", self._earliest()
        chosen = [
            record
            for record in records
            if record.submitted >= earliest
            and Path(record.project).is_relative_to(root)
            and any(
                fnmatch.fnmatchcase(text, self.name or "*")
                for text in (record.resources.name or "", record.entry)
            )
        ]
        statuses = statuses_of(chosen)
        wanted = self.states or known
        return [(each, statuses[each.id]) for each in chosen if statuses[each.id].state in wanted]

    def _earliest(self) -> float:
        if self.since is None:
            return 0
        try:
            return datetime.fromisoformat(self.since).timestamp()
        except ValueError:
            return time.time() - parse_time(self.since, "--since")


def statuses_of(records: Sequence[Record]) -> dict[str, Status]:
    statuses = {record.id: Status(record.ended or "unknown") for record in records}
    open_jobs: dict[tuple[Address, str], list[Record]] = {}
    for record in records:
        if not record.ended:
            open_jobs.setdefault((record.address, record.scheduler), []).append(record)
    for group in open_jobs.values():
        try:
            found = observe(group)
            statuses |= {record.id: status for record, status in zip(group, found, strict=True)}
        except BundleError as error:  # An unreachable cluster must not hide the others' jobs.
            warn(str(error))
    return statuses
