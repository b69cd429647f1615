from __future__ import annotations

import click

from bundler.cli.launching import CommandLineTarget, launch_typed
from bundler.cli.options import (
    ArgumentFlags,
    LaunchFlags,
    TakesCommand,
    call_options,
    content_options,
    launch_options,
    resource_options,
    resume_option,
    target_argument,
)
from bundler.config.clusters import LOCAL
from bundler.config.project import Content
from bundler.config.resources import Resources


@click.command(cls=TakesCommand)
@target_argument
@call_options
@content_options
@resource_options
@launch_options
@resume_option
def run(
    what: str | None,
    words: tuple[str, ...],
    arguments: ArgumentFlags,
    content: Content,
    resources: Resources,
    how: LaunchFlags,
) -> int:
    """Run a function, a command or a bundle on this machine, in a clean venv, as a cluster would.

    \b
    Example:
      bundle run train:fit --arg trials=2
      bundle run train.py -- --epochs 1
    """
    return launch_typed(CommandLineTarget(what, content, words, arguments), LOCAL, resources, how)
