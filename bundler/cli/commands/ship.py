from __future__ import annotations

from typing import Any

import click

from bundler.cli.launching import launch
from bundler.cli.options import cluster_option, launch_options


@click.command()
@cluster_option
@launch_options
def ship(what: str | None, cluster: str | None, **flags: Any) -> int:
    """Run a function or a bundle on a cluster, show its output, and print what it returns.

    With no TARGET or FILE, the project's last build is repeated on the code as it is now.

    \b
    Example:
      bundle ship train:fit --arg trials=8 --cluster curnagl --nodes 2 --gpus 1 --time 2h
    """
    return launch(what, cluster, flags)
