"""What the commands that start a job do: find or build the bundle, and submit it."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError
from bundler.archive.arguments import bind, keys_of, misfit
from bundler.archive.reader import BundleFile, verify
from bundler.cli import console
from bundler.cli.attach import StepPrinter, stay_with
from bundler.cli.options import Flags, call_from, content_from, resources_from
from bundler.cli.recipes import (
    Recipe,
    announce,
    build_from,
    has_recipe,
    last_recipe,
    remember,
    target_and_words,
)
from bundler.config.clusters import LOCAL, default_cluster, find_cluster
from bundler.config.project import Content, Project
from bundler.jobs.finding import find_job
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record, Work
from bundler.jobs.request import Prerequisite, Request, host_of
from bundler.jobs.submitting.planning import WrongPlatform
from bundler.jobs.submitting.submit import dry_run, submit
from bundler.scan.entries.command_line import is_script_name

_UNSET = {
    "arg": (),
    "args": None,
    "after": (),
    "after_any": (),
    "dry_run": False,
    "as_json": False,
    "words": (),
}


def launch_work(
    what: str | None,
    cluster: str | None,
    flags: Flags,
    work: Work,
    then: Callable[[JobHandle], int] | None = None,
) -> int:
    """A command or a shell, for which the bundle is only the environment."""
    return launch(
        what, cluster or default_cluster(Project.around()) or LOCAL, _UNSET | flags, work, then
    )


def launch(
    what: str | None,
    cluster_name: str | None,
    flags: Flags,
    work: Work | None = None,
    then: Callable[[JobHandle], int] | None = None,
) -> int:
    project = Project.around()
    after = [Prerequisite(*find_job(job), True) for job in flags["after"]]
    after += [Prerequisite(*find_job(job), False) for job in flags["after_any"]]
    cluster, resources = find_cluster(cluster_name, project), resources_from(flags)
    request = Request(project, cluster, resources, work or Work(), after=tuple(after))
    what, words = target_and_words(what, flags["words"])
    recipe = _recipe(what, words, project, flags, work)
    if recipe:
        bundle, request = _build(recipe, request, work)
        if not work and not flags["dry_run"]:
            remember(recipe)
    else:
        bundle, request = _open(str(what), words, request, flags)
    if flags["dry_run"]:
        _show_plan(bundle, request, flags["as_json"])
        return 0
    host, printer = host_of(request), StepPrinter()

    def send() -> Record:
        try:
            return submit(bundle, request, printer)
        except WrongPlatform as error:
            if not recipe or recipe.content.platform or project.content.platform:
                raise
            return submit(*_build(recipe, request, work, error.platform), printer.restarted())

    try:
        return stay_with(send, printer, flags, then)
    finally:
        del host  # It was held so that every step above used the one connection.


def _recipe(
    what: str | None, words: tuple[str, ...], project: Project, flags: Flags, work: Work | None
) -> Recipe | None:
    """None for a bundle's file."""
    command = work.command if work else ()
    if what is None and work and (command or not has_recipe(project)):
        return Recipe.of("", flags, command)
    if what is None and not words:
        recipe = last_recipe(project).amended(flags)
        console.step("repeat", f"the last build, from today's code: {recipe}")
        return recipe
    if what and not is_script_name(what):
        if os.path.isfile(what):
            return None
        if ":" not in what:
            raise BundleError(
                f"{what} is neither a bundle's file, a script nor a function",
                "give mod:func, train.py, a file that `bundle build` wrote, or a command after --",
            )
    recipe = Recipe.typed(what, words, flags)
    return replace(recipe, command=recipe.command or command)


def _build(
    recipe: Recipe, request: Request, work: Work | None, platform: str | None = None
) -> tuple[BundleFile, Request]:
    started, resources = time.monotonic(), request.cluster.complete(request.resources)
    extra = Content(platform=platform).over(request.cluster.implied_content(request.resources))
    bundle, environment = build_from(recipe, None, extra, work is None, resources)
    announce(bundle, time.monotonic() - started)
    if work and work.command == recipe.command and not recipe.target:  # It is the bundle's entry.
        request = replace(request, work=Work())
    return bundle, replace(request, pythons=(environment.base_python,))


def _open(
    file: str, words: tuple[str, ...], request: Request, flags: Flags
) -> tuple[BundleFile, Request]:
    for name, value in vars(content_from(flags)).items():
        if value:
            message = f"--{name} cannot change {file}: a built bundle never changes"
            raise BundleError(
                message, "build it again with that flag, or ship the function by name"
            )
    bundle = BundleFile.open(Path(file))
    verify(bundle)
    entry, stored = bundle.manifest.entry, keys_of(bundle.manifest.arguments)
    if entry.command and call_from(flags):
        raise BundleError(f"{file} runs a command, which takes no --arg", "add arguments after --")
    if words:
        if not entry.command[1:]:
            hint = "give a function its arguments with --arg, or use `bundle exec --bundle FILE`"
            raise BundleError(f"{file} runs no program that arguments can be added to", hint)
        request = replace(request, work=Work(command=(*entry.command, *words)))
    overrides = bind(entry, call_from(flags), stored)
    if overrides and not entry.decorated and (problem := misfit(entry, {*stored, *overrides})):
        raise problem
    return bundle, replace(
        request, overrides=overrides, work=replace(request.work, has_overrides=bool(overrides))
    )


def _show_plan(bundle: BundleFile, request: Request, as_json: bool) -> None:
    plan = dry_run(bundle.manifest, request).plan
    if not request.cluster.scheduler:
        console.labelled(
            "note", f"{request.cluster.name} is taken to run Slurm; connecting would tell"
        )
    if as_json:
        console.answer_json({"script": plan.script, "submit": plan.submit.argv})
    else:
        console.step(
            "dry run", f"this script would be submitted with: {shlex.join(plan.submit.argv)}"
        )
        console.answer(plan.script.rstrip("\n"))
