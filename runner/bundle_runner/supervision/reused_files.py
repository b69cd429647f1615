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
from bundle_runner.system.shared_files import is_listed, names_in

_LARGEST_SMALL = 10_000_000
_CODE = (".py", ".sh")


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
    def top(self) -> Path:
        """The real folder of its point or its task, which has all of its files."""
        own = self.task if self.task and not self.is_point else self.home
        return (own / rundir.WORK).resolve().parent

    @property
    def giver(self) -> str:
        """Tells the sources of a job's files apart. A sweep's points count as one source."""
        return "sweep" if self.folder else str(self.home)

    @property
    def outcome(self) -> rundir.Outcome | None:
        return read_if_there(rundir.Outcome, self.task / rundir.OUTCOME) if self.task else None


class Inheritance(NamedTuple):
    """The keys are places in this job's working folder."""

    files: dict[str, Path]
    links: dict[str, str]
    resumed: set[str]  # The files that count as this job's outputs.
    final: set[str]  # The files that no retry will write again.
    folders: set[str]  # The folders that links point to, which may be empty.
    sources: dict[str, EarlierRun]  # The run that each file or link comes from.
    inputs: dict[EarlierRun, rundir.Inputs]  # What each of those runs began with.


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
    found, earlier = Inheritance({}, {}, set(), set(), set(), {}, {}), earlier_runs(run)
    has_other_inputs = any(each.checkpoint is None for each in earlier)
    laid_out = [(each, _inputs_of(each)) for each in earlier if is_first or not each.checkpoint]
    alike = _laid_out_alike([inputs for each, inputs in laid_out if each.folder])
    bundled = {each.place for each in run.manifest.sources}
    for source, inputs in laid_out:
        files = _EarlierFiles(run, source, inputs, alike)
        found.inputs[source] = inputs
        is_final = (outcome := source.outcome) and outcome.state == "succeeded"
        for place, name, path in files.to_lay_out(bundled):
            is_passed_on = name in files.unchanged
            is_code = place in bundled and place.endswith(_CODE)
            if source.checkpoint and (is_code or (is_passed_on and has_other_inputs)):
                continue
            found.files.pop(place, None)
            found.links.pop(place, None)
            found.final.discard(place)
            if place.startswith("../"):
                say(f"note: {name} of {source.title} is outside the project, and stays")
                continue
            found.sources[place] = source
            if not path.is_symlink():
                found.files[place] = path
                found.resumed.update([place] if source.checkpoint and not is_passed_on else ())
                found.final.update([place] if is_final else ())
            elif target := files.target_of(name):
                found.links[place] = posixpath.relpath(target, posixpath.dirname(place) or ".")
                found.folders.update([target] if path.is_dir() else ())
            else:
                found.links[place] = os.path.realpath(path)
    return found


def _laid_out_alike(points: list[rundir.Inputs]) -> set[str]:
    """The files that all of a sweep's points began with, from earlier jobs or their bundles."""

    def marks(inputs: rundir.Inputs) -> set[tuple[str, object]]:
        stamps = {name: inputs.files.get(name, ()) for name in inputs.inherited}
        # With the point's own path in it, a file has another size.
        stamps |= {name: stamps[name][1:] for name in inputs.relocated if name in stamps}
        return {*inputs.hashes.items(), *stamps.items()}

    return {name for name, _ in set.intersection(*map(marks, points))} if points else set()


class _EarlierFiles:
    """What one earlier run passes on. A name is a path in that run's working folder."""

    def __init__(
        self, run: Run, source: EarlierRun, inputs: rundir.Inputs, alike: set[str]
    ) -> None:
        self._run, self._source, self._inputs = run, source, inputs
        self._work = work = (source.home / rundir.WORK).resolve()
        self._outputs = {self._name_of(path): path for path in _outputs_in(work, inputs)}
        if source.is_point and not source.checkpoint:
            self._outputs = dict(written_beside_work(source.home)) | self._outputs
        links = {n: Path(os.path.realpath(p)) for n, p in self._outputs.items() if p.is_symlink()}
        self._targets = {n: self._name_of(t) for n, t in links.items() if t.is_relative_to(work)}
        self._linked = {target: self._files_at(target) for target in set(self._targets.values())}
        reached = (
            each for files in (self._outputs, *self._linked.values()) for each in files.items()
        )
        self.unchanged = {
            name
            for name, path in reached
            if not path.is_symlink() and inputs.files.get(name) == rundir.stamp(path)
        }
        # Files that all points share keep their places. The others go into the point's folder.
        self._common = self.unchanged & alike
        self._common |= {
            t for t, files in self._linked.items() if files and files.keys() <= self._common
        }

    def to_lay_out(self, bundled: set[str]) -> Iterator[tuple[str, str, Path]]:
        """Yields each file's place in this job, its name and its path.

        What a link leads to comes too, so that no write through the link reaches the earlier run.
        """
        for target, files in self._linked.items():
            for name, path in files.items():
                place = self._place_of(name, target in self._common)
                # The user may have deleted a linked folder's module since the resumed run.
                is_old_code = name != target and name.endswith(_CODE)
                if place not in bundled and not (self._source.checkpoint and is_old_code):
                    yield place, name, path
        for name, path in sorted(self._outputs.items()):
            yield self._place_of(name, name in self._common), name, path

    def target_of(self, link: str) -> str | None:
        """The link's target in this job. Returns None if that is outside the working folder."""
        target = self._targets.get(link)
        place = target and self._place_of(target, target in self._common)
        return place if place and not place.startswith("../") else None

    def _place_of(self, name: str, is_common: bool) -> str:
        if self._source.folder and not is_common:
            return posixpath.normpath(f"{self._run.manifest.cwd}/{self._source.folder}/{name}")
        return place_in(self._run, self._inputs, name)

    def _files_at(self, name: str) -> dict[str, Path]:
        paths = (self._work / name, *walk(self._work / name))
        return {self._name_of(p): p for p in paths if p.is_file() and not p.is_symlink()}

    def _name_of(self, path: Path) -> str:
        return path.relative_to(self._work).as_posix()


def place_in(run: Run, earlier: rundir.Inputs, place: str) -> str:
    """A place in an earlier run's working folder, as the same place of the project in this one."""
    return posixpath.normpath(f"{run.manifest.project}/{posixpath.relpath(place, earlier.project)}")


def removed_by_job(work: Path, inputs: rundir.Inputs) -> dict[str, str]:
    """The bundle's data files that the job has removed or moved, each with its hash."""
    if not inputs.has_copies:
        return inputs.removed
    missing = {place for place in inputs.files if not os.path.lexists(work / place)}
    if any(place.endswith(_CODE) for place in missing):  # That is the sign of a purge.
        return inputs.removed
    return inputs.removed | {p: digest for p, digest in inputs.hashes.items() if p in missing}


def is_small(file: Path) -> bool:
    return file.stat().st_size <= _LARGEST_SMALL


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


def written_beside_work(home: Path) -> Iterator[tuple[str, Path]]:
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
