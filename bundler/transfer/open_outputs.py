"""Reads what a running job's nodes report of the files that they have open for writing."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.lazy import regex
from bundler.transport.base import FileInfo, Span, Store, Upload
from bundler.transport.connect import with_reconnect

_LOGS = regex(
    r"(?i)(^|[._-])(logs?|stdout|stderr)($|([._-]?(rank)?\d+)?\.txt$)"
    r"|^(slurm-.*|nohup)\.out$|\.wandb$|tfevents"
)
REPORT_SECONDS = 1.5  # A node looks once a second.
_ABANDONED_NANOSECONDS = 300 * 10**9  # A node renews a report each minute, unless it is empty.


class Reports:
    """What the nodes of one task say now. A task that has ended has no reports."""

    def __init__(self, store: Store, home: str) -> None:
        listed, now = _listed(store, home), time.time_ns()
        # An old report is checked by the host's clock, which may be behind ours.
        if any(_is_abandoned(file, now) for file in listed):
            now = _time_in(store, home) or now
        spans = [Span(f"{home}/{file.path}") for file in listed if not _is_abandoned(file, now)]
        found = filter(None, with_reconnect(partial(store.read, spans)))
        self._reports, self._home = [rundir.parse(rundir.Writing, data) for data in found], home

    def may_be_open(self, remote: str, or_lately: bool = False) -> bool:
        path = remote.removeprefix(f"{self._home}/")
        return any(
            each.files.get(path) or (or_lately and path in each.files) or not each.sees_all
            for each in self._reports
        )


def is_log(path: str) -> bool:
    """A log is of use as far as it is written. Half a table would look like a result."""
    return bool(_LOGS.search(path.rpartition("/")[2]))


def running_among(store: Store, homes: Iterable[str]) -> set[str]:
    return {home for home in homes if _listed(store, home)}


def _is_abandoned(report: FileInfo, now: int) -> bool:
    return report.modified < now - _ABANDONED_NANOSECONDS


def _time_in(store: Store, home: str) -> int | None:
    with suppress(HostError):  # The disk may be full.
        store.put([Upload.of(f"{home}/{rundir.PROBE}", b"\n")])
        return next((file.modified for file in store.matching(home, rundir.PROBE)), None)
    return None


def _listed(store: Store, home: str) -> list[FileInfo]:
    return list(with_reconnect(partial(store.matching, home, rundir.WRITING_FILES)))
