"""What `ship` and `run` do: find or build the bundle, submit it, and stay with the job."""

from __future__ import annotations

import os
import shlex
import time
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError
from bundler.archive.arguments import bind, keys_of, misfit
from bundler.archive.reader import Bundle, open_bundle, verify
from bundler.cli import console
from bundler.cli.attending import (
    StepPrinter,
    attend,
    on_interrupt,
    report_job,
    signals_interrupting,
)
from bundler.cli.options import Flags, call_from, content_from, resources_from
from bundler.cli.recipes import Recipe, announce, build_from, last_recipe
from bundler.config.clusters import find_cluster
from bundler.config.project import Content, Project
from bundler.jobs.job import Job
from bundler.jobs.ledger import find_record
from bundler.jobs.planning import Request, WrongPlatform
from bundler.jobs.status import Status
from bundler.jobs.submit import dry_run, host_of, submit


def launch(what: str | None, cluster_name: str | None, flags: Flags) -> int:
    project = Project.around()
    cluster, after = find_cluster(cluster_name, project), tuple(map(find_record, flags["after"]))
    request = Request(project, cluster, resources_from(flags), after=after)
    recipe = _recipe(what, project, flags)
    if recipe:
        bundle, request = _build(recipe, request, request.cluster.platform_for(request.resources))
    else:
        bundle, request = _open(str(what), request, flags)
    if flags["dry_run"]:
        _show_plan(bundle, request, flags["as_json"])
        return 0
    host, printer = host_of(request), StepPrinter()
    with signals_interrupting():
        try:
            try:
                record = submit(bundle, request, printer)
            except WrongPlatform as error:
                if not recipe or recipe.content.platform or project.content.platform:
                    raise
                bundle, request = _build(recipe, request, error.platform)
                record = submit(bundle, request, printer.restarted())
            job: Job[object] = Job(record)
            if flags["detach"]:
                report_job(job, Status("pending"), flags["as_json"], text=job.id)
                return 0
            return attend(job, flags["as_json"], with_log=True)
        except KeyboardInterrupt as interrupt:
            if printer.record is None:
                raise
            return on_interrupt(Job(printer.record), interrupt, flags["as_json"])
        finally:
            del host  # It was held so that every step above used the one connection.


def _recipe(what: str | None, project: Project, flags: Flags) -> Recipe | None:
    """None for a bundle's file."""
    if what is None:
        recipe = last_recipe(project).amended(flags)
        console.step("repeat", f"the last build, from today's code: {recipe}")
        return recipe
    if os.path.isfile(what) and not what.endswith(".py"):
        return None
    if ":" not in what:
        raise BundleError(
            f"{what} is neither a bundle's file nor a function",
            "give a file that `bundle build` wrote, mod:func or path/to/file.py:func",
        )
    return Recipe.of(what, flags)


def _build(recipe: Recipe, request: Request, platform: str | None) -> tuple[Bundle, Request]:
    started = time.monotonic()
    # What the host supplies need not travel.
    mounted = tuple(f"/{name}" for name in request.cluster.complete(request.resources).mounts)
    bundle, environment = build_from(recipe, None, Content(platform=platform, exclude=mounted))
    announce(bundle, time.monotonic() - started)
    return bundle, replace(request, pythons=(environment.base_python,))


def _open(file: str, request: Request, flags: Flags) -> tuple[Bundle, Request]:
    for name, value in vars(content_from(flags)).items():
        if value:
            message = f"--{name} cannot change {file}: a built bundle never changes"
            raise BundleError(
                message, "build it again with that flag, or ship the function by name"
            )
    bundle = open_bundle(Path(file))
    verify(bundle)
    entry, stored = bundle._manifest.entry, keys_of(bundle._manifest.arguments)
    overrides = bind(entry, call_from(flags), stored)
    if overrides and not entry.decorated and (problem := misfit(entry, {*stored, *overrides})):
        raise problem
    return bundle, replace(request, overrides=overrides)


def _show_plan(bundle: Bundle, request: Request, as_json: bool) -> None:
    plan = dry_run(bundle._manifest, request).plan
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
