"""Notices that a global has changed since it was pickled, for an Executor that keeps the pickle."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Mapping
from contextlib import suppress
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast

from bundle_runner.values.cache_entries import entries_of
from bundle_runner.values.names import is_found_by_name
from bundle_runner.values.pickler import CACHED_FUNCTION

_UNBOUND = object()
_CANNOT_CHANGE = (bool, int, float, str, bytes, type, ModuleType)


class Binding:
    """A global or a class's attribute, with the object that it named when it was read."""

    def __init__(self, namespace: Mapping[str, object], name: str) -> None:
        self._namespace, self._name, self._value = namespace, name, namespace.get(name, _UNBOUND)
        self._contents: bytes | None = None

    def record_contents(self) -> None:
        self._contents = _contents(self._value)

    def holds(self) -> bool:
        if self._namespace.get(self._name, _UNBOUND) is not self._value:
            return False
        return self._contents is None or self._contents == _contents(self._value)

    def differs_from(self, other: Binding) -> bool:
        return self._value is not other._value or self._contents != other._contents


class _StatePickler(pickle.Pickler):
    """Writes what may change in any value. Its output is only compared, and cannot be loaded."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is id:
            return NotImplemented
        state: object = None
        if isinstance(obj, FunctionType):
            state = obj.__closure__, obj.__defaults__, obj.__kwdefaults__, vars(obj)
            state = None if is_found_by_name(obj) and not obj.__closure__ else state
        elif type(obj) is CACHED_FUNCTION:
            state = entries_of(obj)
        elif isinstance(obj, CellType):
            state = [] if obj == CellType() else [obj.cell_contents]
        elif not isinstance(obj, (type, ModuleType)):
            try:
                reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            except Exception:  # A lock cannot be pickled, and what holds it must be compared.
                reduced = ""
            if not isinstance(reduced, str):
                # With `id` as the callable, pickle skips the checks that only loading needs.
                return id, (reduced[:2],), *reduced[2:5]
        return id, (id(obj),), state


def _contents(value: object) -> bytes | None:
    """A hash of all that the value holds, or None if that cannot change in place."""
    is_plain_function = isinstance(value, FunctionType) and not value.__closure__
    if isinstance(value, _CANNOT_CHANGE) or is_plain_function or value is _UNBOUND:
        return None
    with suppress(Exception):  # The plain pickler is several times as quick, where it works.
        if not isinstance(value, (FunctionType, CACHED_FUNCTION)):
            return _hash_by(pickle.Pickler, value)
    return _hash_by(_StatePickler, value)


def _hash_by(pickler: type[pickle.Pickler], value: object) -> bytes:
    digest = hashlib.sha256()
    sink = SimpleNamespace(write=lambda data: digest.update(pickle.PickleBuffer(data).raw()))
    pickler(cast(Any, sink), pickle.HIGHEST_PROTOCOL).dump(value)
    return digest.digest()
