"""The points' folders on the host: where they are, whose each is, and which are yet to run."""

from __future__ import annotations

import itertools
import json
import os
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import field
from pathlib import Path

from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import SOURCES
from bundle_runner.frozen import frozen
from bundle_runner.wrappers import points
from bundler.config.project import Project
from bundler.contents.listing import Contents
from bundler.jobs.finding import jobs_at, latest_jobs
from bundler.jobs.handle import look_at
from bundler.jobs.site import Site
from bundler.jobs.sweep_records import PointRecord
from bundler.scan.source.patterns import show_pattern
from bundler.sweeps.points import PlannedPoint
from bundler.sweeps.study import Study
from bundler.transport.base import Span, Store, Upload


@frozen
class PointLabel:
    """A folder's `point.json`: which config it belongs to, and what it was run with."""

    digest: str
    code: dict[str, str] = field(default_factory=dict)  # As `version_of` gives it.
    # Of a point that resumes another: its name, that one's folder, and how many came before it.
    name: str = ""
    resumes: str = ""
    generation: int = 0
    changes: str = ""  # These two are as in the point's record.
    resumed: str = ""

    def changed(self, version: dict[str, str]) -> list[str]:
        """What only one side has is no change: a new point may bring a module or a file."""
        return sorted(name for name, was in self.code.items() if version.get(name, was) != was)

    def upload(self, planned: PlannedPoint, folder: str) -> Upload:
        facts = {
            "format": points.FORMAT,
            "parameters": planned.parameters,
            "tags": planned.point.tags,
        }
        own = {key: value for key, value in vars(self).items() if value}
        return Upload.of(f"{folder}/{rundir.POINT}", json.dumps(facts | own, indent=2).encode())


def version_of(contents: Contents, study: Study, project: Project) -> dict[str, str]:
    """A digest for each module, script and data file that the job uses, and each pin's version."""
    manifest = contents.manifest
    base = project.folder_above(manifest.cwd)
    scripts = (Path(os.path.normpath(project.cwd / word)) for word in manifest.entry.command)
    used = contents.provenance.used_data.union(scripts) - {study.file}
    digests = {file.path: file.sha256[:12] for file in manifest.files}
    files = (each for each in manifest.sources if each.module or base / each.place in used)
    listed = {
        f"the files in {show_pattern(os.path.relpath(pattern, project.root))}": records.identify(
            sorted(os.path.relpath(file, project.root) for file in found - {study.file})
        )[:12]
        for pattern, found in contents.provenance.listings.items()
    }
    return {
        **listed,
        **{each.path: digests[SOURCES + each.path] for each in files},
        **{f"--data {each.path}": each.digest for each in manifest.data},
        **{f"the model {each.flag}": each.version for each in manifest.models},
        **{f"the pin {pin.name}": pin.version for pin in manifest.requirements if not pin.optional},
        "the Python": manifest.python,
    }


def labels_under(store: Store, root: str) -> dict[str, PointLabel]:
    """By the point's folder."""
    paths = [f"{root}/{each.path}" for each in store.matching(root, f"*/{rundir.POINT}")]
    return {
        posixpath.dirname(path): records.decode(PointLabel, data, path, points.FORMAT)
        for path, data in zip(paths, store.read(list(map(Span, paths))), strict=True)
        if data
    }


def find_root(study: Study, site: Site) -> str:
    """The folder that holds the points' folders."""
    if study.root and site.cluster.is_here and not study.root.startswith(("~", "$")):
        return os.path.normpath(study.file.parent / study.root)
    ours = site.find_places().root
    usual = f"{ours}/sweeps/{_folder_name(site.project)}/{study.name}"
    [root] = site.host.resolve([study.root or usual])
    if ":" in root:  # PYTHONPATH cannot carry it.
        raise study.document.error(("root",), f"{root} holds a colon", "choose another root")
    return root


def _folder_name(project: Project) -> str:
    """Two projects whose folders are both called `exp` must not get each other's results."""
    table = project.pyproject.get("project")
    name = table.get("name") if isinstance(table, dict) else None
    if not isinstance(name, str) or not name.strip("."):
        name = f"{project.root.name}-{records.digest(bytes(project.root.resolve()))[:6]}"
    return re.sub(r"[^\w.-]", "-", name)


def assign_folders(
    planned: Sequence[PlannedPoint],
    root: str,
    labels: dict[str, PointLabel],
    versions: Sequence[dict[str, str]],
    reruns_stale: bool,
) -> list[str]:
    """A name that another config or version has gets a digest, so no result is written over."""
    # A point is found by its digest first, since its name changes with the order of the axes.
    begun = _latest_by_digest(labels, {each.digest for each in planned})
    taken, folders = set(map(str.lower, labels)), []
    for each, version in zip(planned, versions, strict=True):
        plain, own = f"{root}/{each.point.name}", begun.get(each.digest, [])
        ending = records.identify([each.digest, version])[:6]
        names = (plain, f"{plain}-{each.digest[:6]}", f"{plain}-{ending}")
        free = next((name for name in names if name.lower() not in taken), names[-1])
        changes = {folder: len(labels[folder].changed(version)) for folder in own}
        usable = [folder for folder in own if not (reruns_stale and changes[folder])]
        folders.append(min(usable, key=changes.__getitem__, default=free))
        taken.add(folders[-1].lower())
    return folders


def _latest_by_digest(labels: dict[str, PointLabel], wanted: set[str]) -> dict[str, list[str]]:
    """A resumed point takes the earlier one's place, unless its config is now another point's."""
    latest: dict[str, list[str]] = {}
    replaced = set()
    for folder in sorted(labels, key=lambda each: -labels[each].generation):
        owner = folder
        while labels[owner].digest not in wanted and labels[owner].resumes in labels:
            owner = labels[owner].resumes
        digest, earlier = labels[owner].digest, labels[folder].resumes
        if (digest, folder) not in replaced:
            latest.setdefault(digest, []).append(folder)
        replaced.add((digest, earlier))
    return latest


def have_begun(store: Store, folders: Sequence[str]) -> set[str]:
    sizes = store.sizes([f"{folder}/{rundir.INPUTS}" for folder in folders])
    return {folder for folder, size in zip(folders, sizes, strict=True) if size is not None}


def folder_to_resume_in(member: PointRecord, labels: Collection[str]) -> str:
    start, taken = f"{posixpath.dirname(member.folder)}/{member.name}", set(map(str.lower, labels))
    names = (f"{start}-resumed-{number}" for number in itertools.count(1))
    return next(name for name in names if name.lower() not in taken)


def folders_to_run(site: Site, folders: Sequence[str]) -> set[str]:
    """Those whose point has neither succeeded nor is queued or running."""
    host, start = site.host, points.RESULT_START
    begun = host.sizes([f"{folder}/{rundir.POINT}" for folder in folders])
    results = host.read([Span(f"{f}/{rundir.POINT_RESULT}", limit=len(start)) for f in folders])
    unfinished = {folder for folder, data in zip(folders, results, strict=True) if data != start}
    unsure = [f for f, size in zip(folders, begun, strict=True) if size and f in unfinished]
    if unsure:  # Another machine may be running them.
        jobs_at(site)
    jobs = latest_jobs(site.cluster.name, unsure)
    look_at(list(jobs.values()))
    statuses = {folder: job.known() for folder, job in jobs.items()}
    busy = {f for f, each in statuses.items() if each.state == "succeeded" or not each.has_ended}
    return unfinished - busy
