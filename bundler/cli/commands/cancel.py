from __future__ import annotations

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.named_runs import job_from, runs_from
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.tables import for_json


@click.command()
@console.jobs_argument
@console.json_flag
def cancel(job_ids: tuple[str, ...], cluster: str | None, as_json: bool) -> None:
    """End jobs, sweeps or single points. With no JOB, it offers the last job.

    \b
    Example:
      bundle cancel 3fa8
    """
    runs = runs_from(job_ids, cluster) if job_ids else [last := job_from(None, cluster)]
    if not job_ids and not _is_confirmed(last.record):
        return
    going = [run for run in runs if isinstance(run, JobHandle) and not run.look().has_ended]
    for job in going[1:]:  # So that they all end side by side.
        job.cancel_soon()
    documents: list[dict[str, object]] = []
    for run in runs:
        was_going = run.cancel() or run in going[1:]
        if isinstance(run, SweepHandle):
            documents.append({"sweep": run.id, "points": list(map(for_json, run.look()))})
            text = f"{run.id} {'was cancelled' if was_going else 'had already ended'}"
        else:
            documents.append({"job": run.id, "state": (state := run.look().state)})
            how = "was cancelled" if state == "cancelled" else "is being cancelled"
            text = f"job {run.id} {how if was_going else f'had already ended: {state}'}"
        if not as_json:
            console.answer(text)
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
