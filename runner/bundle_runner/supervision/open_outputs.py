"""Tells `pull` which outputs are open for writing, since a writer that pauses looks finished."""

from __future__ import annotations

import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from bundle_runner.formats import records, rundir
from bundle_runner.run import Run
from bundle_runner.supervision.node_reports import reporting_beside_tasks
from bundle_runner.supervision.stopping import GRACE_SECONDS, StopMonitor
from bundle_runner.system.processes import descendants, name_of, of_this_user, open_files
from bundle_runner.system.shared_files import names_in

_OVERLAPPING_SLURM = [22, 5]  # In older Slurm, our step would take CPUs from the job's steps.
_REMEMBERED_SECONDS = 600
_RENEWAL_SECONDS = 60  # `pull` ignores an old report, which a killed job may have left.


class _Reporter:
    """Writes a node's report whenever it has changed."""

    def __init__(self, run: Run, name: object) -> None:
        self.files = [folder / f"{rundir.WRITING}{name}" for folder in {run.task, run.home}]
        self._top = os.path.realpath(run.home)
        self._seen_at: dict[str, float] = {}
        self._reported: rundir.Writing | None = None
        self._reported_at = 0.0

    def renew(self, pids: Iterable[int], sees_all: bool) -> None:
        now = time.monotonic()
        self._seen_at |= dict.fromkeys(_open_for_writing(pids, self._top), now)
        self._seen_at = {k: at for k, at in self._seen_at.items() if at > now - _REMEMBERED_SECONDS}
        files = {path: at == now for path, at in self._seen_at.items()}
        report = rundir.Writing(files, sees_all)
        is_due = report != rundir.Writing({}) and now > self._reported_at + _RENEWAL_SECONDS
        if report != self._reported or is_due:
            with suppress(OSError):  # A failed report must not fail the job.
                for file in self.files:
                    records.publish(file, records.encode(report))
                self._reported, self._reported_at = report, now

    def remove(self, pattern: str = "") -> None:
        """Removes this report, and any whose name is its name followed by `pattern`."""
        for file in self.files:
            for each in file.parent.glob(file.name + pattern) if pattern else [file]:
                with suppress(OSError):
                    each.unlink()


@contextmanager
def reporting_open_outputs(run: Run, rank: int, monitor: StopMonitor) -> Iterator[None]:
    """The report is renewed at the monitor's polls."""
    reporter, can_look = _Reporter(run, rank), os.path.isdir("/proc/self/fd")
    has_other_nodes = run.spec.launched_nodes > 1
    step = _start_on_every_node(run) if has_other_nodes else None

    def sees_all() -> bool:
        if not has_other_nodes:
            return can_look
        reports = (name for name in names_in(run.task) if name.startswith(f"{rundir.WRITING}0-"))
        return bool(step and step.poll() is None) and len(list(reports)) >= run.spec.launched_nodes

    def renew() -> None:
        pids = descendants()
        # The tasks of the job's own srun are children of Slurm's daemon.
        is_behind_srun = not step and b"srun" in map(name_of, pids)
        reporter.renew(of_this_user() if is_behind_srun else pids, sees_all())

    reporter.renew((), sees_all())
    monitor.checks.append(renew)
    try:
        yield
    finally:
        monitor.checks.remove(renew)
        if step:
            with suppress(subprocess.TimeoutExpired):
                step.communicate(timeout=GRACE_SECONDS)
        reporter.remove("*" if step else "")


def _start_on_every_node(run: Run) -> subprocess.Popen[bytes] | None:
    """For a job whose own launcher, such as srun or mpiexec, starts its other processes."""
    if not run.spec.node_launcher:
        return None
    command = [*run.spec.node_launcher, sys.executable, str(run.runner), "watch", str(run.folder)]
    with suppress(OSError):
        if "srun" in command and _slurm_version() < _OVERLAPPING_SLURM:
            return None
        quiet = subprocess.DEVNULL
        return subprocess.Popen(
            [*command, str(run.index)], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
        )
    return None


def _slurm_version() -> list[int]:
    said = subprocess.run(["srun", "--version"], capture_output=True).stdout
    return [int(number) for number in re.findall(rb"\d+", said)]


def report_until_input_ends(run: Run) -> int:
    reporter = _Reporter(run, f"0-{os.uname().nodename}-{os.getpid()}")
    with reporting_beside_tasks(run) as report_usage:
        while True:
            reporter.renew(of_this_user(), sees_all=True)
            report_usage()
            if select.select([sys.stdin], [], [], 1)[0]:
                break
    reporter.remove()
    return 0


def _open_for_writing(pids: Iterable[int], top: str) -> Iterator[str]:
    for file in (file for pid in pids for file in open_files(pid)):
        with suppress(OSError):  # The file has been removed.
            if file.target.startswith(f"{top}/") and file.is_written:
                yield file.target[len(top) + 1 :]
