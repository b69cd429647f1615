"""`bundler.ship`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from bundle_runner.errors import BundleError
from bundler.archive.reader import Bundle, open_bundle, verify
from bundler.config.clusters import find_cluster
from bundler.config.project import Project
from bundler.config.resources import read_resources
from bundler.jobs.job import Job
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
    rebuild_env: bool | None = None,
    ray: bool | None = None,
    options: Mapping[str, object] | None = None,
) -> Job[Any]:
    """Submits a bundle, or a bundle's file, and returns once the job is queued.

    The keyword options are the RESOURCES flags of `bundle ship`. `cluster="local"` runs it here.
    """
    asked = {key: value for key, value in locals().items() if key not in ("bundle", "cluster")}
    if not isinstance(bundle, (str, os.PathLike)):
        raise BundleError(
            f"{bundle!r:.60} is not a bundle", "make one with bundler.build(function)"
        )
    project = Project.around()
    resources = read_resources(asked, "bundler.ship")
    request = Request(project, find_cluster(cluster, project), resources, pythons=(sys.executable,))
    if not isinstance(bundle, Bundle):
        bundle = open_bundle(bundle)
        verify(bundle)
    host = host_of(request)
    job: Job[Any] = Job(submit(bundle, request, Progress()))
    job._host = host
    return job
