"""What each node tells `bundle status`: its usage from time to time, and its stacks on request."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from bundle_runner.formats import records, rundir
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.allocation import this_allocation
from bundle_runner.supervision.node import Node
from bundle_runner.supervision.usage import UsageMeter
from bundle_runner.system.shared_files import names_in

_LONGEST_PAUSE = 30


class NodeReporter:
    def __init__(self, run: Run, meter: UsageMeter, name: str) -> None:
        """`name` differs for each of the task's nodes."""
        self._run, self._meter, self._name = run, meter, name
        self._began = time.monotonic()
        self._due = self._began + 1  # A job that ends sooner has its outcome's figures.
        self._prefix = f"{rundir.STACK_REQUEST}{run.index}-"
        self._answered: set[str] = set()

    def poll(self, listing: list[str]) -> None:
        """`listing` is of the run directory."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + min((now - self._began) / 5, _LONGEST_PAUSE)
            self.publish_usage()
        for request in {name for name in listing if name.startswith(self._prefix)} - self._answered:
            from bundle_runner.supervision.stacks import stacks_of

            self._answered.add(request)
            stacks = rundir.Stacks(os.uname().nodename, stacks_of(self._meter.pids, self._run))
            self._publish(f"{request}.{self._name}", stacks)

    def publish_usage(self) -> None:
        self._publish(f"{rundir.USAGE}{self._name}", self._meter.usage())

    def _publish(self, name: str, record: object) -> None:
        with suppress(OSError):  # A failed report must not fail the job.
            records.publish(self._run.task / name, records.encode(record))


@contextmanager
def reporting_usage(node: Node) -> Iterator[None]:
    """The reports are renewed at the monitor's polls."""
    reporter, monitor = NodeReporter(node.run, node.meter, str(node.allocation.rank)), node.monitor
    checks = [lambda: reporter.poll(monitor.listing)]
    checks[:0] = [node.meter.sample] if node.allocation.rank else []
    node.meter.begin_call()
    monitor.checks += checks
    try:
        yield
    finally:
        if node.allocation.rank:
            reporter.publish_usage()


@contextmanager
def reporting_beside_tasks(run: Run) -> Iterator[Callable[[], None]]:
    """On a node where the job's own launcher starts its processes. It yields one poll."""
    started = read_if_there(rundir.Started, run.task / rundir.STARTED)
    if started and started.host == os.uname().nodename:  # The supervisor reports for this one.
        yield lambda: None
        return
    allocation = this_allocation(run.spec, rundir.Array((run.index,)))
    # This step has been given one CPU, and the job more.
    meter = UsageMeter(replace(allocation, cpus=run.spec.cpus, mem_mib=run.spec.mem_mib), run)
    meter.sees_only_descendants = False
    meter.begin_call()
    reporter = NodeReporter(run, meter, os.uname().nodename)

    def poll() -> None:
        meter.sample()
        reporter.poll(names_in(run.folder))

    yield poll
    reporter.publish_usage()
