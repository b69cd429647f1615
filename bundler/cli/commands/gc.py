from __future__ import annotations

import posixpath

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.job_lists import jobs_from
from bundler.config.clusters import LOCAL, default_cluster, find_cluster
from bundler.config.project import Project
from bundler.config.units import counted, parse_time
from bundler.jobs import job_records
from bundler.jobs.handle import JobHandle
from bundler.jobs.housekeeping import DAY, find_garbage
from bundler.jobs.poller import observe
from bundler.jobs.site import Site


@click.command()
@click.argument("job_ids", metavar="[JOB]...", nargs=-1, shell_complete=console.complete_job)
@click.option("--cluster", "name", metavar="NAME", help="Where. [default: as for ship, else local]")
@click.option(
    "--older-than",
    metavar="TIME",
    help="Unused for this long; 0 is all. [default: the retention period]",
)
@click.option("--runs", is_flag=True, help="Also ended jobs, with their results and outputs.")
@click.option("--dry-run", is_flag=True, help="List what would go, and remove nothing.")
@console.json_flag
def gc(
    job_ids: tuple[str, ...],
    name: str | None,
    older_than: str | None,
    runs: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove unused code, uploads, models, data and venvs. What a queued or running job uses stays.

    With JOB, it removes just those ended jobs, with their results and outputs.

    \b
    Example:
      bundle gc --cluster curnagl --older-than 30d --runs --dry-run
    """
    if job_ids and older_than is not None:
        raise BundleError("--older-than does not apply to jobs that are named", "leave it out")
    if job_ids:
        _remove_jobs(jobs_from(job_ids, name), dry_run, as_json)
        return
    project = Project.around()
    cluster = find_cluster(name or default_cluster(project) or LOCAL, project)
    site = Site(project, cluster)
    seconds = (cluster.retention_days or 7) * DAY
    if older_than is not None:
        seconds = 0 if older_than.rstrip("smhd") == "0" else parse_time(older_than, "--older-than")
    host, places = site.host, site.find_places()
    here = {r.folder: r for r in job_records.all_records() if r.address == site.address}
    ended = [record.folder for record in here.values() if record.ended]
    unsure = [record for record in here.values() if not record.ended]
    for scheduler in {record.scheduler for record in unsure}:
        group = [record for record in unsure if record.scheduler == scheduler]
        statuses = zip(group, observe(group), strict=True)
        ended += [record.folder for record, status in statuses if status.has_ended]
    found = find_garbage(host, places, seconds, runs, ended)
    garbage = found.paths if dry_run else host.remove_unused(*found)
    if not dry_run:
        for path in here.keys() & set(garbage):
            job_records.forget(here[path])
    if as_json:
        console.answer_json({"cluster": cluster.name, "dry_run": dry_run, "removed": garbage})
        return
    blobs = [path for path in garbage if posixpath.dirname(path) == f"{places.root}/blobs"]
    listed = sorted(set(garbage).difference(blobs))
    summary = f"{counted(len(listed), 'folder')} and {counted(len(blobs), 'uploaded file')}"
    verb = "would remove" if dry_run else "removed"
    console.answer("\n".join([*listed, f"{verb} {summary} on {cluster.name}"]))


def _remove_jobs(jobs: list[JobHandle], dry_run: bool, as_json: bool) -> None:
    waiting = (record for record in job_records.all_records() if not record.ended)
    needed = {each.folder: record for record in waiting for each in record.after}
    for job in jobs:
        if job.call is not None:
            raise BundleError(f"{job.id} is one call of many", f"name all of {job.record.id}")
        if not job.look().has_ended:
            message = f"job {job.id} is still {job.known().state}, so nothing was removed"
            raise BundleError(message, f"end it first, with `bundle cancel {job.id}`")
        later = needed.get(job.record.folder)
        if later and not JobHandle(later).look().has_ended:
            message = f"job {later.id} still needs job {job.id}, so nothing was removed"
            raise BundleError(message, "wait for it, or cancel it first")
    for job in () if dry_run else jobs:
        job.host.remove([job.record.folder])
        job_records.forget(job.record)
    folders = [job.record.folder for job in jobs]
    if as_json:
        console.answer_json({"dry_run": dry_run, "removed": folders})
    else:
        verb = "would remove" if dry_run else "removed"
        console.answer("\n".join([*folders, f"{verb} {counted(len(jobs), 'job')}"]))
