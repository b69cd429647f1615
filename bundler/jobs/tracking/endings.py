"""Says why a job has no result."""

from __future__ import annotations

from bundle_runner.errors import EXIT_INFRASTRUCTURE, JobError
from bundler.jobs.tracking.status import Status

_ENDINGS = {
    "cancelled": ("was cancelled", None),
    "timeout": (
        "reached its time limit",
        "`bundle retry {} --time TIME` goes on from its checkpoint",
    ),
    "out_of_memory": ("ran out of memory", "ask for more: `bundle retry {} --mem SIZE`"),
    "lost": ("was lost", None),
}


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
