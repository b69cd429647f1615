"""`bundler.Executor`: futures here, a thread that hands out calls, and workers that are jobs."""

from __future__ import annotations

import concurrent.futures
import functools
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from bundle_runner.calls.invoking import call_on_each
from bundle_runner.errors import BundleError, warn
from bundler.api.executor.dispatcher import Dispatcher
from bundler.api.executor.futures import Future
from bundler.api.executor.pool import Policy
from bundler.api.options import CallOptions, ResourceOptions, check_names, merged
from bundler.api.remote import Remote, decorator_options
from bundler.config.options import check_count
from bundler.config.resources import hint_for_option, read_resources
from bundler.config.units import parse_time
from bundler.launch.options import read_request
from bundler.launch.request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
R = TypeVar("R")

_WORKERS = 8
_CALLS_ON_RAY = 1024


class Executor(concurrent.futures.Executor):
    """Makes calls on workers, each of which is a job with the resources given here.

    A worker stays for `calls_per_worker` calls, or for any number, and ends after `idle_timeout`
    with none. `min_workers` are started ahead of need, and kept. A call whose worker dies is made
    again up to `retries` times. With several `nodes` there is one job, in which Ray spreads up to
    `max_workers` calls at once.
    """

    def __init__(
        self,
        cluster: str | None = None,
        max_workers: int | None = None,
        *,
        min_workers: int = 0,
        calls_per_worker: int | None = None,
        idle_timeout: float | str = 60,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[object] = (),
        **options: Unpack[CallOptions],
    ) -> None:
        _check_keywords(options)
        if isinstance(cluster, int):
            raise BundleError("the first argument is the cluster", f"write max_workers={cluster}")
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        check_count("max_workers", max_workers)
        check_count("min_workers", min_workers, 0)
        check_count("calls_per_worker", calls_per_worker)
        check_count("retries", retries := options.pop("retries", None), 0)
        idle = (
            parse_time(idle_timeout, "idle_timeout")
            if isinstance(idle_timeout, str)
            else idle_timeout
        )
        if not isinstance(idle, (int, float)) or not idle > 0:
            raise BundleError(
                f"idle_timeout cannot be {idle}", "give seconds, or a time such as 5m"
            )
        request = read_request({**options, "cluster": cluster}, "bundler.Executor")
        policy = Policy(
            max_workers or max(_default_workers(request), min_workers),
            min_workers,
            calls_per_worker,
            idle,
            retries or 0,
            (initializer, tuple(initargs)) if initializer else None,
        )
        if policy.min_workers > policy.max_workers:
            raise ValueError("min_workers must not be greater than max_workers")
        self._dispatcher = Dispatcher(request, policy)
        self._options: dict[str, Any] = {}
        self._resources = request.given
        self._given = {**options, "cluster": cluster, "retries": retries}
        self._warned_of: set[object] = set()
        weakref.finalize(self, self._dispatcher.close)

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """A Job among the arguments stands for its result."""
        self._warn_of_options(fn)
        return self._dispatcher.accept(fn, {**dict(enumerate(args)), **kwargs}, self._resources)

    def options(self, **options: Unpack[ResourceOptions]) -> Executor:
        """This executor, but its calls go to workers with these resources over its own."""
        check_names(options, ResourceOptions, "Executor.options")
        if "retries" in options:
            raise BundleError("retries cannot differ between calls", "give it to the Executor")
        view = object.__new__(type(self))
        vars(view).update(vars(self), _options=merged(self._options, options), _owner=self)
        base = self._dispatcher.request.given
        view._resources = read_resources(view._options, "Executor.options").over(base)
        return view

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **more: Any,
    ) -> Iterator[R]:
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if chunksize == 1:
            is_listed = all(type(each) in (list, tuple, range) for each in iterables)
            with self._dispatcher.pool.bundles.with_fixed_globals() if is_listed else nullcontext():
                return super().map(fn, *iterables, timeout=timeout, **more)
        self._warn_of_options(fn)
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        on_each = functools.partial(call_on_each, fn)
        return itertools.chain.from_iterable(super().map(on_each, chunks, timeout=timeout, **more))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._dispatcher.close(cancel_futures)
        try:
            if wait:
                self._dispatcher.join()
        except KeyboardInterrupt:
            self._abandon()
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._abandon()
        else:
            self.shutdown()

    def _warn_of_options(self, function: object) -> None:
        if not isinstance(function, Remote) or function.__wrapped__ in self._warned_of:
            return
        given = merged(self._given, self._options)
        if lost := [
            k for k, value in decorator_options(function).items() if value and value != given.get(k)
        ]:
            self._warned_of.add(function.__wrapped__)
            warn(
                f"the Executor ignores the options of {function.__qualname__} ({', '.join(lost)}): "
                "give them to the Executor, or to its .options(...)"
            )

    def _abandon(self) -> None:
        self._dispatcher.abandon()
        self._dispatcher.join()


def dispatcher_of(executor: Executor) -> Dispatcher:
    return executor._dispatcher  # noqa: SLF001 (the one way from the public class to the inner)


def _check_keywords(options: Mapping[str, object]) -> None:
    """`workers` is an option for Ray elsewhere, but here it is a slip for `max_workers`."""
    names = CallOptions.__optional_keys__ - {"workers"}
    for key in options.keys() - names:
        known = names | inspect.signature(Executor).parameters.keys() - {"options"}
        hint = hint_for_option(key, known)
        if key in ("workers", "n_workers", "num_workers", "n_jobs", "processes"):
            hint = f"write max_workers={options[key]!r}"
        raise BundleError(f"bundler.Executor has no option {key!r}", hint)


def _default_workers(request: Request) -> int:
    if (request.resources.nodes or 1) > 1:
        return _CALLS_ON_RAY
    is_this_machine = request.site.cluster.is_here and request.site.cluster.scheduler == "host"
    return (os.cpu_count() or 1) if is_this_machine else _WORKERS
