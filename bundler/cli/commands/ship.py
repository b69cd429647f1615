from __future__ import annotations

from typing import Any

import click

from bundler.cli.launching import launch
from bundler.cli.options import TakesCommand, cluster_option, launch_options


@click.command(cls=TakesCommand)
@cluster_option
@launch_options
def ship(what: str | None, cluster: str | None, **flags: Any) -> int:
    """Run a function, a command or a bundle on a cluster, and show its output and result.

    With nothing named, the project's last build is repeated on the code as it is now.

    \b
    Example:
      bundle ship train:fit --arg trials=8 --cluster curnagl --nodes 2 --gpus 1 --time 2h
      bundle ship train.py --cluster curnagl --gpus 1 -- --config big.yaml
      bundle ship --cluster curnagl --gpus 2 -- torchrun --nproc-per-node 2 train.py
    """
    return launch(what, cluster, flags)
