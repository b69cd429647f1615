"""Removes jobs, sweeps or some of their files from a host, and says what would be lost."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundler.jobs import job_records, outputs, sweep_records
from bundler.jobs.finding import FoundSweep, latest_jobs, sweep_of
from bundler.jobs.handle import JobHandle, look_at
from bundler.jobs.job_records import Record
from bundler.jobs.site import Site
from bundler.transfer.fetch import Output
from bundler.transfer.pull import never_pulled
from bundler.transport.base import Host, Upload


class Removal(NamedTuple):
    """A planned removal. Nothing is removed until `carry_out` is called."""

    title: str
    host: Host
    paths: list[str]
    lost: Callable[[], list[Output]]  # The files that go, and that were never pulled.
    pruned: Sequence[str] = ()  # The folders of the tasks or points that lose only some files.
    forget: Callable[[], object] = lambda: None
    copies: Sequence[str] = ()  # Those in a backup, from which a later job would restore them.

    def carry_out(self) -> None:
        self.host.remove([*self.paths, *self.copies])
        self.host.put([Upload.of(f"{home}/{rundir.PRUNED}", b"") for home in self.pruned])
        self.forget()


def plan_removal(
    run: JobHandle | FoundSweep, checkpoints: bool = False, only: Sequence[str] = ()
) -> Removal:
    """With `checkpoints` or `only`, just those files go, and the run stays."""
    if isinstance(run, JobHandle) and (point := sweep_of(run)) and not _was_run_again(run):
        run = point
    if isinstance(run, JobHandle):
        return _of_job(run, checkpoints, only)
    return _of_sweep(run, checkpoints, only)


def remove(
    run: JobHandle | FoundSweep, only: str | Sequence[str] | None, checkpoints: bool
) -> None:
    """An empty list of patterns names no file, so it removes nothing."""
    if only is None or only:
        plan_removal(run, checkpoints, [only] if isinstance(only, str) else only or ()).carry_out()


def _was_run_again(job: JobHandle) -> bool:
    """Whether the folder of one of its points now holds a later job's files."""
    record, homes = job.record, job.record.work.homes
    latest = latest_jobs(record.address.name, homes if job.call is None else homes[job.call :][:1])
    return any(each.record.id != record.id for each in latest.values())


def _of_job(job: JobHandle, checkpoints: bool, only: Sequence[str]) -> Removal:
    record, title = job.record, f"job {job.id}"
    if job.call is not None:
        raise BundleError(f"{job.id} is one call of many", f"name all of {record.id}")
    if (checkpoints or only) and _was_run_again(job):
        message = f"the points of job {job.id} have been run again, so their files are not its own"
        raise BundleError(message, "name the sweep, or one of its points")
    homes = record.work.homes if checkpoints or only else ()
    _refuse_unless_unused(title, job.id, [job], [record.folder, *homes])
    if checkpoints or only:
        return _of_some_files(title, job.host, job.outputs, checkpoints, only)
    lost, forget = (
        functools.partial(unpulled_of, job),
        functools.partial(job_records.forget, record),
    )
    return Removal(title, job.host, [record.folder], lost, (), forget)


def unpulled_of(job: JobHandle) -> list[Output]:
    if job.record.work.homes:  # The files of a sweep's points stay in their own folders.
        return []
    tasks = job.begun()
    listed = (
        outputs.list_outputs(job.host, job.tracker, tasks, None, kind) for kind in (False, True)
    )
    return never_pulled(output for own in listed for output in own)


def _of_sweep(found: FoundSweep, checkpoints: bool, only: Sequence[str]) -> Removal:
    sweep, point, site = found.record, found.point, Site.named(found.record.cluster)
    title = f"the point {point.name}" if point else f"the sweep {sweep.name}"
    on_cluster = [each for each in sweep_records.all_sweeps() if each.cluster == sweep.cluster]
    own = [each for each in on_cluster if (each.file, each.root) == (sweep.file, sweep.root)]
    shared = {folder for each in on_cluster if each not in own for folder in each.folders}
    homes = [point.folder] if point else [f for each in own for f in (*each.folders, *each.earlier)]
    homes = [home for home in dict.fromkeys(homes) if home not in shared]
    of_sweeps = (s for s in job_records.summaries() if s.has_points and s.cluster == sweep.cluster)
    jobs = [r for r in job_records.records_of(of_sweeps) if not set(r.work.homes).isdisjoint(homes)]
    if point and not homes:
        message = f"{title} belongs to another file's sweep too, so nothing was removed"
        raise BundleError(message, "remove one of those sweeps first")
    if point and sweep.earlier and not (sweep.members[1:] or checkpoints or only):
        message = f"{title} is its sweep's only one, and the sweep still has earlier folders"
        raise BundleError(message, f"`bundle gc {sweep.id}` removes all of them")
    name = point.name if point else sweep.id
    _refuse_unless_unused(title, name, list(latest_jobs(sweep.cluster, homes).values()), homes)

    def files(are_checkpoints: bool) -> Iterator[Output]:
        for home in homes:
            yield from outputs.outputs_of_point(site.host, home, are_checkpoints)

    if checkpoints or only:
        return _of_some_files(title, site.host, files, checkpoints, only)
    gone = [record for record in jobs if set(record.work.homes) <= set(homes)]

    def forget() -> None:
        for record in gone:
            job_records.forget(record)
        for each in own:
            members = tuple(member for member in each.members if member.folder not in homes)
            if point and members:
                sweep_records.save(
                    replace(each, members=members, submitted=each.submitted + 1e-3), site
                )
            else:
                sweep_records.forget(each, site)

    paths = [*homes, *(record.folder for record in gone)]
    return Removal(
        title, site.host, paths, lambda: never_pulled([*files(False), *files(True)]), (), forget
    )


def _of_some_files(
    title: str,
    host: Host,
    files: Callable[[bool], Iterator[Output]],
    checkpoints: bool,
    only: Sequence[str],
) -> Removal:
    listed = outputs.require_visible(outputs.wait_for_outputs(lambda: files(checkpoints)))
    chosen = outputs.matching(listed, only, at_any_depth=False)
    homes = sorted({output.home for output in chosen if output.home})
    places = list(map(outputs.with_backup, chosen))
    paths, copies = [path for path, _ in places], [copy for _, copy in places]
    return Removal(title, host, paths, lambda: never_pulled(chosen), homes, copies=copies)


def _refuse_unless_unused(
    title: str, name: str, jobs: Sequence[JobHandle], folders: Sequence[str]
) -> None:
    look_at(jobs)
    if going := next((job for job in jobs if not job.known().has_ended), None):
        message = f"{title} is still {going.known().state}, so nothing was removed"
        raise BundleError(message, f"end it first, with `bundle cancel {name}`")
    waiting = job_records.records_of(each for each in job_records.summaries() if not each.has_ended)
    for later in (record for record in waiting if _needs(record, set(folders))):
        if not JobHandle(later).look().has_ended:
            message = f"job {later.id} still needs {title}, so nothing was removed"
            raise BundleError(message, "wait for it, or cancel it first")


def _needs(record: Record, folders: set[str]) -> bool:
    awaited = (*(a.folder for a in record.after), *(p.home for p in record.work.after_points))
    return not folders.isdisjoint(awaited)
