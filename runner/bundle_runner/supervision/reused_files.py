"""The files that a job takes from earlier jobs, and passes on to later ones."""

from __future__ import annotations

import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.journal import Journal
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.node import say
from bundle_runner.system.shared_files import is_listed, names_in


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


class EarlierRun(NamedTuple):
    """A job or a sweep's point whose files this task gets."""

    title: str
    home: Path  # It holds the working folder.
    task: Path | None  # It holds the outcome. A point may have outlasted its job.
    is_point: bool = False
    folder: str = ""  # Its outputs go into a folder of this name.
    checkpoint: Path | None = None  # It is set if this task resumes that run.

    @property
    def outcome(self) -> rundir.Outcome | None:
        return read_if_there(rundir.Outcome, self.task / rundir.OUTCOME) if self.task else None


class Inheritance(NamedTuple):
    """The keys are places in this job's working folder."""

    files: dict[str, Path]
    links: dict[str, str]
    resumed: set[str]  # The files that count as this job's outputs.
    final: set[str]  # The files that no retry will write again.
    folders: set[str]  # The empty folders that links point to.


def earlier_runs(run: Run) -> list[EarlierRun]:
    """The one that is resumed comes last, so that its files win."""
    found = []
    for awaited in (each for each in run.spec.after if each.gives_files):
        task = Path(awaited.folder, rundir.task_folder(awaited.tasks[0]))
        if home := _home_of(task, awaited.call):
            checkpoint = task / awaited.checkpoint if awaited.checkpoint else None
            found.append(EarlierRun(f"job {awaited.job}", home, task, checkpoint=checkpoint))
    for point in (each for each in run.awaited_points if each.gives_files):
        home, its_task = Path(point.home), Path(point.task) if point.task else None
        if point.has_own_folder and not (point.must_succeed or is_listed(home / rundir.INPUTS)):
            continue  # It has ended before it began.
        checkpoint = home / rundir.CHECKPOINT if point.is_resumed else None
        folder = point.name if point.has_own_folder else ""
        found.append(
            EarlierRun(f"the point {point.name}", home, its_task, True, folder, checkpoint)
        )
    return sorted(found, key=lambda each: each.checkpoint is not None)


def inheritance_of(run: Run, is_first: bool) -> Inheritance:
    """A later run's file wins. A run is resumed only into a new working folder, as `is_first`."""
    found, earlier = Inheritance({}, {}, set(), set(), set()), earlier_runs(run)
    has_other_inputs = any(each.checkpoint is None for each in earlier)
    laid_out = [(each, _inputs_of(each)) for each in earlier if is_first or not each.checkpoint]
    apart = [inputs for each, inputs in laid_out if each.folder]
    shared = Counter(
        (place, inputs.files.get(place)) for inputs in apart for place in inputs.inherited
    )
    code = {each.place for each in run.manifest.sources if each.place.endswith((".py", ".sh"))}
    for source, inputs in laid_out:
        work, inherited = (source.home / rundir.WORK).resolve(), set(inputs.inherited)
        outputs = {path.relative_to(work).as_posix(): path for path in _outputs_in(work, inputs)}
        if source.is_point and not source.checkpoint:
            outputs = dict(_beside_work(source.home)) | outputs
        kept = {folder for path in outputs.values() for folder in (path, *path.parents)} - {work}
        is_final = (outcome := source.outcome) and outcome.state == "succeeded"
        for name, path in sorted(outputs.items()):
            is_passed_on = name in inherited and inputs.files.get(name) == rundir.stamp(path)
            # What all of a sweep's points have inherited alike keeps its own place.
            is_shared = is_passed_on and shared[name, inputs.files[name]] == len(apart)
            if source.folder and not is_shared:
                place = posixpath.normpath(f"{run.manifest.cwd}/{source.folder}/{name}")
            else:
                place = place_in(run, inputs, name)
            if source.checkpoint and (place in code or (is_passed_on and has_other_inputs)):
                continue
            found.files.pop(place, None)
            found.links.pop(place, None)
            found.final.discard(place)
            if place.startswith("../"):
                say(f"note: {name} of {source.title} is outside the project, and stays")
            elif not path.is_symlink():
                found.files[place] = path
                found.resumed.update([place] if source.checkpoint and not is_passed_on else ())
                found.final.update([place] if is_final else ())
            elif (target := Path(os.path.realpath(path))) in kept or (
                source.checkpoint and target.is_relative_to(work)
            ):
                found.links[place] = os.path.relpath(target, path.parent)
            elif target.is_relative_to(work) and target.is_dir() and not os.listdir(target):
                found.links[place] = link = os.path.relpath(target, path.parent)
                found.folders.add(posixpath.normpath(f"{place}/../{link}"))
            else:
                found.links[place] = str(target)
    return found


def place_in(run: Run, earlier: rundir.Inputs, place: str) -> str:
    """A place in an earlier run's working folder, as the same place of the project in this one."""
    return posixpath.normpath(f"{run.manifest.project}/{posixpath.relpath(place, earlier.project)}")


def removed_by_job(work: Path, inputs: rundir.Inputs) -> dict[str, str]:
    """The bundle's data files that the job has removed or moved, each with its hash."""
    if not inputs.has_copies:
        return inputs.removed
    missing = {place for place in inputs.files if not os.path.lexists(work / place)}
    if any(place.endswith((".py", ".sh")) for place in missing):  # That is the sign of a purge.
        return inputs.removed
    return inputs.removed | {p: digest for p, digest in inputs.hashes.items() if p in missing}


def link_unchanged_inherited(run: Run, home: Path) -> None:
    """Replaces copies with hard links, in a working folder that is done with."""
    inputs = read_if_there(rundir.Inputs, home / rundir.INPUTS)
    if not (inputs and run.has_earlier_files):
        return
    spare, found = home / f".{os.urandom(6).hex()}.partial", inheritance_of(run, is_first=True)
    for place in found.final:
        copy, original = home / rundir.WORK / place, found.files[place]
        with suppress(OSError):  # The job has removed it, or the file system has no such links.
            is_as_laid_out = inputs.files.get(place) in (rundir.stamp(copy), rundir.RESUMED)
            is_unchanged = is_as_laid_out and rundir.stamp(copy) == rundir.stamp(original)
            if is_unchanged and not os.path.samefile(copy, original):
                os.link(original, spare)
                os.replace(spare, copy)


def _inputs_of(source: EarlierRun) -> rundir.Inputs:
    """Raises if some of the run's files are gone, unless its user has removed them."""
    inputs = read_if_there(rundir.Inputs, source.home / rundir.INPUTS)
    if inputs is None:
        message = f"{source.title} has no files: it never began, or they were removed"
        raise HostError(message, "ship that again")
    if is_listed(source.home / rundir.PRUNED):
        say(f"note: `bundle gc` has removed some of the files of {source.title}")
    elif source.task and (outcome := source.outcome):
        lost = (outcome.outputs or 0) + outcome.inherited - sum(count_files(source.task))
        if lost > 0:
            message = f"a purge has taken {lost:,} of the files of {source.title}"
            raise HostError(message, "ship that again")
    return inputs


def _home_of(task: Path, call: int | None) -> Path | None:
    """What holds the call's working folder. None if it left that unchanged, to the next call."""
    journal = Journal(task, 0)
    journal.catch_up()
    if not journal.owners:  # The task has one working folder.
        return task
    owned = (number for number, owner in journal.owners.items() if owner == call)
    return next((task / rundir.numbered_folder(number) for number in owned), None)


def _beside_work(home: Path) -> Iterator[tuple[str, Path]]:
    """What a point has written into its own folder, which `inject` or Hydra names to it."""
    for name in rundir.outputs_of_point(names_in(home)):
        for path in (home / name, *(home / name).rglob("*")):
            if path.is_symlink() or path.is_file():
                yield path.relative_to(home).as_posix(), path


def _outputs_in(work: Path, inputs: rundir.Inputs) -> Iterator[Path]:
    inherited = set(inputs.inherited)
    for path in walk(work):
        place = path.relative_to(work).as_posix()
        with suppress(FileNotFoundError):  # That job may be removing its unchanged copies.
            if path.is_symlink():
                yield from [path] if place not in inputs.links else []
            elif path.is_file():
                is_changed = inputs.files.get(place) != rundir.stamp(path)
                yield from [path] if is_changed or place in inherited else []


def walk(work: Path) -> Iterator[Path]:
    """The files, links and folders of a working folder, without Python's and git's own."""
    for folder, subfolders, names in os.walk(work):
        subfolders[:] = [name for name in subfolders if name not in ("__pycache__", ".git")]
        yield from (Path(folder, name) for name in (*subfolders, *names))
