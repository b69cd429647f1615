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
from typing import Any, Literal, cast

from bundle_runner.calls import ray_driver
from bundle_runner.decorated import Decorated
from bundle_runner.errors import BundleError
from bundle_runner.wrappers.loop_rewriting import Body, Loop, Strategy, rewritten
from bundle_runner.wrappers.loop_shares import Share, join_shares, part_of, run_share
from bundle_runner.wrappers.random_generators import find_generators

_SHARES_PER_CPU = 4  # So that a slow share leaves the others something to do.


Mode = Literal["cpu", "gpu", "share", "merge"]


class _ShareDone(BaseException):
    """Leaves the function once this job has run its share of the loop."""


class Split:
    """Runs a function with its loop split: on Ray, or as one share's job, or as the merging job."""

    def __init__(self, function: Any, loop: Loop, how: Mode, arguments: Any = None) -> None:
        self._function, self._loop, self._how, self._arguments = function, loop, how, arguments
        self.__module__, self.__qualname__ = function.__module__, function.__qualname__

    def __call__(self, *given: Any) -> Any:
        if self._how in ("cpu", "gpu"):
            return self._call(lambda body, items: _on_ray(body, _listed(items), self._how))
        if self._how == "merge":
            return self._call(lambda body, items: _merge(body, _listed(items), *given))
        try:
            self._call(lambda body, items: _take_share(body, _listed(items), *given))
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


def _run_pickled(pickled_body: bytes, pickled_part: bytes) -> bytes:
    """As bytes, since Ray would hand over arrays that cannot be written to."""
    body, (part, among_items) = pickle.loads(pickled_body), pickle.loads(pickled_part)
    share = run_share(body, part, find_generators(body, []) | among_items)
    return bytes(sys.modules["ray"].cloudpickle.dumps(share))


def _listed(items: Iterable[Any]) -> list[Any]:
    """An item that is itself an iterator, as from `groupby`, is exhausted once the next is read."""

    def kept(item: Any) -> Any:
        if isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            return iter(list(item))
        return tuple(map(kept, item)) if type(item) is tuple else item

    return list(map(kept, items))


def _on_ray(body: Body, items: list[Any], unit: str) -> Iterator[Any]:
    ray = ray_driver.connected()
    available, dumps = int(ray.cluster_resources().get(unit.upper(), 1)), ray.cloudpickle.dumps
    count = min(len(items), available if unit == "gpu" else available * _SHARES_PER_CPU)
    needs = {"num_gpus": 1, "num_cpus": 0} if unit == "gpu" else {}
    task, shared = ray.remote(max_retries=0, **needs)(_run_pickled), ray.put(dumps(body))
    # A task has only its own items, so it is told the names of the generators among them all.
    of_body = find_generators(body, [])
    among_items = {k: v for k, v in find_generators(body, items).items() if k not in of_body}
    parts = (dumps((part_of(items, n, count), among_items)) for n in range(count))
    tasks = [task.remote(shared, part) for part in parts]
    return join_shares((pickle.loads(ray.get(each)) for each in tasks), body, items)


def _take_share(body: Body, items: list[Any], number: int, count: int) -> Iterator[Any]:
    digest = _digest(body, items)
    try:
        share = run_share(body, part_of(items, number, count), find_generators(body, items))
    except Exception as error:  # The merging job raises the earliest of the shares' errors.
        share = Share(None, [], error=error, traceback=traceback.format_exc())
    raise _ShareDone(share._replace(digest=digest))


def _merge(body: Body, items: list[Any], shares: list[Share]) -> Iterator[Any]:
    return join_shares(_checked(shares, _digest(body, items)), body, items)


def _checked(shares: list[Share], digest: str) -> Iterator[Share]:
    for share in shares:
        if share.digest != digest:
            raise BundleError(
                "the code before the loop gave other items or values in one job than in another",
                "seed what is random there, or use parallel=True, which runs that code once",
            )
        if share.error:
            raise share.error from BundleError(f"in one of the loop's jobs:\n{share.traceback}")
        yield share


class _PlainParts(pickle.Pickler):
    """Pickles only plain data and arrays: other objects may differ harmlessly between jobs."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is str:
            return NotImplemented
        is_array = type(obj).__name__ == "ndarray" and not obj.dtype.hasobject
        return str, (hashlib.sha256(obj.tobytes()).hexdigest() if is_array else "",)


def _digest(body: Body, items: list[Any]) -> str:
    """A hash of the items and the variables that the iterations start from."""
    digest = hashlib.sha256(str(len(items)).encode())
    for cell in (types.CellType(items), *(body.__closure__ or ())):
        with suppress(ValueError, RecursionError):  # It is not set yet, or holds itself.
            pickler = _PlainParts(cast(Any, types.SimpleNamespace(write=digest.update)), 4)
            pickler.fast = True  # No memo, so that the identity of equal strings is ignored.
            pickler.dump(cell.cell_contents)
    return digest.hexdigest()
