from __future__ import annotations

import click

from bundler.cli import console
from bundler.cli.attach import job_from
from bundler.cli.job_views import describe_failed_calls, describe_phases, describe_usage, report_job
from bundler.jobs.tracking.endings import job_error
from bundler.sweeps.handle import find_sweep


@click.command()
@console.job_argument
@console.json_flag
def status(job_id: str | None, cluster: str | None, as_json: bool) -> None:
    """Show a job's state. JOB is any unique start of an id; or a sweep's file; with none, the last.

    \b
    Example:
      bundle status 3fa8
    """
    if sweep := find_sweep(job_id, cluster):
        from bundler.cli.sweep_views import show_status

        show_status(sweep, as_json)
        return
    job = job_from(job_id, cluster)
    record = job.record
    found = job.look()
    has_failed = found.has_ended and found.state != "succeeded"
    rows = {
        "job": f"{job.id} ({record.entry} on {record.address.name})",
        "state": found.state,
        "detail": job_error(job.id, found).message.partition("\n")[0]
        if has_failed
        else found.detail,
        "granted": found.granted,
        "took": describe_phases(found),
        "used": describe_usage(found),
        "folder": record.folder,
    }
    table = console.table([row for row in rows.items() if row[1]])
    report_job(job, found, as_json, "\n".join([table, *describe_failed_calls(job)]))
