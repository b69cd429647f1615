"""Gives a split loop's function its own objects back, where an iteration has added one.

A share works on copies. With those, a key that is hashed by identity would be another key, and a
change after the loop would miss the original. So a share says where each came from.
"""

from __future__ import annotations

import enum
import gc
import io
import itertools
import pickle
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple, cast

from bundle_runner import revive
from bundle_runner.errors import BundleError
from bundle_runner.values.classes import functions_behind, is_plain
from bundle_runner.values.code import attributes_named
from bundle_runner.values.names import is_users, users_modules
from bundle_runner.values.pickler import CACHED_FUNCTION, PROTOCOL
from bundle_runner.values.standard_types import reducer_for
from bundle_runner.wrappers.random_generators import parts_of
from bundle_runner.wrappers.shared_state import ATOMS, Global, slots_of
from bundle_runner.wrappers.state_hashes import hash_of_array, is_array

Route = tuple[Any, ...]  # The keys of `_parts` that lead from the loop to an object.
_Entry = tuple[Any, int, Any]  # An object, its holder's id, and its key there.
_HOLDERS = (type, tuple, frozenset, types.MethodType)  # Only their parts can be told from copies.
_PLAIN = {dict, list, tuple, *ATOMS}
_DESCRIBED_PARTS, _SEARCHED_LEVELS = 20, 6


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
    added = _objects_in(additions)
    if not added:
        return ()
    wanted = {*added, *filter(None, map(_memory_of, added.values()))}
    before = _Routes({"body": body, "items": items}, wanted)
    arrays = {_memory_of(each): each for each in reversed(before.objects())}
    found = []
    for each in _objects_in(additions, before).values():
        if id(each) in before:
            found.append(Reference(each, before.route_to(each), False))
        elif (memory := _memory_of(each)) and memory in arrays:
            found.append(Reference(each, before.route_to(arrays[memory]), True))
    return tuple(found)


def have_common_objects(body: object, items: list[Any]) -> bool:
    """Whether pickling the two apart would make two objects of one."""
    wanted = set(_objects_in(items))
    return bool(wanted) and any(map(_Routes(body, wanted).__contains__, wanted))


class Originals:
    """The side of the function that goes on after the loop."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[object, dict[Any, Any]]] = {}
        self._arrays: dict[int, tuple[Any, bytes | None]] = {}  # Each with its hash.

    def put_back(
        self, additions: list[Any], references: tuple[Reference, ...], body: object, items: object
    ) -> list[Any]:
        originals, start = {}, {"body": body, "items": items}
        for each in references:
            original = self._follow(start, each.route)
            if each.is_view and is_array(original):
                for array in (each.copy, _owner_of(original)):
                    if id(array) not in self._arrays:
                        self._arrays[id(array)] = array, hash_of_array(array)
            elif not each.is_view and type(original).__name__ == type(each.copy).__name__:
                originals[id(each.copy)] = original
        return _with_replacements(additions, originals) if originals else additions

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
        return str(value.__name__ if _is_definition(value) else kind.__name__)
    parts = (
        description(part, attributes, depth - 1)
        for key, part in _data_in(value)
        if attributes is None or type(key) is not str or key in attributes
    )
    return f"{kind.__name__}({', '.join(itertools.islice(parts, _DESCRIBED_PARTS))})"


def _is_definition(value: object) -> bool:
    return issubclass(type(value), (type, types.FunctionType, types.ModuleType, CACHED_FUNCTION))


class _InProcessPickler(pickle.Pickler):
    """Goes through all that a value holds, also inside compiled objects.

    Code, arrays and whatever `is_whole` chooses are not entered, and are listed in `whole`.
    """

    def __init__(self, file: Any, is_whole: Callable[[object], bool]) -> None:
        super().__init__(file, PROTOCOL)
        self._is_whole = is_whole
        self.whole: list[object] = []

    def persistent_id(self, obj: Any) -> int | None:
        kind = type(obj)
        if kind is tuple or kind in ATOMS:
            return None
        if not self._is_whole(obj):
            if kind is dict or kind is list:
                return None
            is_numeric = is_array(obj) and not getattr(obj.dtype, "hasobject", False)
            is_handle = kind is object or kind.__module__.startswith("ray.")
            if not (is_numeric or is_handle or _is_definition(obj)):
                return None
        self.whole.append(obj)
        return len(self.whole) - 1

    def reducer_override(self, obj: Any) -> Any:
        reducer = reducer_for(type(obj))
        return reducer(obj) if reducer else NotImplemented


def _objects_in(values: list[Any], whole: Container[int] = ()) -> dict[int, Any]:
    """By id, all among them that could be told from its copy. `whole` has ids not to enter."""
    found = {}

    def note(value: object) -> bool:
        if value is not values and _has_identity(value):
            found[id(value)] = value
        return id(value) in whole

    with suppress(Exception):  # Sending it will fail too, and say why.
        _InProcessPickler(types.SimpleNamespace(write=id), note).dump(values)
    return found


def _with_replacements(values: list[Any], replacements: dict[int, object]) -> list[Any]:
    """A copy in which each object of those ids is replaced."""
    file = io.BytesIO()
    pickler = _InProcessPickler(file, lambda value: id(value) in replacements)
    pickler.dump(values)
    file.seek(0)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> object:
            return replacements.get(id(pickler.whole[place]), pickler.whole[place])

    return list(Unpickler(file).load())


class _Routes:
    """The shortest route to all that a value holds, except in large data with no `wanted` id."""

    def __init__(self, start: object, wanted: set[int]) -> None:
        self._found: dict[int, _Entry] = {}
        queue: deque[_Entry] = deque([(start, 0, None)])
        twins: deque[_Entry] = deque()  # They come last, since another route may lead to them.
        while queue or twins:
            value, *_ = entry = (queue or twins).popleft()
            if self._found.setdefault(id(value), entry) is entry and _may_hold(value, wanted):
                for key, part in (_parts(value) | _imported_by(value)).items():
                    if type(part) not in ATOMS:
                        (twins if type(key) is _Twin else queue).append((part, id(value), key))

    def __contains__(self, address: object) -> bool:
        """A tuple does not count, since only its parts could be told from their copies."""
        entry = self._found.get(cast(int, address))
        return entry is not None and _has_identity(entry[0])

    def objects(self) -> list[Any]:
        return [value for value, *_ in self._found.values()]

    def route_to(self, value: object) -> Route:
        keys, holder = [], id(value)
        while holder:
            _, holder, key = self._found[holder]
            keys.append(key)
        return tuple(reversed(keys[:-1]))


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


def _has_identity(value: object) -> bool:
    kind = type(value)
    return kind in (dict, list) or not (issubclass(kind, _HOLDERS) or _is_constant(value))


def _is_constant(value: object) -> bool:
    """Whether it is found by its name, or is a library's and is hashed by its value."""
    kind = type(value)
    if kind in ATOMS or issubclass(kind, (types.ModuleType, enum.Enum)):
        return True
    is_hashed_by_value = kind.__hash__ not in (None, object.__hash__) and not is_array(value)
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
    return _owner_of(base) if is_array(base) else array


def _memory_of(value: object) -> int | None:
    return id(_owner_of(value)) if is_array(value) else None
