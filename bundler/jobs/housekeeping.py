"""Removes what a host no longer needs. What a queued or running job uses always stays."""

from __future__ import annotations

import json
import os
import posixpath
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import MANIFEST, MOST_MANIFEST_BYTES
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.transfer.send import Places
from bundler.transport.agent import Agent
from bundler.transport.base import DiskFull, FileInfo, Span, Store, Upload

DAY = 86400
_TIDIED = ".bundle-tidied"
_CLOCK = ".bundle-clock"
_RUNS_ELSEWHERE = "elsewhere"
_SUBMISSION_SECONDS = 6 * 3600  # No upload and install takes longer.
_LEASE_SECONDS = 60
_LARGEST_KEPT = 10_000_000
_MANIFESTS_AT_ONCE = 50

# `root` may be a folder that the user also works in, so only names that we could have made count.
_OUR_FILES = regex(r"(code|data)/[0-9a-f]{32}|blobs/[0-9a-f]{64}(\.[0-9a-f]{12}\.partial)?")
_OUR_VENVS = regex(r"([0-9a-f]{16})/([0-9a-f]{8}|LEASE)")


class Garbage(NamedTuple):
    paths: list[str]
    found_at: int  # When the search began, in nanoseconds by the host's clock.


def runs_root_marker(places: Places) -> list[Upload]:
    """Profiles that share a `root` may keep their runs apart, yet must see each other's."""
    if places.runs == f"{places.root}/runs":
        return []
    name = records.identify(places.runs)
    return [Upload.of(f"{places.root}/{_RUNS_ELSEWHERE}/{name}", os.fsencode(places.runs))]


def tidy_in_passing(store: Store, places: Places, days: int) -> None:
    """Cleans up at most once a day. It removes no results, and never fails a submission."""
    with suppress(BundleError):
        stamps = store.matching(places.root, _TIDIED)
        if not stamps or time.time() - stamps[0].modified / 1e9 > DAY:
            store.put([Upload.of(f"{places.root}/{_TIDIED}", b"")])
            remove_garbage(store, find_garbage(store, places, days * DAY))


def remove_garbage(store: Store, garbage: Garbage) -> list[str]:
    """Returns what was removed. What a ship has come to use since the search began stays."""
    if isinstance(store, Agent):
        return store.remove_unused(garbage.paths, garbage.found_at)
    touched = {
        f"{folder}/{file.path}"
        for folder in set(map(posixpath.dirname, garbage.paths))
        for file in store.matching(folder, "*")
        if file.modified >= garbage.found_at
    }
    unused = [path for path in garbage.paths if path not in touched]
    store.remove(unused)
    return unused


def find_garbage(
    store: Store,
    places: Places,
    seconds: float,
    runs_too: bool = False,
    ended: Collection[str] = (),
) -> Garbage:
    """Paths unused for that long. `ended` names the folders of jobs that went without a trace."""
    found_at = _time_on_host(store, places)
    now = found_at / 1e9
    runs = [run for folder in _run_folders(store, places) for run in _runs_in(store, folder)]
    abandoned = [r for r in runs if not r.was_queued and r.changed < now - _SUBMISSION_SECONDS]
    over = [run for run in runs if run.has_ended or run.folder in ended]
    active = {run.folder: run for run in runs}
    for run in (*abandoned, *over):
        active.pop(run.folder, None)

    garbage = [
        f"{places.root}/{file.path}"
        for pattern in ("code/*", "blobs/*", f"{rundir.DATA}/*")
        for file in store.matching(places.root, pattern)
        if _OUR_FILES.fullmatch(file.path) and file.modified / 1e9 < now - seconds
    ]
    venvs_in_use = {name for run in active.values() for name in run.venvs}
    garbage += _unused_venvs(store, places.root, venvs_in_use, now, seconds)
    garbage += [run.folder for run in abandoned]
    if runs_too:
        for run in over:
            if posixpath.dirname(run.folder) == places.runs and run.changed < now - seconds:
                garbage.append(run.folder)
    kept = {posixpath.basename(run.folder) for run in runs if run.folder not in garbage}
    spares = store.matching(places.root, f"{rundir.SPARE}/{'[0-9a-f]' * 8}")
    garbage += [f"{places.root}/{s.path}" for s in spares if posixpath.basename(s.path) not in kept]
    in_use = set(_paths_used_by(active, store))
    if any(path.startswith(places.blob("")) for path in garbage):
        staying = [run.folder for run in runs if run.folder not in garbage]
        in_use.update(map(places.blob, _sources_of(staying, store)))
    return Garbage([path for path in dict.fromkeys(garbage) if path not in in_use], found_at)


def _time_on_host(store: Store, places: Places) -> int:
    try:
        store.put([Upload.of(f"{places.root}/{_CLOCK}", b"")])
    except DiskFull:  # That is when cleaning is needed most, so our own clock has to do.
        return time.time_ns()
    return store.matching(places.root, _CLOCK)[0].modified


@frozen
class _Run:
    folder: str
    changed: float
    was_queued: bool
    has_ended: bool
    venvs: list[str]


def _run_folders(store: Store, places: Places) -> set[str]:
    signs = store.matching(places.root, f"{_RUNS_ELSEWHERE}/{'[0-9a-f]' * 32}")
    others = filter(None, store.read([Span(f"{places.root}/{sign.path}") for sign in signs]))
    return {places.runs, f"{places.root}/runs", *map(os.fsdecode, others)}


def _runs_in(store: Store, folder: str) -> Iterator[_Run]:
    started, outcomes = (f"{rundir.TASKS}/*/{name}" for name in (rundir.STARTED, rundir.OUTCOME))
    marks = (rundir.SPEC, rundir.PREPARE_SCRIPT, rundir.JOB_SCRIPT, rundir.CANCELLED)
    jobs: dict[str, dict[str, list[FileInfo]]] = {}
    for pattern in (*marks, started, outcomes, f"{rundir.INBOXES}/*", f"{rundir.VENVS}/*"):
        for file in store.matching(folder, f"*/{pattern}"):
            jobs.setdefault(file.path.partition("/")[0], {}).setdefault(pattern, []).append(file)
    for job, files in jobs.items():
        tasks = len(files.get(f"{rundir.INBOXES}/*", ())) or 1
        if rundir.SPEC in files and files.keys() & {rundir.PREPARE_SCRIPT, started}:
            yield _Run(
                folder=f"{folder}/{job}",
                changed=max(file.modified for found in files.values() for file in found) / 1e9,
                was_queued=bool(files.keys() & {rundir.JOB_SCRIPT, started}),
                has_ended=rundir.CANCELLED in files or len(files.get(outcomes, ())) >= tasks,
                venvs=[posixpath.basename(f.path) for f in files.get(f"{rundir.VENVS}/*", ())],
            )


def _paths_used_by(folders: Collection[str], store: Store) -> Iterator[str]:
    for data in filter(None, store.read([Span(f"{folder}/{rundir.SPEC}") for folder in folders])):
        try:
            spec = rundir.parse(rundir.RunSpec, data)
        except records.ShapeError:  # No runner can read it either, so it uses nothing.
            continue
        sent = (spec.packages.uploaded, spec.packages.pip and posixpath.dirname(spec.packages.pip))
        yield from filter(None, (spec.code, spec.function, *spec.arguments, *sent))
        yield from filter(None, (spec.packages.private, spec.packages.conda))
        versions = f"{spec.root}/{rundir.DATA}/"
        yield from (
            versions + p.removeprefix(versions).partition("/")[0] for p in spec.data.values()
        )
        yield from (awaited.folder for awaited in spec.after)


def _sources_of(folders: Sequence[str], store: Store) -> Iterator[str]:
    """The hashes of what lasts as long as a run does: all of its bundle but large data."""
    for start in range(0, len(folders), _MANIFESTS_AT_ONCE):
        some = folders[start : start + _MANIFESTS_AT_ONCE]
        spans = [Span(f"{folder}/{MANIFEST}", limit=MOST_MANIFEST_BYTES) for folder in some]
        for data in set(filter(None, store.read(spans))):
            with suppress(ValueError, KeyError, TypeError):  # A damaged one keeps nothing.
                for file in json.loads(data)["files"]:
                    path, is_small = file["path"], file["size"] <= _LARGEST_KEPT
                    if is_small or path.startswith("calls/") or path.endswith(".py"):
                        yield file["sha256"]


def _unused_venvs(
    store: Store, root: str, in_use: set[str], now: float, seconds: float
) -> list[str]:
    keys: dict[str, dict[str, float]] = {}
    for file in store.matching(f"{root}/envs", "*/*"):
        if ours := _OUR_VENVS.fullmatch(file.path):
            keys.setdefault(ours[1], {})[ours[2]] = now - file.modified / 1e9
    building = [k for k, ages in keys.items() if ages.pop("LEASE", _LEASE_SECONDS) < _LEASE_SECONDS]
    garbage = []
    for key, ages in keys.items():
        old = [
            f"{key}/{name}" for name, age in ages.items() if age > seconds and name not in in_use
        ]
        if key not in building:
            garbage += [f"{root}/envs/{name}" for name in ([key] if len(old) == len(ages) else old)]
    # A venv's files are links to those in the caches, so only removing both frees the space.
    if garbage and not building:
        caches = [f"{root}/{name}" for name in (rundir.UV_CACHE, rundir.CONDA_CACHE)]
        sizes = zip(caches, store.sizes(caches), strict=True)
        garbage += [cache for cache, size in sizes if size is not None]
    return garbage
