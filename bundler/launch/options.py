"""Reads the options of the Python API into a request."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bundle_runner.errors import BundleError
from bundler.config.clusters import LOCAL, Cluster, default_cluster, find_cluster
from bundler.config.project import Content, Project, read_table
from bundler.config.resources import Resources, read_resources
from bundler.contents.builder import Code
from bundler.jobs.job import Job, handle_of
from bundler.jobs.job_records import Work
from bundler.jobs.site import Site
from bundler.launch.request import Prerequisite, Request, cluster_of_hold

Options = Mapping[str, Any]


@dataclass(frozen=True)
class PeerCluster:
    """In place of a cluster's name, for the peers' APIs, which describe theirs in code."""

    cluster: Cluster
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # Credentials.
    log_copy: str | None = None


def read_request(options: Options, origin: str) -> Request:
    """The request has no target yet. `origin` names the API in errors."""
    asked = {key: value for key, value in options.items() if key in vars(Resources())}
    resources, project = read_resources(asked, origin), Project.around()
    peer = _cluster(options.get("cluster") or cluster_of_hold(resources), project)
    project = replace(project, given_variables=peer.variables)
    cluster = replace(peer.cluster, user=options.get("user") or peer.cluster.user)
    content = {key: value for key, value in options.items() if key in vars(Content())}
    return Request(
        Site(project, cluster, options.get("password")),
        Code(project, read_table(Content, content, origin)),
        resources,
        Work(log_copy=peer.log_copy),
        read_prerequisites(options),
    )


def read_prerequisites(options: Options) -> tuple[Prerequisite, ...]:
    return (
        *prerequisites(options.get("after", ())),
        *prerequisites(options.get("after_any", ()), must_succeed=False),
        *prerequisites(options.get("inputs_from", ()), gives_files=True),
    )


def prerequisites(
    jobs: Iterable[Job[Any] | str] | Job[Any] | str,
    must_succeed: bool = True,
    gives_files: bool = False,
) -> list[Prerequisite]:
    found = {}
    for job in jobs if isinstance(jobs, Iterable) and not isinstance(jobs, (Job, str)) else [jobs]:
        if not isinstance(job, (Job, str)):
            raise BundleError(f"{job!r:.60} cannot be waited for", "give a Job, or its id")
        job = Job.attach(job) if isinstance(job, str) else job
        if job.id:
            # The scheduler waits for whole runs, so single calls matter only for their outcomes.
            handle = handle_of(job)
            call = handle.call if must_succeed else None
            found[handle.record.id, call] = Prerequisite(
                handle.record, call, must_succeed, gives_files
            )
    return list(found.values())


def _cluster(given: str | Cluster | PeerCluster | None, project: Project) -> PeerCluster:
    if isinstance(given, (PeerCluster, Cluster)):
        return given if isinstance(given, PeerCluster) else PeerCluster(given)
    name = given or default_cluster(project)
    if not name:
        _say_it_runs_here()
    return PeerCluster(find_cluster(name or LOCAL, project))


@functools.cache
def _say_it_runs_here() -> None:
    print("note: no cluster is named or configured, so jobs run on this machine", file=sys.stderr)
