"""Cleans up a host, once a day or on demand. `scripts/garbage.py` says what may go."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import MOST_MANIFEST_BYTES
from bundler.backends.registry import connect
from bundler.jobs.site import Site
from bundler.transfer.send import Places
from bundler.transport.agent import Agent
from bundler.transport.base import DiskFull, Span, Store, Upload

DAY = 86400
_TIDIED = ".bundle-tidied"
_CLOCK = ".bundle-clock"
_DETACHED = f"""import os, sys
order, sys.path[:] = sys.stdin.buffer.read(), sys.argv[1:]
if not os.fork():
    from {__name__} import clean_up_from_here
    clean_up_from_here(order)
"""


class Garbage(NamedTuple):
    paths: list[str]
    found_at: int  # When the search began, in nanoseconds by the host's clock.


def runs_root_marker(places: Places) -> list[Upload]:
    """Profiles that share a `root` may keep their runs apart, yet must see each other's."""
    if places.runs == f"{places.root}/runs":
        return []
    name = records.identify(places.runs)
    return [Upload.of(f"{places.root}/{rundir.RUNS_ELSEWHERE}/{name}", os.fsencode(places.runs))]


def tidy_in_passing(site: Site, places: Places, days: int) -> None:
    """Starts a clean-up at most once a day. It removes no results, and never fails a ship."""
    store = site.host
    with suppress(BundleError, OSError):
        stamps = store.matching(places.root, _TIDIED)
        if stamps and time.time() - stamps[0].modified / 1e9 < DAY:
            return
        with store.together():
            store.put([Upload.of(f"{places.root}/{_TIDIED}", b"")])
            if not stamps:  # The host is new, so nothing on it is old.
                return
            now = store.matching(places.root, _TIDIED)[0].modified
        if isinstance(store, Agent) and store.runs_on_host:
            where = {"root": places.root, "runs": places.runs}
            store.call_detached("garbage", "clean_up", **where, seconds=days * DAY, found_at=now)
            return
        # A bucket or a mounted folder runs no process. Credentials go by standard input.
        credentials = replace(site.credentials, variables=dict(site.credentials.variables))
        subprocess.run(
            [sys.executable, "-I", "-c", _DETACHED, *filter(os.path.isabs, sys.path)],
            input=pickle.dumps((site.address, credentials, places, days * DAY)),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def clean_up_from_here(order: bytes) -> None:
    os.nice(19)
    address, credentials, places, seconds = pickle.loads(order)
    store = connect(address, credentials)
    store.remove_unused(*find_garbage(store, places, seconds))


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
