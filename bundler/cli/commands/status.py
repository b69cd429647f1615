from __future__ import annotations

import shlex

import click

from bundler.cli import console
from bundler.cli.job_lists import describe_commit, job_from
from bundler.cli.job_views import (
    describe_failed_calls,
    describe_phases,
    describe_usage,
    report_job,
    seconds_left,
)
from bundler.config.resources import as_flags
from bundler.config.units import show_duration
from bundler.jobs.status import job_error
from bundler.project.variables import describe_variables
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
    flags, left = as_flags(record.resources), seconds_left(job, found)
    rows = {
        "job": f"{job.id} ({job.entry} on {record.address.name})",
        "state": found.state,
        "detail": job_error(job.id, found).message.partition("\n")[0]
        if has_failed
        else found.detail,
        "name": record.resources.name or "",
        "arguments": ", ".join(f"{name}={text}" for name, text in record.arguments.items()),
        "asked for": shlex.join(
            w for name, words in flags.items() if name not in ("name", "env") for w in words
        ),
        "variables": describe_variables(record.resources.env),
        "bundle": record.bundle,
        "commit": describe_commit(record),
        "granted": found.granted,
        "time left": "" if left is None else show_duration(left),
        "took": describe_phases(found),
        "used": describe_usage(found),
        "folder": record.folder,
    }
    table = console.table([row for row in rows.items() if row[1]])
    report_job(job, found, as_json, "\n".join([table, *describe_failed_calls(job)]))
