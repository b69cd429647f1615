"""`bundler.ship`, `bundler.hold` and `bundler.du`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bundle_runner.errors import BundleError
from bundler.api.building import Bundle, file_of
from bundler.api.options import ShipOptions, check_names
from bundler.config.clusters import find_cluster
from bundler.config.project import Project
from bundler.config.resources import USUAL_IDLE_TIME
from bundler.config.units import parse_time
from bundler.contents.reader import BundleFile
from bundler.jobs.finding import one_job, sweep_of
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, handle_of
from bundler.jobs.job_records import Work
from bundler.jobs.past_runs import bundle_to_repeat
from bundler.launch.history import HISTORY
from bundler.launch.options import read_request
from bundler.launch.request import Progress, Resumption
from bundler.launch.resuming import project_of
from bundler.scan.entries.command_line import is_script_name
from bundler.scan.modules.environment import running_environment

if TYPE_CHECKING:
    from typing_extensions import Unpack


def ship(
    bundle: Bundle | Job[Any] | str | os.PathLike[str] | Sequence[str] | None = None,
    cluster: str | None = None,
    **options: Unpack[ShipOptions],
) -> Job[Any]:
    """Submits a bundle, its file, an earlier Job's or a script, and returns once the job is queued.

    The keyword options are the RESOURCES flags of `bundle ship`. `cluster="local"` runs it here.
    `user` and `password` come before those in the environment, and the password is never stored.
    A list of words is a command. With `resume`, it may be left out, or be further arguments.
    """
    check_names(options, ShipOptions, "bundler.ship")
    if options.get("resume") is not None and (bundle is None or isinstance(bundle, (list, tuple))):
        return _resume(tuple(map(str, bundle or ())), cluster, options)
    if isinstance(bundle, Job):
        return _ship_again(handle_of(bundle), cluster, options)
    if not isinstance(bundle, (str, os.PathLike, list, tuple)):
        raise BundleError(
            f"{bundle!r:.60} is not a bundle", "make one with bundler.build(function)"
        )
    is_placed = options.get("on") or options.get("resume")
    profile = find_cluster(cluster, Project.around()) if cluster or not is_placed else None
    request = read_request({**options, "cluster": profile}, "bundler.ship")
    if isinstance(bundle, (list, tuple)):
        return HISTORY.launch(request.with_code(commands=(tuple(map(str, bundle)),)))
    if not isinstance(bundle, Bundle) and is_script_name(os.fspath(bundle)):
        return HISTORY.launch(request.with_code(commands=((os.fspath(bundle),),)))
    opened = file_of(bundle) if isinstance(bundle, Bundle) else BundleFile.open(bundle)
    if not isinstance(bundle, Bundle):
        opened.verify()
    return HISTORY.launch(request.with_bundle(opened))


def _ship_again(job: JobHandle, cluster: str | None, options: ShipOptions) -> Job[Any]:
    where = cluster or (None if options.get("on") else job.record.address.name)
    request = read_request({**options, "cluster": where}, "bundler.ship")
    record, bundle = bundle_to_repeat(job)
    return HISTORY.launch(replace(request.with_bundle(bundle), earlier=record))


def _resume(words: tuple[str, ...], cluster: str | None, options: ShipOptions) -> Job[Any]:
    request = read_request({**options, "cluster": cluster}, "bundler.ship")
    assert request.to_resume
    job = JobHandle(request.to_resume.record, request.to_resume.call)
    if point := sweep_of(job):
        from bundler.sweeps.plan import Additions
        from bundler.sweeps.resuming import resume_sweep

        after = {key: options.get(key) for key in ("after", "after_any", "inputs_from")}
        given, environment = Additions(after, request.given), running_environment()
        return Job(one_job(resume_sweep(point, words, given, Progress(), environment).found))
    project = project_of(job.record.project, job.record.project_name, job.record.subfolder)
    request = replace(
        request,
        site=replace(request.site, project=project),
        to_resume=Resumption(job.record, job.call, words),
    )
    return HISTORY.launch(request.with_code(project=project))


def du(cluster: str | None = None) -> list[dict[str, Any]]:
    """What uses a host's disk, the largest first, as the `items` of `bundle du --json`."""
    from bundler.jobs.disk_usage import measure

    return [
        dict(vars(each)) for each in measure(read_request({"cluster": cluster}, "du").site).items
    ]


def hold(
    cluster: str | None = None, idle: str = USUAL_IDLE_TIME, **options: Unpack[ShipOptions]
) -> Job[None]:
    """Asks for an allocation, in which any job that is given `on=` this one starts at once.

    It ends when it is cancelled, at its time limit, or once it has had no work for `idle`.
    """
    check_names(options, ShipOptions, "bundler.hold")
    request = read_request({**options, "cluster": cluster}, "bundler.hold")
    return HISTORY.launch(replace(request, work=Work(hold_seconds=parse_time(str(idle), "idle"))))
