from __future__ import annotations

import click

from bundler.cli.launching import CommandLineTarget, launch_typed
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

    \b
    Example:
      bundle exec --cluster curnagl --gpus 1 -- python train.py --epochs 3
    """
    return launch_typed(
        CommandLineTarget(what, content, instead=Work(command=command)), cluster, resources, how
    )
