"""All that this process has seen of one run. It says what to read next, and does no I/O."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace

from bundle_runner.formats import journal, records, rundir
from bundle_runner.formats.journal import JournalEntry
from bundle_runner.formats.rundir import Failure, Outcome, Started
from bundler.backends.scheduler import Report, element_of
from bundler.jobs.job_records import Record
from bundler.jobs.status import Status, Traces, judge, summarize
from bundler.transport.base import Span

_MARKS = (rundir.OUTCOME, rundir.STARTED, rundir.INTERRUPTION, rundir.WAITING, rundir.BREAKPOINT)


class Tracker:
    """What has been read from one job's run directory, and heard from its scheduler."""

    def __init__(self, record: Record) -> None:
        self.news = 0  # Grows with every change.
        self.awaited: list[Tracker] = []  # The jobs that must end before it starts.
        self.cards: set[tuple[str, rundir.Card]] = set()  # Its GPUs, each with its partition.
        self.restart(record)

    def restart(self, record: Record) -> None:
        self.record = record
        self.traces: dict[int, Traces] = {}
        self.reports: dict[int, Report] = {}
        self.verdicts: dict[int, Status] = {}  # Of the tasks that have ended.
        self.entries: dict[int, JournalEntry] = {}  # Of ended calls, in the order of ending.
        self.running: set[int] = set()
        self.owners: dict[int, dict[int, int]] = {}  # The `Journal.owners` of each task.
        self.logged: list[journal.LogRecord] = []
        self.begun: set[int] = {0} if record.tasks == 1 else set()
        self.was_cancelled = False
        self.has_more = False  # A journal was longer than one read.
        self.is_wound_up = False
        self.since = time.monotonic()
        self.why_never_starts: str | None = None
        self.stuck: dict[int, int] = {}  # How often in a row a task was said never to start.
        self._offsets: dict[int, int] = {}

    @property
    def has_ended(self) -> bool:
        return len(self.verdicts) == self.record.tasks

    @property
    def status(self) -> Status:
        status = summarize([self.task_status(task) for task in range(self.record.tasks)])
        calls = self.record.work.calls
        if not calls or not calls.count:
            return status
        good = sum(entry.state == "succeeded" for entry in self.entries.values())
        tally = f"{good:,} of {calls.count:,} calls have succeeded"
        return replace(status, detail="; ".join(filter(None, (tally, status.detail))))

    def judge_chances(self) -> None:
        """Sets `why_never_starts`. That must have been done for the awaited jobs."""
        # One report is not enough, since a scheduler may be about to look at the job again.
        own = (
            self.reports[n].detail
            for n, times in self.stuck.items()
            if times > 1 and n in self.reports
        )
        inherited = (
            f"it waits for job {other.record.id}, which will never start"
            for other in self.awaited
            if other.why_never_starts and not (other.was_cancelled or other.has_ended)
        )
        self.why_never_starts = next(own, None) or next(inherited, None)

    def hear(self, task: int, report: Report) -> None:
        self.news += report != self.reports.get(task)
        self.reports[task] = report
        self.stuck[task] = self.stuck.get(task, 0) + 1 if report.never_starts else 0

    def task_status(self, task: int) -> Status:
        return self.verdicts.get(task) or judge(
            self.traces_of(task), self.reports.get(task), self.record.retries
        )

    def call_status(self, call: int) -> Status:
        if entry := self.entries.get(call):
            return Status(entry.state, failure=entry.failure, seconds={"call": entry.seconds})
        status = self.task_status(self.task_of(call))
        if status.state == "running" and call not in self.running:
            return Status("pending", "it waits for the calls before it")
        if status.state == "succeeded":
            return Status(
                "lost", failure=Failure("killed", "its job ended without making this call")
            )
        if (
            status.has_ended
            and call not in self.running
            and self.traces_of(self.task_of(call)).started
        ):
            return replace(status, detail="its job ended before it was begun")
        return status

    def task_of(self, call: int) -> int:
        return self.record.work.calls.task_of(call) if self.record.work.calls else 0

    def traces_of(self, task: int) -> Traces:
        traces = self.traces.get(task) or Traces()
        return replace(traces, was_cancelled=True) if self.was_cancelled else traces

    def places(self) -> dict[int, tuple[str, str]]:
        """For each queued task, its ticket and the key of a report on it alone."""
        places = {}
        for each in self.record.submissions:
            if each.ticket and not each.array.of_ray_workers:
                for element, task in enumerate(each.array.members):
                    places[task] = (each.ticket, element_of(each.ticket, element))
        # Of a job that was queued twice, the submission that has started counts.
        started = self.traces_of(0).started
        if (
            started
            and started.ticket
            and 0 in places
            and not self.record.submissions[0].array.members[1:]
        ):
            _, mark, cluster = places[0][0].partition(";")
            places[0] = (started.ticket + mark + cluster,) * 2
        return places

    def spans(self) -> list[Span]:
        spans = [Span(f"{self.record.folder}/{rundir.CANCELLED}", is_awaited=True)]
        for task in self._to_read():
            paths = (self.record.task_file(name, task) for name in _MARKS)
            spans += [Span(path, limit=1 << 30, is_awaited=True) for path in paths]
            if self.record.work.calls:  # After the outcome, so that it is whole if that is there.
                spans.append(self.journal_span(task))
        return spans

    def journal_span(self, task: int) -> Span:
        """The part of the task's journal that has not been read."""
        path = self.record.task_file(rundir.JOURNAL, task)
        return Span(path, self._offsets.get(task, 0), is_awaited=True)

    def absorb(self, data: Iterator[bytes | None]) -> None:
        """Takes from `data` what `spans` asked for."""
        tasks, self.has_more = self._to_read(), False
        self.was_cancelled = next(data) is not None
        for task in tasks:
            outcome, started, interruption, waiting, stop = (next(data) for _ in _MARKS)
            traces = Traces(
                _parsed(Outcome, outcome),
                _parsed(Started, started),
                _parsed(Outcome, interruption),
                (waiting or b"").decode(errors="replace"),
                has_hidden_outcome=outcome == b"",
                breakpoint=(stop or b"").decode(errors="replace"),
            )
            before = self.traces_of(task)
            self.news += traces != replace(before, was_cancelled=False)
            if (
                traces.started != before.started
                and self.reports.get(task, Report("lost")).state == "pending"
            ):
                del self.reports[task]
            self.traces[task] = traces
            if traces.started:
                self.cards.update((traces.started.partition, c) for c in traces.started.cards)
            if self.record.work.calls and self._absorb_journal(task, next(data) or b""):
                self.has_more = True
            elif traces.is_conclusive:
                self.verdicts[task] = judge(traces, None)

    def _absorb_journal(self, task: int, data: bytes) -> bool:
        """Whether there is more to read."""
        entries, size = journal.parse_entries(data)
        self._offsets[task] = self._offsets.get(task, 0) + size
        self.news += len(entries)
        for entry in entries:
            if entry.folder is not None:
                self.owners.setdefault(task, {})[entry.folder] = entry.call
            if entry.log:
                self.logged.append(entry.log)
            elif entry.settles(self.record.round):
                self.entries[entry.call] = entry
                self.running.discard(entry.call)
            elif entry.state == "running" and entry.round == self.record.round:
                self.running.add(entry.call)
        return bool(size) and len(data) == Span("").limit

    def _to_read(self) -> list[int]:
        # A lost task's outcome may yet turn up.
        return [
            task
            for task in sorted(self.begun)
            if task not in self.verdicts or self.verdicts[task].state == "lost"
        ]


def _parsed(kind: type[records.T], data: bytes | None) -> records.T | None:
    """A damaged file counts as none, so that it cannot spoil a look at other jobs."""
    try:
        return rundir.parse(kind, data) if data else None
    except records.ShapeError:
        return None
