"""`bundler.sweep` and `bundler.Sweep`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Union

from bundle_runner.errors import BundleError
from bundler.config.resources import read_resources
from bundler.jobs import outputs, sweep_records
from bundler.jobs.finding import FoundSweep, find, sweep_of
from bundler.jobs.job import Job, pulled_paths
from bundler.jobs.removing import remove
from bundler.launch.request import Progress
from bundler.scan.modules.environment import running_environment
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.launch import Stale, submit_sweep
from bundler.sweeps.plan import Additions, SweepPlan
from bundler.sweeps.resuming import resume_sweep
from bundler.sweeps.study import Overrides
from bundler.transfer.pull import pull

Runs = Union[Sequence[Union[Job[Any], "Sweep", str]], Job[Any], "Sweep", str]


class Sweep:
    """`result` gives a row for each point: its name, state and parameters, and what it returned."""

    def __init__(self, handle: SweepHandle) -> None:
        self._handle = handle

    @classmethod
    def attach(cls, name: str | os.PathLike[str], cluster: str | None = None) -> Sweep:
        """Finds a sweep by its file, name or id. With `cluster`, also another machine's."""
        found = find(os.fspath(name), cluster)
        if not (sweep := found if isinstance(found, FoundSweep) else sweep_of(found)):
            raise BundleError(f"{name} is a job, and no sweep", "use bundler.Job.attach")
        return cls(SweepHandle(sweep))

    @property
    def id(self) -> str:
        return self._handle.id

    @property
    def jobs(self) -> dict[str, Job[Any]]:
        """By the point's name. One whose job's record has been cleaned up is left out."""
        jobs = self._handle.jobs
        return {m.name: Job(jobs[m.folder]) for m in self._handle.members if m.folder in jobs}

    def status(self) -> list[dict[str, Any]]:
        """The rows as they are now."""
        return self._handle.table().rows

    def result(
        self, timeout: float | None = None, group_by: str | Sequence[str] = ()
    ) -> list[dict[str, Any]]:
        """Waits for every point, and gives the rows, the best first by the file's `metric`.

        With `group_by`, there is a row for each group, as from `bundle result --group-by`.
        """
        for _ in self._handle.watch(timeout):
            pass
        table, columns = (
            self._handle.table(),
            group_by.split(",") if isinstance(group_by, str) else group_by,
        )
        return (table.grouped(columns) if columns else table).in_order().rows

    def pull(
        self,
        to: str | Path | None = None,
        force: bool = False,
        only: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        watch: bool = False,
    ) -> list[Path]:
        """As `Job.pull`, with a folder for each point."""
        handle, folder = self._handle, Path(to or "").absolute()
        for _ in outputs.pulling_rounds(handle.has_ended if watch else None):
            found = outputs.wait_for_outputs(
                lambda: handle.outputs(checkpoints=False), only, exclude
            )
            verdicts = pull(handle.host, handle.id, found, folder, force)
        return pulled_paths(verdicts)

    def retry(self, **resources: Any) -> None:
        """Queues the points that have failed again, with the code that they had."""
        self._handle = self._handle.retry(read_resources(resources, "Sweep.retry"), Progress())

    def resume(self, overrides: Overrides = (), **resources: Any) -> Sweep:
        """Has each point go on from its files, as `bundle ship --resume` does."""
        if isinstance(overrides, str):
            raise BundleError("overrides is one text", f"write [{overrides!r}]")
        given = Additions(resources=read_resources(resources, "Sweep.resume"))
        record = sweep_records.recorded(self.id) or self._handle.record
        found = self._handle.found._replace(record=record)
        return Sweep(resume_sweep(found, overrides, given, Progress(), running_environment()))

    def remove(self, only: str | Sequence[str] | None = None, checkpoints: bool = False) -> None:
        """As `Job.remove`."""
        remove(self._handle.found, only, checkpoints)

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
    after: Runs = (),
    after_any: Runs = (),
    inputs_from: Runs = (),
) -> Sweep:
    """Submits the points of a sweep's file that are new or have failed, as `bundle sweep` does.

    `overrides` are the command line's, as a dict or as "key=value" texts. `yes` agrees beforehand
    to a sweep that is large enough to be asked about. `stale` is as `--stale`. The last three
    replace the file's keys of those names.
    """
    given = Additions({"after": after, "after_any": after_any, "inputs_from": inputs_from})
    plan = SweepPlan(Path(file), overrides, cluster, running_environment(), given)
    return Sweep(submit_sweep(plan, Progress(), yes, stale))
