"""Gives a split loop's function its own objects back, where an iteration has added one.

A share works on copies. With those, a key that is hashed by identity would be another key, and a
change after the loop would miss the original. So a share says where each came from.
"""

from __future__ import annotations

import copy
import enum
import itertools
import sys
import types
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from bundle_runner import revive
from bundle_runner.errors import BundleError
from bundle_runner.values.classes import functions_behind, is_plain
from bundle_runner.values.code import attributes_named
from bundle_runner.values.names import is_users, users_modules
from bundle_runner.wrappers.random_generators import parts_of
from bundle_runner.wrappers.shared_state import ATOMS, Global, slots_of
from bundle_runner.wrappers.state_hashes import hash_of_array

Route = tuple[Any, ...]  # The keys of `_parts` that lead from the loop to an object.
_Entry = tuple[Any, int, Any]  # An object, its holder's id, and its key there.
_HOLDERS = (type, tuple, frozenset, types.MethodType)  # Only their parts can be told from copies.
_DESCRIBED_PARTS = 20


class Reference(NamedTuple):
    """Something among a share's additions that is from before the loop."""

    copy: Any
    route: Route
    is_view: bool  # It only shares the memory of the array or tensor that the route leads to.


class _Twin(NamedTuple):
    """The key of a set's member that nothing tells from another. No other process finds it."""

    address: int


def references_in(
    additions: list[Any], body: object, items: dict[int, Any]
) -> tuple[Reference, ...]:
    """`items` has the share's own, by their places among all."""
    if _is_fixed(additions):
        return ()
    before = _Walk({"body": body, "items": items})
    arrays = {_memory_of(each): each for each in reversed(list(before.objects()))}
    found = []
    for each in _Walk(additions, skipped=before, enters_code=False).objects():
        if each in before:
            found.append(Reference(each, before.route_to(each), False))
        elif (memory := _memory_of(each)) and memory in arrays:
            found.append(Reference(each, before.route_to(arrays[memory]), True))
    return tuple(found)


def _is_fixed(values: list[Any]) -> bool:
    """Whether they hold nothing that could be told from its copy."""
    while values:
        samples = dict(zip(map(type, values), values))
        if not all(kind is tuple or _is_constant(each) for kind, each in samples.items()):
            return False
        values = [part for each in values if type(each) is tuple for part in each]
    return True


def have_common_objects(body: object, items: list[Any]) -> bool:
    """Whether pickling the two apart would make two objects of one."""
    if _is_fixed(items):
        return False
    return any(map(_Walk(body).__contains__, _Walk(items, enters_code=False).objects()))


class Originals:
    """The side of the function that goes on after the loop."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[object, dict[Any, Any]]] = {}
        self._arrays: dict[int, tuple[Any, bytes | None]] = {}  # Each with its hash.

    def put_back(
        self, additions: list[Any], references: tuple[Reference, ...], body: object, items: object
    ) -> list[Any]:
        memo, start = {}, {"body": body, "items": items}
        for each in references:
            original = self._follow(start, each.route)
            if each.is_view and _is_array(original):
                memo[id(each.copy)] = each.copy
                for array in (each.copy, _owner_of(original)):
                    if id(array) not in self._arrays:
                        self._arrays[id(array)] = array, hash_of_array(array)
            elif not each.is_view and type(original).__name__ == type(each.copy).__name__:
                memo[id(each.copy)] = original
        return copy.deepcopy(additions, memo) if memo else additions

    def refuse_changed_views(self) -> None:
        """In a serial run, a view and its array would have changed together."""
        if any(hash_of_array(array) != before for array, before in self._arrays.values()):
            raise BundleError(
                "the loop adds views of an array, and the array or a view is changed afterwards",
                "add copies, as in rows.append(table[i].copy()), or use parallel=False",
            )

    def _follow(self, value: Any, route: Route) -> Any:
        """Returns None for what only the share has, such as a cached property's value."""
        for key in route:
            if type(key) is _Twin:
                raise BundleError(
                    "the loop adds one of a set's members, which no attribute tells apart",
                    "keep them in a list, or use parallel=False",
                )
            if type(key) is Global:
                value = revive.imported(*key)
                continue
            if id(value) not in self._parts:
                self._parts[id(value)] = value, _parts(value)
            value = self._parts[id(value)][1].get(key)
        return value


def description(value: Any, depth: int = 3) -> str:
    """Tells most of the user's objects apart, in words that are the same in every process."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, (PurePath, enum.Enum)):
        is_absolute = isinstance(value, (str, PurePath)) and str(value).startswith("/")
        return PurePath(value).name if is_absolute else repr(value)  # Each job has its own folder.
    if kind is _array_type() and not value.dtype.hasobject:
        return repr(value.flat[:_DESCRIBED_PARTS].tolist())
    is_own = kind in (list, tuple, dict, types.SimpleNamespace) or is_users(kind.__module__)
    if not (depth and is_own) or isinstance(value, (set, frozenset)):
        return str(getattr(value, "__qualname__", "") if _is_definition(value) else kind.__name__)
    parts = itertools.islice(_data_in(value), _DESCRIBED_PARTS)
    return f"{kind.__name__}({', '.join(description(part, depth - 1) for _, part in parts)})"


def _is_definition(value: object) -> bool:
    return issubclass(type(value), (type, types.FunctionType))


class _Walk:
    """All that a value holds, each with the shortest route to it."""

    def __init__(self, start: object, skipped: _Walk | None = None, enters_code: bool = True):
        """What `skipped` has is listed, but not entered."""
        self._found: dict[int, _Entry] = {}
        queue: deque[_Entry] = deque([(start, 0, None)])
        twins: deque[_Entry] = deque()  # They come last, since another route may lead to them.
        while queue or twins:
            value, *_ = entry = (queue or twins).popleft()
            if id(value) in self._found:
                continue
            self._found[id(value)] = entry
            is_left = _is_flat(value) or (not enters_code and _is_definition(value))
            if is_left or (skipped and value in skipped and _has_identity(value)):
                continue
            for key, part in (_parts(value) | _imported_by(value)).items():
                if type(part) not in ATOMS:
                    (twins if type(key) is _Twin else queue).append((part, id(value), key))

    def __contains__(self, value: object) -> bool:
        return id(value) in self._found

    def objects(self) -> Iterator[Any]:
        """Those that can be told from their copies."""
        return (value for value, *_ in self._found.values() if _has_identity(value))

    def route_to(self, value: object) -> Route:
        keys, holder = [], id(value)
        while holder:
            _, holder, key = self._found[holder]
            keys.append(key)
        return tuple(reversed(keys[:-1]))


def _is_flat(value: Any) -> bool:
    """Most of what a large table holds is, and this tells so quickly."""
    kind = type(value)
    parts = (*value, *value.values()) if kind is dict else value
    return kind in (dict, list, tuple) and set(map(type, parts)).issubset(ATOMS)


def _has_identity(value: object) -> bool:
    kind = type(value)
    return kind in (dict, list) or not (issubclass(kind, _HOLDERS) or _is_constant(value))


def _is_constant(value: object) -> bool:
    """Whether it is found by its name, or is a library's and is hashed by its value."""
    kind = type(value)
    if kind in ATOMS or issubclass(kind, (types.ModuleType, enum.Enum)):
        return True
    is_hashed_by_value = kind.__hash__ not in (None, object.__hash__) and not _is_array(value)
    return is_hashed_by_value and not (issubclass(kind, _HOLDERS) or is_users(kind.__module__))


def _parts(value: Any) -> dict[Any, Any]:
    """What the value holds directly, by keys that its copy in another process has too."""
    kind = type(value)
    if kind is types.FunctionType:
        is_own = is_users(value.__globals__.get("__name__", "__main__"))
        return (dict(parts_of("", value)) if is_own else {}) | dict(_data_in(value))
    if issubclass(kind, type):
        if not is_users(value.__module__):
            return {}
        members = {k: (v, *functions_behind(v)) for k, v in vars(value).items()}
        return members | {"__bases__": value.__bases__}
    if _is_constant(value):
        return {}
    parts = dict(_data_in(value))
    if issubclass(kind, (set, frozenset)):
        members = {id(each): each for each in value if type(each) not in ATOMS}
        described = {address: description(each) for address, each in members.items()}
        counts = Counter(described.values())
        for address, text in described.items():
            parts[text if counts[text] == 1 else _Twin(address)] = members[address]
    return parts | {"__class__": kind} if kind.__module__ != "builtins" else parts


def _data_in(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for place, (key, part) in enumerate(dict.items(value)):
            if type(key) is int or is_plain(key):
                yield (key if type(key) is int else ("item", key)), part
            else:
                yield from ((("key", place, len(value)), key), (("value", place, len(value)), part))
    elif issubclass(kind, (list, tuple, deque)):
        yield from enumerate(value)
    elif kind is _array_type() and value.dtype.hasobject and not value.dtype.names:
        yield from enumerate(value.flat)
    elif kind is types.MethodType or kind.__name__ == "partial":
        fields = ("__self__", "__func__", "func", "args", "keywords")
        yield from ((field, getattr(value, field, None)) for field in fields)
    if kind.__dictoffset__:
        yield from list(getattr(value, "__dict__", {}).items())
    if kind.__module__ != "builtins":
        yield from ((slot, getattr(value, slot, None)) for slot in slots_of(kind))


def _imported_by(function: Any) -> dict[Global, Any]:
    """The globals that one of the user's functions may reach by an import of its own."""
    if type(function) is not types.FunctionType:
        return {}
    if not is_users(function.__globals__.get("__name__", "")):
        return {}
    names = {word for name in attributes_named(function.__code__) for word in name.split(".")}
    return {
        Global(module, name): vars(sys.modules[module])[name]
        for module in users_modules()
        if module.rpartition(".")[2] in names
        for name in sorted(names & vars(sys.modules[module]).keys())
    }


def _array_type() -> Any:
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def _owner_of(array: Any) -> Any:
    """The array or tensor whose memory this one may be a view of."""
    base = array.base if type(array) is _array_type() else array._base  # noqa: SLF001
    return _owner_of(base) if _is_array(base) else array


def _is_array(value: object) -> bool:
    kind = type(value)
    return kind is _array_type() or issubclass(
        kind, getattr(sys.modules.get("torch"), "Tensor", ())
    )


def _memory_of(value: object) -> int | None:
    return id(_owner_of(value)) if _is_array(value) else None
