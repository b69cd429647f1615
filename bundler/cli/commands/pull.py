from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar, get_args

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.named_runs import Run, labels_of, runs_from
from bundler.config.units import counted, printable, show_size
from bundler.jobs import outputs
from bundler.jobs.handle import JobHandle
from bundler.transfer import pull as pulling
from bundler.transfer.fetch import Output
from bundler.transfer.trackers import sync_commands

T = TypeVar("T")


class _Source(NamedTuple):
    kind: str
    owner_id: str
    run: Run
    folder: Path


@click.command()
@console.jobs_argument
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where to put them. [default: their own paths]",
)
@click.option(
    "--only", metavar="GLOB", multiple=True, help="Only these files, as '*.csv' or plots/."
)
@click.option("--exclude", metavar="GLOB", multiple=True, help="Not these files, as '*.pt'.")
@click.option("--watch", is_flag=True, help="Keep the folder current, until the jobs end.")
@click.option("--force", is_flag=True, help="Also replace local files that differ.")
@click.option("--checkpoints", is_flag=True, help="Its checkpoints instead, to checkpoints/JOB.")
@click.option("--dry-run", is_flag=True, help="List what is not here yet, and fetch nothing.")
@console.json_flag
def pull(
    job_ids: tuple[str, ...],
    cluster: str | None,
    to: Path | None,
    only: tuple[str, ...],
    exclude: tuple[str, ...],
    watch: bool,
    force: bool,
    checkpoints: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Fetch the files that a job wrote, to where it would have written them here.

    Only what has changed since the last pull is fetched, and the job may still be running.
    Several jobs each get a folder, by their name or else their id. So do a sweep's points.

    \b
    Example:
      bundle pull 3fa8 --to runs/first
      bundle pull sweep.yaml --to runs --exclude '*.pt' --watch
    """
    if watch and dry_run:
        raise BundleError("--watch and --dry-run are both given", "keep one")
    sources = _sources(runs_from(job_ids, cluster), len(job_ids) > 1, to, checkpoints)

    def wanted(source: _Source, may_warn: bool = True) -> list[Output]:
        found = outputs.wait_for_outputs(lambda: source.run.outputs(checkpoints), only, exclude)
        if only and not found and may_warn:
            message = f"{source.kind} {source.owner_id} has written no {' or '.join(only)}"
            console.labelled("warning", message)
        return found

    if dry_run:
        _show_sizes(
            [(source, outputs.require_visible(wanted(source))) for source in sources], as_json
        )
        return 0
    fetched: dict[str, pulling.Verdict] = {}  # The files that any round has fetched.
    documents, verdicts = [], dict[str, pulling.Verdict]()
    has_ended = (lambda: all(source.run.has_ended() for source in sources)) if watch else None
    for is_last in outputs.pulling_rounds(has_ended):
        for source in sources:
            found, run = wanted(source, is_last), source.run
            own = _by_relative_path(
                pulling.pull(run.host, source.owner_id, found, source.folder, force)
            )
            new = sorted(path for path in own if own[path] == "fetched" and path not in fetched)
            if new and not as_json:
                console.answer("\n".join(map(printable, new)))
            fetched |= dict.fromkeys(new, "fetched")
            if is_last:
                own |= {path: "fetched" for path in fetched if own.get(path) == "current"}
                documents.append({source.kind: source.owner_id, **_summed_up(own)})
                verdicts |= own
    if as_json:
        console.answer_json({"jobs": documents} if job_ids[1:] else documents[0])
    hint = "replace them with --force, or fetch elsewhere with --to DIR"
    errors = list(pulling.errors_of(verdicts, hint))
    for error in errors:
        console.error(error)
    return errors[0].exit_code if errors else 0


def _sources(
    runs: Sequence[Run], has_several: bool, to: Path | None, checkpoints: bool
) -> list[_Source]:
    here, sources = Path.cwd(), []
    for run, label in zip(runs, labels_of(runs), strict=True):
        is_job = isinstance(run, JobHandle)
        home = outputs.default_destination(run.record, here) if isinstance(run, JobHandle) else here
        # A point's files are listed under its name already.
        is_point = (
            run.record.work.homes and run.call is not None
            if isinstance(run, JobHandle)
            else run.found.point
        )
        name = "" if is_point and label == run.name else outputs.folder_name(label)
        if checkpoints and not to:
            folder = Path("checkpoints", name)
        else:
            folder = (to or here) / name if has_several else to or home
        sources.append(_Source("job" if is_job else "sweep", run.record.id, run, folder.absolute()))
    return sources


def _summed_up(verdicts: dict[str, pulling.Verdict]) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {verdict: [] for verdict in get_args(pulling.Verdict)}
    for path in sorted(verdicts):
        files[verdicts[path]].append(path)
    fetched = counted(len(files["fetched"]), "file")
    console.step("pull", f"{fetched} fetched, {len(files['current'])} already here")
    for line in sync_commands(verdicts):
        console.step("upload", line)
    return files


def _show_sizes(wanted: Sequence[tuple[_Source, list[Output]]], as_json: bool) -> None:
    sizes: dict[str, int] = {}
    for source, found in wanted:
        sizes |= _by_relative_path(
            pulling.to_fetch(source.run.host, source.owner_id, found, source.folder)
        )
    if as_json:
        files = [{"path": path, "bytes": size} for path, size in sizes.items()]
        console.answer_json({"dry_run": True, "files": files})
    elif sizes:
        console.answer(console.table([(show_size(size), path) for path, size in sizes.items()]))
    total = f"{counted(len(sizes), 'file')}, {show_size(sum(sizes.values()))}"
    console.step("dry run", f"it would fetch {total}")


def _by_relative_path(by_path: dict[str, T]) -> dict[str, T]:
    relative = functools.cache(os.path.relpath)  # It is slow, and files share their folders.

    def shown(path: str) -> str:
        folder, _, name = path.rpartition("/")
        return f"{relative(folder or '/')}/{name}".removeprefix("./")

    return {shown(path): value for path, value in by_path.items()}
