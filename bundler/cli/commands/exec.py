from __future__ import annotations

import sys
from dataclasses import replace

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import saying_why_it_waits
from bundler.cli.launching import CommandLineTarget, launch_typed
from bundler.cli.named_runs import job_from
from bundler.cli.options import (
    GroupedHelp,
    LaunchFlags,
    cluster_option,
    content_options,
    launch_options,
    resource_options,
)
from bundler.config.project import Content
from bundler.config.resources import Resources
from bundler.jobs.beside import capture_beside, run_beside
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Work


@click.command(cls=GroupedHelp, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--bundle", "what", metavar="TARGET|FILE|JOB", help="Run it among this one's files.")
@cluster_option
@content_options
@resource_options
@launch_options
def exec(
    command: tuple[str, ...],
    what: str | None,
    cluster: str | None,
    content: Content,
    resources: Resources,
    how: LaunchFlags,
) -> int:
    """Run a command as a job. A single word is a line for bash.

    It is bundled as by `bundle ship -- COMMAND`, and with --bundle it runs among a bundle's files.
    With --on and a running job that is no hold, it runs beside that job, in its folder and venv.

    \b
    Example:
      bundle exec --cluster curnagl --gpus 1 -- python train.py --epochs 3
      bundle exec --on base -- nvidia-smi
    """
    if resources.on and not (job := job_from(resources.on, cluster)).record.work.hold_seconds:
        is_alone = (content, replace(how, as_json=False)) == (Content(), LaunchFlags())
        if what or not is_alone or resources != Resources(on=resources.on):
            message = f"a command beside job {job.id} has that job's files and resources"
            raise BundleError(message, "give --on alone")
        return _run_beside(job, command, how.as_json)
    return launch_typed(
        CommandLineTarget(what, content, instead=Work(command=command)), cluster, resources, how
    )


def _run_beside(job: JobHandle, command: tuple[str, ...], as_json: bool) -> int:
    if as_json:
        status, stdout, stderr = capture_beside(job, command, saying_why_it_waits(job))
        console.answer_json({"job": job.id, "status": status, "stdout": stdout, "stderr": stderr})
        return status

    def show(number: int, data: bytes) -> None:
        stream = (sys.stdout if number == 1 else sys.stderr).buffer
        stream.write(data)
        stream.flush()

    return run_beside(job, command, show, saying_why_it_waits(job))
