"""`--per`: one call on each node, GPU or task, with the variables that torch.distributed reads."""

from __future__ import annotations

import pickle
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_runner import context
from bundle_runner.calls.result_view import listed
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Outcome, ResultView
from bundle_runner.full_disk import publish, write_somewhere
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision import mpi
from bundle_runner.supervision.call_process import call_process, outcome_of
from bundle_runner.supervision.launchers import rank_variables, ranks_per_node
from bundle_runner.supervision.node import Node
from bundle_runner.supervision.rendezvous import Rendezvous, free_ports, own_address
from bundle_runner.supervision.signalling import Signaller
from bundle_runner.supervision.stopping import Stopped
from bundle_runner.system.shared_files import is_listed


def lead(node: Node, rendezvous: Rendezvous) -> Outcome:
    """The result is the list of every rank's. The first to fail ends the others."""
    spec = node.run.spec
    variables = {
        "MASTER_ADDR": own_address() if spec.nodes > 1 else "127.0.0.1",
        "MASTER_PORT": str(free_ports(1)[0]),
        context.VARIABLE: node.environment[context.VARIABLE],
    }
    folders = [_folder(rendezvous, rank) for rank in range(spec.nodes * ranks_per_node(spec))]
    if spec.per == "task" and (launcher := mpi.launcher_for(node)):
        fault = mpi.call_ranks(node.adding(variables), launcher, folders)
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
