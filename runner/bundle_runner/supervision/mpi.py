"""`--per task`: MPI's own launcher starts the ranks, since it has to connect them."""

from __future__ import annotations

import itertools
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bundle_runner.context import MPI_VARIABLE, mark
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Failure, Outcome
from bundle_runner.supervision.call_process import call_process, reported_outcome
from bundle_runner.supervision.node import Node
from bundle_runner.supervision.signalling import Purpose, Signaller
from bundle_runner.supervision.stopping import Stopped
from bundle_runner.system.shared_files import read_if_listed

_POLL_SECONDS = 2


def launcher_for(node: Node) -> list[str]:
    """Empty on a single host with no MPI, where ranks are only processes."""
    spec = node.run.spec
    mpiexec = shutil.which("mpiexec", path=node.environment["PATH"])
    if mpiexec:
        return [mpiexec, "-n", str(spec.nodes * spec.ranks_per_node)]
    cpus = max((spec.cpus or 0) // spec.ranks_per_node, 1)
    return [word.format(cpus=cpus) for word in spec.task_launcher]


def call_ranks(
    node: Node, launcher: Sequence[str], folders: Sequence[Path]
) -> tuple[int, Outcome] | None:
    """The first rank that did not succeed, and its outcome."""
    for folder in folders:
        folder.mkdir(exist_ok=True)
    node, next_poll = node.adding({MPI_VARIABLE: "1"}), 0.0
    with call_process(node, folders[0].parent, launcher) as process:
        signaller = _RankSignaller(node, process, folders[0].parent)

        def is_over() -> bool:
            nonlocal next_poll
            signaller.keep_informed(node.monitor.is_warning_due)
            if process.poll() is not None or time.monotonic() < next_poll:
                return process.returncode is not None
            next_poll = time.monotonic() + _POLL_SECONDS
            return bool(_first_failure(folders))  # The others would wait for it for ever.

        try:
            node.monitor.wait_until(is_over)
        except Stopped as stop:
            signaller.terminate(stop.outcome)
            raise
        deadline = time.monotonic() + (rundir.STALE_SECONDS if process.returncode == 0 else 0)
        node.monitor.wait_until(
            lambda: all(map(reported_outcome, folders)) or time.monotonic() > deadline, 1
        )
        fault = _first_failure(folders)
        if process.returncode is None and fault:
            signaller.terminate(fault[1])
    return fault or _first_silent(
        folders, f"{Path(launcher[0]).name} exited with status {process.returncode}"
    )


class _RankSignaller(Signaller):
    """Posts each signal as a file, since a launcher would kill the ranks with it."""

    def __init__(self, node: Node, launcher: subprocess.Popen[bytes], attempt: Path) -> None:
        super().__init__(node, [launcher])
        self._attempt, self._turns = attempt, itertools.count()

    def _deliver(self, purpose: Purpose, number: int) -> list[int]:
        launcher, spec = self._processes[0], self._run.spec
        if spec.signal or spec.retries:
            mark(self._attempt / f"{rundir.SIGNAL}{next(self._turns):06}-{purpose}-{int(number)}")
        elif purpose == "stop":
            launcher.terminate()
        return [launcher.pid]


def _first_failure(folders: Sequence[Path]) -> tuple[int, Outcome] | None:
    outcomes = enumerate(map(reported_outcome, folders))
    failed = [(rank, each) for rank, each in outcomes if each and each.state != "succeeded"]
    return min(
        failed, key=lambda f: (folders[f[0]] / rundir.VERDICT).stat().st_mtime_ns, default=None
    )


def _first_silent(folders: Sequence[Path], ending: str) -> tuple[int, Outcome] | None:
    """A rank that left no outcome. The launcher kills the others when one crashes."""
    silent = [rank for rank, folder in enumerate(folders) if not reported_outcome(folder)]
    if not silent:
        return None
    stacks = {rank: read_if_listed(folders[rank] / rundir.CRASH) or b"" for rank in silent}
    rank = next(filter(stacks.get, silent), silent[0])
    failure = Failure("crash", f"{ending} before rank {rank} had finished")
    stack = stacks[rank].decode(errors="replace")
    return rank, Outcome("failed", replace(failure, traceback=stack or None))
