"""A job's state. The run directory is the truth; the scheduler only explains what it lacks."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from bundle_runner import rundir
from bundle_runner.rundir import Failure, Outcome
from bundler.jobs import ledger
from bundler.jobs.ledger import Record
from bundler.schedulers import scheduler_named
from bundler.schedulers.seams import Report, Ticket
from bundler.transport.agent import Agent
from bundler.transport.seams import Span

# How long a shared file system may take to show an outcome that a compute node has written.
_SETTLE_SECONDS = 5
_MARKS = (rundir.STARTED, rundir.CANCELLED, rundir.WAITING)
_GONE = Report("lost", "the scheduler no longer knows it")
_SILENT = Report("unknown", "the scheduler does not answer")


@dataclass(frozen=True)
class Status:
    state: rundir.State
    detail: str = ""
    granted: str = ""
    failure: Failure | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return self.state not in rundir.UNFINISHED


@dataclass(frozen=True)
class Traces:
    """What a job has left in its run directory."""

    outcome: Outcome | None
    has_started: bool
    was_cancelled: bool
    waiting: str = ""  # Why, on a host with no scheduler.

    @staticmethod
    def spans(record: Record) -> list[Span]:
        marks = (f"{record.folder}/{name}" for name in _MARKS)
        return [Span(record.call_file(rundir.OUTCOME), limit=1 << 30), *map(Span, marks)]

    @classmethod
    def read(cls, data: Iterator[bytes | None]) -> Traces:
        """Takes from `data` what `spans` asked for."""
        outcome, started, cancelled, waiting = itertools.islice(data, 1 + len(_MARKS))
        parsed = rundir.parse(Outcome, outcome) if outcome else None
        return cls(parsed, started is not None, cancelled is not None, (waiting or b"").decode())

    @property
    def is_conclusive(self) -> bool:
        return self.outcome is not None and self.outcome.state != "lost"


def observe(host: Agent, records: Sequence[Record]) -> list[Status]:
    """For jobs of one cluster, with one question to its scheduler however many they are."""
    traces = _read_traces(host, records)
    open_jobs = [record for record in records if not traces[record.id].is_conclusive]
    reports = _ask_scheduler(host, open_jobs) if open_jobs else {}
    deadline = time.monotonic() + _SETTLE_SECONDS
    # A job may have ended between the two looks.
    unsettled = [r for r in open_jobs if reports[r.id].state not in rundir.UNFINISHED]
    while unsettled:
        traces |= _read_traces(host, unsettled)
        unsettled = [
            r for r in unsettled if reports[r.id].state == "succeeded" and not traces[r.id].outcome
        ]
        if unsettled and time.monotonic() < deadline:
            time.sleep(0.2)
        else:
            break
    statuses = {record.id: judge(traces[record.id], reports.get(record.id)) for record in records}
    # The runner removes a job's secrets, unless it never ran or was killed.
    orphans = [r for r in open_jobs if statuses[r.id].has_ended and not traces[r.id].outcome]
    host.remove([f"{record.folder}/{rundir.SECRETS}" for record in orphans])
    for record in orphans:
        if record.ended and statuses[record.id].state == "lost":
            statuses[record.id] = Status(record.ended, "its folder is no longer on the host")
    return [remember(record, statuses[record.id]) for record in records]


def judge(traces: Traces, report: Report | None) -> Status:
    """`report` is None where the scheduler was not asked."""
    outcome = traces.outcome
    if outcome and traces.is_conclusive:
        return Status(outcome.state, failure=outcome.failure, seconds=outcome.seconds)
    if report is None:
        return Status("running" if traces.has_started else "pending")
    if report.state == "running" and not traces.has_started:
        return Status("pending", traces.waiting, report.granted)
    if report.state in rundir.UNFINISHED:
        return Status(report.state, report.detail, report.granted)
    if traces.was_cancelled:
        return Status("cancelled")
    if report.state in ("cancelled", "timeout", "out_of_memory"):
        return Status(report.state, report.detail)
    if outcome:
        return Status("lost", report.detail, failure=outcome.failure, seconds=outcome.seconds)
    if report.state == "failed" and not traces.has_started:
        failure = Failure("environment", "the job's script failed before the runner started")
        return Status("failed", report.detail, failure=failure)
    return Status("lost", report.detail)


def remember(record: Record, status: Status) -> Status:
    # A lost job's outcome may yet turn up.
    if status.has_ended and status.state not in ("lost", record.ended):
        ledger.save(replace(record, ended=status.state))
    return status


def _read_traces(host: Agent, records: Sequence[Record]) -> dict[str, Traces]:
    data = iter(host.read([span for record in records for span in Traces.spans(record)]))
    return {record.id: Traces.read(data) for record in records}


def _ask_scheduler(host: Agent, records: Sequence[Record]) -> dict[str, Report]:
    scheduler = scheduler_named(records[0].scheduler)
    tickets = [Ticket(record.ticket, record.id) for record in records if record.ticket]
    reports = {record.id: Report("unknown", "its submission was cut off") for record in records}
    if not tickets:
        return reports
    question = scheduler.ask_queue(tickets)
    answers = question.parse(host.run(question.command))
    if answers is None:
        return reports | {ticket.job: _SILENT for ticket in tickets}
    forgotten = [ticket for ticket in tickets if ticket.id not in answers]
    if forgotten and (history := scheduler.ask_history(forgotten)):
        answers |= history.parse(host.run(history.command)) or {}
    return reports | {ticket.job: answers.get(ticket.id, _GONE) for ticket in tickets}
