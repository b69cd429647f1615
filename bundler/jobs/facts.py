"""What a program wants to know of a job beside its state: its times, attempts, outputs and log."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundler.jobs.handle import JobHandle
from bundler.jobs.status import Status

MOST_OUTPUTS = 1000
LOG_LINES, LOG_CHARACTERS = 40, 8000


def facts_of(job: JobHandle, status: Status) -> dict[str, Any]:
    """A job whose folder has been purged has none of them."""
    record, host = job.record, job.host
    times: dict[str, float | None] = {"submitted": record.submitted, "started": None, "ended": None}
    facts: dict[str, Any] = {"times": times, "attempts": 0, "outputs": [], "output_count": 0}
    if status.state == "pending" and not (record.round or job.tracker.traces_of(0).interruption):
        return facts
    tasks = f"{rundir.TASKS}/{'*' if job.task is None else job.task}"
    attempts = host.matching(record.folder, f"{tasks}/{rundir.ATTEMPTS}/*")
    by_task = [each.path.split("/")[1] for each in attempts]
    facts["attempts"] = max(Counter(by_task).values(), default=0)
    times["started"] = min((each.modified / 1e9 for each in attempts), default=None)
    if status.has_ended:
        outcomes = host.matching(record.folder, f"{tasks}/{rundir.OUTCOME}")
        times["ended"] = max((each.modified / 1e9 for each in outcomes), default=None)
    written = job.written()
    files = [output.file for output in written if not output.file.is_hidden]
    facts["outputs"] = [{"path": file.path, "bytes": file.size} for file in files[:MOST_OUTPUTS]]
    is_whole = len(files) == len(written) and (files or job.lists_outputs())
    facts["output_count"] = len(files) if is_whole else None
    if status.has_ended and status.state != "succeeded":
        with suppress(HostError):
            log = b"".join(job.log(False, LOG_LINES)).decode(errors="replace")
            facts["log_tail"] = log[-LOG_CHARACTERS:]
    return facts
