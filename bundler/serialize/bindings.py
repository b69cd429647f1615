"""Notices that a global has changed since it was pickled, for an Executor that keeps the pickle."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any

_MOST_COMPARED_BYTES = 64 << 10  # Each call that is submitted pays for the comparison.

_UNBOUND = object()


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


class _SmallBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_COMPARED_BYTES:
            raise OverflowError
        return super().write(data)


def _contents(value: object) -> bytes | None:
    """None for a value that cannot change in place, is large, or needs more than `pickle`."""
    if callable(value) and hasattr(value, "__qualname__"):
        return None
    if isinstance(value, (bool, int, float, str, bytes)) or value is _UNBOUND:
        return None
    buffer = _SmallBuffer()
    try:
        pickle.dump(value, buffer, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return None
    return buffer.getvalue()
