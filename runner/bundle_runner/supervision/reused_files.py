"""The files that a job takes from earlier jobs, and passes on to later ones."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.journal import Journal
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.node import say


class FileCounts(NamedTuple):
    written: int
    inherited: int


def count_files(task: Path) -> FileCounts:
    """The plain files that the task passes on, so that a later user of them notices a purge."""
    written = inherited = 0
    for folder in (task, *task.glob(f"{rundir.MORE_FOLDERS}/*")):
        if inputs := read_if_there(rundir.Inputs, folder / rundir.INPUTS):
            work = folder / rundir.WORK
            files = {path for path in _outputs_in(work, inputs) if not path.is_symlink()}
            own = files - {work / place for place in inputs.inherited}
            written, inherited = written + len(own), inherited + len(files - own)
    return FileCounts(written, inherited)


def link_unchanged_inherited(run: Run, home: Path) -> None:
    """Replaces copies with hard links, in a working folder that is done with."""
    inputs = read_if_there(rundir.Inputs, home / rundir.INPUTS)
    if not (inputs and inputs.inherited) or run.spec.homes:  # A sweep's point may run again.
        return
    spare = home / f".{os.urandom(6).hex()}.partial"
    for place, original in inheritance_of(run).files.items():
        copy = home / rundir.WORK / place
        with suppress(OSError):  # The job has removed it, or the file system has no such links.
            is_unchanged = rundir.stamp(copy) == inputs.files.get(place) == rundir.stamp(original)
            if is_unchanged and not os.path.samefile(copy, original):
                os.link(original, spare)
                os.replace(spare, copy)


class Inheritance(NamedTuple):
    """Both are by their places in this job's working folder."""

    files: dict[str, Path]
    links: dict[str, str]


def inheritance_of(run: Run) -> Inheritance:
    """A later job's file wins."""
    found = Inheritance({}, {})
    for awaited in (each for each in run.spec.after if each.gives_files):
        task = Path(awaited.folder, rundir.task_folder(awaited.tasks[0]))
        if (home := _home_of(task, awaited.call)) is None:
            continue
        inputs, work = read_if_there(rundir.Inputs, home / rundir.INPUTS), home / rundir.WORK
        if inputs is None:
            raise HostError(f"the files of job {awaited.job} are gone", "ship that job again")
        work = work.resolve()
        outputs = set(_outputs_in(work, inputs))
        outcome = read_if_there(rundir.Outcome, task / rundir.OUTCOME)
        had = (outcome.outputs or 0) + outcome.inherited if outcome else 0
        if (lost := had - sum(count_files(task))) > 0:
            message = f"a purge has taken {lost:,} of the files of job {awaited.job}"
            raise HostError(message, "ship that job again")
        kept = {folder for output in outputs for folder in (output, *output.parents)} - {work}
        for output in sorted(outputs):
            in_project = os.path.relpath(output, work / inputs.project)
            place = posixpath.normpath(f"{run.manifest.project}/{in_project}")
            found.files.pop(place, None)
            found.links.pop(place, None)
            if place.startswith("../"):
                say(f"note: {in_project} of job {awaited.job} is outside the project, and stays")
            elif not output.is_symlink():
                found.files[place] = output
            elif (target := Path(os.path.realpath(output))) in kept:
                found.links[place] = os.path.relpath(target, output.parent)
            else:
                found.links[place] = str(target)
    return found


def _home_of(task: Path, call: int | None) -> Path | None:
    """What holds the call's working folder. None if it left that unchanged, to the next call."""
    journal = Journal(task, 0)
    journal.catch_up()
    if not journal.owners:  # The task has one working folder.
        return task
    owned = (number for number, owner in journal.owners.items() if owner == call)
    return next((task / rundir.numbered_folder(number) for number in owned), None)


def _outputs_in(work: Path, inputs: rundir.Inputs) -> Iterator[Path]:
    inherited = set(inputs.inherited)
    for folder, subfolders, names in os.walk(work):
        subfolders[:] = [name for name in subfolders if name not in ("__pycache__", ".git")]
        for path in (Path(folder, name) for name in (*subfolders, *names)):
            place = path.relative_to(work).as_posix()
            with suppress(FileNotFoundError):  # That job may be removing its unchanged copies.
                if path.is_symlink():
                    yield from [path] if place not in inputs.links else []
                elif path.is_file():
                    is_changed = inputs.files.get(place) != rundir.stamp(path)
                    yield from [path] if is_changed or place in inherited else []
