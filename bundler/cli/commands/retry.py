from __future__ import annotations

from pathlib import Path

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import StepPrinter, stay_with
from bundler.cli.job_lists import jobs_from
from bundler.cli.job_views import job_document
from bundler.cli.options import GroupedHelp, detach_flag, resource_options
from bundler.cli.sweep_views import ResultFormat, show_results
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.jobs.handle import JobHandle
from bundler.jobs.status import Status
from bundler.launch import retrying
from bundler.sweeps.handle import find_sweep


@click.command(cls=GroupedHelp)
@console.jobs_argument
@resource_options
@detach_flag
@console.json_flag
def retry(
    job_ids: tuple[str, ...], cluster: str | None, resources: Resources, detach: bool, as_json: bool
) -> int:
    """Queue ended jobs again, each with its bundle, id, working folder and checkpoints.

    Resources that are given replace those that it had. Of many calls, only those that have not
    succeeded are made again.

    \b
    Example:
      bundle retry 3fa8 --time 12h --mem 64G
    """
    if len(job_ids) == 1 and (sweep := find_sweep(job_ids[0], cluster)):
        file = Project.around().show(Path(sweep.record.file))
        again = f"bundle sweep {file} --cluster {sweep.record.cluster}"
        hint = f"`{again}`, with the same KEY=VALUE words, submits the points that failed"
        raise BundleError(f"{job_ids[0]} is a sweep, and retry takes jobs", hint)
    jobs, printer = jobs_from(job_ids, cluster), StepPrinter()

    def send(job: JobHandle) -> JobHandle:
        is_attached = not (detach or job_ids[1:])
        again = JobHandle(retrying.retry(job.record, job.call, resources, printer, is_attached))
        again.follow(is_fresh=True)
        return again

    if not job_ids[1:]:
        return stay_with(lambda: send(jobs[0]), printer, detach, as_json)
    queued, status = [], 0
    for job in jobs:
        try:
            queued.append(send(job))
        except BundleError as error:  # One that has succeeded must not hold up the others.
            console.error(error)
            status = error.exit_code
    if queued and not detach:
        return show_results(queued, ResultFormat(as_json)) or status
    if as_json:
        console.answer_json({"jobs": [job_document(job, Status("pending")) for job in queued]})
    elif queued:
        console.answer("\n".join(job.id for job in queued))
    return status
