"""Other runs that this one waits for, and their results as its arguments."""

from __future__ import annotations

import functools
import os
import pickle
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import JobError
from bundle_runner.formats import journal, rundir
from bundle_runner.formats.rundir import Awaited, Outcome
from bundle_runner.run import read_if_there
from bundle_runner.system.shared_files import is_listed


def state_of(awaited: Awaited) -> rundir.State | None:
    """Returns None while any of it has no outcome."""
    tasks = [Path(awaited.folder, rundir.task_folder(task)) for task in awaited.tasks]
    outcomes = [read_if_there(Outcome, task / rundir.OUTCOME) for task in tasks]
    if awaited.call is not None and awaited.call in _successes(tasks[0]):
        return "succeeded"
    states = [outcome.state for outcome in outcomes if outcome]
    if len(states) < len(tasks):
        return None
    return next((state for state in states if state != "succeeded"), "succeeded")


def is_over(awaited: Awaited) -> bool:
    """A call's files are taken only once its task has ended, since they share a folder."""
    return state_of(replace(awaited, call=None) if awaited.gives_files else awaited) is not None


def state_of_point(point: rundir.AwaitedPoint) -> rundir.State | None:
    """Returns None while it has neither a result nor a failure."""
    outcome = read_if_there(Outcome, Path(point.task, rundir.OUTCOME)) if point.task else None
    if outcome and outcome.state != "succeeded":
        return outcome.state
    return "succeeded" if is_listed(Path(point.home, rundir.POINT_RESULT)) else None


def result_of(
    folder: str, calls: rundir.Calls | None, call: int | None, *definitions: object
) -> object:
    """What a Job among the arguments is unpickled as. Loading `definitions` defines its classes."""
    name = Path(folder).name + ("" if call is None else f".{call}")
    missing = JobError(
        f"its argument is the result of job {name}, which has none",
        rundir.hint_for_awaited(name),
        "cancelled",
    )
    if calls is None:
        outcome = read_if_there(Outcome, Path(folder, rundir.task_folder(0), rundir.OUTCOME))
        if outcome is None or outcome.state != "succeeded":
            raise missing
        return _load(Path(folder, rundir.task_folder(0), rundir.RESULT))
    values = []
    for index in range(calls.count or 0) if call is None else [call]:
        task = Path(folder, rundir.task_folder(calls.task_of(index)))
        if (entry := _successes(task).get(index)) is None:
            raise missing
        values.append(_load(task / entry.file) if entry.file else pickle.loads(entry.inline))
    return values if call is None else values[0]


def _successes(task: Path) -> dict[int, journal.JournalEntry]:
    file = task / rundir.JOURNAL
    if not is_listed(file):
        return {}
    with open(file, "rb") as opened:  # Opening it makes NFS ask for its size afresh.
        return _read_successes(file, os.fstat(opened.fileno()).st_size)


@functools.lru_cache(8)
def _read_successes(file: Path, size: int) -> dict[int, journal.JournalEntry]:
    entries, _ = journal.parse_entries(file.read_bytes())
    return {entry.call: entry for entry in entries if entry.state == "succeeded"}


def _load(file: Path) -> object:
    with open(file, "rb") as content:
        return pickle.load(content)
