"""Inside the venv: runs a function with its main loop split over Ray, or over jobs."""

from __future__ import annotations

import hashlib
import io
import pickle
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Optional, cast

from bundle_runner.calls import ray_driver
from bundle_runner.decorated import Decorated
from bundle_runner.errors import BundleError
from bundle_runner.wrappers.loop_rewriting import Body, Loop, Strategy, rewritten
from bundle_runner.wrappers.loop_streams import Stream, check_apart, run_watched

_SHARES_PER_CPU = 4  # So that a slow share leaves the others something to do.


class Share(NamedTuple):
    """What one job made of its part of the loop."""

    digest: Optional[str]  # None if the function never came to the loop.
    additions: list[Any]
    streams: frozenset[Stream] = frozenset()
    error: Optional[BaseException] = None
    traceback: str = ""


class _ShareDone(BaseException):
    pass


class Split:
    """Called on Ray; or in a job for each share, and then in one more that has their results."""

    def __init__(self, function: Any, loop: Loop, how: str, arguments: Any = None) -> None:
        self._function, self._loop, self._how, self._arguments = function, loop, how, arguments
        self.__module__, self.__qualname__ = function.__module__, function.__qualname__

    def __call__(self, *given: Any) -> Any:
        if self._how in ("cpu", "gpu"):
            return self._call(lambda body, items: _on_ray(body, _drawn(items), self._how))
        if self._how == "merge":
            return self._call(lambda body, items: _merged(given[0], _digest(body, _drawn(items))))
        try:
            self._call(lambda body, items: _take_share(body, _drawn(items), *given))
        except _ShareDone as done:
            return done.args[0]
        return Share(None, [])

    def _call(self, strategy: Strategy) -> Any:
        (args, kwargs), function = self._arguments, self._function
        function = function.__wrapped__ if isinstance(function, Decorated) else function
        if isinstance(function, types.MethodType):
            args, function = (function.__self__, *args), function.__func__
            function = function.__wrapped__ if isinstance(function, Decorated) else function
        return rewritten(function, self._loop, strategy)(*args, **kwargs)


def _run_pickled(body: bytes, items: bytes) -> bytes:
    """As bytes, since Ray would hand over arrays that cannot be written to."""
    dumps = sys.modules["ray"].cloudpickle.dumps
    return bytes(dumps(run_watched(pickle.loads(body), pickle.loads(items))))


def _drawn(items: Iterable[Any]) -> list[Any]:
    """An item that is itself an iterator, as from `groupby`, is gone once the next is drawn."""

    def kept(item: Any) -> Any:
        if isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            return iter(list(item))
        return tuple(map(kept, item)) if type(item) is tuple else item

    return list(map(kept, items))


def _part(items: list[Any], number: int, count: int) -> list[Any]:
    return items[len(items) * number // count : len(items) * (number + 1) // count]


def _on_ray(body: Body, items: list[Any], unit: str) -> Iterator[Any]:
    ray = ray_driver.connected()
    there, dumps = int(ray.cluster_resources().get(unit.upper(), 1)), ray.cloudpickle.dumps
    count = min(len(items), there if unit == "gpu" else there * _SHARES_PER_CPU)
    needs = {"num_gpus": 1, "num_cpus": 0} if unit == "gpu" else {}
    task, shared = ray.remote(max_retries=0, **needs)(_run_pickled), ray.put(dumps(body))
    streams: set[Stream] = set()
    for share in [task.remote(shared, dumps(_part(items, n, count))) for n in range(count)]:
        additions, drawn = pickle.loads(ray.get(share))
        check_apart(streams, drawn)
        yield from additions


def _take_share(body: Body, items: list[Any], number: int, count: int) -> Iterator[Any]:
    digest = _digest(body, items)
    try:
        share = Share(digest, *run_watched(body, _part(items, number, count), items))
    except Exception as error:  # It is raised in its turn, so that the earliest one wins.
        share = Share(digest, [], error=error, traceback=traceback.format_exc())
    raise _ShareDone(share)


def _merged(shares: list[Share], digest: str) -> Iterator[Any]:
    streams: set[Stream] = set()
    for share in shares:
        if share.digest != digest:
            raise BundleError(
                "the code before the loop gave other items or values in one job than in another",
                "seed what is random there, or use parallel=True, which runs that code once",
            )
        if share.error:
            raise share.error from BundleError(f"in one of the loop's jobs:\n{share.traceback}")
        check_apart(streams, share.streams)
        yield from share.additions


class _PlainParts(pickle.Pickler):
    """Other objects may differ from job to job in ways that do not matter."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is str:
            return NotImplemented
        is_array = type(obj).__name__ == "ndarray" and not obj.dtype.hasobject
        return str, (hashlib.sha256(obj.tobytes()).hexdigest() if is_array else "",)


def _digest(body: Body, items: list[Any]) -> str:
    """Of what the iterations start from."""
    digest = hashlib.sha256(str(len(items)).encode())
    for cell in (types.CellType(items), *(body.__closure__ or ())):
        with suppress(ValueError, RecursionError):  # It is not set yet, or holds itself.
            pickler = _PlainParts(cast(Any, types.SimpleNamespace(write=digest.update)), 4)
            pickler.fast = True  # Which of two equal strings is which must not count.
            pickler.dump(cell.cell_contents)
    return digest.hexdigest()
