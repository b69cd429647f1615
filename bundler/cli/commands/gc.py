from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.config.clusters import LOCAL, default_cluster
from bundler.config.project import Project
from bundler.config.units import counted, parse_time_or_zero, printable, show_size
from bundler.jobs import job_records
from bundler.jobs.disk_usage import STORES, paths_to_free
from bundler.jobs.finding import FoundSweep, adopted, find_known, jobs_at
from bundler.jobs.handle import JobHandle
from bundler.jobs.housekeeping import DAY, find_garbage
from bundler.jobs.job_records import Record
from bundler.jobs.poller import observe
from bundler.jobs.removing import Removal, plan_removal, unpulled_of
from bundler.jobs.site import Site
from bundler.transfer.fetch import Output

_MOST_NAMED = 10
_SHORTEST_ID = 4  # A shorter start of an id may be the name of a job that is gone.
_STORED = rf"({'|'.join(STORES)})/[^/]{{{_SHORTEST_ID},}}"


@click.command()
@click.argument("names", metavar="[JOB]...", nargs=-1, shell_complete=console.complete_job)
@click.option("--cluster", metavar="NAME", help="Where. [default: as for ship, else local]")
@click.option(
    "--older-than",
    metavar="TIME",
    help="Unused for this long; 0 is all. [default: the retention period]",
)
@click.option("--runs", is_flag=True, help="Also ended jobs, with their results and outputs.")
@click.option("--only", metavar="GLOB", multiple=True, help="Only these of JOB's files, as '*.pt'.")
@click.option("--checkpoints", is_flag=True, help="Only what is in JOB's checkpoint folder.")
@click.option("--yes", is_flag=True, help="Do not ask about outputs that were never pulled.")
@click.option("--dry-run", is_flag=True, help="List what would go, and remove nothing.")
@console.json_flag
def gc(
    names: tuple[str, ...],
    cluster: str | None,
    older_than: str | None,
    runs: bool,
    only: tuple[str, ...],
    checkpoints: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove unused code, uploads, models, data and venvs. What a queued or running job uses stays.

    With JOB, it removes just those ended jobs or sweeps, with their results and outputs. It also
    takes a venv, a data set or a model as `bundle du` names it.

    \b
    Example:
      bundle gc --cluster curnagl --older-than 30d --runs --dry-run
      bundle gc sweep.yaml --only '*.pt'
    """
    if names and older_than is not None:
        raise BundleError("--older-than does not apply to jobs that are named", "leave it out")
    stored = [name for name in names if re.fullmatch(_STORED, name)]
    if (only or checkpoints) and (stored or not names):
        raise BundleError("--only and --checkpoints are for jobs and sweeps", "name those alone")
    if stored and len(stored) < len(names):
        raise BundleError(f"{stored[0]} cannot be removed together with jobs", "name it apart")
    asks = console.is_interactive() and not (yes or dry_run)
    if names and not stored:
        where = adopted(cluster) if cluster else None
        found_runs = (_find(name, where.cluster.name if where else None) for name in names)
        removals = [plan_removal(run, checkpoints, only) for run in found_runs]
        _remove_runs(removals, bool(only or checkpoints), asks, dry_run, as_json)
        return
    site = Site.named(cluster or default_cluster(Project.around()) or LOCAL)
    seconds = 0 if stored else (site.cluster.retention_days or 7) * DAY
    if older_than is not None:
        seconds = parse_time_or_zero(older_than, "--older-than")
    host, places = site.host, site.find_places()
    if runs and asks:  # Another machine's jobs have outputs too.
        jobs_at(site)
    here = {r.folder: r for r in job_records.all_records() if r.address == site.address}
    found = find_garbage(host, places, seconds, runs and not stored, _ended(list(here.values())))
    if stored:
        paths = {path for name in stored for path in paths_to_free(site, name, found.paths)}
        found = found._replace(paths=sorted(paths))
    if asks:
        jobs = (JobHandle(here[path]) for path in found.paths if path in here)
        _confirm({f"job {job.id}": unpulled_of(job) for job in jobs})
    garbage = found.paths if dry_run else host.remove_unused(*found)
    if not dry_run:
        for path in here.keys() & set(garbage):
            job_records.forget(here[path])
    if as_json:
        console.answer_json({"cluster": site.cluster.name, "dry_run": dry_run, "removed": garbage})
        return
    blobs = [path for path in garbage if posixpath.dirname(path) == f"{places.root}/blobs"]
    listed = sorted(set(garbage).difference(blobs))
    summary = f"{counted(len(listed), 'folder')} and {counted(len(blobs), 'uploaded file')}"
    verb = "would remove" if dry_run else "removed"
    console.answer("\n".join([*listed, f"{verb} {summary} on {site.cluster.name}"]))


def _find(name: str, cluster: str | None) -> JobHandle | FoundSweep:
    run, start = find_known(name, cluster), name.removeprefix("sweep-")
    is_by_id = run.record.id.startswith(name.lower()) and name != run.record.id
    own_name = run.name if isinstance(run, JobHandle) else run.record.name
    if is_by_id and len(start) < _SHORTEST_ID and name != own_name:
        message = f"{name!r} is too short a start of an id to remove {run.record.id} by it"
        raise BundleError(message, f"give {_SHORTEST_ID} characters or more")
    return run


def _ended(records: Sequence[Record]) -> list[str]:
    """The folders of those that have ended."""
    ended = [record.folder for record in records if record.ended]
    unsure = [record for record in records if not record.ended]
    for scheduler in {record.scheduler for record in unsure}:
        group = [record for record in unsure if record.scheduler == scheduler]
        statuses = zip(group, observe(group), strict=True)
        ended += [record.folder for record, status in statuses if status.has_ended]
    return ended


def _remove_runs(
    removals: Sequence[Removal], are_files: bool, asks: bool, dry_run: bool, as_json: bool
) -> None:
    if asks:
        _confirm({removal.title: removal.lost() for removal in removals})
    for removal in () if dry_run else removals:
        removal.carry_out()
    paths = list(dict.fromkeys(path for removal in removals for path in removal.paths))
    if as_json:
        console.answer_json({"dry_run": dry_run, "removed": paths})
        return
    titles = list(dict.fromkeys(removal.title for removal in removals))
    are_jobs = all(title.startswith("job ") for title in titles)
    what = counted(len(titles), "job") if are_jobs else ", ".join(titles)
    summary = f"{counted(len(paths), 'file')} of {what}" if are_files else what
    verb = "would remove" if dry_run else "removed"
    console.answer("\n".join(map(printable, [*paths, f"{verb} {summary}"])))


def _confirm(lost: dict[str, list[Output]]) -> None:
    lines = [
        f"{title} has {counted(len(own), 'file')} ({show_size(sum(o.file.size for o in own))}) "
        f"that no pull has fetched, such as {own[0].file.path}"
        for title, own in lost.items()
        if own
    ]
    for line in lines[:_MOST_NAMED]:
        console.say(printable(line))
    if lines[_MOST_NAMED:]:
        console.say(f"and so have {len(lines) - _MOST_NAMED:,} more")
    if lines and not click.confirm("Remove them all the same?", err=True):
        raise BundleError("nothing was removed", "fetch them first, with `bundle pull JOB`")
