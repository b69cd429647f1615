from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, get_args

import click

from bundler.cli import console
from bundler.cli.job_lists import jobs_from
from bundler.config.units import counted, printable
from bundler.jobs import outputs
from bundler.sweeps.handle import find_sweep
from bundler.transfer import pull as pulling
from bundler.transfer.fetch import Output
from bundler.transfer.trackers import sync_commands
from bundler.transport.base import Host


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
@click.option("--force", is_flag=True, help="Also replace local files that differ.")
@click.option("--checkpoints", is_flag=True, help="Its checkpoints instead, to checkpoints/JOB.")
@console.json_flag
def pull(
    job_ids: tuple[str, ...],
    cluster: str | None,
    to: Path | None,
    only: tuple[str, ...],
    force: bool,
    checkpoints: bool,
    as_json: bool,
) -> int:
    """Fetch the files that a job wrote, to where it would have written them here.

    Only what has changed since the last pull is fetched, and the job may still be running.
    Several jobs each get a folder, named by the id. So do the points of a sweep's file.

    \b
    Example:
      bundle pull 3fa8 --to runs/first
    """
    here, has_several = Path.cwd(), len(job_ids) > 1
    if not has_several and (sweep := find_sweep(next(iter(job_ids), None), cluster)):
        sources = [_Source("sweep", sweep.id, sweep.host, sweep.outputs(checkpoints), here)]
    else:
        sources = []
        for job in jobs_from(job_ids, cluster):
            home = outputs.default_destination(job.record, here)
            sources.append(_Source("job", job.record.id, job.host, job.outputs(checkpoints), home))
    documents = []
    verdicts: dict[str, pulling.Verdict] = {}
    for kind, owner_id, host, found, home in sources:
        if checkpoints and not to:
            folder = Path("checkpoints", owner_id)
        else:
            folder = (to or here) / owner_id if has_several else to or home
        wanted = outputs.matching(found, only)
        if only and not wanted:
            console.labelled("warning", f"{kind} {owner_id} has written no {' or '.join(only)}")
        own = _with_relative_paths(pulling.pull(host, owner_id, wanted, folder.absolute(), force))
        files: dict[str, list[str]] = {verdict: [] for verdict in get_args(pulling.Verdict)}
        for path in sorted(own):
            files[own[path]].append(path)
        if files["fetched"] and not as_json:
            console.answer("\n".join(map(printable, files["fetched"])))
        fetched = counted(len(files["fetched"]), "file")
        console.step("pull", f"{fetched} fetched, {len(files['current'])} already here")
        for line in sync_commands(own):
            console.step("upload", line)
        documents.append({kind: owner_id, **files})
        verdicts |= own
    if as_json:
        console.answer_json({"jobs": documents} if has_several else documents[0])
    hint = "replace them with --force, or fetch elsewhere with --to DIR"
    errors = list(pulling.errors_of(verdicts, hint))
    for error in errors:
        console.error(error)
    return errors[0].exit_code if errors else 0


class _Source(NamedTuple):
    kind: str
    owner_id: str
    host: Host
    found: Iterable[Output]
    home: Path


def _with_relative_paths(verdicts: dict[str, pulling.Verdict]) -> dict[str, pulling.Verdict]:
    relative = functools.cache(os.path.relpath)  # It is slow, and files share their folders.

    def shown(path: str) -> str:
        folder, _, name = path.rpartition("/")
        return f"{relative(folder or '/')}/{name}".removeprefix("./")

    return {shown(path): verdict for path, verdict in verdicts.items()}
