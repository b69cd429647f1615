"""One task of a run directory, opened on the host."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import (
    PROJECT_ALIAS,
    RUNNER,
    JobScript,
    Manifest,
    canonical_name,
    parse_manifest,
)
from bundle_runner.formats.records import T
from bundle_runner.frozen import frozen
from bundle_runner.system.shared_files import read_if_listed


@frozen
class Run:
    """A run directory with its spec and manifest, and the task that this process serves."""

    folder: Path
    spec: rundir.RunSpec
    manifest: Manifest
    index: int = 0
    work_number: int = 0  # Which of the task's working folders, where its calls are kept apart.

    @classmethod
    def open(cls, folder: Path, index: int = 0) -> Run:
        spec = rundir.parse(rundir.RunSpec, (folder / rundir.SPEC).read_bytes())
        manifest = parse_manifest((folder / spec.manifest).read_bytes())
        return cls(folder.resolve(), spec, manifest, index)

    @property
    def code(self) -> Path:
        return Path(self.spec.code)

    @property
    def runner(self) -> Path:
        return self.code / RUNNER

    @cached_property
    def task(self) -> Path:
        return self.folder / rundir.task_folder(self.index)

    @cached_property
    def inbox(self) -> Path:
        return self.folder / rundir.INBOXES / str(self.index)

    @property
    def home(self) -> Path:
        return Path(self.spec.homes[self.index]).resolve() if self.spec.homes else self.task

    @property
    def log(self) -> Path:
        """One task of several has a log of its own."""
        return (
            self.home if self.spec.calls and self.spec.calls.count else self.folder
        ) / rundir.LOG

    @property
    def work(self) -> Path:
        return self.home / rundir.numbered_folder(self.work_number) / rundir.WORK

    @property
    def inputs_file(self) -> Path:
        return self.task / rundir.numbered_folder(self.work_number) / rundir.INPUTS

    @property
    def cwd(self) -> Path:
        if self.spec.workdir:
            return Path(self.spec.workdir).expanduser()
        return self.work / self.manifest.cwd

    @property
    def awaited_points(self) -> list[rundir.AwaitedPoint]:
        return [each for each in self.spec.after_points if each.for_task in (None, self.index)]

    @property
    def has_earlier_files(self) -> bool:
        return any(each.gives_files for each in self.spec.after) or any(
            each.gives_files for each in self.awaited_points
        )

    @property
    def import_roots(self) -> list[Path]:
        return [self.work / root for root in self.manifest.import_roots]

    @property
    def is_command(self) -> bool:
        return bool(self.spec.command or self.manifest.entry.command)

    @property
    def runs_entry(self) -> bool:
        """Whether the job runs the bundle's own function or command, and not something else."""
        own = self.manifest.entry.command
        return self.spec.command[: len(own) or None] == own

    @property
    def script(self) -> JobScript | None:
        """The bundle's job script, if this job or its sweep's point runs that."""
        return self.manifest.script if self.runs_entry or self.spec.homes else None

    @property
    def excluded_host_folders(self) -> list[str]:
        """Those that `--exclude` names, whose code is meant to run."""
        paths = (os.path.expanduser(os.path.expandvars(each)) for each in self.manifest.excluded)
        return [path.rstrip("/") for path in paths if os.path.isabs(path)]

    @property
    def relocations(self) -> dict[str, str]:
        """The laptop's absolute paths, each with the job's own."""
        places = self.manifest.relocations | self.spec.relocations
        if self.spec.workdir:
            places = {PROJECT_ALIAS: places[PROJECT_ALIAS]} if PROJECT_ALIAS in places else {}
        paths = {path: str(self.work / place) for path, place in places.items()}
        # The job may lie inside the project, and then its own paths must stay as they are.
        own = {str(folder): str(folder) for folder in (self.folder, self.home)}
        return paths | own if paths else {}

    def has_pin(self, *names: str) -> bool:
        return any(canonical_name(pin.name) in names for pin in self.manifest.requirements)

    @property
    def site_roots(self) -> list[Path]:
        return [self.work / root for root in self.manifest.site_roots]


def read_if_there(kind: type[T], file: Path) -> T | None:
    data = read_if_listed(file)
    return None if data is None else rundir.parse(kind, data)
