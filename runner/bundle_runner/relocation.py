"""Makes an absolute path into the laptop's project mean the job's copy of it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

_DEEPEST = 6
_END = re.compile(r"(?![\w.+-])")


class PathSet:
    """Many paths, which a text is matched against in a time that does not grow with them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._lengths = set(map(len, self._paths))

    def has_path_at(self, text: str, start: int) -> bool:
        ends = (start + length for length in self._lengths)
        return any(text[start:end] in self._paths and _END.match(text, end) for end in ends)


def relocate(text: str, paths: Mapping[str, str], kept: PathSet | None = None) -> str:
    """Replaces each key of `paths`, where it is a whole path or the start of one not `kept`."""
    if not any(path in text for path in paths):
        return text
    return _pattern(tuple(paths)).sub(
        lambda m: m[0] if kept and kept.has_path_at(text, m.start()) else paths[m[0]], text
    )


def relocate_value(value: Any, paths: Mapping[str, str], depth: int = _DEEPEST) -> Any:
    """Relocates strings in plain containers, in place, so that shared containers stay shared."""
    kind = type(value)
    if kind is str:
        return relocate(value, paths)
    if not depth or kind in (int, float):
        return value
    if kind is tuple:
        items = tuple(relocate_value(item, paths, depth - 1) for item in value)
        return value if all(a is b for a, b in zip(items, value)) else items
    if kind is list:
        value[:] = [relocate_value(item, paths, depth - 1) for item in value]
    elif kind is dict:
        value.update({key: relocate_value(item, paths, depth - 1) for key, item in value.items()})
    elif dataclasses.is_dataclass(kind) or kind.__name__ in ("Namespace", "SimpleNamespace"):
        relocate_value(getattr(value, "__dict__", None), paths, depth)
    return value


@functools.cache
def _pattern(paths: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    return re.compile(rf"(?<![\w.~+])(?<!\w-)(?:{longest_first}){_END.pattern}")
