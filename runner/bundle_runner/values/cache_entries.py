"""Reads what `functools.cache` has stored, so that another process can answer as this one does."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator
from typing import Any

Entry = tuple[tuple[object, ...], dict[str, object], object]  # The arguments, and the value.


def entries_of(cached: Any) -> list[Entry]:
    """functools has no public way to them, but it shows them to the garbage collector."""
    if not cached.cache_info().currsize:
        return []
    parameters = cached.cache_parameters()
    held, table = gc.get_referents(cached), _table_of(cached)
    pairs = table.items() if parameters["maxsize"] is None else _in_order_of_use(held, table)
    return [(*_arguments_in(key, parameters["typed"]), value) for key, value in pairs]


def _table_of(cached: Any) -> dict[object, object]:
    tables = (each for each in gc.get_referents(cached) if type(each) is dict)
    return [table for table in tables if table is not vars(cached)][-1]


def _in_order_of_use(held: list[object], table: dict[object, object]) -> Iterator[tuple[Any, Any]]:
    """A cache with a size keeps its values in a list of its own, each after its key."""
    keys, rest = set(map(id, table)), iter(held)
    for each in rest:
        if id(each) in keys:
            keys.remove(id(each))
            yield each, next(rest)


def _arguments_in(key: Any, is_typed: bool) -> tuple[tuple[object, ...], dict[str, object]]:
    """A key has the arguments, a mark, each keyword with its value, and then any types."""
    if type(key) is not tuple:
        return (key,), {}
    count = next((index for index, part in enumerate(key) if part is _keyword_mark()), None)
    if count is None:
        return key[: len(key) // 2] if is_typed else key, {}
    named = (len(key) - 2 * count - 1) // 3 if is_typed else (len(key) - count - 1) // 2
    pairs = key[count + 1 :][: 2 * named]
    return key[:count], dict(zip(pairs[::2], pairs[1::2]))


@functools.cache
def _keyword_mark() -> object:
    probe: Any = functools.cache(dict)
    probe(name=0)
    [key] = _table_of(probe)
    return key[0]  # type: ignore[index]
