"""`bundler.batch` and `bundler.barrier`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.formats.journal import Order
from bundler.api.calls import Function
from bundler.config.options import check_count
from bundler.contents.gathering import packer_for
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, handle_of
from bundler.launch.history import HISTORY, order_of, submit_orders
from bundler.launch.options import Options, read_request
from bundler.launch.request import Request
from bundler.serialize import Arguments, Origin
from bundler.serialize.packing import Packer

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
    """Has no handle until its batch is queued, which asking for one brings about."""

    def __init__(self, batch: Batch, group: _Group, function: Function) -> None:
        self._batch, self._group, self._function = batch, group, function
        self._queued: JobHandle | None = None

    def attach_to(self, part: JobHandle) -> None:
        part.origin = (part.origin or Origin(None, ()))._replace(function=self._function)
        self._queued = part

    def __repr__(self) -> str:
        return repr(Job(self._handle))

    @property
    def _handle(self) -> JobHandle:
        if self._queued is None:
            self._batch.flush(self._group)
        if self._queued is None:
            raise BundleError("this call was never queued: its batch failed", "submit it again")
        return self._queued


@dataclass(eq=False)
class _Group:
    options: Options
    request: Request
    packer: Packer
    orders: list[bytes] = field(default_factory=list)
    jobs: list[_HeldBack] = field(default_factory=list)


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
        group.jobs.append(_HeldBack(self, group, function))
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
        request = read_request(options, "bundler.batch")
        packer = packer_for(request.code_for_site)
        request = request.with_code(target=function, packer=packer)
        self.groups.append(_Group(options, request, packer))
        return self.groups[-1]

    def _submit(self, group: _Group) -> None:
        if not group.orders:
            return
        whole = submit_orders(group.request, group.options, group.orders)
        for call, job in enumerate(group.jobs):
            job.attach_to(handle_of(whole).part(call))
