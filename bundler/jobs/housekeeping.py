"""Removes what a host no longer needs. What a queued or running job uses always stays."""

from __future__ import annotations

import posixpath
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from bundle_runner import rundir
from bundle_runner.errors import BundleError
from bundler.jobs.planning import Places
from bundler.transport.seams import Span, Store, Upload

DAY = 86400
_STAMP = "TIDIED"


def tidy_in_passing(store: Store, places: Places, days: int) -> None:
    """At most once a day, and never of runs. It must not be what makes a submission fail."""
    with suppress(BundleError):
        stamps = store.matching(places.root, _STAMP)
        if not stamps or time.time() - stamps[0].modified / 1e9 > DAY:
            store.remove(find_garbage(store, places, days * DAY))


def find_garbage(
    store: Store,
    places: Places,
    seconds: float,
    runs_too: bool = False,
    ended: Collection[str] = (),
) -> list[str]:
    """Paths unused for that long. `ended` names jobs that have gone without a trace."""
    store.put([Upload.of(f"{places.root}/{_STAMP}", b"")])
    # By the host's clock, which may differ from ours.
    cutoff = store.matching(places.root, _STAMP)[0].modified - seconds * 1e9

    def jobs_with(name: str) -> dict[str, int]:
        return {
            f.path.partition("/")[0]: f.modified for f in store.matching(places.runs, f"*/{name}")
        }

    jobs = jobs_with(rundir.SPEC)
    endings = {job: jobs[job] for job in ended if job in jobs}
    endings |= jobs_with(rundir.CANCELLED) | jobs_with(f"{rundir.FIRST_CALL}/{rundir.OUTCOME}")
    active = sorted(jobs.keys() - endings.keys())
    in_use = set(_paths_used_by(active, store, places))
    garbage = [
        path
        for pattern in ("code/*", "blobs/*")
        for file in store.matching(places.root, pattern)
        if file.modified < cutoff and (path := f"{places.root}/{file.path}") not in in_use
    ]
    garbage += _unused_venvs(active, store, places, cutoff)
    return garbage + [
        f"{places.runs}/{job}" for job, at in endings.items() if runs_too and at < cutoff
    ]


def _paths_used_by(jobs: list[str], store: Store, places: Places) -> Iterator[str]:
    for data in filter(
        None, store.read([Span(f"{places.runs}/{job}/{rundir.SPEC}") for job in jobs])
    ):
        spec = rundir.parse(rundir.RunSpec, data)
        pip = spec.packages.pip and posixpath.dirname(spec.packages.pip)
        yield from filter(
            None, (spec.code, spec.function, spec.packages.uploaded, pip, *spec.arguments)
        )


def _unused_venvs(active: list[str], store: Store, places: Places, cutoff: float) -> Iterator[str]:
    marks = (file.path.split("/") for file in store.matching(places.runs, f"*/{rundir.VENVS}/*"))
    in_use = {build for job, _, build in marks if job in active}
    keys: dict[str, dict[str, int]] = {}
    for file in store.matching(f"{places.root}/envs", "*/*"):
        key, name = file.path.split("/")
        keys.setdefault(key, {})[name] = file.modified
    for key, entries in keys.items():
        if entries.pop("LEASE", 0) > cutoff - 60e9:  # One is being made.
            continue
        builds = entries.keys() - {"READY"}
        old = sorted(name for name in builds - in_use if entries[name] < cutoff)
        names = [""] if len(old) == len(builds) else old
        yield from (posixpath.normpath(f"{places.root}/envs/{key}/{name}") for name in names)
