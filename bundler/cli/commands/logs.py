from __future__ import annotations

import sys

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.job_lists import job_from
from bundler.sweeps.handle import find_sweep


@click.command()
@console.job_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@console.json_flag
def logs(job_id: str | None, cluster: str | None, follow: bool, as_json: bool) -> None:
    """Print a job's output. Interrupting this never cancels the job.

    \b
    Example:
      bundle logs -f
    """
    if job_id and find_sweep(job_id, cluster):
        hint = f"`bundle status {job_id}` names each point's job, for `bundle logs JOB`"
        raise BundleError(f"{job_id} is a sweep, which has a log for each point", hint)
    job = job_from(job_id, cluster)
    if as_json:
        text = b"".join(job.log(follow)).decode(errors="replace")
        console.answer_json({"job": job.id, "state": job.look().state, "logs": text})
        return
    for chunk in job.log(follow):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
