from __future__ import annotations

from pathlib import Path

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import StepPrinter, job_from, stay_with
from bundler.cli.options import detach_flag, resource_options
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.jobs.handle import JobHandle
from bundler.jobs.submitting import retrying
from bundler.sweeps.handle import find_sweep


@click.command()
@console.job_argument
@resource_options
@detach_flag
@console.json_flag
def retry(
    job_id: str | None, cluster: str | None, resources: Resources, detach: bool, as_json: bool
) -> int:
    """Queue an ended job again: the same bundle, id, working folder and checkpoints.

    Resources that are given replace those that it had. Of many calls, only those that have not
    succeeded are made again.

    \b
    Example:
      bundle retry 3fa8 --time 12h --mem 64G
    """
    if job_id and (sweep := find_sweep(job_id, cluster)):
        file = Project.around().show(Path(sweep.record.file))
        again = f"bundle sweep {file} --cluster {sweep.record.cluster}"
        hint = f"`{again}`, with the same KEY=VALUE words, submits the points that failed"
        raise BundleError(f"{job_id} is a sweep, and retry takes one job", hint)
    job, printer = job_from(job_id, cluster), StepPrinter()
    job.follow()

    def send() -> JobHandle:
        again = JobHandle(retrying.retry(job.record, job.call, resources, printer))
        again.follow(is_fresh=True)
        return again

    return stay_with(send, printer, detach, as_json)
