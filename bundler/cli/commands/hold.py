from __future__ import annotations

import click

from bundler.cli import console
from bundler.cli.attach import await_endpoint
from bundler.cli.job_views import report_job, seconds_left
from bundler.cli.launching import CommandLineTarget, launch_typed
from bundler.cli.options import (
    GroupedHelp,
    LaunchFlags,
    cluster_option,
    detach_flag,
    resource_options,
)
from bundler.config.project import Content
from bundler.config.resources import USUAL_IDLE_TIME, Resources
from bundler.config.units import parse_time, show_duration
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Work


@click.command(cls=GroupedHelp)
@cluster_option
@click.option(
    "--idle",
    default=USUAL_IDLE_TIME,
    metavar="TIME",
    help=f"Give it back after this long with no work. [default: {USUAL_IDLE_TIME}]",
)
@resource_options
@detach_flag
@console.json_flag
def hold(cluster: str | None, idle: str, resources: Resources, detach: bool, as_json: bool) -> int:
    """Take an allocation, and print its id once it is granted.

    A job that is shipped with --on ID then starts in it at once. It ends with `bundle cancel`, at
    its time limit, or when it is idle.

    \b
    Example:
      bundle hold --cluster curnagl --gpus 1 --time 2h
      bundle ship train.py --on 3fa8
    """

    def report(job: JobHandle) -> int:
        await_endpoint(job, None)
        left = seconds_left(job, status := job.known())
        lasts = "" if left is None else f"for {show_duration(left)}, "
        console.step("held", f"{lasts}until it is idle for {idle}; ship with --on {job.id}")
        report_job(job, status, as_json, text=job.id)
        return 0

    typed = CommandLineTarget(
        None, Content(), instead=Work(hold_seconds=parse_time(idle, "--idle"))
    )
    return launch_typed(
        typed, cluster, resources, LaunchFlags(detach=detach, as_json=as_json), report
    )
