"""Finds the live objects that a script's or a notebook's statements change."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import ModuleType

from bundler.serialize.code import SourceFile, Sources

_MISSING = object()


class ScriptWrites:
    """By the objects' identity, so that no alias hides a change."""

    def __init__(self, sources: Sources) -> None:
        self._namespace = vars(sys.modules["__main__"])
        self._files = sources.of_script(self._namespace)
        self._assigned: dict[int, set[str]] = {}
        self._changed: set[int] = set()
        for source in self._files:
            for write in source.writes:
                along = list(self.objects_along(source, write.path))
                self._changed.update(map(id, along))
                if len(along) < len(write.path):
                    continue
                if write.attribute:
                    self._assigned.setdefault(id(along[-1]), set()).add(write.attribute)

    def assigned(self, owner: object) -> set[str]:
        """The attributes of a module, a class or a function that the script assigns."""
        return self._assigned.get(id(owner), set())

    def changes(self, value: object) -> bool:
        return id(value) in self._changed

    def mentions(self, name: str) -> bool:
        return any(name in source.words for source in self._files)

    def objects_along(self, source: SourceFile, path: tuple[str, ...]) -> Iterator[object]:
        """As far as the path leads without running any code."""
        found = self._namespace.get(path[0], _MISSING)
        if found is _MISSING and (meaning := source.aliases.get(path[0])):  # A function imports it.
            module, _, name = meaning.rpartition(".")
            found = sys.modules.get(meaning) or _attribute(sys.modules.get(module), name)
        for name in path[1:]:
            if found is not _MISSING:
                yield found
                found = _attribute(found, name)
        if found is not _MISSING:
            yield found


def _attribute(owner: object, name: str) -> object:
    if type(owner) is ModuleType:
        return vars(owner).get(name, _MISSING)
    return inspect.getattr_static(owner, name, _MISSING)
