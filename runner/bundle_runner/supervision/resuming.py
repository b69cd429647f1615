"""Gives a task what the run that it resumes has left, beyond the files that it wrote."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import MANIFEST, parse_manifest
from bundle_runner.run import Run
from bundle_runner.supervision.reused_files import (
    EarlierRun,
    place_in,
    removed_by_job,
    walk,
)
from bundle_runner.system.shared_files import names_in, read_if_listed


class ResumedRun:
    def __init__(self, run: Run, earlier: EarlierRun) -> None:
        self._run, self._earlier = run, earlier
        self._inputs = rundir.parse(rundir.Inputs, (earlier.home / rundir.INPUTS).read_bytes())

    def unchanged_times(self) -> dict[str, int]:
        """The times that the unchanged bundled files had then, so that `make` repeats no step."""
        task, laid_out = self._earlier.task, self._inputs.files
        data = task and read_if_listed(task.parents[1] / MANIFEST)
        then, now = (
            parse_manifest(data).source_hashes if data else {},
            self._run.manifest.source_hashes,
        )
        return {
            self._place(place): laid_out[place][1]
            for place, digest in then.items()
            if now.get(self._place(place)) == digest
            and laid_out.get(place, rundir.RESUMED) != rundir.RESUMED
        }

    def sent_hashes(self) -> dict[str, str]:
        """With these, `pull` may replace a local file that travelled with the earlier run."""
        return {self._place(place): digest for place, digest in self._inputs.hashes.items()}

    def removed(self) -> dict[str, str]:
        removed = removed_by_job(self._earlier.home / rundir.WORK, self._inputs)
        return {self._place(place): digest for place, digest in removed.items()}

    def homes(self) -> tuple[str, ...]:
        return (*self._inputs.resumed, str(self._earlier.home.resolve()))

    def empty_folders(self) -> list[str]:
        work = (self._earlier.home / rundir.WORK).resolve()
        folders = (path for path in walk(work) if path.is_dir() and not path.is_symlink())
        places = (self._place(str(f.relative_to(work))) for f in folders if not os.listdir(f))
        return [place for place in places if not place.startswith("../")]

    def copy_checkpoints(self) -> None:
        """Also copies what a point has written beside its working folder."""
        run, earlier = self._run, self._earlier
        if earlier.checkpoint and earlier.checkpoint.exists():
            self._copy(earlier.checkpoint.resolve(), run.home / rundir.CHECKPOINT)
        for name in rundir.outputs_of_point(names_in(earlier.home)) if earlier.is_point else ():
            self._copy(earlier.home / name, (run.home if run.spec.homes else run.cwd) / name)

    def _copy(self, original: Path, copy: Path) -> None:
        if original.is_symlink():
            copy.unlink(missing_ok=True)
            copy.symlink_to(original.readlink())
        elif original.is_dir():
            copy.mkdir(exist_ok=True)
            for inner in original.iterdir():
                self._copy(inner, copy / inner.name)
        elif original.is_file():
            shutil.copy2(original, copy)

    def _place(self, earlier_place: str) -> str:
        return place_in(self._run, self._inputs, earlier_place)
