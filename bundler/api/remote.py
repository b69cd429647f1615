"""`@bundler.remote`. All else is imported at the first call, so decorating costs nothing."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from bundle_runner.decorated import Decorated
from bundle_runner.errors import BundleError
from bundler.api.options import RemoteOptions, check_names, merged

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from bundler.jobs.job import Job, Map

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Remote(Decorated, Generic[P, R]):
    """A function that runs as a job."""

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        super().__init__(function)
        self._options = options
        self._named: Callable[..., R] = self  # What the function's name is bound to.

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs it as a job, shows its output, and returns its value. Ctrl-C cancels the job."""
        from bundler.api.calls import ATTACHED, attend
        from bundler.api.routing import route_call

        options = {**self._options, ATTACHED: True}
        value: R = attend(route_call(self._named, args, kwargs, options, may_defer=False))
        return value

    def submit(self, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Queues it, and returns. A Job among the arguments stands for its result."""
        from bundler.api.routing import route_call

        return route_call(self._named, args, kwargs, self._options)

    def map(
        self,
        *iterables: Iterable[Any],
        calls_per_job: int | None = None,
        throttle: int | None = None,
        **kwargs: Any,
    ) -> Map[R]:
        """Queues a call for each item, as the built-in `map` pairs them. Each gets `kwargs` too.

        At most `throttle` jobs run at once.
        """
        from bundler.api.calls import refuse_ambiguous, submit_map

        given = {"calls_per_job": calls_per_job, "throttle": throttle}
        given = {name: value for name, value in given.items() if value is not None}
        refuse_ambiguous(self.__wrapped__, given)
        return submit_map(self._named, iterables, kwargs, merged(self._options, given))

    def local(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls it in this process."""
        value: R = self.__wrapped__(*args, **kwargs)
        return value

    def options(self, **options: Unpack[RemoteOptions]) -> Remote[P, R]:
        """The same function, with these options over its own."""
        check_names(options, RemoteOptions, f"{self.__qualname__}.options")
        twin: Remote[P, R] = Remote(self.__wrapped__, merged(self._options, options))
        twin._named = self._named
        return twin

    @overload
    def __get__(self, instance: None, owner: object = None) -> Remote[P, R]: ...

    @overload
    def __get__(
        self: Remote[Concatenate[Any, Q], R], instance: object, owner: object = None
    ) -> Remote[Q, R]: ...

    def __get__(self, instance: object, owner: object = None) -> Any:
        if instance is None:
            return self
        return Remote(types.MethodType(self.__wrapped__, instance), self._options)


def decorator_options(function: Remote[..., Any]) -> dict[str, Any]:
    return function._options  # noqa: SLF001 (kept off the public class)


@overload
def remote(function: Callable[P, R], /, **options: Unpack[RemoteOptions]) -> Remote[P, R]: ...


@overload
def remote(**options: Unpack[RemoteOptions]) -> Callable[[Callable[P, R]], Remote[P, R]]: ...


def remote(function: Any = None, /, **options: Any) -> Any:
    """Makes a function run as a job. The options are `cluster`, and those of `build` and `ship`."""
    check_names(options, RemoteOptions, "bundler.remote")
    if function is None:
        return lambda function: remote(function, **options)
    if not callable(function):
        raise BundleError(f"{function!r:.60} is not a function", 'write cluster="NAME" by name')
    if isinstance(function, Remote):
        return function.options(**options)
    return Remote(function, options)
