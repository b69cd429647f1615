"""Other launchers' APIs, translated onto ours: change the import, and the script runs as a bundle.

These modules travel in the runner too, since a user's module imports them in the job. So each
imports the laptop's side only when it has something to submit.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from bundle_runner.context import VARIABLE
from bundle_runner.decorated import refuse_nesting

if TYPE_CHECKING:
    from bundler.jobs.handle import JobHandle
    from bundler.jobs.job import Job

__all__: list[str] = []


def _is_in_job() -> bool:
    return VARIABLE in os.environ


def _handle_of(job: Job[Any]) -> JobHandle:
    from bundler.jobs.job import handle_of

    return handle_of(job)


def _stay_at_home() -> None:
    if _is_in_job():
        refuse_nesting()
