from __future__ import annotations

import click

from bundler.cli import console
from bundler.cli.attending import report_job
from bundler.jobs.endings import job_error
from bundler.jobs.job import Job
from bundler.jobs.ledger import find_record
from bundler.jobs.status import observe


@click.command()
@console.job_argument
@console.json_flag
def status(job_id: str | None, as_json: bool) -> None:
    """Show a job's state. JOB is any unique start of an id; with none, the last job.

    \b
    Example:
      bundle status 3fa8
    """
    record = find_record(job_id)
    job: Job[object] = Job(record)
    [found] = observe(job._host, [record])
    has_failed = found.has_ended and found.state != "succeeded"
    rows = {
        "job": f"{record.id} ({record.entry} on {record.address.name})",
        "state": found.state,
        "detail": job_error(job.id, found).message.partition("\n")[0]
        if has_failed
        else found.detail,
        "granted": found.granted,
        "folder": record.folder,
    }
    report_job(job, found, as_json, console.table([row for row in rows.items() if row[1]]))
