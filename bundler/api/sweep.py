"""`bundler.sweep` and `bundler.Sweep`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bundler.jobs.job import Job
from bundler.launch.request import Progress
from bundler.scan.modules.environment import running_environment
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.launch import Stale, SweepLaunch


class Sweep:
    """`result` gives a row for each point: its name, state and parameters, and what it returned."""

    def __init__(self, handle: SweepHandle) -> None:
        self._handle = handle

    @property
    def id(self) -> str:
        return self._handle.id

    @property
    def jobs(self) -> dict[str, Job[Any]]:
        """By the point's name. One whose job's record has been cleaned up is left out."""
        return {Path(folder).name: Job(job) for folder, job in self._handle.jobs.items()}

    def status(self) -> list[dict[str, Any]]:
        """The rows as they are now."""
        return self._handle.look()

    def result(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """Waits for every point, and gives the rows, the best first by the file's `metric`."""
        *_, rows = self._handle.watch(timeout)
        return self._handle.sort(rows)

    def cancel(self) -> bool:
        """Ends the points that are still going. Returns False if there were none."""
        return self._handle.cancel()

    def __repr__(self) -> str:
        record = self._handle.record
        return (
            f"<Sweep {self.id}: {len(record.members)} points of {record.name} on {record.cluster}>"
        )


def sweep(
    file: str | os.PathLike[str],
    overrides: Mapping[str, object] | Sequence[str] = (),
    *,
    cluster: str | None = None,
    yes: bool = False,
    stale: Stale | None = None,
) -> Sweep:
    """Submits the points of a sweep's file that are new or have failed, as `bundle sweep` does.

    `overrides` are the command line's, as a dict or as "key=value" texts. `yes` agrees beforehand
    to a sweep that is large enough to be asked about. `stale` is as `--stale`.
    """
    launch = SweepLaunch(Path(file), overrides, cluster, running_environment())
    return Sweep(launch.submit(Progress(), yes, stale))
