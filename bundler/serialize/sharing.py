"""Finds out whether two pickles hold the same object, which loading them would make into two."""

from __future__ import annotations

import enum
from pathlib import PurePath
from types import CellType, FunctionType
from typing import Any

from bundler.serialize.module_globals import is_mutable
from bundler.serialize.pickler import SourcePickler


def share_state(function: SourcePickler, arguments: SourcePickler) -> bool:
    held = {key for key, (_, value) in function.memo.copy().items() if _has_state(function, value)}
    return not held.isdisjoint(arguments.memo.copy()) if held else False


def _has_state(pickler: SourcePickler, value: Any) -> bool:
    """Classes are left out, since they have ids."""
    if isinstance(value, (FunctionType, CellType)):
        return isinstance(value, CellType) or not pickler.is_importable(value)
    if isinstance(value, (tuple, type, enum.Enum, PurePath)):
        return False
    return is_mutable(value) or hasattr(value, "__dict__")
