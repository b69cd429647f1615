"""Reads what a running job's nodes report of the files that they have open for writing."""

from __future__ import annotations

import time
from collections.abc import Iterable
from functools import partial

from bundle_runner.formats import rundir
from bundler.transport.base import Span, Store
from bundler.transport.connect import with_reconnect

REPORT_SECONDS = 1.5  # A node looks once a second.
_ABANDONED_NANOSECONDS = 300 * 10**9  # A node renews a report that names any file each minute.


class OpenOutputs:
    """The files that running tasks are writing. The constructor asks which tasks are running."""

    def __init__(self, store: Store, homes: Iterable[str]) -> None:
        self._store = store
        self.running = [home for home in homes if self._reports(home, None)]

    def reported_in(self, home: str | None) -> dict[str, bool]:
        """The paths that were lately open there, and whether each still is."""
        if home is None or home not in self.running:
            return {}
        spans = self._reports(home, time.time_ns() - _ABANDONED_NANOSECONDS)
        found: dict[str, bool] = {}
        for data in filter(None, with_reconnect(partial(self._store.read, spans))):
            for path, is_open in rundir.parse(rundir.Writing, data).files.items():
                found[f"{home}/{path}"] = is_open or found.get(f"{home}/{path}", False)
        return found

    def _reports(self, home: str, since: int | None) -> list[Span]:
        listed = with_reconnect(partial(self._store.matching, home, f"{rundir.WRITING}*[0-9]"))
        return [Span(f"{home}/{file.path}") for file in listed if file.modified > (since or 0)]
