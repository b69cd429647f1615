from __future__ import annotations

import itertools
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.bundle_names import is_sweep_file, job_named
from bundler.cli.options import ArgumentFlags, TakesCommand, call_options, content_options
from bundler.cli.recipes import Recipe, remember, target_and_words, with_data_offered
from bundler.config.clusters import LOCAL, find_cluster
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.scan.entries.command_line import is_script_name
from bundler.scan.modules.environment import project_environment

if TYPE_CHECKING:
    from bundler.contents.reader import BundleFile
    from bundler.jobs.handle import JobHandle


@click.command(cls=TakesCommand)
@click.argument("what", metavar="[TARGET|SCRIPT|SWEEP|JOB] [-- ARGUMENTS|COMMAND]", required=False)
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
    .py or .ipynb file. None of your code is run. SWEEP is a sweep's file, and JOB a past job,
    whose bundle is fetched.

    \b
    Example:
      bundle build train:fit --arg trials=8
      bundle build train.py -- --config small.yaml
      bundle build base -o base.bundle.tar.gz
    """
    started = time.monotonic()
    what, words = target_and_words(what, words)

    def file_for(stem: str) -> Path:
        name = re.sub(r"[^\w.]+", "-", stem).lstrip("-.") + ".bundle.tar.gz"
        return (output or Path()) / name if output is None or output.is_dir() else output

    if what and is_sweep_file(what):
        bundle = _of_sweep(
            Path(what), words, arguments, content, cluster, file := file_for(Path(what).stem)
        )
    elif what and (job := job_named(what, cluster)):
        if words or arguments != ArgumentFlags() or content != Content():
            raise BundleError(f"the bundle of job {job.id} never changes", "give it only -o FILE")
        bundle = _of_job(job, file := file_for(job.name))
    else:
        recipe = Recipe.typed(what, words, arguments, content)
        bundle = _of_recipe(recipe, cluster, file := file_for(_stem(recipe)))
    console.announce(bundle.manifest, bundle.path.stat().st_size, time.monotonic() - started)
    if as_json:
        from bundler.report.document import document_of

        console.answer_json({**vars(document_of(bundle.manifest)), "path": str(bundle.path)})
    else:
        console.answer(str(file))


def _of_recipe(recipe: Recipe, cluster: str | None, file: Path) -> BundleFile:
    platform = (
        find_cluster(cluster, Project.around()).platform_for(Resources()) if cluster else None
    )
    environment = project_environment(recipe.project, "bundler.contents.building")
    site = Content(platform=recipe.project.content.platform or platform)

    def build_from(recipe: Recipe) -> BundleFile:
        from bundler.contents.building import build_bundle

        code = recipe.code(environment)
        return build_bundle(replace(code, content=code.content.over(site)), file)

    recipe, bundle = with_data_offered(recipe, build_from)
    remember(recipe)
    return bundle


def _of_job(job: JobHandle, file: Path) -> BundleFile:
    from bundler.jobs.past_runs import lacking_in_bundle, write_bundle_of

    bundle = write_bundle_of(job, file)
    for note in lacking_in_bundle(job, bundle.manifest, str(file)):
        console.labelled("note", note)
    return bundle


def _of_sweep(
    sweep: Path,
    overrides: tuple[str, ...],
    arguments: ArgumentFlags,
    content: Content,
    cluster: str | None,
    file: Path,
) -> BundleFile:
    from bundler.contents.building import write_file
    from bundler.sweeps.plan import Additions, SweepPlan

    if arguments != ArgumentFlags():
        raise BundleError("a sweep takes no --arg or --args", "give KEY=VALUE after --")
    given = Additions(content=content)
    plan = SweepPlan(sweep, overrides, cluster or LOCAL, additions=given, purpose="check")
    return write_file(plan.bundles()[0], Project.around(), file)


def _stem(recipe: Recipe) -> str:
    """The function's name, else the script's, the module's or the program's."""
    words = " ".join(recipe.command).split()
    scripts = (Path(word).stem for word in words if is_script_name(word))
    modules = (word for flag, word in itertools.pairwise(words) if flag == "-m")
    name = recipe.target or next(itertools.chain(scripts, modules, words), "")
    return name.rpartition("/")[2].replace(".py:", ":")
