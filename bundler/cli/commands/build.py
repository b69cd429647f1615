from __future__ import annotations

import re
import time
from pathlib import Path
from typing import Any

import click

from bundler.cli import console
from bundler.cli.options import call_options, content_options
from bundler.cli.recipes import Recipe, announce, build_from, remember
from bundler.config.clusters import find_cluster
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.report.document import document_of


@click.command()
@click.argument("target")
@call_options
@content_options
@click.option("--cluster", metavar="NAME", help="Pin for this cluster's platform.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Where to write it."
)
@console.json_flag
def build(
    target: str, cluster: str | None, output: Path | None, as_json: bool, **flags: Any
) -> None:
    """Pack a function and all that it needs into one file, and print the file's name.

    TARGET is mod:func, pkg.mod:Class.method or path/to/file.py:func. None of your code is run.

    \b
    Example:
      bundle build train:fit --arg trials=8
    """
    started = time.monotonic()
    platform = (
        find_cluster(cluster, Project.around()).platform_for(Resources()) if cluster else None
    )
    if output is None or output.is_dir():
        stem = re.sub(r"[^\w.]+", "-", target.rpartition("/")[2].replace(".py:", ":"))
        output = (output or Path()) / f"{stem}.bundle.tar.gz"
    recipe = Recipe.of(target, flags)
    bundle, _ = build_from(recipe, output, Content(platform=platform))
    remember(recipe)
    announce(bundle, time.monotonic() - started)
    if as_json:
        console.answer_json({**vars(document_of(bundle._manifest)), "path": str(bundle.path)})
    else:
        console.answer(str(output))
