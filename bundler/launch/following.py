"""What a job waits for: other jobs, and the points of sweeps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from os import PathLike, fspath

from bundle_runner.errors import BundleError
from bundle_runner.formats.rundir import AwaitedPoint
from bundler.jobs import job_records
from bundler.jobs.finding import FoundSweep, find_here_or_at
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, handle_of
from bundler.jobs.job_records import Record
from bundler.launch.request import Dependencies, Prerequisite

Run = JobHandle | FoundSweep


def read_dependencies(options: Mapping[str, object], cluster: str | None = None) -> Dependencies:
    """With both `inputs_from` and `after_any`, a job gives its files however it has ended."""
    after, after_any, inputs = (
        runs_named(options.get(key), cluster) for key in ("after", "after_any", "inputs_from")
    )
    ends = [each for run in after_any for each in dependencies_on(run, must_succeed=False)]
    may_fail = {_identity(each) for each in ends}
    files = [each for run in inputs for each in dependencies_on(run, gives_files=True)]
    files = [_needing_no_success(each) if _identity(each) in may_fail else each for each in files]
    return (*(each for run in after for each in dependencies_on(run)), *ends, *files)


def runs_named(given: object, cluster: str | None = None) -> list[Run]:
    """`given` is a Job, a Sweep or what names one, or several of those."""
    is_one = not isinstance(given, Iterable) or isinstance(given, (Job, str))
    runs: list[Run] = []
    for each in () if given is None else [given] if is_one else given:  # type: ignore[attr-defined]
        if isinstance(each, Job):
            runs += [handle_of(each)] if each.id else []
        elif isinstance(name := getattr(each, "id", each), (str, PathLike)):
            runs.append(find_here_or_at(fspath(name), cluster))
        else:
            raise BundleError(f"{each!r:.60} is no job", "give a Job, a Sweep, or its id or name")
    return runs


def dependencies_on(run: Run, must_succeed: bool = True, gives_files: bool = False) -> Dependencies:
    if isinstance(run, FoundSweep):
        named, cluster = [(each.name, each.folder) for each in run.members], run.record.cluster
        is_whole = run.point is None
    elif homes := run.record.work.homes:
        calls = range(len(homes)) if run.call is None else [run.call]
        named, cluster = (
            [(run.record.point_name(n), homes[n]) for n in calls],
            run.record.address.name,
        )
        is_whole = run.call is None and len(homes) > 1
    else:
        return (Prerequisite(run.record, run.call, must_succeed, gives_files),)
    flags = {"must_succeed": must_succeed, "gives_files": gives_files, "has_own_folder": is_whole}
    return tuple(AwaitedPoint(name, home, cluster, None, **flags) for name, home in named)


def _identity(each: Prerequisite | AwaitedPoint) -> object:
    return each.home if isinstance(each, AwaitedPoint) else (each.record.id, each.call)


def _needing_no_success(each: Prerequisite | AwaitedPoint) -> Prerequisite | AwaitedPoint:
    if isinstance(each, AwaitedPoint):
        return replace(each, must_succeed=False)
    return each._replace(must_succeed=False)


def inputs_of(earlier: Record) -> Dependencies:
    """What gave a job its files. Raises if one of those jobs is no longer known."""
    return (*_jobs_with_files(earlier), *(p for p in earlier.work.after_points if p.gives_files))


def _jobs_with_files(earlier: Record) -> Iterator[Prerequisite]:
    for awaited in (each for each in earlier.after if each.gives_files):
        if not (record := job_records.recorded(awaited.job.partition(".")[0])):
            message = f"job {earlier.id} had the files of job {awaited.job}, which has been removed"
            raise BundleError(message, "name another with --inputs-from, or use --resume")
        yield Prerequisite.of(awaited, record)
