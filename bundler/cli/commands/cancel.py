from __future__ import annotations

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.job_lists import jobs_from
from bundler.jobs.job_records import Record
from bundler.sweeps.handle import find_sweep


@click.command()
@console.jobs_argument
@console.json_flag
def cancel(job_ids: tuple[str, ...], cluster: str | None, as_json: bool) -> None:
    """End jobs, or a sweep by its file. With no JOB, it offers the last one.

    \b
    Example:
      bundle cancel 3fa8
    """
    if len(job_ids) == 1 and (sweep := find_sweep(job_ids[0], cluster)):
        was_going = sweep.cancel()
        if as_json:
            console.answer_json({"sweep": sweep.id, "points": sweep.look()})
        else:
            console.answer(f"{sweep.id} {'was cancelled' if was_going else 'had already ended'}")
        return
    jobs = jobs_from(job_ids, cluster)
    if not job_ids and not _is_confirmed(jobs[0].record):
        return
    going = [job for job in jobs if not job.look().has_ended]
    for job in going[1:]:  # So that they all end side by side.
        job.cancel_soon()
    documents = []
    for job in jobs:
        was_going, state = job.cancel() or job in going[1:], job.look().state
        documents.append({"job": job.id, "state": state})
        how = "was cancelled" if state == "cancelled" else "is being cancelled"
        if not as_json:
            console.answer(f"job {job.id} {how if was_going else f'had already ended: {state}'}")
    if as_json:
        console.answer_json({"jobs": documents} if job_ids[1:] else documents[0])


def _is_confirmed(record: Record) -> bool:
    if not console.is_interactive():
        raise BundleError(
            "no job is named, and there is no terminal to ask on",
            f"the last one is: bundle cancel {record.id}",
        )
    question = f"Cancel job {record.id} ({record.entry} on {record.address.name})?"
    return click.confirm(question, err=True)
