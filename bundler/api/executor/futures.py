"""A call that an Executor has accepted."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen
from bundle_runner.values.standard_types import Unpicklable
from bundler.config.resources import Resources
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job
from bundler.serialize import Pieces
from bundler.serialize.packing import Gathered

R = TypeVar("R")


class Future(concurrent.futures.Future[R]):
    """A call's result to come, which can also be aborted while the call runs."""

    job: Job[Any] | None = None
    """The job of the worker that has the call, from when one does."""

    def __init__(self, wake: Callable[[], None], aborted: threading.Event) -> None:
        super().__init__()
        self._wake, self._aborted = wake, aborted

    def __reduce__(self) -> NoReturn:
        raise Unpicklable("it is a future: pass its result()")

    def abort(self) -> bool:
        """As `cancel`, but also ends a running call, whose `result` then raises CancelledError."""
        if self.cancel():
            return True
        if self.done():
            return False
        self._aborted.set()
        self._wake()
        return True

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        self._wake()
        return is_cancelled


@frozen
class Need:
    """What a bundle must hold, with marks that tell cheaply whether one does."""

    gathered: Gathered
    marks: frozenset[object]

    def __or__(self, other: Need) -> Need:
        if other.marks <= self.marks:
            return self
        return Need(self.gathered | other.gathered, self.marks | other.marks)


@dataclass(eq=False)
class PendingCall:
    future: Future[Any]
    aborted: threading.Event  # Set by the future's `abort`.
    resources: Resources
    function_name: str | None
    function: Pieces
    arguments: Pieces
    need: Need
    inputs: list[JobHandle]  # Their results are among its arguments.
    epoch: int  # It goes up whenever a global has changed.
    after: list[JobHandle] = field(default_factory=list)
    deaths: int = 0

    def begin(self) -> bool:
        """Returns False if it was cancelled first."""
        return self.future.running() or self.future.set_running_or_notify_cancel()

    def fail(self, error: BaseException) -> None:
        if self.begin():
            self.future.set_exception(error)


def as_broken(error: BundleError) -> BundleError:
    """A copy that is still of its own class, and a `BrokenExecutor` too."""
    if isinstance(error, BrokenExecutor):
        return error
    broken = _rebuilt(type(error), error.args, vars(error))
    broken.__cause__ = error.__cause__
    return broken.with_traceback(error.__traceback__)


def _rebuilt(kind: type, args: tuple[Any, ...], state: dict[str, Any]) -> BundleError:
    error = BundleError.__new__(_broken_class(kind), *args)
    vars(error).update(state)
    return error


@functools.cache
def _broken_class(kind: type[BundleError]) -> type[BundleError]:
    def reduce(error: BundleError) -> tuple[object, ...]:
        """Pickle cannot find this class by its name, which leads to `kind`."""
        return _rebuilt, (kind, error.args, vars(error))

    members = {"__module__": kind.__module__, "__reduce__": reduce}
    return type(kind.__name__, (kind, BrokenExecutor), members)
