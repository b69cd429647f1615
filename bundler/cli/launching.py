"""What the commands that start a job do: find or build the bundle, and submit it."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from bundle_runner.errors import BundleError
from bundler.archive.arguments import bind, keys_of, misfit
from bundler.archive.reader import BundleFile, verify
from bundler.cli import console
from bundler.cli.attach import StepPrinter, stay_with
from bundler.cli.bundle_names import job_named
from bundler.cli.options import ArgumentFlags, LaunchFlags
from bundler.cli.recipes import (
    Recipe,
    announce,
    build_from,
    has_recipe,
    last_recipe,
    remember,
    target_and_words,
    with_data_offered,
)
from bundler.cli.streams import Streams
from bundler.config.clusters import LOCAL, default_cluster, find_cluster
from bundler.config.project import Content, Project
from bundler.config.resources import Resources, as_flags
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import handle_of
from bundler.jobs.launch import Destination, prerequisites
from bundler.jobs.request import Request
from bundler.jobs.submitting.holds import cluster_of_hold, in_hold
from bundler.jobs.submitting.submit import backend_of, dry_run
from bundler.jobs.submitting.variables import refuse_secret_settings
from bundler.jobs.work import Hold, OneCall, RunCommand, Shell
from bundler.project.inventory import ignore_spec
from bundler.scan.entries.command_line import is_script_name
from bundler.scan.modules.environment import project_environment

Build = Callable[[Destination], BundleFile]
Flags = dict[str, tuple[str, ...]]  # By name, the words of each.


@dataclass(frozen=True)
class CommandLineTarget:
    """What a command line says of the bundle, and of what is to be done with it."""

    what: str | None
    content: Content
    words: tuple[str, ...] = ()
    arguments: ArgumentFlags = field(default_factory=ArgumentFlags)
    instead: RunCommand | Shell | Hold | None = None  # Done in place of the bundle's entry.


def launch(
    typed: CommandLineTarget,
    cluster: str | None,
    resources: Resources,
    how: LaunchFlags,
    then: Callable[[JobHandle], int] | None = None,
) -> int:
    project, printer = Project.around(), StepPrinter()
    refuse_secret_settings(resources.env, project)  # `remember` would write a secret to disk.
    what, words = target_and_words(typed.what, typed.words)
    typed, earlier = replace(typed, what=what, words=words), job_named(what) if what else None
    flags = _flags_of(None if cluster == LOCAL else cluster, resources)
    flags |= {"inputs_from": ()} if how.inputs_from else {}
    cluster = (
        cluster or cluster_of_hold(resources) or (earlier.record.address.name if earlier else None)
    )
    if typed.instead:
        cluster = cluster or default_cluster(project) or LOCAL
    after = (
        *prerequisites(how.after),
        *prerequisites(how.after_any, must_succeed=False),
        *prerequisites(how.inputs_from, gives_files=True),
    )
    request = Request(
        project,
        find_cluster(cluster, project),
        resources,
        typed.instead or OneCall(),
        after=after,
        excluded=typed.content.exclude,
    )
    request = replace(in_hold(request), is_attached=not (how.detach or typed.instead == Shell()))
    is_shipped = cluster != LOCAL and not typed.instead
    if earlier:
        from bundler.jobs.stored_bundle import fetched_bundle, repeating

        request = repeating(earlier, request)
        if not typed.instead:
            _mention_dropped(f"job {earlier.id}", _flags_of_job(earlier), flags, typed)
        to, build = _from_file(fetched_bundle(earlier), typed, request, printer)
    elif recipe := _recipe(typed, project):
        remembered = Resources(env=recipe.env, secrets=recipe.secrets)
        request = replace(request, resources=request.resources.over_earlier(remembered))
        if is_shipped and not (what or words):
            _mention_dropped("the last ship", recipe.shipped_with, flags, typed)
        to, build = _from_source(recipe, request, printer, how, flags if is_shipped else None)
    else:
        verify(bundle := BundleFile.open(Path(str(what))))
        to, build = _from_file(bundle, typed, request, printer)
    if how.dry_run:
        _show_plan(build(to), to.request, how.as_json)
        return 0
    adapt = (
        (lambda to, _: to) if then else Streams(is_shown=not (how.detach or how.as_json)).given_to
    )
    return stay_with(
        lambda: handle_of(to.build_and_send(build, adapt)), printer, how.detach, how.as_json, then
    )


def _flags_of(cluster: str | None, resources: Resources) -> Flags:
    own = {name: tuple(words) for name, words in as_flags(resources).items()}
    return {"cluster": ("--cluster", cluster), **own} if cluster else own


def _flags_of_job(job: JobHandle) -> Flags:
    flags = _flags_of(None, replace(job.record.resources, on=None, guard=None))
    inputs = [
        w for each in job.record.after if each.gives_files for w in ("--inputs-from", each.job)
    ]
    return flags | ({"inputs_from": tuple(inputs)} if inputs else {})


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
    """None for a bundle's file."""
    what, command = typed.what, typed.instead.words if isinstance(typed.instead, RunCommand) else ()
    is_hold = isinstance(typed.instead, Hold)
    if what is None and typed.instead and (command or is_hold or not has_recipe(project)):
        return Recipe.of("", typed.arguments, typed.content, command)
    if what is None and not typed.words:
        recipe = last_recipe(project).amended(typed.arguments, typed.content)
        console.step("repeat", f"the last build, from today's code: {recipe}")
        return recipe
    if what and not is_script_name(what):
        if os.path.isfile(what):
            return None
        if ":" not in what:
            raise BundleError(
                f"{what} is neither a bundle's file, a script nor a function",
                "give mod:func, train.py, a built bundle, a job's id, or a command after --",
            )
    recipe = Recipe.typed(what, typed.words, typed.arguments, typed.content)
    return replace(recipe, command=recipe.command or command)


def _from_source(
    recipe: Recipe, request: Request, printer: StepPrinter, how: LaunchFlags, flags: Flags | None
) -> tuple[Destination, Build]:
    environment, is_called = project_environment(recipe.project), request.work == OneCall()
    request = replace(request, pythons=(environment.base_python,))

    def build(to: Destination) -> BundleFile:
        started, resources = time.monotonic(), request.cluster.complete(request.resources)
        glibc = (lambda: None) if how.dry_run else to.host_glibc
        given = (environment, None, to.content, is_called, resources, request.has_inputs, glibc)
        built, bundle = with_data_offered(recipe, lambda each: build_from(each, *given))
        if not isinstance(request.work, Hold):
            announce(bundle, time.monotonic() - started)
        if is_called and not how.dry_run:
            asked = request.resources
            remember(replace(built, env=asked.env, secrets=asked.secrets), flags)
        printer.restarted()
        return bundle

    if request.work == RunCommand(recipe.command) and not recipe.target:
        request = replace(request, work=OneCall())  # The command is the bundle's entry.
    to = Destination(request, Content(platform=recipe.content.platform), environment, printer)
    return to.with_resources(request.resources), build


def _from_file(
    bundle: BundleFile, typed: CommandLineTarget, request: Request, printer: StepPrinter
) -> tuple[Destination, Build]:
    file, call = str(typed.what), typed.arguments.call()
    # `--exclude` only tells the guard what the job may lack.
    given = [name for name, value in vars(typed.content).items() if value and name != "exclude"]
    places = (source.place for source in bundle.manifest.sources)
    if typed.content.exclude and any(ignore_spec(typed.content.exclude).match_files(places)):
        given.append("exclude")
    if given:
        message = f"--{given[0]} cannot change {file}: a built bundle never changes"
        raise BundleError(message, "build it again with that flag, or ship the function by name")
    entry, stored = bundle.manifest.entry, keys_of(bundle.manifest.arguments)
    if entry.command and call:
        raise BundleError(f"{file} runs a command, which takes no --arg", "add arguments after --")
    if typed.words:
        if not entry.command[1:]:
            hint = "give a function its arguments with --arg, or use `bundle exec --bundle FILE`"
            raise BundleError(f"{file} runs no program that arguments can be added to", hint)
        request = replace(request, work=RunCommand((*entry.command, *typed.words)))
    if overrides := bind(entry, call, stored):
        if not entry.decorated and (problem := misfit(entry, {*stored, *overrides})):
            raise problem
        request = replace(request, overrides=overrides, work=OneCall(has_overrides=True))
    printer.restarted()
    # With its platform named, it is not built again for another.
    content = Content(platform=bundle.manifest.platform)
    return Destination(request, content, progress=printer), lambda _: bundle


def _show_plan(bundle: BundleFile, request: Request, as_json: bool) -> None:
    plan = dry_run(bundle.manifest, request).plan
    if not request.cluster.scheduler:
        assumed = backend_of(request).scheduler.capabilities
        console.labelled(
            "note", f"{request.cluster.name} is taken to run {assumed.title}; connecting would tell"
        )
    if as_json:
        console.answer_json({"script": plan.script, "submit": plan.submit.argv})
    else:
        console.step(
            "dry run", f"this script would be submitted with: {shlex.join(plan.submit.argv)}"
        )
        console.answer(plan.script.rstrip("\n"))
