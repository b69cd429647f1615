"""A run directory, opened on the host."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from bundle_runner import rundir
from bundle_runner.manifest import MANIFEST, RUNNER, Manifest, parse_manifest


@dataclass(frozen=True)
class Run:
    folder: Path
    spec: rundir.RunSpec
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Run:
        spec = rundir.parse(rundir.RunSpec, (folder / rundir.SPEC).read_bytes())
        return cls(folder.resolve(), spec, parse_manifest((folder / MANIFEST).read_bytes()))

    @property
    def code(self) -> Path:
        return Path(self.spec.code)

    @property
    def runner(self) -> Path:
        return self.code / RUNNER

    @property
    def call(self) -> Path:
        return self.folder / rundir.FIRST_CALL

    @property
    def work(self) -> Path:
        return self.call / rundir.WORK

    @property
    def cwd(self) -> Path:
        if self.spec.workdir:
            return Path(self.spec.workdir).expanduser()
        return self.work / self.manifest.cwd

    @property
    def import_roots(self) -> list[Path]:
        return [self.work / root for root in self.manifest.import_roots]
