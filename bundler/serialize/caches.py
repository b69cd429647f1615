"""Reads what `functools.cache` has stored, so that the job's function answers as this one does."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from bundle_runner.lazy import regex
from bundle_runner.values.classes import functions_behind
from bundle_runner.values.code import attributes_named
from bundle_runner.values.names import is_users
from bundler.serialize.code import imports_in

_COMPUTING_LIBRARIES = {
    *("builtins", "abc", "collections", "copy", "dataclasses", "enum", "functools", "itertools"),
    *("operator", "re", "string", "types", "typing", "datetime", "time", "uuid", "random"),
    *("cmath", "decimal", "fractions", "math", "statistics", "numpy", "scipy", "torch", "jax"),
}
# Functions of those libraries, and methods of any object, that may read from outside the process.
_READS = regex(
    r"(?i)open|input|read|load|fetch|request|glob$|from_?(file|pretrained)|genfromtxt|memmap"
    r"|secret|passw|token$|credential"
)

Entry = tuple[tuple[object, ...], dict[str, object], object]  # The arguments, and the value.


def entries_of(cached: Any) -> list[Entry]:
    """functools has no public way to them, but it shows them to the garbage collector."""
    if not cached.cache_info().currsize:
        return []
    parameters = cached.cache_parameters()
    held, table = gc.get_referents(cached), _table_of(cached)
    pairs = table.items() if parameters["maxsize"] is None else _in_order_of_use(held, table)
    return [(*_arguments_in(key, parameters["typed"]), value) for key, value in pairs]


def only_computes(function: FunctionType) -> bool:
    """Whether all the user's code that it reaches keeps to libraries which read nothing."""
    pending: list[object] = [function]
    seen: set[int] = set()
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if not is_users(home := _module_of(each)):
            if home.partition(".")[0] not in _COMPUTING_LIBRARIES:
                return False
        elif isinstance(each, FunctionType):
            names = attributes_named(each.__code__)
            if any(map(_READS.search, (each.__name__, *names))):
                return False
            pending += _named_by(each, names)
        elif isinstance(each, type):
            methods = (f for member in vars(each).values() for f in functions_behind(member))
            pending += (*each.__bases__, *methods)
        elif not isinstance(each, ModuleType):
            pending.append(getattr(each, "__wrapped__", type(each)))
    return True


def _module_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    owner = value if callable(value) and hasattr(value, "__module__") else type(value)
    return owner.__module__ or "builtins"


def _named_by(function: FunctionType, names: set[str]) -> list[object]:
    found = [function.__globals__[name] for name in names & function.__globals__.keys()]
    found += filter(None, map(sys.modules.get, imports_in(function.__code__)))
    found += (cell.cell_contents for cell in function.__closure__ or () if cell != CellType())
    modules = [each for each in found if isinstance(each, ModuleType) and is_users(each.__name__)]
    for module in modules:
        inner = [vars(module)[name] for name in names & vars(module).keys()]
        found += inner
        own = (m for m in inner if isinstance(m, ModuleType) and is_users(m.__name__))
        modules += [each for each in own if each not in modules]
    return found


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
    return key[:count], dict(zip(pairs[::2], pairs[1::2], strict=True))


@functools.cache
def _keyword_mark() -> object:
    probe: Any = functools.cache(dict)
    probe(name=0)
    [key] = _table_of(probe)
    return key[0]  # type: ignore[index]
