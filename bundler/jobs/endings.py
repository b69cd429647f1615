"""Says why a job has no result."""

from __future__ import annotations

from bundle_runner.errors import JobError
from bundler.jobs.status import Status

_STORIES = {
    "cancelled": ("was cancelled", None),
    "timeout": ("reached its time limit", "ask for more with --time"),
    "out_of_memory": ("ran out of memory", "ask for more with --mem"),
    "lost": ("ended with no outcome", None),
}


class RemoteTraceback(Exception):
    """The cause of an exception that is raised again here, so that Python prints both."""


def job_error(job_id: str, status: Status) -> JobError:
    failure = status.failure
    story, hint = _STORIES.get(status.state, ("failed", None))
    if failure and failure.kind == "exception":
        story = f"raised {failure.type}" + (f": {failure.message}" if failure.message else "")
    elif failure:
        story, hint = f"{story}: {failure.message}", failure.hint
    detail = f" ({status.detail})" if status.detail else ""
    if hint is None and status.state != "cancelled":
        hint = f"`bundle logs {job_id}` shows its output"
    exit_code = failure.exit_code if failure else 3
    return JobError(f"job {job_id} {story}{detail}", hint, status.state, exit_code)
