"""`bundler.ship` and `bundler.hold`."""

from __future__ import annotations

import os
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
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, handle_of
from bundler.jobs.job_records import Work
from bundler.jobs.stored_bundle import StoredContents
from bundler.launch.history import HISTORY
from bundler.launch.options import read_request
from bundler.scan.entries.command_line import is_script_name

if TYPE_CHECKING:
    from typing_extensions import Unpack


def ship(
    bundle: Bundle | Job[Any] | str | os.PathLike[str],
    cluster: str | None = None,
    **options: Unpack[ShipOptions],
) -> Job[Any]:
    """Submits a bundle, its file, an earlier Job's or a script, and returns once the job is queued.

    The keyword options are the RESOURCES flags of `bundle ship`. `cluster="local"` runs it here.
    `user` and `password` come before those in the environment, and the password is never stored.
    """
    check_names(options, ShipOptions, "bundler.ship")
    if isinstance(bundle, Job):
        return _ship_again(handle_of(bundle), cluster, options)
    if not isinstance(bundle, (str, os.PathLike)):
        raise BundleError(
            f"{bundle!r:.60} is not a bundle", "make one with bundler.build(function)"
        )
    profile = find_cluster(cluster, Project.around()) if cluster or not options.get("on") else None
    request = read_request({**options, "cluster": profile}, "bundler.ship")
    if not isinstance(bundle, Bundle) and is_script_name(os.fspath(bundle)):
        return HISTORY.launch(request.with_code(commands=((os.fspath(bundle),),)))
    opened = file_of(bundle) if isinstance(bundle, Bundle) else BundleFile.open(bundle)
    if not isinstance(bundle, Bundle):
        opened.verify()
    return HISTORY.launch(request.with_bundle(opened))


def _ship_again(job: JobHandle, cluster: str | None, options: ShipOptions) -> Job[Any]:
    where = cluster or (None if options.get("on") else job.record.address.name)
    request = read_request({**options, "cluster": where}, "bundler.ship")
    bundle = StoredContents.of(job.host, job.record).as_given().copied()
    return HISTORY.launch(replace(request.with_bundle(bundle), earlier=job.record))


def hold(
    cluster: str | None = None, idle: str = USUAL_IDLE_TIME, **options: Unpack[ShipOptions]
) -> Job[None]:
    """Asks for an allocation, in which any job that is given `on=` this one starts at once.

    It ends when it is cancelled, at its time limit, or once it has had no work for `idle`.
    """
    check_names(options, ShipOptions, "bundler.hold")
    request = read_request({**options, "cluster": cluster}, "bundler.hold")
    return HISTORY.launch(replace(request, work=Work(hold_seconds=parse_time(str(idle), "idle"))))
