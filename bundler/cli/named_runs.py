"""Finds the jobs and sweeps that a command line names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from bundle_runner.guard.table import folded
from bundler.cli import console
from bundler.jobs.finding import FoundSweep, adopted, find_job, find_known
from bundler.jobs.handle import JobHandle
from bundler.jobs.outputs import folder_name

if TYPE_CHECKING:
    from bundler.sweeps.handle import SweepHandle

Run: TypeAlias = "JobHandle | SweepHandle"


def runs_from(names: Sequence[str], cluster: str | None) -> list[Run]:
    """All are found before any is acted on. With no name, the project's last job or sweep."""
    site = adopted(cluster) if cluster else None
    wanted: Sequence[str | None] = names or (None,)
    found = [find_known(name, site.cluster.name if site else None) for name in wanted]
    runs: list[Run] = [each if isinstance(each, JobHandle) else _sweep(each) for each in found]
    for job in (run for run in runs if isinstance(run, JobHandle)):
        job.follow()  # So that they share a login.
        if not names:
            _say_which(job)
    return list({(run.id, run.name): run for run in runs}.values())


def _sweep(found: FoundSweep) -> SweepHandle:
    from bundler.sweeps.handle import SweepHandle

    return SweepHandle(found)


def job_from(job_id: str | None, cluster: str | None) -> JobHandle:
    job = find_job(job_id, cluster)
    if job_id is None:
        _say_which(job)
    return job


def _say_which(job: JobHandle) -> None:
    console.step("job", f"{job.id}, this project's last: {job.record.entry}")


def labels_of(runs: Sequence[Run]) -> list[str]:
    """Each one's name, with its id where another has that name too."""
    keys = [folded(folder_name(run.name)) for run in runs]
    counts = Counter(keys)
    return [
        f"{run.name}-{run.id}" if counts[key] > 1 else run.name
        for run, key in zip(runs, keys, strict=True)
    ]
