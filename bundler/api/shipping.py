"""`bundler.ship`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bundle_runner.errors import BundleError
from bundler.archive.reader import Bundle, open_bundle, verify
from bundler.config.clusters import find_cluster
from bundler.config.project import Project
from bundler.config.resources import Resources, read_resources
from bundler.jobs.job import Job
from bundler.jobs.ledger import find_record
from bundler.jobs.planning import Request
from bundler.jobs.progress import Progress
from bundler.jobs.submit import host_of, submit


def ship(
    bundle: Bundle | str | os.PathLike[str],
    cluster: str | None = None,
    *,
    nodes: int | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    mem: str | None = None,
    time: str | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    constraint: str | None = None,
    name: str | None = None,
    modules: Sequence[str] | None = None,
    env: Mapping[str, object] | None = None,
    secrets: Sequence[str] | None = None,
    mounts: Mapping[str, str | os.PathLike[str]] | None = None,
    workdir: str | os.PathLike[str] | None = None,
    image: str | os.PathLike[str] | None = None,
    venv: str | os.PathLike[str] | None = None,
    rebuild_env: bool | None = None,
    ray: bool | None = None,
    options: Mapping[str, object] | None = None,
    after: Sequence[Job[Any] | str] = (),
    user: str | None = None,
    password: str | None = None,
) -> Job[Any]:
    """Submits a bundle, or a bundle's file, and returns once the job is queued.

    The keyword options are the RESOURCES flags of `bundle ship`. `cluster="local"` runs it here.
    `user` and `password` come before those in the environment, and the password is never stored.
    """
    asked = {key: value for key, value in locals().items() if key in vars(Resources())}
    if not isinstance(bundle, (str, os.PathLike)):
        raise BundleError(
            f"{bundle!r:.60} is not a bundle", "make one with bundler.build(function)"
        )
    project = Project.around()
    resources = read_resources(asked, "bundler.ship")
    profile = find_cluster(cluster, project)
    earlier = [after] if isinstance(after, (Job, str)) else after
    request = Request(
        project,
        replace(profile, user=user or profile.user),
        resources,
        after=tuple(job._record if isinstance(job, Job) else find_record(job) for job in earlier),
        pythons=(sys.executable,),
        password=password,
    )
    if not isinstance(bundle, Bundle):
        bundle = open_bundle(bundle)
        verify(bundle)
    host = host_of(request)
    job: Job[Any] = Job(submit(bundle, request, Progress()))
    job._host = host
    return job
