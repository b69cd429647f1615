"""Changes the saved paths in a job's files as it is laid out, and notes those that stay."""

from __future__ import annotations

import functools
import os
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats import records, rundir
from bundle_runner.relocation import PathSet, relocate
from bundle_runner.run import Run
from bundle_runner.supervision.reused_files import EarlierRun, Inheritance, walk
from bundle_runner.supervision.saved_paths.folders import Folders, own_folders, own_path
from bundle_runner.supervision.saved_paths.outdated import NamedPaths
from bundle_runner.supervision.saved_paths.rewriting import rewrite
from bundle_runner.supervision.saved_paths.search import PathSearch


def relocate_saved_paths(
    run: Run, laid_out: Inheritance, inputs: rundir.Inputs, fresh: Container[str]
) -> rundir.Inputs:
    """Adds to `inputs` what it finds. Of the inherited files, it changes only `fresh` places."""
    search, named = PathSearch(), NamedPaths(run)
    earlier, reachable, relocated = dict(inputs.earlier or {}), set(inputs.reachable), []
    for source in _sources(run, laid_out, inputs):
        earlier |= {top: _as_places(run, folders) for top, folders in source.folders.items()}
        reachable.update([str(source.earlier.top)] if source.earlier.checkpoint else ())
        # Small files come first, since only so much is decompressed.
        for file in sorted(source.files, key=lambda file: file.lstat().st_size):
            place = os.path.relpath(file, run.work)
            tops = {each.top for each in search.mentions(file, source.folders)}
            may_change = place in fresh or place not in inputs.files
            if tops and may_change and rewrite(file, functools.partial(source.change, tops)):
                relocated.append(place)
            for mention in search.mentions(file, tops) if tops else ():
                reachable.add(mention.top)
                named.add(mention, source.folders[mention.top], place)
    stamps = {
        place: rundir.stamp(run.work / place)
        for place in relocated
        if inputs.files.get(place, rundir.RESUMED) != rundir.RESUMED
    }
    records.publish(run.work.parent / rundir.EARLIER_RUNS, _for_guard(inputs, earlier))
    return replace(
        inputs,
        files=inputs.files | stamps,
        earlier=earlier,
        reachable=tuple(sorted(reachable)),
        relocated=tuple(sorted({*inputs.relocated, *relocated})),
        unrelocated=inputs.unrelocated | named.as_record(),
    )


class _Source:
    """The files that the job has from one earlier run."""

    def __init__(
        self, run: Run, laid_out: Inheritance, earlier: EarlierRun, folders: Folders
    ) -> None:
        self._run, self._laid_out = run, laid_out
        self.earlier, self.folders = earlier, folders
        self.files: list[Path] = []
        self.resumed: tuple[str, ...] = ()
        self._kept: dict[str, PathSet] = {}

    def change(self, tops: set[str], text: str) -> str:
        for top in tops:
            if top not in self._kept:
                self._kept[top] = PathSet(self._not_given(top))
            text = relocate(text, self.folders[top], self._kept[top])
        return text

    def _not_given(self, top: str) -> Iterator[str]:
        """That run's paths which stay, since the job has nothing in their place, such as data."""
        if any(f"{home}/".startswith(f"{top}/") for home in self.resumed):
            return
        folders, sources = self.folders[top], self._laid_out.sources
        paths = (path for folder in map(Path, folders) for path in (folder, *walk(folder)))
        for file in filter(_is_file_or_link, paths):
            for path in map(str, (file, *file.parents)):
                if not (own := own_path(path, folders)):
                    break
                giver = sources.get(os.path.relpath(own, self._run.work), self.earlier)
                is_of_its_sweep = bool(giver.folder and self.earlier.folder)
                if os.path.lexists(own) and (giver == self.earlier or is_of_its_sweep):
                    break
                yield path


def _sources(run: Run, laid_out: Inheritance, inputs: rundir.Inputs) -> Iterator[_Source]:
    places: dict[EarlierRun, list[str]] = {earlier: [] for earlier in laid_out.inputs}
    for place, earlier in laid_out.sources.items():
        places[earlier].append(place)
    for earlier, its_inputs in laid_out.inputs.items():
        files = list(filter(_is_file_or_link, (run.work / place for place in places[earlier])))
        source = _Source(run, laid_out, earlier, own_folders(run, earlier, its_inputs))
        own = run.work / run.manifest.cwd / earlier.folder
        if earlier.folder and (common := [f for f in files if not f.is_relative_to(own)]):
            # These files of a sweep lie outside its points' folders, and so do their paths.
            folders = own_folders(run, earlier._replace(folder=""), its_inputs)
            outside = _Source(run, laid_out, earlier, folders)
            outside.files, files = common, [file for file in files if file.is_relative_to(own)]
            yield outside
        source.files = files
        if earlier.checkpoint:
            source.resumed = inputs.resumed
            source.files += _copied_beside_work(run, earlier)
        yield source


def _copied_beside_work(run: Run, resumed: EarlierRun) -> list[Path]:
    """The job's copies of the checkpoints, and of what a point has written into its own folder."""
    names = rundir.outputs_of_point(os.listdir(resumed.home)) if resumed.is_point else ()
    tops = [(run.home if run.spec.homes else run.cwd) / name for name in names]
    paths = (path for top in (run.home / rundir.CHECKPOINT, *tops) for path in (top, *walk(top)))
    return list(filter(_is_file_or_link, paths))


def _is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def _as_places(run: Run, folders: dict[str, str]) -> dict[str, str]:
    return {theirs: os.path.relpath(own, run.work) for theirs, own in folders.items()}


def _for_guard(inputs: rundir.Inputs, earlier: Folders) -> bytes:
    return os.fsencode("\n".join("\0".join(homes) for homes in (inputs.resumed, earlier)))
