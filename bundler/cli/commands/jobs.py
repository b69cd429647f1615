from __future__ import annotations

import time

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.job_views import job_fields
from bundler.config.clusters import Address
from bundler.jobs.finding import adopt_jobs
from bundler.jobs.job_records import Record, all_records
from bundler.jobs.tracking.poller import observe
from bundler.jobs.tracking.status import Status

_RECENT = 20


@click.command()
@click.option(
    "--all", "show_all", is_flag=True, help=f"Also those that ended before the last {_RECENT}."
)
@click.option("--cluster", metavar="NAME", help="Only that one's, whichever machine sent them.")
@console.json_flag
def jobs(cluster: str | None, show_all: bool, as_json: bool) -> None:
    """List the jobs that were submitted from this machine, the latest first.

    \b
    Example:
      bundle jobs
    """
    known = adopt_jobs(cluster) if cluster else all_records()
    records = [r for i, r in enumerate(known) if show_all or i < _RECENT or not r.ended]
    statuses = _statuses(records)
    if as_json:
        console.answer_json(
            {"jobs": [job_fields(record, statuses[record.id]) for record in records]}
        )
    elif not records:
        console.say("No job has been submitted yet.")
    else:
        rows: list[tuple[str, ...]] = [("JOB", "STATE", "CLUSTER", "SUBMITTED", "ENTRY")]
        for record in records:
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.submitted))
            rows.append(
                (record.id, statuses[record.id].state, record.address.name, when, record.entry)
            )
        console.answer(console.table(rows))


def _statuses(records: list[Record]) -> dict[str, Status]:
    statuses = {record.id: Status(record.ended or "unknown") for record in records}
    open_jobs: dict[tuple[Address, str], list[Record]] = {}
    for record in records:
        if not record.ended:
            open_jobs.setdefault((record.address, record.scheduler), []).append(record)
    for group in open_jobs.values():
        try:
            found = observe(group)
            statuses |= {record.id: status for record, status in zip(group, found, strict=True)}
        except BundleError as error:  # An unreachable cluster must not hide the others' jobs.
            console.labelled("warning", str(error))
    return statuses
