from __future__ import annotations

from typing import Any

import click

from bundler.cli import console
from bundler.cli.launching import launch_work
from bundler.cli.options import (
    after_options,
    cluster_option,
    content_options,
    detach_flag,
    dry_run_flag,
    resource_options,
)
from bundler.jobs.job_records import Work


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--bundle", "what", metavar="TARGET|FILE", help="Run it among this one's files.")
@cluster_option
@content_options
@resource_options
@after_options
@detach_flag
@dry_run_flag
@console.json_flag
def exec(command: tuple[str, ...], what: str | None, cluster: str | None, **flags: Any) -> int:
    """Run a command as a job. A single word is a line for bash.

    It is bundled as by `bundle ship -- COMMAND`, and with --bundle it runs among a bundle's files.

    \b
    Example:
      bundle exec --cluster curnagl --gpus 1 -- python train.py --epochs 3
    """
    return launch_work(what, cluster, flags, Work(command=command))
