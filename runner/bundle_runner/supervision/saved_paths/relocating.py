"""Changes the saved paths in a job's files as it is laid out, and notes those that stay."""

from __future__ import annotations

import functools
import os
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path, PurePath

from bundle_runner.formats import records, rundir
from bundle_runner.relocation import PathSet, relocate
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.node import first_and_more, say
from bundle_runner.supervision.reused_files import EarlierRun, Inheritance, walk
from bundle_runner.supervision.saved_paths.checksums import Checksums
from bundle_runner.supervision.saved_paths.folders import Folders, as_places, own_folders, own_path
from bundle_runner.supervision.saved_paths.named import NamedPaths, unrelocated_of
from bundle_runner.supervision.saved_paths.rewriting import rewrite
from bundle_runner.supervision.saved_paths.search import PathSearch


def relocate_saved_paths(
    run: Run, laid_out: Inheritance, inputs: rundir.Inputs, fresh: Container[str]
) -> rundir.Inputs:
    """Adds to `inputs` what it finds. Of the inherited files, it changes only `fresh` places."""
    search, sources = PathSearch(), list(_sources(run, laid_out, inputs))
    checksums = Checksums([file for source in sources for file in source.files])
    earlier, reachable, relocated = dict(inputs.earlier or {}), set(inputs.reachable), []
    for source in sources:
        earlier |= {top: as_places(run, folders) for top, folders in source.folders.items()}
        reachable.update([str(source.earlier.top)] if source.earlier.checkpoint else ())
        # Small files come first, since only so much is decompressed.
        for file in sorted(source.files, key=lambda file: file.lstat().st_size):
            place = os.path.relpath(file, run.work)
            tops = {each.top for each in search.mentions(file, source.folders)}
            may_change = tops and (place in fresh or place not in inputs.files)
            change = functools.partial(source.change, tops)
            if may_change and not checksums.cover(file) and rewrite(file, change):
                relocated.append(place)
            for mention in search.mentions(file, tops) if tops else ():
                reachable.add(mention.top)
                source.named[mention.top].add(mention, place)
    if relocated:
        files = first_and_more([os.path.relpath(run.work / each, run.cwd) for each in relocated])
        say(f"note: an earlier run's paths in {files} now lead into this job's folder")
    _record_unrelocated(run, laid_out, sources)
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
        self.named = {top: NamedPaths(run, earlier.giver, top, its) for top, its in folders.items()}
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
        inputs = read_if_there(rundir.Inputs, Path(top, rundir.INPUTS))
        bundled = (Path(top, rundir.WORK, place) for place in (inputs.hashes if inputs else ()))
        for file in (*filter(_is_file_or_link, paths), *bundled):
            for path in map(str, (file, *file.parents)):
                if not (own := own_path(path, folders)):
                    break
                source = sources.get(os.path.relpath(own, self._run.work), self.earlier)
                if os.path.lexists(own) and source.giver == self.earlier.giver:
                    break
                yield path


def _sources(run: Run, laid_out: Inheritance, inputs: rundir.Inputs) -> Iterator[_Source]:
    places: dict[EarlierRun, list[str]] = {earlier: [] for earlier in laid_out.inputs}
    for place, earlier in laid_out.sources.items():
        # Another run's link may stand in place of its folder, and lead to files that are not ours.
        if laid_out.links.keys().isdisjoint(map(str, PurePath(place).parents)):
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
    tops.append(run.home / rundir.CHECKPOINT)
    inside = (path for top in tops if not top.is_symlink() for path in walk(top))
    return list(filter(_is_file_or_link, (*tops, *inside)))


def _is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def _record_unrelocated(run: Run, laid_out: Inheritance, sources: list[_Source]) -> None:
    """Adds to the record of an earlier attempt, which alone has read the run that is resumed."""
    before = unrelocated_of(run)
    found = (named.as_record() for source in sources for named in source.named.values())
    if new := [each for each in found if each and each not in before.saved]:
        record = rundir.Unrelocated((*before.saved, *new), _givers(laid_out) | before.givers)
        records.publish(run.work.parent / rundir.UNRELOCATED, records.encode(record))


def _givers(laid_out: Inheritance) -> dict[str, str]:
    if len({earlier.giver for earlier in laid_out.inputs}) < 2:
        return {}
    return {
        str(path): earlier.giver
        for place, earlier in laid_out.sources.items()
        for path in (place, *PurePath(place).parents)
    }


def _for_guard(inputs: rundir.Inputs, earlier: Folders) -> bytes:
    places = (word for folders in earlier.values() for pair in folders.items() for word in pair)
    return os.fsencode("\n".join("\0".join(words) for words in (inputs.resumed, earlier, places)))
