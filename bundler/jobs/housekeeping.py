"""Cleans up a host, once a day or on demand. `scripts/garbage.py` says what may go."""

from __future__ import annotations

import atexit
import os
import posixpath
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import MOST_MANIFEST_BYTES
from bundler.transfer.send import Places
from bundler.transport.agent import Agent
from bundler.transport.base import DiskFull, Span, Store, Upload, in_background

DAY = 86400
_TIDIED = ".bundle-tidied"
_CLOCK = ".bundle-clock"


class Garbage(NamedTuple):
    paths: list[str]
    found_at: int  # When the search began, in nanoseconds by the host's clock.


def runs_root_marker(places: Places) -> list[Upload]:
    """Profiles that share a `root` may keep their runs apart, yet must see each other's."""
    if places.runs == f"{places.root}/runs":
        return []
    name = records.identify(places.runs)
    return [Upload.of(f"{places.root}/{rundir.RUNS_ELSEWHERE}/{name}", os.fsencode(places.runs))]


def tidy_in_passing(store: Store, places: Places, days: int) -> None:
    """Starts a clean-up at most once a day. It removes no results, and never fails a ship."""
    stamp = Upload.of(f"{places.root}/{_TIDIED}", b"")

    def clean_from_here() -> None:
        with suppress(BundleError):
            remove_garbage(store, find_garbage(store, places, days * DAY))

    with suppress(BundleError):
        stamps = store.matching(places.root, _TIDIED)
        if stamps and time.time() - stamps[0].modified / 1e9 < DAY:
            return
        # A bucket runs no process, a helper pod soon ends, and a mounted folder has another path.
        if type(store) is not Agent:
            store.put([stamp])
            # The connection closes as Python exits, so the thread must end before that.
            atexit.register(in_background(clean_from_here).join)
            return
        with store.together():
            store.put([stamp])
            now = store.matching(places.root, _TIDIED)[0].modified
        where = {"root": places.root, "runs": places.runs}
        store.call_detached("garbage", "clean_up", **where, seconds=days * DAY, found_at=now)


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
    from bundle_runner.scripts.garbage import Files, unused_paths

    files = Files(
        lambda folder, glob: {f.path: f.modified / 1e9 for f in store.matching(folder, glob)},
        lambda paths: store.read([Span(path, limit=MOST_MANIFEST_BYTES) for path in paths]),
    )
    found_at = _time_on_host(store, places)
    where = (files, places.root, places.runs)
    return Garbage(unused_paths(*where, found_at / 1e9, seconds, runs_too, set(ended)), found_at)


def _time_on_host(store: Store, places: Places) -> int:
    try:
        store.put([Upload.of(f"{places.root}/{_CLOCK}", b"")])
    except DiskFull:  # That is when cleaning is needed most, so our own clock has to do.
        return time.time_ns()
    return store.matching(places.root, _CLOCK)[0].modified
