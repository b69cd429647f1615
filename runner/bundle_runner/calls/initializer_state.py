"""Keeps what an initializer has set up, which loading a call would replace with the laptop's."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class InitializerState:
    """Records the names that an initializer changes, and restores them after each load."""

    def __init__(self) -> None:
        self._places: list[tuple[object, str]] = []  # Each a module or a class, and a name in it.

    @contextmanager
    def recording(self, initializer: object) -> Iterator[None]:
        modules = {"__main__", getattr(initializer, "__module__", "")}
        owners: list[object] = [sys.modules[name] for name in modules if name in sys.modules]
        values = [value for module in owners for value in vars(module).values()]
        owners += [each for each in values if isinstance(each, type) and each.__module__ in modules]
        before = [{name: _parts(v) for name, v in vars(owner).items()} for owner in owners]
        yield
        for owner, old in zip(owners, before):
            for name, value in list(vars(owner).items()):
                if list(map(id, old.get(name, ()))) != list(map(id, _parts(value))):
                    self._places.append((owner, name))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        held = [(o, name, vars(o)[name]) for o, name in self._places if name in vars(o)]
        try:
            yield
        finally:
            for owner, name, value in held:
                setattr(owner, name, value)


def _parts(value: Any) -> list[object]:
    """The value and its direct contents, so that a change in place shows too."""
    kind = type(value)  # Not `isinstance`, which would evaluate a lazy object.
    if issubclass(kind, (list, set)):
        return [value, *value]
    if issubclass(kind, dict):
        return [value, *value, *value.values()]
    is_plain = kind.__dictoffset__ and not issubclass(kind, (type, type(sys)))
    return [value, *object.__getattribute__(value, "__dict__").values()] if is_plain else [value]
