"""The path from a request to a queued job, which every front end takes."""

from __future__ import annotations

import functools
from dataclasses import replace

from bundler.backends.scheduler import Plan
from bundler.contents.gathering import ForJob, gather_contents
from bundler.contents.listing import Contents
from bundler.jobs.handle import JobHandle
from bundler.launch.describing import describe_job
from bundler.launch.planning import PLACEHOLDERS, Round, check_offline, plan_shipment
from bundler.launch.progress import Progress
from bundler.launch.request import Request, WrongPlatform
from bundler.launch.submit import submit
from bundler.project.inventory import Inventory
from bundler.scan.workspace import data_paths


def launch(request: Request, progress: Progress) -> JobHandle:
    request.site.connect_early()
    inventory = take_inventory(request)
    contents = choose_contents(request, inventory, progress)
    try:
        job = describe_job(request, contents, inventory)
        return submit(job, progress)
    except WrongPlatform as error:  # Only the host can say that its platform differs.
        return launch(request.for_platform(error), progress)


def dry_run(request: Request, progress: Progress) -> Plan:
    """As `launch`, but it contacts nothing, and returns what would be submitted."""
    inventory = take_inventory(request)
    contents = choose_contents(request, inventory, progress, may_log_in=False)
    job = describe_job(request, contents, inventory)
    check_offline(job)
    scheduler = job.backend().scheduler
    return scheduler.plan(plan_shipment(job, scheduler, PLACEHOLDERS, Round("<JOB>")).tasks[0])


def take_inventory(request: Request) -> Inventory:
    """What is here. Its folders are listed, and git is asked, when a later step first looks."""
    project = request.code.project
    data = () if request.bundle else request.code.content.over(project.content).data
    return Inventory(project.root, list(data_paths(project, data)))


def choose_contents(
    request: Request, inventory: Inventory, progress: Progress, may_log_in: bool = True
) -> Contents:
    """What travels: a bundle that was built before, or what the code needs now."""
    if request.bundle:
        return request.bundle
    job = ForJob(request.resources, any(each.gives_files for each in request.after))
    if may_log_in:
        job = replace(job, host_glibc=functools.partial(request.site.glibc, request.resources))
    contents = gather_contents(request.code_for_site, job, inventory)
    progress.built(contents)
    return contents


def build_ahead(request: Request) -> Contents:
    """The first two steps alone, for contents that several jobs are to share."""
    return choose_contents(request, take_inventory(request), Progress())
