"""`--escalate`: whoever waits for a job queues it again, with twice of what it ran out of.

Slurm lets no user raise a job's time limit, so the node cannot do this by a requeue.
"""

from __future__ import annotations

import fcntl
from dataclasses import replace

from bundler.backends.capacity import in_requested_partitions
from bundler.config.folders import state_folder
from bundler.config.resources import Resources, as_flags
from bundler.config.units import show_time
from bundler.jobs import job_records
from bundler.jobs.job_records import Record
from bundler.jobs.stored_bundle import StoredContents
from bundler.jobs.survey import node_groups
from bundler.jobs.tracking.status import Status
from bundler.launch.progress import Progress
from bundler.launch.request import JobDescription
from bundler.launch.retrying import job_to_repeat, retry
from bundler.transport.base import Host


def escalate(host: Host, record: Record, status: Status) -> tuple[Record, str] | None:
    """The new record, and what was done. None if the ending stands."""
    if status.state not in ("timeout", "out_of_memory") or not record.retries:
        return None
    with open(state_folder("locks") / "escalation", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        latest = job_records.recorded(record.id) or record
        if latest.round > record.round:
            return latest, "another command has queued it again"
        job = job_to_repeat(StoredContents.of(host, record), Resources())
        more = _doubled(job, status)
        if more is None:
            return None
        asked = replace(more, retries=record.retries - 1)
        again = retry(record, None, asked, _Quiet(), job.is_attached)
    what = "time" if status.state == "timeout" else "memory"
    flags = " ".join(word for words in as_flags(more).values() for word in words)
    return again, f"it ran out of {what}, and is queued again with {flags or 'the same'}"


def _doubled(job: JobDescription, status: Status) -> Resources | None:
    """Returns None if the job had the most memory. With the most time, it can still resume."""
    host, had = job.site.host, job.resources
    groups = in_requested_partitions(had, node_groups(host, job.cluster, had))
    if status.state == "out_of_memory":
        used = had.mem_mib or (status.usage and status.usage.mem_mib) or 0
        mib = min(2 * used, max((g.mem_mib for g in groups), default=2 * used))
        return Resources(mem=f"{mib}M") if mib > used else None
    if not had.seconds:
        return Resources()
    queue = job.backend().queue(host).for_job(had)
    wanted = 2 * had.seconds
    longest = max((g.seconds or wanted for g in groups), default=wanted)
    seconds = int(min(wanted, longest, queue.longest_time(had) or wanted))
    return Resources(time=show_time(max(seconds, had.seconds)))


class _Quiet(Progress):
    def warn(self, text: str) -> None:
        """The warnings were given when the job was first shipped."""
