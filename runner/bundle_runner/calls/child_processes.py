"""Gives `spawn` and `forkserver` children the script's definitions, which they cannot import.

At home such a child runs the script again. Here it loads the call's pickles.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from bundle_runner import revive

Place = tuple[str, int]  # A file, and where in it a pickle starts.


class _MainName(str):
    """multiprocessing pickles the main module's name for each child, which loads it first of all.

    A child that is told "__main__" imports nothing.
    """

    places: tuple[Sequence[Place], Sequence[Place]]

    def __reduce__(self) -> Any:
        return _prepare_child, (*self.places, sorted(revive.SCRIPTS), sys.argv, sys.path)


def share_with_children(functions: Sequence[Place], arguments: Sequence[Place]) -> None:
    name = _MainName("bundle_runner.calls.rerun")  # For those who start it with `python -m`.
    name.places = (functions, arguments)
    sys.modules["__main__"].__spec__ = ModuleSpec(name, None)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: object) -> object:
        return pid  # It stands for a module's container, and has been loaded as that.


def load(path: str, offset: int = 0) -> Any:
    with open(path, "rb") as file:
        file.seek(offset)
        return _Unpickler(file).load()


def _prepare_child(
    functions: list[Place],
    arguments: list[Place],
    scripts: list[str],
    argv: list[str],
    path: list[str],
) -> str:
    sys.argv, sys.path[:] = argv, path  # multiprocessing sets these later, and imports need them.
    for place in functions:
        load(*place)
    unread = list(arguments)
    for script in scripts:
        names = revive.namespace(script, is_script=True)
        names["__getattr__"] = functools.partial(_from_arguments, unread, names)
    share_with_children(functions, arguments)
    return "__main__"


def _from_arguments(unread: list[Place], names: dict[str, Any], name: str) -> object:
    """They may be large, so they are loaded only for a definition that nothing else has."""
    while unread and name not in names and not name.startswith("__"):
        held = dict(names)
        load(*unread.pop(0))
        names.update(held)  # The child's own initializer may have set some.
    if name not in names:
        raise AttributeError(f"module {names['__name__']!r} has no attribute {name!r}")
    return names[name]
