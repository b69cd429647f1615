"""Inside the venv: makes an inbox's calls as Ray tasks, several at once and on any node."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NoReturn

from bundle_runner.calls import ray_driver
from bundle_runner.calls.serving import Caller, orders
from bundle_runner.formats import journal
from bundle_runner.formats.journal import Entry, Journal, Parcel
from bundle_runner.formats.rundir import Failure
from bundle_runner.run import Run


def spread(run: Run, book: Journal) -> NoReturn:
    ray = ray_driver.connected()
    # Where there are GPUs, each call has one to itself.
    options = {"num_gpus": int(bool(run.spec.gpus)), "scheduling_strategy": "SPREAD"}
    remote = ray.remote(max_retries=0, max_calls=0, **options)(_make)
    flying: dict[Any, int] = {}
    initializer = None
    for parcel in orders(run, book, is_busy=lambda: bool(flying)):
        if parcel and parcel.order.call == journal.INITIALIZER:
            initializer = parcel
        elif parcel:
            book.add(Entry(parcel.order.call or 0, "running", run.spec.round))
            flying[remote.remote(run.folder, initializer, parcel)] = parcel.order.call or 0
        elif flying:
            _collect(ray, flying, run, book)
    raise AssertionError("the orders end with Leave")


def _collect(ray: Any, flying: dict[Any, int], run: Run, book: Journal) -> None:
    cancelled = journal.cancelled_calls(run.task)
    for task in [task for task, call in flying.items() if call in cancelled]:
        ray.cancel(task, force=True)
        book.add(Entry(flying.pop(task), "cancelled", run.spec.round))
    for task in ray.wait(list(flying), num_returns=len(flying), timeout=0.01)[0] if flying else ():
        call = flying.pop(task)
        try:
            entries = ray.get(task)
        except ray.exceptions.RayError as error:
            failure = Failure("crash", f"its Ray worker died: {str(error).splitlines()[0]}")
            entries = [Entry(call, "failed", run.spec.round, failure, is_fatal=True)]
        for entry in entries:
            book.add(entry)


def _make(folder: Path, initializer: Parcel | None, parcel: Parcel) -> list[Entry]:
    caller, entries = _caller(folder, initializer)
    entries.clear()
    last = caller.make(parcel)
    return [*entries, last]


@functools.cache
def _caller(folder: Path, initializer: Parcel | None) -> tuple[Caller, list[Entry]]:
    entries: list[Entry] = []
    caller = Caller(Run.open(folder), entries.append)
    caller.initializer = initializer
    return caller, entries
