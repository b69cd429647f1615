"""The one pickler, for arguments and results: C for plain data, dill for what only dill can do."""

from __future__ import annotations

import _thread
import copyreg
import io
import pickle
import socket
import sys
import types
from typing import IO, Any

from bundle_runner.errors import BundleError

PROTOCOL = 5

_DILL_ONLY: tuple[type, ...] = (
    types.CodeType,
    types.CellType,
    types.MappingProxyType,
    types.ModuleType,
    property,
    classmethod,
    staticmethod,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_BOUND_TO_THIS_PROCESS = (
    (io.IOBase, "an open file"),  # dill would reopen it, and truncate one that was being written.
    (socket.socket, "a socket"),
    ((_thread.LockType, type(_thread.RLock())), "a lock"),
    (types.GeneratorType, "a generator"),
)


class Unpicklable(BundleError):
    """A value holds something that belongs to this process."""


class Pickler(pickle.Pickler):
    """The standard pickler, which falls back on dill for what it cannot store."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, PROTOCOL)

    def reducer_override(self, obj: Any) -> Any:
        refuse_if_bound(obj)
        if isinstance(obj, BaseException):
            return _reduce_exception(obj)
        is_definition = isinstance(obj, (types.FunctionType, type))
        if isinstance(obj, _DILL_ONLY) or (is_definition and not is_found_by_name(obj)):
            return self.reduce_with_dill(obj)
        return NotImplemented

    def reduce_with_dill(self, obj: object) -> Any:
        import dill

        return dill.loads, (dill.dumps(obj, PROTOCOL, byref=True, recurse=True),)


def refuse_if_bound(obj: object) -> None:
    for kinds, what in _BOUND_TO_THIS_PROCESS:
        if isinstance(obj, kinds) and not isinstance(obj, (io.BytesIO, io.StringIO)):
            raise Unpicklable(f"it holds {what}")


def is_found_by_name(obj: Any) -> bool:
    """Whether `pickle` can store this function or class as a name."""
    if obj in (type(None), type(...), type(NotImplemented)):
        return True
    found: Any = sys.modules.get(obj.__module__ or "")
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is obj


def _reduce_exception(error: BaseException) -> Any:
    """By default pickle calls the class with `args`, which fails or garbles under a custom init."""
    kind = type(error)
    has_own_init = isinstance(kind.__init__, types.FunctionType)
    if has_own_init and kind.__reduce__ is BaseException.__reduce__:
        return copyreg.__newobj__, (kind, *error.args), vars(error)  # type: ignore[attr-defined]
    return NotImplemented
