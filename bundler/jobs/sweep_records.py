"""The record of each sweep, here and on its host, and the jobs that run its points."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import is_inside
from bundle_runner.frozen import frozen
from bundler.config.files import state_folder
from bundler.jobs import job_records
from bundler.jobs.job_records import Record
from bundler.jobs.site import Site
from bundler.transport.base import Span, Upload
from bundler.transport.connect import with_reconnect

FORMAT = 1


@frozen
class PointRecord:
    """Values of any type are kept as JSON."""

    folder: str
    parameters: str
    stale: str = ""  # What has changed since it was run, if the user has kept it all the same.
    given_name: str = ""  # A point that is resumed keeps its name, in a new folder.
    metrics: tuple[str, ...] = ()  # The patterns of the files that hold its results.
    spellings: str = "{}"  # Of its parameters, where a command gets other text than JSON's.
    changes: str = "{}"  # For one that is resumed: all that it was given since its first run.
    resumed: str = ""  # The text of the column `resumed`: the words of each resumption.

    @property
    def name(self) -> str:
        return self.given_name or posixpath.basename(self.folder)

    @property
    def columns(self) -> dict[str, Any]:
        return dict(json.loads(self.parameters))


@frozen
class SweepRecord:
    id: str
    name: str
    file: str
    cluster: str
    submitted: float
    members: tuple[PointRecord, ...]
    metric: str | None = None
    mode: str = "min"
    overrides: str = "[]"  # As JSON: what the command line laid over the file.
    earlier: tuple[str, ...] = ()  # The folders of points that it had before, which are kept.
    project_name: str = ""
    place: str = ""  # The path of the sweep's file in the project.
    format: int = FORMAT

    @property
    def root(self) -> str:
        return posixpath.dirname(self.members[0].folder)

    @property
    def folders(self) -> list[str]:
        return [member.folder for member in self.members]


def save(record: SweepRecord, site: Site | None = None) -> None:
    """With `site`, the host gets a copy, by which another laptop finds the sweep."""
    records.publish(_file(record.id), records.encode(record))
    if site:
        upload = Upload.of(f"{_folder_at(site)}/{record.id}.json", records.encode(record))
        with_reconnect(partial(site.host.put, [upload]))


def forget(record: SweepRecord, site: Site) -> None:
    site.host.remove([f"{_folder_at(site)}/{record.id}.json"])
    job_records.forget_pulls(record.id)
    _file(record.id).unlink(missing_ok=True)


def recorded(sweep_id: str) -> SweepRecord | None:
    return _load_or_warn(_file(sweep_id)) if _file(sweep_id).exists() else None


def all_sweeps() -> list[SweepRecord]:
    """The latest comes first."""
    found = filter(None, map(_load_or_warn, state_folder("sweeps").glob("*.json")))
    return sorted(found, key=lambda record: -record.submitted)


def adopt_sweeps(site: Site) -> None:
    """Records the sweeps that other machines have submitted to the site, or have changed."""
    folder, project = _folder_at(site), site.project
    paths = [f"{folder}/{file.path}" for file in site.host.matching(folder, "sweep-*.json")]
    for path, data in zip(
        paths, site.host.read([Span(p, limit=1 << 30) for p in paths]), strict=True
    ):
        with suppress(BundleError):  # It may be damaged, or of a newer format.
            found = records.decode(SweepRecord, data or b"", path, FORMAT)
            if path != f"{folder}/{found.id}.json":
                continue
            known, file = recorded(found.id), found.file
            if known and Path(known.file).exists():
                file = known.file
            elif found.project_name == project.name and is_inside(found.place):
                file = str(project.root / found.place)
            latest = known if known and known.submitted >= found.submitted else found
            if known != (adopted := replace(latest, file=file, cluster=site.cluster.name)):
                save(adopted)


def latest_calls(cluster: str, folders: Sequence[str]) -> dict[str, tuple[Record, int]]:
    """The job and the call that were last submitted for each of these points' folders, if any."""
    wanted = set(folders)
    of_sweeps = (s for s in job_records.summaries() if s.has_points and s.cluster == cluster)
    return {
        home: (record, call)
        for record in reversed(job_records.records_of(of_sweeps) if wanted else ())
        for call, home in enumerate(record.work.homes)
        if home in wanted
    }


def _folder_at(site: Site) -> str:
    return f"{site.find_places().root}/{rundir.SWEEP_RECORDS}"


def _file(sweep_id: str) -> Path:
    return state_folder("sweeps") / f"{sweep_id}.json"


def _load_or_warn(file: Path) -> SweepRecord | None:
    try:
        return records.decode(SweepRecord, file.read_bytes(), str(file), FORMAT)
    except BundleError as error:
        warn(f"{file.stem} is left out: {error.message}; sweeping its file again finds it")
        return None
