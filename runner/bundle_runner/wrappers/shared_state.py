"""Notices that a call has changed something which its function can reach.

The shares of a split loop each work on a copy, so the others would miss the change. The calls that
one job makes in turn share a process, so the next would see it.
"""

from __future__ import annotations

import array
import enum
import functools
import hashlib
import itertools
import operator
import pickle
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from bundle_runner.errors import BundleError
from bundle_runner.values.classes import functions_behind
from bundle_runner.values.names import is_users
from bundle_runner.wrappers.random_generators import parts_of

Parts = list[tuple[str, Any]]  # What an object holds directly, each with a name for it.
_ATOMS = (int, float, complex, bool, str, bytes, type(None))
_PYTHONS_OWN = ("__", "_abc_impl", "_value2member_map_")  # The last is an enum's cache.
_OUR_WRAPPERS = ("bundle_runner.decorated", "bundle_runner.wrappers", "bundler.api.remote")
_LARGE = 50
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)


class Snapshot:
    def __init__(self, function: Callable[..., object], items: list[Any]) -> None:
        self._watched = list(_reachable(function, items))

    def first_change(self) -> str | None:
        """The name of something that has changed since."""
        for name, value, before in self._watched:
            after = _contents(name, value)
            if len(after) != len(before) or not all(map(_is_same, before, after)):
                return _shown(name, value, before, after)
        return None


@contextmanager
def refusing_changes(body: Callable[..., object], items: list[Any]) -> Iterator[None]:
    snapshot = Snapshot(body, items)
    yield
    if changed := snapshot.first_change():
        raise BundleError(
            f"the loop changes {changed}, which is from before the loop, so its shares would not "
            "give the result of a serial run",
            "return what changes from each iteration, remember values with functools.cache, "
            "or use parallel=False",
        )


def _reachable(body: object, items: list[Any]) -> Iterator[tuple[str, Any, Parts]]:
    """Each object that can change, with its name and its present contents."""
    seen: set[int] = set()
    queue: deque[tuple[str, Any]] = deque([("", body), ("items", items)])
    while queue:
        name, value = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            contents = _contents(name, value)
            yield name, value, contents
            queue.extend(part for part in contents if type(part[1]) not in _ATOMS)


def _contents(name: str, value: Any) -> Parts:
    """The parts of plain data, arrays and the user's objects. Libraries' objects are skipped."""
    kind = type(value)
    if data := _hash_of_array(value) or _hash_of_plain_data(value):
        return [(name, data)]
    if kind is itertools.count:
        return [(name, repr(value))]
    # A loop may use up an iterator that is one of its own items, as those of `groupby` are.
    if kind.__module__ == "builtins" and hasattr(kind, "__next__") and name != "items":
        return [(name, operator.length_hint(value))]
    if issubclass(kind, enum.Flag):  # Its members remember their inverses.
        return []
    if kind is types.FunctionType:
        return _of_function(name, value)
    if issubclass(kind, type):
        return _of_class(value) if _is_users(value.__module__) else []
    parts: Parts = []
    if issubclass(kind, dict):
        parts += ((name, part) for pair in dict.items(value) for part in pair)
    elif issubclass(kind, (*_CONTAINERS, bytearray)):
        parts += ((name, part) for part in value)
    elif kind in (types.MethodType, types.SimpleNamespace) or kind.__module__ == "functools":
        with suppress(AttributeError):  # It has slots.
            parts += parts_of(name, value)
    if kind.__module__.startswith(_OUR_WRAPPERS):  # They hold the user's function.
        parts += _attributes_of(name, value)
    elif kind not in _CONTAINERS and _is_users(kind.__module__):
        parts += (*_attributes_of(name, value), (kind.__name__, kind))
    return parts


def _is_users(module: str) -> bool:
    """In a job, the runner lies outside site-packages too."""
    return is_users(module) and module.partition(".")[0] not in ("bundle_runner", "bundler")


def _attributes_of(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """Cached properties are left out, since every share computes the same values."""
    kind = type(value)
    for field, part in getattr(value, "__dict__", {}).items() if kind.__dictoffset__ else ():
        if not isinstance(getattr(kind, field, None), functools.cached_property):
            yield f"{name}.{field}", part
    yield from ((f"{name}.{slot}", getattr(value, slot, None)) for slot in _slots_of(kind))


def _of_function(name: str, function: types.FunctionType) -> Parts:
    if name and not _is_users(function.__globals__.get("__name__", "__main__")):
        return [(name, getattr(function, "__wrapped__", None))]
    # The pair of its defaults is made anew at each look, so each stands by itself.
    *named, (label, defaults) = parts_of(name, function)
    own = ((f"{function.__name__}.{field}", part) for field, part in vars(function).items())
    return [*named, *((label, each) for each in defaults), *own]


def _of_class(kind: type) -> Parts:
    own = [(f"{kind.__name__}.{k}", v) for k, v in vars(kind).items() if k != "__slotnames__"]
    methods = [(name, each) for name, member in own for each in functions_behind(member)]
    data = [(name, member) for name, member in own if not name.endswith(_PYTHONS_OWN)]
    return [*methods, *data, *((base.__name__, base) for base in kind.__bases__)]


def _slots_of(kind: type) -> Iterator[str]:
    bases = (base for base in kind.__mro__ if _is_users(base.__module__))
    members = (each for base in bases for each in vars(base).values())
    return (each.__name__ for each in members if isinstance(each, types.MemberDescriptorType))


def _hash_of_array(value: Any) -> bytes | None:
    if isinstance(value, array.array):
        return hashlib.sha256(value).digest()
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        # It counts its changes in place. A tensor that was made for inference does not.
        return b"0" if value.is_inference() else b"%d" % value._version  # noqa: SLF001
    if numpy and isinstance(value, numpy.ndarray) and value.flags.writeable:
        is_flat = value.flags.c_contiguous and value.dtype.kind in "biufc"
        return hashlib.sha256(value if is_flat else value.tobytes()).digest()
    return None


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        raise pickle.PicklingError  # It is not called for the built-in kinds of data.


def _hash_of_plain_data(value: Any) -> bytes | None:
    """Pickling a large container is many times as quick as looking at each of its parts."""
    if type(value) not in _CONTAINERS or len(value) < _LARGE:
        return None
    digest = hashlib.sha256()
    with suppress(pickle.PicklingError, RecursionError):
        _PlainPickler(cast(Any, types.SimpleNamespace(write=digest.update))).dump(value)
        return digest.digest()
    return None


def _is_same(before: tuple[str, Any], after: tuple[str, Any]) -> bool:
    old, new = before[1], after[1]
    return old is new or (type(old) in _ATOMS and type(old) is type(new) and bool(old == new))


def _shown(name: str, value: object, before: Parts, after: Parts) -> str:
    changed = (new[0] for old, new in zip(before, after) if not _is_same(old, new))
    return f"`{next(changed, name) or type(value).__name__}`"
