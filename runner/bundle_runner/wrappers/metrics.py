"""Turns what a point returns into the metrics of its row."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

_LONGEST_LIST = 10_000  # A longer list among the metrics is abbreviated in result.json.


def metrics_of(value: object) -> dict[str, Any]:
    """Flat, and as JSON can hold them."""
    table = value if isinstance(value, Mapping) else {} if value is None else {"result": value}
    return {key: _plain(inner) for key, inner in flat(table, "")}


def flat(table: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _plain(value: Any) -> object:
    if getattr(value, "ndim", None) == 0:  # A scalar of NumPy's or torch's.
        value = value.item()
    if isinstance(value, (list, tuple)) and len(value) <= _LONGEST_LIST:
        return list(map(_plain, value))
    if value is None or isinstance(value, (bool, int, str)):
        return value
    return float(value) if isinstance(value, numbers.Real) else f"{value!r:.200}"
