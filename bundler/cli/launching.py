"""Reads a command line into a request, launches that, and stays with the job."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import SOURCES
from bundle_runner.frozen import frozen
from bundler.backends.scheduler import Plan
from bundler.cli import console
from bundler.cli.attach import StepPrinter, stay_with
from bundler.cli.bundle_names import is_sweep_file, job_named, open_bundle
from bundler.cli.options import ArgumentFlags, LaunchFlags
from bundler.cli.recipes import (
    Recipe,
    has_recipe,
    last_recipe,
    remember,
    target_and_words,
    with_data_offered,
)
from bundler.config.clusters import LOCAL, default_cluster, find_cluster
from bundler.config.project import Content, Project
from bundler.config.resources import Resources, as_flags, flag_of
from bundler.config.units import printable
from bundler.contents.arguments import bind, keys_of, misfit
from bundler.contents.code import Code
from bundler.contents.listing import Contents
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Work
from bundler.jobs.site import Site
from bundler.launch.request import Request, Resumption, Terminal, cluster_of_hold
from bundler.launch.variables import refuse_secret_settings
from bundler.project.inventory import ignore_spec
from bundler.scan.entries.command_line import is_script_name
from bundler.scan.modules.environment import project_environment

Flags = dict[str, tuple[str, ...]]  # By name, the words of each.


@frozen
class CommandLineTarget:
    """What a command line says of the bundle, and of what is to be done with it."""

    what: str | None
    content: Content
    words: tuple[str, ...] = ()
    arguments: ArgumentFlags = field(default_factory=ArgumentFlags)
    instead: Work | None = None  # It is done in place of the bundle's entry.


def launch_typed(
    typed: CommandLineTarget,
    cluster: str | None,
    resources: Resources,
    how: LaunchFlags,
    then: Callable[[JobHandle], int] | None = None,
) -> int:
    """`then` is done with the queued job, in place of showing its output and result."""
    project = Project.around()
    refuse_secret_settings(resources.env, project)  # `remember` would write a secret to disk.
    if not how.resume:
        what, words = target_and_words(typed.what, typed.words)
        typed = replace(typed, what=what, words=words)
    what, words = typed.what, typed.words
    earlier = job_named(what, cluster) if what else None
    flags = _flags_of(None if cluster == LOCAL else cluster, resources)
    resumed, to_resume = None, None
    if how.resume:
        from bundler.cli.resuming import find_to_resume, resume_points
        from bundler.launch.resuming import project_of

        found = find_to_resume(how.resume, cluster, has_own_entry=bool(what))
        if not isinstance(found, JobHandle):
            return resume_points(found, words, typed.arguments, typed.content, resources, how)
        resumed, to_resume = found, Resumption(found.record, found.call, () if what else words)
        if not what:
            project = project_of(
                found.record.project, found.record.project_name, found.record.subfolder
            )
    known = resumed or earlier
    cluster = (
        cluster or cluster_of_hold(resources) or (known.record.address.name if known else None)
    )
    if typed.instead:
        cluster = cluster or default_cluster(project) or LOCAL
    work, has_streams = typed.instead or Work(), not (then or how.dry_run)
    request = Request(
        Site(project, find_cluster(cluster, project)),
        Code(project, typed.content, is_called=not typed.instead),
        resources,
        work,
        to_resume=to_resume,
        terminal=Terminal(
            is_attached=not (how.detach or work.terminal),
            passes_input=has_streams,
            shows_output=has_streams and not (how.detach or how.as_json),
        ),
    )
    if not how.dry_run:  # The SSH session opens while the scanner is imported.
        request.site.connect_early(request.hold)
    if earlier:
        from bundler.jobs.past_runs import bundle_to_repeat

        record, bundle = bundle_to_repeat(earlier, is_called=not typed.instead)
        request = _with_bundle(replace(request, earlier=record), bundle, typed)
        if not (typed.instead or resumed):
            _mention_dropped(f"job {earlier.id}", _flags_of_job(earlier, request), flags, typed)
        return _start(request, StepPrinter(), how, then)
    if resumed and not what:
        environment = project_environment(project)
        request = request.with_code(call=typed.arguments.call(), environment=environment)
        return _start(request, StepPrinter(), how, then)
    recipe = _recipe(typed, project)
    if recipe is None:
        bundle = open_bundle(Path(str(what)))
        bundle.verify()
        return _start(_with_bundle(request, bundle, typed), StepPrinter(), how, then)
    is_shipped = cluster != LOCAL and not (typed.instead or resumed)
    if is_shipped and not (what or words):
        _mention_dropped("the last ship", recipe.shipped_with, flags, typed)
    given = resources.over_earlier(Resources(env=recipe.env, secrets=recipe.secrets))
    environment = project_environment(recipe.project, "bundler.launch.steps")

    def start(recipe: Recipe) -> int:
        code = replace(recipe.code(environment), is_called=not typed.instead)
        is_remembered = not (typed.instead or how.dry_run or resumed)
        kept = replace(recipe, env=given.env, secrets=given.secrets) if is_remembered else None
        printer = _RecipePrinter(kept, flags if is_shipped else None, not work.hold_seconds)
        # A command with no target is the bundle's entry, which the job then runs.
        is_entry = work.command == recipe.command and work.command and not recipe.target
        own = replace(request, code=code, given=given, work=Work() if is_entry else work)
        return _start(own, printer, how, then)

    return with_data_offered(recipe, start)[1]


def _start(
    request: Request,
    printer: StepPrinter,
    how: LaunchFlags,
    then: Callable[[JobHandle], int] | None,
) -> int:
    from bundler.launch.describing import read_dependencies
    from bundler.launch.steps import dry_run, launch

    request = replace(request, after=read_dependencies(vars(how), request.site.cluster.name))
    if how.dry_run:
        _show_plan(request, *dry_run(request, printer), how.as_json)
        return 0
    return stay_with(lambda: launch(request, printer), printer, how.detach, how.as_json, then)


class _RecipePrinter(StepPrinter):
    """Also remembers a recipe once it has built, so that a bare `ship` repeats it."""

    def __init__(self, recipe: Recipe | None, flags: Flags | None, shows_build: bool) -> None:
        super().__init__()
        self._recipe, self._flags, self._shows_build = recipe, flags, shows_build

    def built(self, contents: Contents) -> None:
        if self._shows_build:
            super().built(contents)
        if self._recipe:
            remember(self._recipe, self._flags)


def _flags_of(cluster: str | None, resources: Resources) -> Flags:
    own = {name: tuple(words) for name, words in as_flags(resources).items()}
    return {"cluster": ("--cluster", cluster), **own} if cluster else own


def _flags_of_job(job: JobHandle, request: Request) -> Flags:
    """Without what is repeated anyway, or comes from a script's header."""
    kept: dict[str, Any] = dict.fromkeys(("on", "guard", "pull", "array"))
    had = _flags_of(None, replace(job.record.resources, metrics=(), **kept))
    wanted = _flags_of(None, request.wanted)
    return {name: words for name, words in had.items() if wanted.get(name) != words}


def _mention_dropped(source: str, before: Flags, now: Flags, typed: CommandLineTarget) -> None:
    kept = (*now, "rebuild_env", "env", "secrets")
    dropped = [word for name, words in before.items() if name not in kept for word in words]
    if dropped and "on" not in now:  # A hold has resources of its own.
        given = [word for words in now.values() for word in words]
        given += (word for text in typed.arguments.arg for word in ("--arg", text))
        line = shlex.join(["bundle", "ship", *filter(None, [typed.what]), *given, *dropped])
        message = f"{source} had {shlex.join(dropped)}, which this one does not get"
        console.labelled("note", f"{message}\n  to keep them: {line}")


def _recipe(typed: CommandLineTarget, project: Project) -> Recipe | None:
    """Returns None if the command line names a bundle's file."""
    what, command = typed.what, typed.instead.command if typed.instead else ()
    is_hold = typed.instead and typed.instead.hold_seconds
    if what is None and typed.instead and (command or is_hold or not has_recipe(project)):
        return Recipe.of("", typed.arguments, typed.content, command)
    if what is None and not typed.words:
        recipe = last_recipe(project).amended(typed.arguments, typed.content)
        console.step("repeat", f"the last build, from today's code: {recipe}")
        return recipe
    if what and not is_script_name(what):
        if is_sweep_file(what):
            hint = f"`bundle sweep {what}` submits it, and `ship --resume {what}` goes on with it"
            raise BundleError(f"{what} is neither a bundle nor a script", hint)
        if os.path.isfile(what):
            _refuse_plain_text(Path(what))
            return None
        if ":" not in what:
            raise BundleError(
                f"{what} is neither a bundle's file, a script nor a function",
                "give mod:func, train.py, a built bundle, a job's id, or a command after --",
            )
    recipe = Recipe.typed(what, typed.words, typed.arguments, typed.content)
    return replace(recipe, command=recipe.command or command)


def _refuse_plain_text(file: Path) -> None:
    """A file that is named as a bundle is left to the reader, which says how it is damaged."""
    if not file.name.endswith((".gz", ".tgz")) and os.access(file, os.R_OK):
        with open(file, "rb") as stream:
            start = stream.read(1024)
        if b"\0" not in start:
            what = "has no #! line or scheduler's header" if start else "is empty"
            hint = "start a job script with #!/bin/bash, or give a bundle's file"
            raise BundleError(f"{file} is neither a bundle nor a script: it {what}", hint)


def _with_bundle(request: Request, bundle: Contents, typed: CommandLineTarget) -> Request:
    file, call = str(typed.what), typed.arguments.call()
    # `--exclude` only tells the guard what the job may lack.
    given = [name for name, value in vars(typed.content).items() if value and name != "exclude"]
    given = [name for name in given if (name, typed.content.gpu_build) != ("gpu_build", "same")]
    places = (source.place for source in bundle.manifest.sources)
    if typed.content.exclude and any(ignore_spec(typed.content.exclude).match_files(places)):
        given.append("exclude")
    if given:
        message = f"{flag_of(given[0])} cannot change {file}: a built bundle never changes"
        raise BundleError(message, "build it again with that flag, or ship the function by name")
    entry, stored = bundle.manifest.entry, keys_of(bundle.manifest.arguments)
    if entry.command and call:
        raise BundleError(f"{file} runs a command, which takes no --arg", "add arguments after --")
    if typed.words:
        if not entry.command[1:]:
            hint = "give a function its arguments with --arg, or use `bundle exec --bundle FILE`"
            raise BundleError(f"{file} runs no program that arguments can be added to", hint)
        request = replace(request, work=Work(command=(*entry.command, *typed.words)))
    if overrides := bind(entry, call, stored):
        if not entry.decorated and (problem := misfit(entry, {*stored, *overrides})):
            raise problem
        request = replace(request, overrides=overrides)
    return request.with_bundle(bundle)


def _show_plan(request: Request, plan: Plan, contents: Contents, as_json: bool) -> None:
    cluster = request.site.cluster
    if not cluster.scheduler:
        title = request.site.backend.scheduler.capabilities.title
        console.labelled("note", f"{cluster.name} is taken to run {title}; connecting would tell")
    path, text = _job_script_in(contents) if request.script else ("", "")
    if as_json:
        own = {"job_script": text} if text else {}
        console.answer_json({"script": plan.script, "submit": plan.submit.argv, **own})
    else:
        command = shlex.join(plan.submit.argv)
        console.step("dry run", f"this script would be submitted with: {command}")
        console.answer(plan.script.rstrip("\n"))
        if text:
            console.step("dry run", f"the runner would then start {path}, which the job has as:")
            console.answer(
                "\n".join(f"# | {printable(line)}".rstrip() for line in text.splitlines())
            )


def _job_script_in(contents: Contents) -> tuple[str, str]:
    """Its path and its text. `sbatch --wrap` has neither."""
    manifest = contents.manifest
    path = manifest.script.path if manifest.script else ""
    place = os.path.normpath(f"{manifest.cwd}/{path}")
    members = {SOURCES + source.path for source in manifest.sources if source.place == place}
    texts = (b"".join(chunks) for member, chunks in contents.files() if member.path in members)
    return path, os.fsdecode(next(texts, b"")).expandtabs()
