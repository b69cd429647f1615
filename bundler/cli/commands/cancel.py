from __future__ import annotations

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import job_from
from bundler.sweeps.handle import find_sweep


@click.command()
@console.job_argument
@console.json_flag
def cancel(job_id: str | None, cluster: str | None, as_json: bool) -> None:
    """End a job, or a sweep by its file. With no JOB, it offers the last one.

    \b
    Example:
      bundle cancel 3fa8
    """
    if job_id and (sweep := find_sweep(job_id, cluster)):
        was_going = sweep.cancel()
        if as_json:
            console.answer_json({"sweep": sweep.id, "points": sweep.look()})
        else:
            console.answer(f"{sweep.id} {'was cancelled' if was_going else 'had already ended'}")
        return
    job = job_from(job_id, cluster)
    record = job.record
    if job_id is None:
        if not console.is_interactive():
            raise BundleError(
                "no job is named, and there is no terminal to ask on",
                f"the last one is: bundle cancel {record.id}",
            )
        question = f"Cancel job {record.id} ({record.entry} on {record.address.name})?"
        if not click.confirm(question, err=True):
            return
    was_going, state = job.cancel(), job.look().state
    if as_json:
        console.answer_json({"job": job.id, "state": state})
    elif was_going:
        console.answer(f"job {job.id} {'was' if state == 'cancelled' else 'is being'} cancelled")
    else:
        console.answer(f"job {job.id} had already ended: {state}")
