"""Gives a split loop's function its own objects back, where an iteration has added one.

A share works on copies. With those, a key that is hashed by identity would be another key, and a
change after the loop would miss the original. So a share says where each came from.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, NamedTuple

from bundle_runner import revive
from bundle_runner.errors import BundleError
from bundle_runner.values.pickler import PROTOCOL
from bundle_runner.values.standard_types import reducer_for
from bundle_runner.wrappers.routes import (
    Lookalike,
    Route,
    Routes,
    has_identity,
    is_definition,
    keyed_parts,
)
from bundle_runner.wrappers.shared_state import ATOMS, Global
from bundle_runner.wrappers.state_hashes import hash_of_array, is_array


class Reference(NamedTuple):
    """Something among a share's additions that is from before the loop."""

    copy: Any
    route: Route
    is_view: bool  # It only shares the memory of the array or tensor that the route leads to.


def references_in(
    additions: list[Any], body: object, items: dict[int, Any]
) -> tuple[Reference, ...]:
    """`items` has the share's own, by their places among all."""
    added = _objects_in(additions)
    if not added:
        return ()
    wanted = {*added, *filter(None, map(_memory_of, added.values()))}
    before = Routes({"body": body, "items": items}, wanted)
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
    return bool(wanted) and any(map(Routes(body, wanted).__contains__, wanted))


class Originals:
    """Replaces the copies in each share's additions with this process's objects."""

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
            if type(key) is Lookalike:
                raise BundleError(
                    "the loop adds one of a set's members, which no attribute tells apart",
                    "keep them in a list, or use parallel=False",
                )
            if type(key) is Global:
                value = revive.imported(*key)
                continue
            if id(value) not in self._parts:
                self._parts[id(value)] = value, keyed_parts(value)
            value = self._parts[id(value)][1].get(key)
        return value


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
            if not (is_numeric or is_handle or is_definition(obj)):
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
        if value is not values and has_identity(value):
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


def _owner_of(array: Any) -> Any:
    """The array or tensor whose memory this one may be a view of."""
    base = array.base if hasattr(array, "flags") else array._base  # noqa: SLF001
    return _owner_of(base) if is_array(base) else array


def _memory_of(value: object) -> int | None:
    return id(_owner_of(value)) if is_array(value) else None
