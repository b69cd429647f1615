"""The results that jobs have written to files. The host reads them, so only numbers travel."""

from __future__ import annotations

import os
import posixpath
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bundle_runner.errors import warn
from bundle_runner.formats import records, rundir
from bundle_runner.frozen import frozen
from bundle_runner.scripts import metric_files
from bundler.config.resources import check_metrics
from bundler.jobs.handle import JobHandle
from bundler.jobs.outputs import outputs_in
from bundler.transfer.fetch import read_whole
from bundler.transport.agent import Agent
from bundler.transport.base import Store
from bundler.transport.connect import with_reconnect

MOST_POINTS = 400  # Of one curve, evenly chosen.


class Curve(NamedTuple):
    axis: str
    points: list[tuple[float, float]]


@frozen
class Metrics:
    values: dict[str, Any] = field(default_factory=dict)  # The last of each.
    curves: dict[str, Curve] = field(default_factory=dict)
    problems: tuple[str, ...] = ()

    def warn_of_problems(self, run_name: str) -> None:
        for problem in self.problems:
            warn(f"the metrics of {run_name}: {problem}")


class Wanted(NamedTuple):
    patterns: Sequence[str]
    has_succeeded: bool


def read_metrics(
    store: Store, wanted: Mapping[str, Wanted], with_curves: bool = False
) -> dict[str, Metrics]:
    """The keys are the folders of tasks or points on the host."""
    if not wanted:
        return {}
    check_metrics(list({pattern for each in wanted.values() for pattern in each.patterns}))
    top, most = posixpath.commonpath(list(wanted)), MOST_POINTS if with_curves else 0
    runs = {posixpath.relpath(home, top): each for home, each in wanted.items()}
    if isinstance(store, Agent):
        call = partial(store.call, metric_files.read_runs, top, runs=runs, most_points=most)
        answers = with_reconnect(call)
    else:
        answers = _read_here(store, top, runs, most)
    return {
        home: _parsed(answers[name], each)
        for home, (name, each) in zip(wanted, runs.items(), strict=True)
    }


def metrics_of_jobs(
    jobs: Sequence[JobHandle], patterns: Sequence[str] = (), with_curves: bool = False
) -> list[Metrics]:
    """As of each job's last look. `patterns` replace those that it was shipped with."""
    wanted: dict[str, dict[str, Wanted]] = {}  # By the id of the whole job.
    for job in jobs:
        if (own := patterns or job.record.resources.metrics) and job.home:
            is_whole = job.known().state == "succeeded"
            wanted.setdefault(job.record.id, {})[job.home] = Wanted(own, is_whole)
    hosts = {job.record.id: job.host for job in jobs}
    found = {key: read_metrics(hosts[key], homes, with_curves) for key, homes in wanted.items()}
    return [found.get(job.record.id, {}).get(job.home or "", Metrics()) for job in jobs]


def latest_values(job: JobHandle, patterns: Sequence[str]) -> dict[str, Any]:
    """The job's metrics as they are now. A file that cannot be read gets a warning."""
    [written] = metrics_of_jobs([job], patterns)
    written.warn_of_problems(f"job {job.id}")
    return written.values


def _parsed(answer: dict[str, Any], wanted: Wanted) -> Metrics:
    curves = {
        name: Curve(axis, list(map(tuple, points)))
        for name, (axis, points) in answer["curves"].items()
    }
    problems = answer["problems"]
    if wanted.has_succeeded and not (answer["has_files"] or problems):
        problems = [f"none of its outputs matches {' or '.join(wanted.patterns)}"]
    return Metrics(answer["values"], curves, tuple(problems))


def _read_here(store: Store, top: str, runs: Mapping[str, Wanted], most: int) -> dict[str, Any]:
    """A bucket runs no program, so the matching files are fetched."""
    with tempfile.TemporaryDirectory() as copies:
        for name, (patterns, _) in runs.items():
            home, matches = Path(copies, name), metric_files.matcher(list(patterns))
            (home / rundir.WORK).mkdir(parents=True)
            (home / rundir.INPUTS).write_bytes(records.encode(rundir.Inputs({})))
            for output in outputs_in(store, posixpath.normpath(f"{top}/{name}"), checkpoints=False):
                if matches(output.file.path):
                    copy = Path(output.file.below(home / rundir.WORK))
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(read_whole(store, output.remote))
                    os.utime(copy, ns=(output.file.modified,) * 2)
        return metric_files.read_runs(copies, b"", dict(runs), most)
