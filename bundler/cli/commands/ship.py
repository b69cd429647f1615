from __future__ import annotations

import click

from bundler.cli.launching import CommandLineTarget, launch_typed
from bundler.cli.options import (
    ArgumentFlags,
    LaunchFlags,
    TakesCommand,
    call_options,
    cluster_option,
    content_options,
    launch_options,
    resource_options,
    resume_option,
    target_argument,
)
from bundler.config.project import Content
from bundler.config.resources import Resources


@click.command(cls=TakesCommand)
@cluster_option
@target_argument
@call_options
@content_options
@resource_options
@launch_options
@resume_option
def ship(
    what: str | None,
    words: tuple[str, ...],
    cluster: str | None,
    arguments: ArgumentFlags,
    content: Content,
    resources: Resources,
    how: LaunchFlags,
) -> int:
    """Run a function, a command or a bundle on a cluster, and show its output and result.

    With nothing named, the project's last build is repeated on the code as it is now.

    \b
    Example:
      bundle ship train:fit --arg trials=8 --cluster curnagl --nodes 2 --gpus 1 --time 2h
      bundle ship train.py --cluster curnagl --gpus 1 -- --config big.yaml
      bundle ship jobs/train.sbatch --cluster curnagl
      bundle ship --resume base --time 8h -- --epochs 200
      bundle ship --cluster curnagl --gpus 2 -- torchrun --nproc-per-node 2 train.py
    """
    return launch_typed(CommandLineTarget(what, content, words, arguments), cluster, resources, how)
