"""Says why a job has no result."""

from __future__ import annotations

from bundle_runner.errors import JobError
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
    failure = status.failure
    ending, hint = _ENDINGS.get(status.state, ("failed", None))
    hint = hint and hint.format(job_id)
    if failure and failure.kind == "exception":
        ending = f"raised {failure.type}" + (f": {failure.message}" if failure.message else "")
        hint = failure.hint
    elif failure and failure.kind == "calls":
        ending, hint = (
            "failed",
            f"`bundle status {job_id}` lists them, and `retry` repeats only those",
        )
    elif failure:
        ending, hint = f"{ending}: {failure.message}", failure.hint or hint
    detail = f" ({status.detail})" if status.detail else ""
    if hint is None and status.state != "cancelled":
        hint = f"`bundle logs {job_id}` shows its output"
    exit_code = failure.exit_code if failure else 3
    return JobError(f"job {job_id} {ending}{detail}", hint, status.state, exit_code)
