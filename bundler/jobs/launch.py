"""The one path of every front end: from its options to a bundle, and then to a queued job."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats.rundir import JUPYTER_RUNNER
from bundler.archive.arguments import Call
from bundler.archive.builder import BuildRequest, build_bundle
from bundler.archive.reader import BundleFile
from bundler.config.clusters import LOCAL, Cluster, default_cluster, find_cluster
from bundler.config.project import Content, Project, read_table
from bundler.config.resources import Resources, read_resources
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, handle_of, public_job
from bundler.jobs.progress import Progress
from bundler.jobs.request import Prerequisite, Request, host_glibc, host_of
from bundler.jobs.submitting.holds import cluster_of_hold, in_hold
from bundler.jobs.submitting.planning import WrongPlatform
from bundler.jobs.submitting.submit import checked, submit
from bundler.jobs.work import ManyCalls, OneCall, RunCommand, StoredWork, calls_of
from bundler.report.text import describe_notice
from bundler.scan.modules.environment import Environment, running_environment
from bundler.scan.workspace import open_workspace
from bundler.serialize.packing import Packer

Options = Mapping[str, Any]


@dataclass(frozen=True)
class PeerCluster:
    """In place of a cluster's name, for the peers' APIs, which describe theirs in code."""

    cluster: Cluster
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # Credentials.
    log_copy: str | None = None


@dataclass(frozen=True)
class Destination:
    """Where a job goes, and how its bundle is built for there."""

    request: Request
    content: Content
    environment: Environment | None = None  # By default, that of this interpreter.
    progress: Progress = field(default_factory=Progress)

    @classmethod
    def of(cls, options: Options, origin: str) -> Destination:
        asked = {key: value for key, value in options.items() if key in vars(Resources())}
        resources, project = read_resources(asked, origin), Project.around()
        site = _site(options.get("cluster") or cluster_of_hold(resources), project)
        project, cluster = replace(project, given_variables=site.variables), site.cluster
        given = {key: value for key, value in options.items() if key in vars(Content())}
        after = (
            *prerequisites(options.get("after", ())),
            *prerequisites(options.get("after_any", ()), False),
            *prerequisites(options.get("inputs_from", ()), gives_files=True),
        )
        request = Request(
            project,
            replace(cluster, user=options.get("user") or cluster.user),
            resources,
            after=after,
            pythons=(sys.executable,),
            password=options.get("password"),
            log_copy=site.log_copy,
        )
        request = in_hold(request)
        return cls(request, read_table(Content, given, origin)).with_resources(request.resources)

    def packer(self) -> Packer:
        project = self.request.project
        return Packer(
            open_workspace(
                project,
                self.environment or running_environment(),
                self.content.over(project.content),
            )
        )

    def build(
        self,
        target: str | Callable[..., object] | None,
        call: Call,
        packer: Packer | None = None,
        commands: tuple[tuple[str, ...], ...] = (),
    ) -> BundleFile:
        """With a `packer`, the bundle also serves the calls that it has packed."""
        request = BuildRequest(
            self.request.project,
            self.environment or running_environment(),
            target,
            call,
            self.content,
            packer,
            not packer,
            commands=commands,
            job=self.request.cluster.complete(self.request.resources),
            has_inputs=self.request.has_inputs,
            host_glibc=self.host_glibc,
        )
        bundle = build_bundle(request, None)
        for notice in bundle.manifest.warnings:
            warn(describe_notice(notice))
        return bundle

    def host_glibc(self) -> int | None:
        return host_glibc(host_of(self.request), self.request)

    def with_resources(self, resources: Resources) -> Destination:
        own = Content(platform=self.request.project.content.platform)
        implied = own.over(self.request.cluster.implied_content(resources))
        return replace(self.asking(resources=resources), content=self.content.over(implied))

    def for_platform(self, error: WrongPlatform) -> Destination:
        """Only the host can say that its platform differs. One that the user has named stays."""
        if self.content.platform:
            raise error
        return replace(self, content=replace(self.content, platform=error.platform))

    def asking(self, **changes: Any) -> Destination:
        return replace(self, request=replace(self.request, **changes))

    def send(self, bundle: BundleFile) -> Job[Any]:
        # A map starts even if an input job fails: only the calls that need its result fail.
        inputs = (job for job in bundle.input_jobs if isinstance(job, Job))
        results = prerequisites(inputs, must_succeed=not calls_of(self.request.work))
        request = replace(self.request, after=(*self.request.after, *results))
        host = host_of(request)
        is_cached = request.cluster.complete(request.resources).cache and _is_cacheable(request)
        handle = (self._send_cached if is_cached else self._send)(bundle, request)
        handle.origin = bundle.origin
        del host  # It was held so that the job goes on with the same connection.
        return public_job(handle)

    def _send(self, bundle: BundleFile, request: Request) -> JobHandle:
        handle = JobHandle(submit(bundle, request, self.progress))
        handle.follow(is_fresh=True)
        return handle

    def _send_cached(self, bundle: BundleFile, request: Request) -> JobHandle:
        from bundler.jobs.cache import look_up
        from bundler.jobs.submitting.cache_keys import key_of

        key = key_of(bundle, request := checked(bundle, request))
        for notice in (each for each in bundle.manifest.notes if each.code == "host-path"):
            self.progress.warn(f"--cache cannot see a change there: {describe_notice(notice)}")
        job, known = (None, {}) if request.resources.rebuild_env else look_up(key)
        if job:
            how = "gives its result" if job.known().has_ended else "is still going"
            self.progress.cached(f"nothing has changed since job {job.id}, which {how}")
            job.is_from_cache = True
            return job
        if known:
            self.progress.cached(
                f"{len(known):,} of {len(key.calls):,} calls have been made before"
            )
        job = self._send(bundle, replace(request, known=known))
        key.remember(job.record.id)
        return job

    def build_and_send(
        self,
        build: Callable[[Destination], BundleFile],
        adapt: Callable[[Destination, BundleFile], Destination] = lambda to, _: to,
    ) -> Job[Any]:
        """`adapt` adds to the request what depends on the bundle."""
        host = host_of(self.request)
        try:
            return adapt(self, bundle := build(self)).send(bundle)
        except WrongPlatform as error:
            there = self.for_platform(error)
            return adapt(there, bundle := build(there)).send(bundle)
        finally:
            del host  # It was held so that a second try needs no second login.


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


def _is_cacheable(request: Request) -> bool:
    """A profile may turn the cache on for every job. Work that cannot be cached ignores that."""
    work = StoredWork.of(request.work)
    is_call = isinstance(request.work, (OneCall, RunCommand, ManyCalls))
    return is_call and not work.homes and JUPYTER_RUNNER not in work.command


def _site(given: str | Cluster | PeerCluster | None, project: Project) -> PeerCluster:
    if isinstance(given, (PeerCluster, Cluster)):
        return given if isinstance(given, PeerCluster) else PeerCluster(given)
    name = given or default_cluster(project)
    if not name:
        _say_it_runs_here()
    return PeerCluster(find_cluster(name or LOCAL, project))


@functools.cache
def _say_it_runs_here() -> None:
    print("note: no cluster is named or configured, so jobs run on this machine", file=sys.stderr)
