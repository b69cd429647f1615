"""Reads the options of the Python API into a request."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen
from bundler.config.clusters import LOCAL, Cluster, default_cluster, find_cluster
from bundler.config.project import Content, Project, read_table
from bundler.config.resources import Resources, read_resources
from bundler.contents.code import Code
from bundler.jobs.job_records import Work
from bundler.jobs.site import Site
from bundler.launch.describing import read_dependencies
from bundler.launch.request import Request, Resumption, cluster_of_hold

Options = Mapping[str, Any]


@frozen
class PeerCluster:
    """In place of a cluster's name, for the peers' APIs, which describe theirs in code."""

    cluster: Cluster
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # Credentials.
    log_copy: str | None = None


def read_request(options: Options, origin: str) -> Request:
    """The request has no target yet. `origin` names the API in errors."""
    asked = {key: value for key, value in options.items() if key in vars(Resources())}
    resources, project = read_resources(asked, origin), Project.around()
    named = options.get("cluster") or cluster_of_hold(resources)
    to_resume = _resumption(options.get("resume"), named)
    peer = _cluster(named or (to_resume and to_resume.record.address.name), project)
    project = replace(project, given_variables=peer.variables)
    cluster = replace(peer.cluster, user=options.get("user") or peer.cluster.user)
    content = {key: value for key, value in options.items() if key in vars(Content())}
    return Request(
        Site(project, cluster, options.get("password")),
        Code(project, read_table(Content, content, origin)),
        resources,
        Work(log_copy=peer.log_copy),
        read_dependencies(options, cluster.name),
        to_resume=to_resume,
    )


def _resumption(given: object, cluster: object) -> Resumption | None:
    if given is None:
        return None
    from bundler.jobs.finding import one_job
    from bundler.launch.following import runs_named

    runs = runs_named(given, getattr(cluster, "name", cluster))  # type: ignore[arg-type]
    if len(runs) != 1:
        raise BundleError("resume takes one job", "give a Job, or its id or name")
    job = one_job(runs[0])
    return Resumption(job.record, job.call)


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
