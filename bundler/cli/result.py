from __future__ import annotations

import click

from bundler.cli import console
from bundler.cli.attending import attend
from bundler.jobs.job import Job
from bundler.jobs.ledger import find_record


@click.command()
@console.job_argument
@console.json_flag
def result(job_id: str | None, as_json: bool) -> int:
    """Wait for a job, and print what it returned or raised. Interrupting this never cancels it.

    \b
    Example:
      bundle result 3fa8 --json
    """
    return attend(Job(find_record(job_id)), as_json, with_log=False)
