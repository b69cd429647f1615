"""Errors that say, as the standard executors' do, that the Executor itself cannot work."""

from __future__ import annotations

import functools
from concurrent.futures import BrokenExecutor
from typing import Any

from bundle_runner.errors import BundleError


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
