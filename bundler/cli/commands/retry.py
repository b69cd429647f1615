from __future__ import annotations

from typing import cast

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import StepPrinter, stay_with
from bundler.cli.job_views import job_document
from bundler.cli.named_runs import Run, job_from, runs_from
from bundler.cli.options import GroupedHelp, detach_flag, resource_options
from bundler.cli.result_views import ResultFormat, show_results
from bundler.config.resources import Resources
from bundler.jobs.finding import one_job, sweep_of
from bundler.jobs.handle import JobHandle
from bundler.jobs.status import Status
from bundler.launch import retrying
from bundler.sweeps.handle import SweepHandle


@click.command(cls=GroupedHelp)
@console.jobs_argument
@resource_options
@detach_flag
@console.json_flag
def retry(
    job_ids: tuple[str, ...], cluster: str | None, resources: Resources, detach: bool, as_json: bool
) -> int:
    """Queue ended jobs again, each with its bundle, id, working folder and checkpoints.

    Resources that are given replace those that it had. Of many calls or a sweep, only those that
    have not succeeded are made again. A sweep's points get a new id.
    For today's code, use `bundle ship --resume JOB`.

    \b
    Example:
      bundle retry 3fa8 --time 12h --mem 64G
    """
    runs = runs_from(job_ids, cluster) if job_ids else [job_from(None, cluster)]
    printer = StepPrinter()

    def send(run: Run) -> Run:
        if isinstance(run, JobHandle) and (point := sweep_of(run)):
            return one_job(SweepHandle(point).retry(resources, printer).found)
        if isinstance(run, SweepHandle):
            return run.retry(resources, printer)
        is_attached = not (detach or job_ids[1:])
        again = JobHandle(retrying.retry(run.record, run.call, resources, printer, is_attached))
        again.follow(is_fresh=True)
        return again

    if not job_ids[1:] and isinstance(runs[0], JobHandle):
        return stay_with(lambda: cast(JobHandle, send(runs[0])), printer, detach, as_json)
    queued, status = [], 0
    for run in runs:
        try:
            queued.append(send(run))
        except BundleError as error:  # One that has succeeded must not hold up the others.
            if not job_ids[1:]:
                raise
            console.error(error)
            status = error.exit_code
    if queued and not detach:
        return show_results(queued, ResultFormat(as_json)) or status
    if as_json:
        documents = [
            job_document(run, Status("pending"))
            if isinstance(run, JobHandle)
            else {"sweep": run.id}
            for run in queued
        ]
        console.answer_json({"jobs": documents} if job_ids[1:] else documents[0])
    elif queued:
        console.answer("\n".join(run.id for run in queued))
    return status
