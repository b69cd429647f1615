"""One of an Executor's jobs, as the laptop sees it: what it was sent, and what it has answered."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

from bundle_runner.formats import journal, rundir
from bundle_runner.formats.journal import JournalEntry, Order
from bundler.api.executor.bundle_cache import CachedBundle
from bundler.api.executor.futures import PendingCall
from bundler.config.resources import Resources
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job
from bundler.jobs.watching import LogTail
from bundler.launch.history import order_of
from bundler.serialize import Pieces
from bundler.transport.base import Upload
from bundler.transport.connect import with_reconnect

OUTPUT = logging.getLogger("bundler.worker")

# Short calls are sent ahead, as many as take about this long, so that they share a round trip.
# If one of them turns out slow, the worker hands the rest back.
_AHEAD_SECONDS = 0.25
_MOST_AHEAD = 2000
_LINGER_SECONDS = 0.06


class Worker:
    def __init__(
        self, job: JobHandle, resources: Resources, slots: int, calls: int | None, has_ray: bool
    ) -> None:
        self.job, self.resources, self.tracker, self.has_ray = job, resources, job.tracker, has_ray
        self._public_job: Job[Any] = Job(job)
        self.pending: dict[int, PendingCall] = {}
        self.bundle = ""
        self.is_closed = False
        self.answered = self.epoch = 0
        self.calls_left = calls or math.inf
        self._slots, self._is_cancelled = slots, False
        self._covers: frozenset[object] = frozenset()
        self._numbers = itertools.count()
        self._known_functions: set[str] = set()
        self._inbox = f"{job.record.folder}/{rundir.INBOXES}/0"
        self._outgoing: list[bytes] = []
        self._sent = 0
        # Of the last function that it answered for: its marks, its calls, their recent seconds.
        self._pace: tuple[object, int, float] = (None, 0, math.inf)
        self._marked: set[int] = set()
        self._tail, self._half_line = LogTail(job.host, self.tracker), b""

    @property
    def has_started(self) -> bool:
        return self.tracker.traces_of(0).started is not None

    @property
    def is_idle(self) -> bool:
        return not self.is_closed and not self.pending

    def can_make(self, item: PendingCall) -> bool:
        return item.need.marks <= self._covers

    def has_room_for(self, item: PendingCall, fair_share: int) -> bool:
        if self.is_closed or not self.has_started or not self.can_make(item):
            return False
        if item.epoch < self.epoch:
            return False
        marks, calls, seconds = self._pace
        ahead = min(_AHEAD_SECONDS / seconds, _MOST_AHEAD, 2 * calls, fair_share)
        return len(self.pending) + 1 <= max(self._slots, ahead * (marks == item.need.marks))

    def adopt(self, cached: CachedBundle, initializer: tuple[Pieces, Pieces] | None) -> None:
        if initializer and cached.bundle.id != self.bundle:
            order = Order(journal.INITIALIZER, bundle=cached.bundle.id)
            self._outgoing.append(order_of(order, *initializer))
        self.bundle, self._covers = cached.bundle.id, cached.covers

    def give(self, item: PendingCall) -> None:
        if item.epoch != self.epoch:  # Loading a function again gives it its own globals back.
            self.epoch, self._known_functions = item.epoch, set()
        call, name = next(self._numbers), item.function_name
        function = None if name in self._known_functions else item.function
        self._known_functions.update(filter(None, [name]))
        order = Order(
            call, function=name, bundle=self.bundle, is_ahead=len(self.pending) >= self._slots
        )
        self._outgoing.append(order_of(order, function, item.arguments))
        self.pending[call], item.future.job = item, self._public_job
        self.calls_left -= 1
        if not self.calls_left:
            self.close()

    def close(self) -> None:
        """It ends once it has made the calls that it has."""
        if not self.has_started:
            self.cancel()
        elif not self.is_closed:
            self.is_closed = True
            self._outgoing.append(journal.CLOSING)

    def cancel(self) -> None:
        """It ends now."""
        if not self._is_cancelled:
            self.is_closed = self._is_cancelled = True
            self.job.cancel_soon()

    def send(self) -> None:
        """It may be repeated, until `note_sent`."""
        if data := b"".join(self._outgoing):
            self.job.host.append(self._inbox, self._sent, data)

    def await_answer(self) -> None:
        """For a lone short call, the host waits, so that the next look brings its answer back."""
        marks, _, seconds = self._pace
        is_alike = [marks] == [item.need.marks for item in self.pending.values()]
        if self._outgoing and is_alike and seconds < _LINGER_SECONDS / 2:
            # One line says that it has begun, and one how it has ended.
            self.job.host.linger(self.tracker.journal_span(0), 2, _LINGER_SECONDS)

    def note_sent(self) -> None:
        self._sent, self._outgoing = self._sent + sum(map(len, self._outgoing)), []
        aborted = {call for call, item in self.pending.items() if item.aborted.is_set()}
        for call in aborted - self._marked:
            self.job.part(call).cancel_soon()
        self._marked = aborted

    def beat(self) -> None:
        self.job.host.put([Upload.of(f"{self.job.record.folder}/{rundir.HEARTBEAT}", b"")])

    def answers(self) -> Iterator[tuple[PendingCall, JournalEntry]]:
        """An entry stays in the tracker, and its file on the host, only until it is handled."""
        with self.job.poller.lock:
            entries = list(self.tracker.entries.values())
            logged, self.tracker.logged = self.tracker.logged, []
        for record in logged:
            logger = logging.getLogger(record.logger)
            logger.log(record.level, "%s", record.text, extra={"job": self.job.id})
        for entry in entries:
            item = self.pending.pop(entry.call)
            if entry.state != "cancelled":
                self._note_pace(item, entry.seconds)
            yield item, entry
            del self.tracker.entries[entry.call]
        if files := [self.job.record.task_file(entry.file) for entry in entries if entry.file]:
            with_reconnect(lambda: self.job.host.remove(files))

    def tidy(self) -> None:
        with_reconnect(lambda: self.job.host.remove([self._inbox]))

    def forward_output(self, is_last: bool) -> None:
        if OUTPUT.isEnabledFor(logging.INFO):
            *lines, self._half_line = b"".join([self._half_line, *self._tail.read()]).split(b"\n")
            if is_last and self._half_line:
                lines.append(self._half_line)
            for line in lines:
                OUTPUT.info("%s", line.decode(errors="replace"), extra={"job": self.job.id})

    def _note_pace(self, item: PendingCall, seconds: float) -> None:
        self.answered += 1
        marks, calls, before = (
            self._pace if self._pace[0] == item.need.marks else (item.need.marks, 0, 0.0)
        )
        self._pace = (marks, calls + 1, max(seconds, 0.9 * before, 1e-5))
