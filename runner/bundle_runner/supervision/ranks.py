"""`--per`: one call on each node, GPU or task, with the variables that torch.distributed reads."""

from __future__ import annotations

import itertools
import pickle
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_runner import context
from bundle_runner.calls.result_view import listed
from bundle_runner.context import MPI_VARIABLE, mark
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Failure, Outcome, ResultView
from bundle_runner.full_disk import publish, write_somewhere
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.call_process import call_process, outcome_of, reported_outcome
from bundle_runner.supervision.launchers import rank_variables, ranks_per_node
from bundle_runner.supervision.node import Node
from bundle_runner.supervision.rendezvous import Rendezvous, free_ports, own_address
from bundle_runner.supervision.signalling import Purpose, Signaller
from bundle_runner.supervision.stopping import Stopped
from bundle_runner.system.shared_files import is_listed, read_if_listed

_POLL_SECONDS = 2


def lead(node: Node, rendezvous: Rendezvous) -> Outcome:
    """The result is the list of every rank's. The first to fail ends the others."""
    spec = node.run.spec
    variables = {
        "MASTER_ADDR": own_address() if spec.nodes > 1 else "127.0.0.1",
        "MASTER_PORT": str(free_ports(1)[0]),
        context.VARIABLE: node.environment[context.VARIABLE],
    }
    folders = [_folder(rendezvous, rank) for rank in range(spec.nodes * ranks_per_node(spec))]
    if spec.per == "task" and (launcher := launcher_for(node)):
        fault = call_ranks(node.adding(variables), launcher, folders)
    else:
        rendezvous.post("head", variables)
        rendezvous.await_others(node.monitor)
        _call_ranks(node.adding(variables), rendezvous, len(folders))
        fault = _first_fault(rendezvous)
    if fault is None:
        _gather(node.run, folders)
        return Outcome("succeeded")
    rank, outcome = fault
    if is_listed(exception := folders[rank] / rundir.EXCEPTION):
        exception.replace(node.run.task / rundir.EXCEPTION)
    if outcome.failure and outcome.failure.traceback:
        traceback = f"On rank {rank}:\n{outcome.failure.traceback}"
        return replace(outcome, failure=replace(outcome.failure, traceback=traceback))
    return outcome


def follow(node: Node, rendezvous: Rendezvous) -> None:
    variables = rendezvous.await_head(node.monitor)
    if variables:
        rendezvous.post(f"joined-{node.allocation.rank}")
        _call_ranks(node.adding(variables), rendezvous, None)
        node.monitor.wait_until(lambda: bool(rendezvous.posted("over")), 0.2)


def _call_ranks(node: Node, rendezvous: Rendezvous, awaited: int | None) -> None:
    """Starts this node's ranks. The first node also waits until `awaited` are done in all."""
    count, place, monitor = ranks_per_node(node.run.spec), node.allocation.rank, node.monitor
    with ExitStack() as stack:
        running = {}
        for rank in range(place * count, (place + 1) * count):
            ranked = node.adding(rank_variables(node.run.spec, rank))
            running[rank] = stack.enter_context(call_process(ranked, _folder(rendezvous, rank)))
        signaller = Signaller(node, list(running.values()))

        def is_over() -> bool:
            for rank in [rank for rank, process in running.items() if process.poll() is not None]:
                outcome = outcome_of(running.pop(rank), _folder(rendezvous, rank), node)
                name = "done" if outcome.state == "succeeded" else "fault"
                rendezvous.post(f"{name}-{rank}", outcome)
            # Only the first node has the clock.
            kinds = [file.name.partition("-")[0] for file in rendezvous.posted("")]
            if monitor.is_warning_due and "warning" not in kinds:
                rendezvous.post("warning")
            signaller.keep_informed("warning" in kinds)
            is_done = not running and kinds.count("done") >= (awaited or 0)
            return is_done or bool({"fault", "stopping", "over"}.intersection(kinds))

        try:
            monitor.wait_until(is_over, 0.2)
        except Stopped as stop:
            if awaited:
                rendezvous.post("stopping", monitor.seconds_to_save(stop.outcome))
            signaller.terminate(stop.outcome)
            raise
        fault = _first_fault(rendezvous)
        if seconds := rendezvous.read("stopping"):
            signaller.terminate(Outcome("timeout"), seconds)
        elif fault and fault[1].state == "pending":  # The others may still be saving.
            signaller.terminate(fault[1])


def _first_fault(rendezvous: Rendezvous) -> tuple[int, Outcome] | None:
    """Once one rank fails the others do too, so only the first failure shows the cause."""
    faults = rendezvous.posted("fault-")
    if not faults:
        return None
    first = min(faults, key=lambda file: file.stat().st_mtime_ns)
    return int(first.name.removeprefix("fault-")), rundir.parse(Outcome, first.read_bytes())


def _folder(rendezvous: Rendezvous, rank: int) -> Path:
    return rendezvous.folder / f"{rundir.RANK}{rank}"


class _NestedPickle:
    """Embeds a result without loading it, since its classes are installed only in the venv."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        return pickle.loads, (self._file.read_bytes(),)


def _gather(run: Run, folders: list[Path]) -> None:
    results = [_NestedPickle(folder / rundir.RESULT) for folder in folders]
    write_somewhere(run, run.task / rundir.RESULT, lambda file: pickle.dump(results, file, 5))
    views = [read_if_there(ResultView, folder / rundir.RESULT_VIEW) for folder in folders]
    publish(run, run.task / rundir.RESULT_VIEW, listed([view for view in views if view]))
    for folder in folders:
        (folder / rundir.RESULT).unlink()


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
