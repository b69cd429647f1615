"""A task's state. The run directory is the truth; the scheduler only explains what it lacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace

from bundle_runner.errors import EXIT_INFRASTRUCTURE, JobError
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Failure, Outcome, Started, Usage
from bundle_runner.frozen import frozen
from bundler.backends.scheduler import Report

GONE = Report("lost", "the scheduler no longer knows it")
SILENT = Report("unknown", "the scheduler does not answer")
_ENDINGS = {
    "cancelled": ("was cancelled", None),
    "timeout": (
        "reached its time limit",
        "`bundle retry {} --time TIME` goes on from its checkpoint",
    ),
    "out_of_memory": ("ran out of memory", "ask for more: `bundle retry {} --mem SIZE`"),
    "lost": ("was lost", None),
}


@frozen
class Status:
    """The state of a job or a call, with what is known of why."""

    state: rundir.State
    detail: str = ""
    granted: str = ""
    failure: Failure | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    usage: Usage | None = None
    breakpoint: str = ""  # Where it waits at one: the stop's number, and the debugger's socket.

    @property
    def has_ended(self) -> bool:
        return self.state not in rundir.UNFINISHED

    @classmethod
    def of(cls, outcome: Outcome, detail: str = "") -> Status:
        return cls(outcome.state, detail, "", outcome.failure, outcome.seconds, outcome.usage)


@frozen
class Traces:
    """What a task has left in the run directory."""

    outcome: Outcome | None = None
    started: Started | None = None
    interruption: Outcome | None = None
    waiting: str = ""  # Why, on a host with no scheduler.
    was_cancelled: bool = False
    has_hidden_outcome: bool = False  # It is listed, and cannot be read yet.
    breakpoint: str = ""

    @property
    def is_conclusive(self) -> bool:
        return self.outcome is not None and self.outcome.state != "lost"


def judge(traces: Traces, report: Report | None, retries: int = 0) -> Status:
    """`report` is None where the scheduler has not been asked."""
    if traces.outcome and traces.is_conclusive:
        return Status.of(traces.outcome)
    if report is None or report.state in rundir.UNFINISHED:
        return _unfinished(traces, report)
    if traces.was_cancelled:
        return Status("cancelled")
    if report.failure:
        return Status(report.state, report.detail, failure=report.failure)
    last = traces.outcome or traces.interruption
    if report.may_return and retries and not traces.outcome:
        return Status("pending", f"{report.detail}; it may be requeued")
    if report.state in ("cancelled", "timeout", "out_of_memory"):
        ending = Status.of(last) if last else Status(report.state)
        return replace(ending, state=report.state, detail=report.detail, failure=None)
    if last:
        return Status.of(last, report.detail if traces.outcome else "it could not be requeued")
    if report.state == "failed" and not traces.started:
        failure = Failure("environment", "the job's script failed before the runner started")
        return Status("failed", report.detail, failure=failure)
    if not traces.started:
        return Status("lost", report.detail)
    message = f"its process on {traces.started.host} ended without recording an outcome"
    hint = "the node died, or the job was killed outright; `bundle retry` runs it again"
    return Status("lost", report.detail, failure=Failure("killed", message, hint=hint))


def _unfinished(traces: Traces, report: Report | None) -> Status:
    said = report or Report("running")
    if traces.interruption and said.state != "unknown":
        why = "its time limit" if traces.interruption.state == "timeout" else "an interruption"
        return Status("pending", f"it is requeued after {why}")
    if said.state == "running" and not traces.started:
        return Status("pending", traces.waiting, said.granted)
    return Status(said.state, said.detail, said.granted, breakpoint=traces.breakpoint)


def summarize(tasks: Sequence[Status]) -> Status:
    """A run's state: that of its tasks that are furthest from a success."""
    if len(tasks) == 1:
        return tasks[0]
    for state in ("running", "unknown", "pending"):
        for task in (task for task in tasks if task.state == state):
            return Status(task.state, task.detail if state != "running" else "")
    return next((task for task in tasks if task.state != "succeeded"), Status("succeeded"))


class RemoteTraceback(Exception):
    """The cause of an exception that is raised again here, so that Python prints both."""


def job_error(job_id: str, status: Status) -> JobError:
    exit_code = status.failure.exit_code if status.failure else EXIT_INFRASTRUCTURE
    message = f"job {job_id} {describe_ending(status)}"
    return JobError(message, _hint(job_id, status), status.state, exit_code)


def describe_ending(status: Status) -> str:
    """The rest of a sentence whose subject is the job."""
    failure, (ending, _) = status.failure, _ENDINGS.get(status.state, ("failed", None))
    if failure and failure.kind == "exception":
        ending = f"raised {failure.type}" + (f": {failure.message}" if failure.message else "")
    elif failure and failure.kind == "calls":
        ending = "failed"
    elif failure:
        ending = f"{ending}: {failure.message}"
    return f"{ending} ({status.detail})" if status.detail else ending


def _hint(job_id: str, status: Status) -> str | None:
    failure, (_, usual) = status.failure, _ENDINGS.get(status.state, ("failed", None))
    hint = usual and usual.format(job_id)
    if failure and failure.kind == "exception":
        hint = failure.hint
    elif failure and failure.kind == "calls":
        hint = f"`bundle status {job_id}` lists them, and `retry` repeats only those"
    elif failure:
        hint = failure.hint or hint
    if hint is None and status.state != "cancelled":
        return f"`bundle logs {job_id}` shows its output"
    return hint
