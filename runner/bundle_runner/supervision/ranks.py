"""`--per`: one call on each node or GPU, with the variables that torch.distributed reads."""

from __future__ import annotations

import pickle
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_runner import context
from bundle_runner.calls.result_view import listed
from bundle_runner.formats import records, rundir
from bundle_runner.formats.rundir import Outcome, ResultView
from bundle_runner.run import read_if_there
from bundle_runner.supervision.call_process import call_process, outcome_of, terminate
from bundle_runner.supervision.node import Node
from bundle_runner.supervision.rendezvous import Rendezvous, free_ports, own_address
from bundle_runner.supervision.stopping import Stopped


def lead(node: Node, rendezvous: Rendezvous) -> Outcome:
    """The result is the list of every rank's. The first to fail ends the others."""
    variables = {
        "MASTER_ADDR": own_address() if node.run.spec.nodes > 1 else "127.0.0.1",
        "MASTER_PORT": str(free_ports(1)[0]),
        context.VARIABLE: node.environment[context.VARIABLE],
    }
    rendezvous.post("head", variables)
    rendezvous.await_others(node.monitor)
    _call_ranks(node.adding(variables), rendezvous)
    folders = [_folder(rendezvous, rank) for rank in range(node.run.spec.nodes * _per_node(node))]
    node.monitor.wait_until(
        lambda: (
            bool(rendezvous.posted("fault-")) or len(rendezvous.posted("done-")) == len(folders)
        ),
        0.1,
    )
    # Once one rank fails the others do too, so only the first failure shows the cause.
    if faults := rendezvous.posted("fault-"):
        fault = min(faults, key=lambda file: file.stat().st_mtime_ns)
        rank = int(fault.name.removeprefix("fault-"))
        if (exception := folders[rank] / rundir.EXCEPTION).exists():
            exception.replace(node.run.task / rundir.EXCEPTION)
        outcome = rundir.parse(Outcome, fault.read_bytes())
        if outcome.failure and outcome.failure.traceback:
            traceback = f"On rank {rank}:\n{outcome.failure.traceback}"
            return replace(outcome, failure=replace(outcome.failure, traceback=traceback))
        return outcome
    _gather(folders, node.run.task)
    return Outcome("succeeded")


def follow(node: Node, rendezvous: Rendezvous) -> None:
    variables = rendezvous.await_head(node.monitor)
    if variables:
        rendezvous.post(f"joined-{node.allocation.rank}")
        _call_ranks(node.adding(variables), rendezvous)
        node.monitor.wait_until(lambda: bool(rendezvous.posted("over")), 0.2)


def _call_ranks(node: Node, rendezvous: Rendezvous) -> None:
    count, place = _per_node(node), node.allocation.rank
    with ExitStack() as stack:
        running = {}
        for local, rank in enumerate(range(place * count, (place + 1) * count)):
            numbers = {"RANK": rank, "LOCAL_RANK": local, "NODE_RANK": place, "GROUP_RANK": place}
            numbers |= {"WORLD_SIZE": node.run.spec.nodes * count, "LOCAL_WORLD_SIZE": count}
            ranked = node.adding({name: str(number) for name, number in numbers.items()})
            running[rank] = stack.enter_context(call_process(ranked, _folder(rendezvous, rank)))

        def is_over() -> bool:
            for rank in [rank for rank, process in running.items() if process.poll() is not None]:
                outcome = outcome_of(running.pop(rank), _folder(rendezvous, rank), node)
                name = "done" if outcome.state == "succeeded" else "fault"
                records.publish(rendezvous.folder / f"{name}-{rank}", records.encode(outcome))
            return not running or bool(rendezvous.posted("fault-") or rendezvous.posted("over"))

        try:
            node.monitor.wait_until(is_over, 0.2)
        except Stopped as stop:
            terminate(list(running.values()), node, stop.outcome)
            raise


def _per_node(node: Node) -> int:
    return (node.run.spec.gpus or 1) if node.run.spec.per == "gpu" else 1


def _folder(rendezvous: Rendezvous, rank: int) -> Path:
    return rendezvous.folder / f"rank-{rank}"


class _NestedPickle:
    """Embeds a result without loading it, since its classes are installed only in the venv."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        return pickle.loads, (self._file.read_bytes(),)


def _gather(folders: list[Path], task: Path) -> None:
    with records.replacing(task / rundir.RESULT) as file:
        pickle.dump([_NestedPickle(folder / rundir.RESULT) for folder in folders], file, 5)
    views = [read_if_there(ResultView, folder / rundir.RESULT_VIEW) for folder in folders]
    records.publish(task / rundir.RESULT_VIEW, records.encode(listed([v for v in views if v])))
    for folder in folders:
        (folder / rundir.RESULT).unlink()
