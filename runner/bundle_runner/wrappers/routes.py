"""Says where an object is inside another, in a way that holds for a copy in another process."""

from __future__ import annotations

import enum
import gc
import itertools
import sys
import types
from collections import Counter, deque
from collections.abc import Container, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple, cast

from bundle_runner.values.classes import functions_behind, is_plain
from bundle_runner.values.code import attributes_named
from bundle_runner.values.names import is_users
from bundle_runner.values.pickler import CACHED_FUNCTION
from bundle_runner.wrappers.random_generators import parts_of
from bundle_runner.wrappers.shared_state import ATOMS, Global, globals_named, slots_of
from bundle_runner.wrappers.state_hashes import is_array

Route = tuple[Any, ...]  # The keys of `keyed_parts` that lead from the loop to an object.
_Entry = tuple[Any, int, Any]  # An object, its holder's id, and its key there.
_HOLDERS = (type, tuple, frozenset, types.MethodType)  # Only their parts can be told from copies.
_PLAIN = {dict, list, tuple, *ATOMS}
_DESCRIBED_PARTS, _SEARCHED_LEVELS = 20, 6


class Lookalike(NamedTuple):
    """The key of a set's member whose description is not unique. It is valid only here."""

    address: int


class Routes:
    """The shortest route to all that a value holds, except in large data with no `wanted` id."""

    def __init__(self, start: object, wanted: set[int]) -> None:
        self._found: dict[int, _Entry] = {}
        queue: deque[_Entry] = deque([(start, 0, None)])
        lookalikes: deque[_Entry] = deque()  # They come last, since another route may lead to them.
        while queue or lookalikes:
            value, *_ = entry = (queue or lookalikes).popleft()
            if self._found.setdefault(id(value), entry) is entry and _may_hold(value, wanted):
                for key, part in (keyed_parts(value) | _imported_by(value)).items():
                    if type(part) not in ATOMS:
                        (lookalikes if type(key) is Lookalike else queue).append(
                            (part, id(value), key)
                        )

    def __contains__(self, address: object) -> bool:
        """A tuple does not count, since only its parts could be told from their copies."""
        entry = self._found.get(cast(int, address))
        return entry is not None and has_identity(entry[0])

    def objects(self) -> list[Any]:
        return [value for value, *_ in self._found.values()]

    def route_to(self, value: object) -> Route:
        keys, holder = [], id(value)
        while holder:
            _, holder, key = self._found[holder]
            keys.append(key)
        return tuple(reversed(keys[:-1]))


def description(value: Any, attributes: Container[str] | None = None, depth: int = 3) -> str:
    """Tells most of the user's objects apart, in words that are the same in every process.

    By default it looks at all their attributes.
    """
    kind = type(value)
    if kind in ATOMS or isinstance(value, (PurePath, enum.Enum)):
        is_absolute = isinstance(value, (str, PurePath)) and str(value).startswith("/")
        return PurePath(value).name if is_absolute else repr(value)  # Each job has its own folder.
    if kind is _array_type() and not value.dtype.hasobject:
        return repr(value.flat[:_DESCRIBED_PARTS].tolist())
    is_own = kind in (list, tuple, dict, types.SimpleNamespace) or is_users(kind.__module__)
    if not (depth and is_own) or isinstance(value, (set, frozenset)):
        return str(value.__name__ if is_definition(value) else kind.__name__)
    parts = (
        description(part, attributes, depth - 1)
        for key, part in _data_in(value)
        if attributes is None or type(key) is not str or key in attributes
    )
    return f"{kind.__name__}({', '.join(itertools.islice(parts, _DESCRIBED_PARTS))})"


def is_definition(value: object) -> bool:
    return issubclass(type(value), (type, types.FunctionType, types.ModuleType, CACHED_FUNCTION))


def _may_hold(value: object, wanted: set[int]) -> bool:
    """Plain containers are searched a level at a time, which is many times as quick."""
    level = [value]
    for _ in range(_SEARCHED_LEVELS):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return True
        if kinds.issubset(ATOMS):
            return False
        level = gc.get_referents(*dict(zip(map(id, level), level)).values())
        if not wanted.isdisjoint(map(id, level)):
            return True
    return True


def has_identity(value: object) -> bool:
    kind = type(value)
    return kind in (dict, list) or not (issubclass(kind, _HOLDERS) or _is_constant(value))


def _is_constant(value: object) -> bool:
    """Whether it is found by its name, or is a library's and is hashed by its value."""
    kind = type(value)
    if kind in ATOMS or issubclass(kind, (types.ModuleType, enum.Enum)):
        return True
    is_hashed_by_value = kind.__hash__ not in (None, object.__hash__) and not is_array(value)
    return is_hashed_by_value and not (issubclass(kind, _HOLDERS) or is_users(kind.__module__))


def keyed_parts(value: Any) -> dict[Any, Any]:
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
            parts[text if counts[text] == 1 else Lookalike(address)] = members[address]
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
    return {each: vars(sys.modules[each.module])[each.name] for each in globals_named(names)}


def _array_type() -> Any:
    return getattr(sys.modules.get("numpy"), "ndarray", None)
