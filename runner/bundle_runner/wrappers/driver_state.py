"""Gives a loop's shares on Ray the state that the function has when it reaches the loop.

Ray pickles a module's functions by their names, so its workers have only what an import makes.
"""

from __future__ import annotations

import abc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, Optional

from bundle_runner import revive
from bundle_runner.values import process_state
from bundle_runner.values.cache_entries import entries_of
from bundle_runner.values.code import globals_read
from bundle_runner.values.names import is_found_by_name, is_users
from bundle_runner.values.pickler import CACHED_FUNCTION
from bundle_runner.values.settings import changed_settings
from bundle_runner.values.steps import Step
from bundle_runner.wrappers.shared_state import Global, Reach

Dumps = Callable[[object], bytes]
Variables = dict[str, Optional[str]]  # Environment variables. None stands for a removed one.


def with_driver_state(
    body: object, items: list[Any], seeded: dict[str, bytes], variables: Variables, dumps: Dumps
) -> Step:
    """What loads as `body`, and gives that process this one's globals, settings and seeds."""
    values = []
    caches: dict[int, object] = {}
    for (module, name), value in dict(_module_values(Reach(body, items).values())).items():
        is_cache = type(value) is CACHED_FUNCTION and is_found_by_name(value)
        sent = caches.setdefault(id(value), _with_entries(value)) if is_cache else value
        values += [(module, *each) for each in _sendable(name, sent, dumps)]
    settings = Step.of(process_state.apply_settings, changed_settings())
    entering = Step.of(_enter, os.getcwd(), variables)
    # Each global is updated in place, for references made on import. It is then rebound, so that
    # it is the same object as the body's.
    names = {f"{module}.{name}" for module, name, _ in values}
    restoring = (Step.of(revive.restore_globals, None, values, each) for each in ((), names))
    loading = Step.of(revive.last, entering, *restoring, body)
    return Step.of(process_state.starting_from, settings, seeded, loading)


def _enter(folder: str, variables: Variables) -> None:
    os.chdir(folder)
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})


def _sendable(name: str, value: Any, dumps: Dumps, depth: int = 4) -> Iterator[tuple[str, object]]:
    """The value, or its parts that can be pickled. A lock, say, stays as the import makes it."""
    with suppress(Exception):
        dumps(value)
        yield name, value
        return
    if isinstance(value, dict):
        items = {k: v for k, v in value.items() if any(_sendable("", (k, v), dumps, 0))}
        yield f"{name}.{revive.ITEMS}", items
    elif depth and not isinstance(value, Step):
        for attribute, part in list(getattr(value, "__dict__", {}).items()):
            yield from _sendable(f"{name}.{attribute}", part, dumps, depth - 1)


def _module_values(reached: list[Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    for each in reached:
        if type(each) is Global:
            yield from _of_module(each.module, [each.name])
        elif type(each) is FunctionType:
            yield from _of_module(each.__globals__.get("__name__", ""), globals_read(each.__code__))
            if _is_imported(each.__module__) and (path := revive.path_to_variables(each)):
                kept = revive.kept_by(each).items()
                yield from (
                    ((each.__module__, f"{path}.{k}"), v) for k, v in kept if not callable(v)
                )
        is_owner = type(each) in (type, abc.ABCMeta, FunctionType) and is_found_by_name(each)
        if is_owner and _is_imported(each.__module__):
            for name, value in vars(each).items():
                if not (name.startswith("__") or hasattr(type(value), "__get__")):
                    yield (each.__module__, f"{each.__qualname__}.{name}"), value


def _of_module(module: str, names: Iterable[str]) -> Iterator[tuple[tuple[str, str], Any]]:
    found = vars(sys.modules[module]) if _is_imported(module) else {}
    for name in names:
        if name in found and not name.startswith("__") and not isinstance(found[name], ModuleType):
            yield (module, name), found[name]


def _is_imported(module: str) -> bool:
    return is_users(module) and module != "__main__" and module not in revive.SCRIPTS


def _with_entries(cached: Any) -> object:
    """What loads as a function with the same cache, including what the laptop has sent for it."""
    unread = vars(cached).get(revive.SENT_ENTRIES, [])
    entries = [*(unread.values() if isinstance(unread, dict) else unread), *entries_of(cached)]
    if not entries:
        return cached
    function = Step.of(revive.imported, cached.__module__, f"{cached.__qualname__}.__wrapped__")
    return Step.of(_answering, function, cached.cache_parameters(), entries)


def _answering(function: Any, options: dict[str, Any], entries: list[Any]) -> object:
    cached = revive.cached_as_sent(function, options)
    setattr(cached, revive.SENT_ENTRIES, entries)
    return cached
