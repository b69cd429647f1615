"""`bundler.batch` and `bundler.barrier`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.formats.journal import Order
from bundler.api.calls import Function, order_of, submit_orders
from bundler.api.destination import Destination, Options
from bundler.api.history import HISTORY
from bundler.api.options import check_count
from bundler.archive.arguments import Arguments, Call
from bundler.archive.pickles.packing import Packer
from bundler.jobs.job import Job

OPEN_BATCH: ContextVar[Batch | None] = ContextVar("batch", default=None)


@contextmanager
def batch(calls_per_job: int | None = None, throttle: int | None = None) -> Iterator[None]:
    """Holds back the `.submit` calls made inside, and queues those of equal options together.

    That happens at the end of the block, or as soon as one of their Jobs is used. If the block
    raises, what was still held back is never queued.
    """
    check_count("calls_per_job", calls_per_job)
    check_count("throttle", throttle)
    held = Batch({"calls_per_job": calls_per_job, "throttle": throttle})
    token = OPEN_BATCH.set(held)
    try:
        yield
        held.flush()
    finally:
        held.groups.clear()
        OPEN_BATCH.reset(token)


def barrier() -> None:
    """Makes every later job of this process wait until all earlier ones have ended, in any way."""
    if held := OPEN_BATCH.get():
        held.flush()
    HISTORY.raise_barrier()


class _HeldBack(Job[Any]):
    """Lacks its record until its batch is queued, which asking for that brings about."""

    def __init__(self, batch: Batch, group: _Group) -> None:
        self._batch, self._group = batch, group

    def __getattr__(self, name: str) -> Any:
        if name not in ("_given", "_call"):
            raise AttributeError(name)
        self._batch.flush(self._group)
        if name not in vars(self):
            raise BundleError("this call was never queued: its batch failed", "submit it again")
        return vars(self)[name]


@dataclass(eq=False)
class _Group:
    options: Options
    destination: Destination
    packer: Packer
    first: Function
    orders: list[bytes] = field(default_factory=list)
    jobs: list[Job[Any]] = field(default_factory=list)


class Batch:
    def __init__(self, options: Options) -> None:
        self._options = {key: value for key, value in options.items() if value}
        self.groups: list[_Group] = []

    def add(self, function: Function, arguments: Arguments, options: Options) -> Job[Any]:
        options = {**options, **self._options}
        group = self._group_for(function, options)
        pickled, packed = group.packer.call(function, arguments)
        if group not in self.groups:  # An argument is one of its own calls, which is now queued.
            return self.add(function, arguments, options)
        group.orders.append(order_of(Order(len(group.orders)), pickled, packed))
        group.jobs.append(_HeldBack(self, group))
        group.jobs[-1]._origin = (function, ())
        return group.jobs[-1]

    def flush(self, only: _Group | None = None) -> None:
        for group in [group for group in self.groups if only in (None, group)]:
            if group in self.groups:
                self.groups.remove(group)
                self._submit(group)

    def _group_for(self, function: Function, options: Options) -> _Group:
        for group in self.groups:
            if group.options == options:
                return group
        destination = Destination.of(options, "bundler.batch")
        packer = destination.packer()
        self.groups.append(_Group(options, destination, packer, function))
        return self.groups[-1]

    def _submit(self, group: _Group) -> None:
        if not group.orders:
            return
        whole = submit_orders(
            group.destination,
            group.options,
            group.orders,
            lambda to: to.build(group.first, Call(), group.packer),
        )
        for job, part in zip(group.jobs, whole.jobs, strict=True):
            part._origin = job._origin and (
                job._origin[0],
                whole._origin[1] if whole._origin else (),
            )
            job.__dict__, job.__class__ = vars(part), Job
