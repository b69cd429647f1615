"""Finds the earlier job of a project that has written a file which another job lacks."""

from __future__ import annotations

import itertools
import os
import posixpath
import shlex
from collections.abc import Iterator
from pathlib import Path

from bundle_runner.formats import rundir
from bundler.config.project import root_around
from bundler.jobs import job_records
from bundler.jobs.job_records import Record
from bundler.jobs.outputs import outputs_in
from bundler.transport.base import Store

_MOST_JOBS, _MOST_FOLDERS, _MOST_LISTED = 100, 500, 5


def hint_for_output(store: Store, cluster: str, file: Path, is_for_sweep: bool) -> str | None:
    """`file` is the path that it would have here."""
    root = root_around(file.parent)
    known = (each for each in job_records.summaries() if each.cluster == cluster)
    own = (each for each in known if job_records.is_of_project(each.project, root))
    records = job_records.records_of(itertools.islice(own, _MOST_JOBS))
    candidates = list(itertools.islice(_places(records, file), _MOST_FOLDERS))
    paths = [f"{home}/{rundir.WORK}/{place}" for _, _, home, place in candidates]
    found = (
        c
        for c, size in zip(candidates, store.sizes(paths) if paths else (), strict=True)
        if size is not None
    )
    for record, name, home, place in itertools.islice(found, _MOST_LISTED):
        if any(f"{o.file.path}/".startswith(f"{place}/") for o in outputs_in(store, home, False)):
            return _hint(record, name, os.path.relpath(file), is_for_sweep)
    return None


def _places(records: list[Record], file: Path) -> Iterator[tuple[Record, str, str, str]]:
    """For each working folder: its job, what names it, its home, and the file's place in it."""
    for record in records:
        place = posixpath.normpath(f"{record.cwd}/{os.path.relpath(file, record.project)}")
        for call, home in enumerate(record.work.homes):
            yield record, record.point_name(call), home, place
        if record.work.is_single:
            yield record, record.id, record.task_file("").rstrip("/"), place


def _hint(writer: Record, name: str, shown: str, is_for_sweep: bool) -> str:
    title = writer.resources.name or writer.entry
    who = f"the point {name}" if writer.work.homes else f"job {name} ({title})"
    word = shlex.quote(name)
    if is_for_sweep:
        return f"{who} has written {shown}: add `inputs_from: {name}` to the sweep's file"
    if writer.ended in (None, "succeeded") or writer.work.homes:
        return f"{who} has written {shown}: add --inputs-from {word}"
    flags = f"--inputs-from {word} --after-any {word}"
    return f"{who} wrote {shown}, and did not succeed: go on with --resume {word}, or add {flags}"
