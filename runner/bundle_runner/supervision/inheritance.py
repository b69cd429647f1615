"""`--inputs-from`: the files and links that earlier jobs wrote, or had inherited themselves."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.node import say


class Inheritance(NamedTuple):
    """Both are by their places in this job's working folder."""

    files: dict[str, Path]
    links: dict[str, str]


def inheritance_of(run: Run) -> Inheritance:
    """A later job's file wins."""
    found = Inheritance({}, {})
    for awaited in (each for each in run.spec.after if each.gives_files):
        task = Path(awaited.folder, rundir.task_folder(awaited.tasks[0]))
        inputs, work = read_if_there(rundir.Inputs, task / rundir.INPUTS), task / rundir.WORK
        if inputs is None:
            raise HostError(f"the files of job {awaited.job} are gone", "ship that job again")
        work = work.resolve()
        outputs = set(_outputs_in(work, inputs))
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
