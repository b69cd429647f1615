from __future__ import annotations

import itertools
import re
import time
from dataclasses import replace
from pathlib import Path

import click

from bundler.cli import console
from bundler.cli.options import ArgumentFlags, TakesCommand, call_options, content_options
from bundler.cli.recipes import Recipe, remember, target_and_words, with_data_offered
from bundler.config.clusters import find_cluster
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.contents.building import build_bundle
from bundler.contents.reader import BundleFile
from bundler.report.document import document_of
from bundler.scan.entries.command_line import is_script_name
from bundler.scan.modules.environment import project_environment


@click.command(cls=TakesCommand)
@click.argument("what", metavar="[TARGET|SCRIPT] [-- ARGUMENTS|COMMAND]", required=False)
@call_options
@content_options
@click.option("--cluster", metavar="NAME", help="Pin for this cluster's platform.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Where to write it."
)
@console.json_flag
def build(
    what: str | None,
    words: tuple[str, ...],
    cluster: str | None,
    output: Path | None,
    as_json: bool,
    arguments: ArgumentFlags,
    content: Content,
) -> None:
    """Pack a function or a command and all that it needs into one file, and print the file's name.

    TARGET is mod:func, pkg.mod:Class.method or path/to/file.py:func. SCRIPT is a job script, or a
    .py or .ipynb file. None of your code is run.

    \b
    Example:
      bundle build train:fit --arg trials=8
      bundle build train.py -- --config small.yaml
    """
    started = time.monotonic()
    what, words = target_and_words(what, words)
    recipe = Recipe.typed(what, words, arguments, content)
    platform = (
        find_cluster(cluster, Project.around()).platform_for(Resources()) if cluster else None
    )
    if output is None or output.is_dir():
        output = (output or Path()) / f"{_stem(recipe)}.bundle.tar.gz"
    environment = project_environment(recipe.project)
    site = Content(platform=recipe.project.content.platform or platform)

    def build_from(recipe: Recipe) -> BundleFile:
        code = recipe.code(environment)
        return build_bundle(replace(code, content=code.content.over(site)), output)

    recipe, bundle = with_data_offered(recipe, build_from)
    remember(recipe)
    console.announce(bundle.manifest, bundle.path.stat().st_size, time.monotonic() - started)
    if as_json:
        console.answer_json({**vars(document_of(bundle.manifest)), "path": str(bundle.path)})
    else:
        console.answer(str(output))


def _stem(recipe: Recipe) -> str:
    """The function's name, else the script's, the module's or the program's."""
    words = " ".join(recipe.command).split()
    scripts = (Path(word).stem for word in words if is_script_name(word))
    modules = (word for flag, word in itertools.pairwise(words) if flag == "-m")
    name = recipe.target or next(itertools.chain(scripts, modules, words), "")
    return re.sub(r"[^\w.]+", "-", name.rpartition("/")[2].replace(".py:", ":")).lstrip("-.")
