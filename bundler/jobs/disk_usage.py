"""What uses a host's disk, with the name of each thing and the command that frees it."""

from __future__ import annotations

import glob
import posixpath
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import MANIFEST, Manifest, parse_manifest
from bundle_runner.frozen import frozen
from bundle_runner.scripts import disk_usage
from bundler.config.units import counted
from bundler.jobs.finding import jobs_at
from bundler.jobs.job_records import Record
from bundler.jobs.site import Site
from bundler.jobs.sweep_records import SweepRecord, adopt_sweeps, all_sweeps
from bundler.transfer.fetch import read_whole
from bundler.transfer.send import Places
from bundler.transport.agent import Agent
from bundler.transport.base import Span, Store

Kind = Literal["job", "sweep", "venv", "data set", "model", "other"]

# The folders of ROOT that `bundle gc` takes one item of, with what each holds.
STORES: dict[str, Kind] = {"envs": "venv", rundir.DATA: "data set", rundir.DOWNLOADS: "model"}
_PACKAGE_CACHES = (rundir.UV_CACHE, rundir.CONDA_CACHE)
_UPLOADS = ("blobs", "code", *_PACKAGE_CACHES)
_MOST_NAMED_PINS = 3
_SHOWN_DIGITS = 12


@frozen
class DiskUse:
    kind: Kind
    id: str
    name: str
    bytes: int  # Files that it shares with others by hard links count in each.
    changed: float  # When anything in it was last written, or it was last used.
    command: str  # It frees that space, on this machine.


class DiskUsage(NamedTuple):
    items: list[DiskUse]  # The largest first.
    total: int


def measure(site: Site) -> DiskUsage:
    host, places, cluster = site.host, site.find_places(), site.cluster.name
    if not isinstance(host, Agent):
        raise BundleError(
            f"{cluster} keeps its files in a bucket", "see its size on the service's page"
        )
    jobs = {record.id: record for record in jobs_at(site)}
    adopt_sweeps(site)
    sweeps = [each for each in all_sweeps() if each.cluster == cluster]
    gc, meter = f"bundle gc --cluster {shlex.quote(cluster)}", _Meter(host)
    items = list(_of_sweeps(sweeps, meter, gc))
    for job_id, (size, changed) in meter.measure(places.runs, {"*": True}).items():
        name = _title(jobs[job_id]) if job_id in jobs else "not on record"
        command = f"{gc} {job_id}" if job_id in jobs else f"{gc} --runs"
        items.append(DiskUse("job", job_id, name, size, changed, command))
    # What is shared with an item before it does not count again in the rest.
    patterns = {f"{store}/*": True for store in STORES} | dict.fromkeys(
        (*_UPLOADS, "images", "pythons", "tools", "runners", "spare"), False
    )
    found = meter.measure(places.root, patterns)
    names = _Names(host, places, jobs)
    for path, (size, changed) in found.items():
        store, _, item = path.partition("/")
        if item:
            short = path[: len(path) - len(item.rpartition("-")[2]) + _SHOWN_DIGITS]
            items.append(
                DiskUse(STORES[store], short, names.of(path), size, changed, f"{gc} {short}")
            )
        else:
            command = f"{gc} --older-than 0" if store in _UPLOADS else ""
            items.append(DiskUse("other", store, _OTHERS[store], size, changed, command))
    return DiskUsage(sorted(items, key=lambda each: -each.bytes), meter.total)


_OTHERS = {
    "blobs": "uploaded files",
    "code": "bundles",
    rundir.UV_CACHE: "packages that no venv has",
    rundir.CONDA_CACHE: "conda packages that no environment has",
    "images": "pulled images",
    "pythons": "Pythons that were fetched",
    "tools": "uv and micromamba",
    "runners": "the runner of each release",
    "spare": "results from a full disk",
}


class _Meter:
    def __init__(self, host: Agent) -> None:
        self._host, self.total = host, 0

    def measure(self, folder: str, patterns: Mapping[str, bool]) -> dict[str, tuple[int, float]]:
        answer = self._host.call(disk_usage.measure, folder, patterns=patterns)
        self.total += answer["total"]
        return dict(answer["found"])


def _of_sweeps(sweeps: list[SweepRecord], meter: _Meter, gc: str) -> Iterator[DiskUse]:
    seen: set[str] = set()
    for sweep in sweeps:
        folders = [folder for folder in (*sweep.folders, *sweep.earlier) if folder not in seen]
        seen.update(folders)
        names = {glob.escape(posixpath.basename(folder)): False for folder in folders}
        if found := folders and meter.measure(posixpath.dirname(folders[0]), names):
            sizes, times = zip(*found.values(), strict=True)
            name = f"{sweep.name} ({counted(len(found), 'folder')})"
            yield DiskUse("sweep", sweep.id, name, sum(sizes), max(times), f"{gc} {sweep.id}")


def _title(record: Record) -> str:
    name = record.resources.name or (record.work.homes and counted(record.tasks, "point"))
    return f"{name}: {record.entry}" if name else record.entry


class _Names:
    """Names a venv, a data set or a model by the latest job that has used it."""

    def __init__(self, store: Store, places: Places, jobs: Mapping[str, Record]) -> None:
        self._store, self._places = store, places
        self._users: dict[str, str] = {}  # The folder of that job, by the item's path in ROOT.
        self._data: dict[str, str] = {}
        builds = {
            f.path.partition("/")[2]: f.path for f in store.matching(f"{places.root}/envs", "*/*")
        }
        for folder in (rundir.VENVS, rundir.DOWNLOADS):
            for mark in sorted(
                store.matching(places.runs, f"*/{folder}/*"), key=lambda f: f.modified
            ):
                job_id, _, name = mark.path.split("/")
                key = builds.get(name, "").partition("/")[0]
                path = f"envs/{key}" if folder == rundir.VENVS else f"{folder}/{name}"
                self._users[path] = f"{places.runs}/{job_id}"
        specs = [Span(f"{record.folder}/{rundir.SPEC}") for record in reversed([*jobs.values()])]
        for data in filter(
            None, store.read(specs) if store.matching(places.root, f"{rundir.DATA}/*") else ()
        ):
            with suppress(BundleError):
                for place, path in rundir.parse(rundir.RunSpec, data).data.items():
                    self._data["/".join(posixpath.relpath(path, places.root).split("/")[:2])] = (
                        place
                    )

    def of(self, path: str) -> str:
        manifest = self.manifest_of(path)
        if path in self._data or manifest is None:
            return self._data.get(path, "its jobs have been removed")
        if path.startswith("envs/"):
            pins = [
                f"{pin.name} {pin.version}"
                for pin in manifest.requirements
                if pin.direct and not pin.optional
            ]
            more = [f"{len(pins) - _MOST_NAMED_PINS} more"] if pins[_MOST_NAMED_PINS:] else []
            pins = pins or [counted(len(manifest.requirements), "package")]
            return ", ".join([f"Python {manifest.python_name}", *pins[:_MOST_NAMED_PINS], *more])
        library = posixpath.basename(path).rpartition("-")[0]
        return (
            ", ".join(m.flag for m in manifest.models if m.library == library)
            or f"downloads of {library}"
        )

    def manifest_of(self, path: str) -> Manifest | None:
        with suppress(BundleError, KeyError):
            return parse_manifest(read_whole(self._store, f"{self._users[path]}/{MANIFEST}"))
        return None


def paths_to_free(site: Site, name: str, garbage: list[str]) -> list[str]:
    """Those of the unused paths that hold the venv, the data set or the model that `du` lists."""
    host, places = site.host, site.find_places()
    matches = [file.path for file in host.matching(places.root, f"{glob.escape(name)}*")]
    if len(matches) != 1:
        what = "is the start of several names" if matches else "is not"
        raise BundleError(
            f"{name} {what} on {site.cluster.name}", "`bundle du` lists what is there"
        )
    [path] = matches
    if f"{places.root}/{path}" not in garbage:
        message = f"a queued or running job uses {name}, so nothing was removed"
        raise BundleError(message, "wait for it, or cancel it first")
    # The item's files are hard links to these, so only removing both frees the space.
    linked = [f"{places.root}/{cache}" for cache in _PACKAGE_CACHES if path.startswith("envs/")]
    if path.startswith(rundir.DOWNLOADS) and (
        manifest := _Names(host, places, {}).manifest_of(path)
    ):
        library = posixpath.basename(path).rpartition("-")[0]
        linked = [
            places.blob(f.sha256) for m in manifest.models if m.library == library for f in m.files
        ]
    return [f"{places.root}/{path}", *sorted(set(linked).intersection(garbage))]
