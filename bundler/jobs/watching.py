"""Follows runs, through any loss of the connection, looking less often while nothing happens."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

from bundle_runner.errors import JobError
from bundle_runner.formats import rundir
from bundler.jobs.poller import Poller
from bundler.jobs.tracker import Tracker
from bundler.transfer.fetch import read_on
from bundler.transport.agent import Agent
from bundler.transport.base import Span, Store, until
from bundler.transport.connect import with_reconnect

_LONGEST_PAUSE = 2.0
_SHORT_JOB_SECONDS = 3
_LINGER_SECONDS = 0.25

OnLoss = Callable[[str], None] | None


def poll(
    poller: Poller,
    trackers: Sequence[Tracker],
    timeout: float | None = None,
    on_loss: OnLoss = None,
    tail: LogTail | None = None,
) -> Iterator[None]:
    """Yields after each look, for ever, or until it raises `TimeoutError`."""
    deadline = None if timeout is None else time.monotonic() + timeout
    news, news_at = -1, time.monotonic()
    while True:
        with_reconnect(lambda: poller.look(trackers), on_loss, deadline)
        yield
        raise_if_never_starts(trackers)
        now = time.monotonic()
        if news != (news := sum(tracker.news for tracker in trackers)):
            news_at = now
        if deadline is not None and now >= deadline:
            record, state = trackers[0].record, trackers[0].status.state
            raise TimeoutError(f"job {record.id} is still {state}")
        # The more tasks there are to read, the more a look costs the shared file system.
        least = 0.01 + 0.005 * sum(len(t.begun) - len(t.verdicts) for t in trackers)
        with until(deadline):
            least = max(least, poller.least_pause(now - min(t.since for t in trackers)))
        pause = max(min((now - news_at) / 20, _LONGEST_PAUSE), least)
        if tail and deadline is None:
            with_reconnect(partial(tail.wait, pause), on_loss)
        else:
            time.sleep(pause if deadline is None else min(pause, deadline - now))


def raise_if_never_starts(trackers: Iterable[Tracker]) -> None:
    for tracker in trackers:
        if error := never_starts_error(tracker):
            raise error


def never_starts_error(tracker: Tracker) -> JobError | None:
    job, reason = tracker.record.id, tracker.why_never_starts
    if not reason or tracker.was_cancelled or tracker.status.state != "pending":
        return None
    hint = f"it is still queued: `bundle cancel {job}`, then `bundle retry {job}` with other flags"
    return JobError(f"job {job} cannot start: {reason}", hint, "pending")


class Stdout(bytes):
    """A piece of a command's own output, where that is kept apart from the log."""


class LogTail:
    """The output of a run, or of one of its tasks, from where the last reading stopped."""

    def __init__(self, store: Store, tracker: Tracker, task: int | None = None) -> None:
        self._store, self._tracker, self._task = store, tracker, task
        self._offsets: dict[str, int] = {}
        self._drained: set[int] = set()

    def reopen(self) -> None:
        """For a job that has been queued again."""
        self._drained.clear()

    def skip_to_last(self, lines: int) -> None:
        """Of each file: the log, and a command's output where that is kept apart."""
        self._offsets = {s.path: start_of_last(self._store, s.path, lines) for s in self._spans()}

    def wait(self, pause: float) -> None:
        """Pauses before the next look, which then shares a round trip with the log.

        In a job's first seconds the pause is on the host, and ends as soon as the job does.
        """
        store, tracker = self._store, self._tracker
        is_new = time.monotonic() < tracker.since + _SHORT_JOB_SECONDS
        is_going = tracker.record.tasks == 1 and not tracker.traces_of(0).outcome
        if not (isinstance(store, Agent) and is_new and is_going):
            time.sleep(pause)
            return
        outcome = Span(tracker.record.task_file(rundir.OUTCOME), is_awaited=True)
        with store.together():
            store.linger(outcome, 0, _LINGER_SECONDS)
            store.ask_ahead([*tracker.spans(), *self._spans()])

    def _tasks(self) -> list[int]:
        begun = self._tracker.begun
        return sorted(begun - self._drained if self._task is None else begun & {self._task})

    def _spans(self) -> list[Span]:
        record = self._tracker.record
        paths = [f"{record.folder}/{rundir.LOG}"] if self._task is None else []
        paths += [*map(record.log_of, self._tasks()), *record.stdout_paths]
        return [Span(p, self._offsets.get(p, 0), is_awaited=True) for p in dict.fromkeys(paths)]

    def read(self, on_loss: OnLoss = None) -> Iterator[bytes]:
        tracker, record, spans = self._tracker, self._tracker.record, self._spans()
        ended = [task for task in self._tasks() if task in tracker.verdicts]
        closed = {f"{record.folder}/{rundir.LOG}", *map(record.log_of, ended)}
        pieces = with_reconnect(lambda: self._store.read(spans), on_loss)
        for span, piece in zip(spans, pieces, strict=True):
            is_open = self._task is None and record.tasks > 1 and span.path not in closed
            if piece and is_open and len(piece) < span.limit:
                # The rest of its last line waits, or another task's output would split it.
                piece = piece[: max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1]
            for data in read_on(self._store, span, piece):
                self._offsets[span.path] = self._offsets.get(span.path, 0) + len(data)
                tracker.news += 1
                yield Stdout(data) if span.path in record.stdout_paths else data
        self._drained.update(ended)


def start_of_last(store: Store, path: str, lines: int) -> int:
    """Where a file's last lines begin. A progress bar's updates count as lines."""
    listed = with_reconnect(lambda: store.read([Span(path, limit=1, is_awaited=True)]))
    size = (listed[0] and with_reconnect(lambda: store.sizes([path]))[0]) or 0
    start, end = size, b""
    while start and len(end.splitlines()) <= lines:
        length = min(start, max(len(end), 1 << 14), Span("").limit)
        start -= length
        end = (with_reconnect(partial(store.read, [Span(path, start, length)]))[0] or b"") + end
    return size - sum(map(len, end.splitlines(True)[-lines:])) if lines else size


def ended_calls(poller: Poller, tracker: Tracker, timeout: float | None) -> Iterator[int]:
    """The number of each of a map's calls, as it ends in whatever way."""
    calls = tracker.record.work.calls
    assert calls
    reported: set[int] = set()
    ended_tasks: set[int] = set()
    entries_seen, deadline = 0, None if timeout is None else time.monotonic() + timeout
    for _ in poll(poller, [tracker], timeout):
        with until(deadline), poller.lock:
            fresh = list(islice(tracker.entries, entries_seen, None))
            entries_seen += len(fresh)
            for task in tracker.verdicts.keys() - ended_tasks:
                ended_tasks.add(task)
                fresh += calls.of_task(task)
        for call in fresh:
            if call not in reported:
                reported.add(call)
                yield call
        if len(reported) == calls.count:
            return
