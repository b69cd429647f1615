"""Objects that `pickle` refuses, or stores with a loss."""

from __future__ import annotations

import _socket
import _thread
import collections
import copyreg
import functools
import io
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

from bundle_runner import revive
from bundle_runner.errors import BundleError
from bundle_runner.lazy import regex
from bundle_runner.values.names import is_found_by_name

Reducer = Callable[[Any], Any]

_BOUND_TO_THIS_PROCESS = (
    (io.IOBase, "an open file"),  # A copy would reopen it, and truncate one that is being written.
    (_socket.socket, "a socket"),
    ((_thread.LockType, type(_thread.RLock())), "a lock"),
    (types.GeneratorType, "a generator"),
)

# The modules of locks, threads, pools and logs, and the types of compiled functions.
_WITH_NO_DATA = (
    *("_thread", "threading", "_multiprocessing", "multiprocessing.synchronize", "_json"),
    *("multiprocessing.pool", "concurrent.futures.thread", "concurrent.futures.process"),
    *("logging", "loguru", "structlog", "rich.console"),
)
_CODE_TYPES = regex(
    r"code|PyCapsule|instancemethod|fortran|nb_func|pybind11_detail_function\w+"
    r"|CDLL|_FuncPtr|Struct|Match"
)


class Unpicklable(BundleError):
    """A value holds something that belongs to this process."""


def refuse_if_bound(obj: object) -> None:
    for kinds, what in _BOUND_TO_THIS_PROCESS:
        if isinstance(obj, kinds) and not isinstance(obj, (io.BytesIO, io.StringIO)):
            raise Unpicklable(f"it holds {what}")


def is_compiled_code(obj: object) -> bool:
    return bool(_CODE_TYPES.fullmatch(type(obj).__name__))


def holds_no_data(obj: object) -> bool:
    """For an object with no pickle: whether a new one of its kind would serve as well."""
    kind = type(obj)
    if issubclass(kind, io.IOBase):
        streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        return any(obj is each for each in streams) or getattr(obj, "closed", False) is True
    if kind.__name__ in ("_local", "Event"):
        return False
    homes = (str(base.__module__) for base in kind.__mro__[:-1])
    return is_compiled_code(obj) or any(home.startswith(_WITH_NO_DATA) for home in homes)


def reducer_for(kind: type) -> Reducer | None:
    """Returns None where `pickle` does well."""
    if kind in copyreg.dispatch_table:
        return None
    if issubclass(kind, BaseException):
        return _exception
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    if array and issubclass(kind, array) and kind.__module__.partition(".")[0] != "numpy":
        methods = ("__reduce__", "__reduce_ex__", "__setstate__")
        is_usual = all(getattr(kind, name) is getattr(array, name) for name in methods)
        return _array_with_attributes if is_usual else None
    return next((_REDUCERS[base] for base in kind.__mro__ if base in _REDUCERS), None)


def _exception(error: BaseException) -> Any:
    """By default pickle calls the class with `args`, which fails or garbles under a custom init."""
    kind = type(error)
    has_own_init = isinstance(kind.__init__, types.FunctionType)
    if has_own_init and kind.__reduce__ is BaseException.__reduce__:
        return copyreg.__newobj__, (kind, *error.args), vars(error)  # type: ignore[attr-defined]
    if has_own_init and kind.__reduce__ is OSError.__reduce__:
        return revive.make_os_error, (kind, *error.__reduce__()[1]), vars(error)
    return NotImplemented


def _array_with_attributes(array: Any) -> Any:
    make, arguments, state = array.__reduce__()
    return make, arguments, (state, getattr(array, "__dict__", {})), None, None, revive.fill_array


def _cell(cell: types.CellType) -> Any:
    try:
        return revive.make_cell, (), (cell.cell_contents,), None, None, revive.fill_cell
    except ValueError:  # Its variable is not bound yet.
        return revive.make_cell, ()


def _method(method: types.MethodType) -> Any:
    """`pickle` looks it up by its name, which after `super().fit` finds another."""
    found = getattr(method.__self__, getattr(method.__func__, "__name__", ""), None)
    if getattr(found, "__func__", None) is method.__func__ and is_found_by_name(method.__func__):
        return NotImplemented
    return revive.bound_method, (method.__func__, method.__self__)


def _descriptor(obj: Any, base: Any, *arguments: object) -> Any:
    state = {k: v for k, v in getattr(obj, "__dict__", {}).items() if k not in _NOT_STATE}
    return revive.make_descriptor, (type(obj), base, *arguments), state or None


def _view(view: Any) -> Any:
    name = type(view).__name__
    return revive.dictionary_view, (name.startswith("odict"), name.partition("_")[2], list(view))


def _memory(view: memoryview) -> Any:
    return revive.memory_view, (view.tobytes(), view.format, view.shape, view.readonly)


def _weak_dictionary(dictionary: Any) -> Any:
    return type(dictionary), (), None, None, iter(list(dictionary.items()))


# A descriptor copies the first of these from its function, and makes its own lock.
_NOT_STATE = (*functools.WRAPPER_ASSIGNMENTS, "__wrapped__", "lock")
_REDUCERS: dict[Any, Reducer] = {
    types.CellType: _cell,
    types.MethodType: _method,
    types.MappingProxyType: lambda proxy: (revive.mapping_proxy, (dict(proxy),)),
    types.GetSetDescriptorType: lambda d: (revive.class_member, (d.__objclass__, d.__name__)),
    types.ClassMethodDescriptorType: lambda d: (revive.class_member, (d.__objclass__, d.__name__)),
    property: lambda p: _descriptor(p, property, p.fget, p.fset, p.fdel, p.__doc__),
    classmethod: lambda m: _descriptor(m, classmethod, m.__func__),
    staticmethod: lambda m: _descriptor(m, staticmethod, m.__func__),
    functools.cached_property: lambda p: _descriptor(p, functools.cached_property, p.func),
    super: lambda proxy: (super, (proxy.__thisclass__, proxy.__self__)),
    memoryview: _memory,
    typing.ForwardRef: lambda name: (revive.forward_reference, (name.__forward_arg__,)),
    weakref.WeakKeyDictionary: _weak_dictionary,
    weakref.WeakValueDictionary: _weak_dictionary,
    weakref.ref: lambda reference: (revive.weak_reference, (reference(),)),
    **{
        type(getattr(kind(), part)()): _view
        for kind in (dict, collections.OrderedDict)
        for part in ("keys", "values", "items")
    },
}
