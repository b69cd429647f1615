"""Inside the venv: makes an inbox's calls as Ray tasks, several at once and on any node."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

from bundle_runner.calls import ray_driver
from bundle_runner.calls.ray_session import stay_connected
from bundle_runner.calls.serving import Caller, orders
from bundle_runner.formats import journal
from bundle_runner.formats.journal import Journal, JournalEntry, Parcel
from bundle_runner.formats.rundir import Failure
from bundle_runner.run import Run


def call_on_ray(run: Run, task_journal: Journal) -> None:
    ray = ray_driver.connected()
    # Where there are GPUs, each call has one to itself.
    options = {"num_gpus": int(bool(run.spec.gpus)), "scheduling_strategy": "SPREAD"}
    remote = ray.remote(max_retries=0, max_calls=0, **options)(_make)
    running: dict[Any, int] = {}
    initializer = None
    for parcel in orders(run, task_journal, is_busy=lambda: bool(running)):
        if parcel and parcel.order.call == journal.INITIALIZER:
            initializer = parcel
        elif parcel:
            task_journal.add(JournalEntry(parcel.order.call or 0, "running", run.spec.round))
            running[remote.remote(run.folder, initializer, parcel)] = parcel.order.call or 0
        elif running:
            _collect(ray, running, run, task_journal)


def _collect(ray: Any, running: dict[Any, int], run: Run, task_journal: Journal) -> None:
    cancelled = journal.cancelled_calls(run.task)
    for task in [task for task, call in running.items() if call in cancelled]:
        ray.cancel(task, force=True)
        task_journal.add(JournalEntry(running.pop(task), "cancelled", run.spec.round))
    if running:
        for task in ray.wait(list(running), num_returns=len(running), timeout=0.01)[0]:
            call = running.pop(task)
            try:
                entries = ray.get(task)
            except ray.exceptions.RayError as error:
                failure = Failure("crash", f"its Ray worker died: {str(error).splitlines()[0]}")
                entries = [JournalEntry(call, "failed", run.spec.round, failure, is_fatal=True)]
            for entry in entries:
                task_journal.add(entry)


def _make(folder: Path, initializer: Parcel | None, parcel: Parcel) -> list[JournalEntry]:
    caller, entries = _caller(folder, initializer)
    entries.clear()
    last = caller.make(caller.load(parcel))
    return [*entries, last]


@functools.cache
def _caller(folder: Path, initializer: Parcel | None) -> tuple[Caller, list[JournalEntry]]:
    stay_connected(sys.modules["ray"])
    entries: list[JournalEntry] = []
    caller = Caller(Run.open(folder), entries.append)
    caller.initializer = initializer
    return caller, entries
