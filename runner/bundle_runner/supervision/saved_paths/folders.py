"""Which of a job's folders stands for each folder of an earlier run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.reused_files import EarlierRun, earlier_runs, place_in
from bundle_runner.system.shared_files import is_listed, names_in

# For the folder of each earlier task or point: some paths in it, each with the job's own.
# A path that stands for itself is one that the job has no place for.
Folders = dict[str, dict[str, str]]


def own_folders(run: Run, source: EarlierRun, inputs: rundir.Inputs) -> Folders:
    """Covers `source` and the runs before it, whose paths it may have passed on."""
    paths = (_of_resumed if source.checkpoint else _of_input)(run, source, inputs)
    direct = {os.path.normpath(theirs): os.path.normpath(own) for theirs, own in paths.items()}
    found: Folders = {}
    for top, folders in _before(source, inputs).items():
        found[top] = {
            older + inner.removeprefix(between): own
            for older, between in folders.items()
            for inner, own in direct.items()
            if inner.startswith(f"{between}/")
        }
        for older, between in folders.items():
            if own := older if older == between else own_path(between, direct):
                found[top][older] = own
    return found | {str(source.top): direct}


def own_path(path: str, folders: Mapping[str, str]) -> str | None:
    """Returns None if the job has no place for that path."""
    around = [folder for folder in folders if f"{path}/".startswith(f"{folder}/")]
    inner = max(around, key=len, default=None)
    return None if inner is None else folders[inner] + path.removeprefix(inner)


def as_places(run: Run, folders: Mapping[str, str]) -> dict[str, str]:
    return {theirs: os.path.relpath(own, run.work) for theirs, own in folders.items()}


def _of_resumed(run: Run, source: EarlierRun, inputs: rundir.Inputs) -> dict[Path, Path]:
    home = source.home
    folders = {home: run.home, home / rundir.WORK / inputs.project: run.work / run.manifest.project}
    if source.checkpoint:
        folders[source.checkpoint] = run.home / rundir.CHECKPOINT
    if not run.spec.homes:
        folders |= {home / name: run.cwd / name for name in _beside_work(source)}
    return folders | {theirs.resolve(): own for theirs, own in folders.items() if theirs.is_dir()}


def _of_input(run: Run, source: EarlierRun, inputs: rundir.Inputs) -> dict[Path, Path]:
    work = (source.home / rundir.WORK).resolve()
    own = run.work / run.manifest.project
    if source.folder:
        own = run.work / run.manifest.cwd / source.folder
    folders = {}
    if source.is_point:  # The job has what its code wrote into its folder, and none of the rest.
        given = {name for name in _beside_work(source) if not os.path.lexists(work / name)}
        rest = (source.top / name for name in names_in(source.top) if name not in given)
        folders = {path: path for path in rest if not path.name.startswith(".")}
        folders[source.top] = own if source.folder else run.work / place_in(run, inputs, ".")
    if not source.folder:
        return folders | {work / inputs.project: own}
    folders[work] = own
    # What all of a sweep's points began with lies outside their folders.
    names = {Path(os.path.relpath(place, inputs.project)).parts[0] for place in inputs.files}
    for name in names:
        if not os.path.lexists(own / inputs.project / name):
            folders[work / inputs.project / name] = run.work / run.manifest.project / name
    return folders


def _beside_work(source: EarlierRun) -> list[str]:
    return rundir.outputs_of_point(names_in(source.home)) if source.is_point else []


def _before(source: EarlierRun, inputs: rundir.Inputs) -> Folders:
    """The `own_folders` that the earlier run had."""
    if inputs.earlier is not None:
        work = (source.home / rundir.WORK).resolve()
        return {
            top: {theirs: os.path.normpath(work / place) for theirs, place in places.items()}
            for top, places in inputs.earlier.items()
        }
    # Earlier releases did not record them.
    found: Folders = {}
    if source.task and is_listed(source.task.parents[1] / rundir.SPEC):
        run = Run.open(source.task.parents[1], int(source.task.name))
        for older in earlier_runs(run):
            if its_inputs := read_if_there(rundir.Inputs, older.home / rundir.INPUTS):
                found |= own_folders(run, older, its_inputs)
    return found
