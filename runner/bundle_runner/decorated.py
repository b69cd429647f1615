"""A `@bundler.remote` function as a job has it: one that is simply called."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn

from bundle_runner.errors import BundleError
from bundle_runner.values.names import is_found_by_name


def refuse_nesting(*args: object, **kwargs: object) -> NoReturn:
    raise BundleError(
        "a job cannot build or submit other jobs",
        'move the call under `if __name__ == "__main__":`, or into code that no job runs',
    )


class Decorated:
    """The base of every wrapper that a decorator of ours puts around a function."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        has_name = self.__module__ != "__main__" and is_found_by_name(self)
        return self.__qualname__ if has_name else self._reduce_by_value()

    def __reduce_by_value__(self) -> Any:
        """For a pickler that knows the job cannot import this function by name."""
        return self._reduce_by_value()

    def _reduce_by_value(self) -> Any:
        return Direct, (self.__wrapped__,)


class Direct(Decorated):
    """Calls the function in this process, and refuses to submit it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Direct:
        return self if instance is None else Direct(types.MethodType(self.__wrapped__, instance))

    def options(self, **options: object) -> Direct:
        return self

    local = __call__
    submit = map = refuse_nesting


def undecorated(function: Any) -> Any:
    """Without any decorator's wrapper. A bound method stays bound."""
    import inspect

    return inspect.unwrap(function, stop=inspect.ismethod)
