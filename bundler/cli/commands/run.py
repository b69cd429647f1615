from __future__ import annotations

from typing import Any

import click

from bundler.cli.launching import launch
from bundler.cli.options import TakesCommand, launch_options
from bundler.config.clusters import LOCAL


@click.command(cls=TakesCommand)
@launch_options
def run(what: str | None, **flags: Any) -> int:
    """Run a function, a command or a bundle on this machine, in a clean venv, as a cluster would.

    \b
    Example:
      bundle run train:fit --arg trials=2
      bundle run train.py -- --epochs 1
    """
    return launch(what, LOCAL, flags)
