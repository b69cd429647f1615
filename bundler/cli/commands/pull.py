from __future__ import annotations

import os
from pathlib import Path

import click

from bundler.cli import console
from bundler.cli.attach import job_from
from bundler.config.units import counted
from bundler.jobs.tracking import outputs
from bundler.report.text import printable
from bundler.sweeps.handle import find_sweep


@click.command()
@console.job_argument
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where to put them. [default: here]",
)
@click.option("--force", is_flag=True, help="Also replace local files that differ.")
@click.option("--checkpoints", is_flag=True, help="Its checkpoints instead, to checkpoints/JOB.")
@console.json_flag
def pull(
    job_id: str | None,
    cluster: str | None,
    to: Path | None,
    force: bool,
    checkpoints: bool,
    as_json: bool,
) -> int:
    """Fetch the files that a job wrote, to where it would have written them here.

    Only what has changed since the last pull is fetched, and the job may still be running.
    Given a sweep's file, it fetches into a folder for each point.

    \b
    Example:
      bundle pull 3fa8 --to runs/first
    """
    sweep, here = find_sweep(job_id, cluster), Path.cwd()
    if sweep:
        owner_id, host, found, folder = sweep.id, sweep.host, sweep.outputs(checkpoints), here
    else:
        job = job_from(job_id, cluster)
        owner_id, host, found = job.record.id, job.host, job.outputs(checkpoints)
        folder = outputs.default_destination(job.record, here)
    folder = (to or (Path("checkpoints", owner_id) if checkpoints else folder)).absolute()
    files: dict[str, list[str]] = {"fetched": [], "current": [], "kept": []}
    for path, verdict in outputs.pull(host, owner_id, found, folder, force):
        files[verdict].append(os.path.relpath(path))
        if verdict == "fetched" and not as_json:
            console.answer(printable(files[verdict][-1]))
    if as_json:
        console.answer_json({"sweep" if sweep else "job": owner_id, **files})
    console.step(
        "pull",
        f"{counted(len(files['fetched']), 'file')} fetched, {len(files['current'])} already here",
    )
    if files["kept"]:
        hint = "replace them with --force, or fetch elsewhere with --to DIR"
        console.error(outputs.left_alone(files["kept"], hint))
        return 2
    return 0
