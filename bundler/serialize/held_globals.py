"""Keeps a module's container one object in the job, where a value that travels holds it too.

The job's import makes the container, and its modules keep references to it.
"""

from __future__ import annotations

import gc
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import IO, Any

from bundle_runner import revive
from bundler.serialize.module_globals import CONTAINERS
from bundler.serialize.needs import Needs
from bundler.serialize.pickler import Method, SourcePickler


class _Global:
    """Loads as the job's own container. Its contents come second, since they may hold it."""

    def __init__(self, module: str, name: str, value: Any, is_sent: bool) -> None:
        self._place, self._value, self._is_sent = (module, name), value, is_sent

    def __reduce__(self) -> Any:
        value = self._value
        made = revive.global_container, (*self._place, type(value))
        if not self._is_sent:
            return made
        items = next((kind(value) for kind in CONTAINERS if isinstance(value, kind)), None)
        attributes = dict(getattr(value, "__dict__", {}))
        if isinstance(value, defaultdict):
            attributes["default_factory"] = value.default_factory
        return *made, (items, attributes), None, None, revive.refill


def held_globals(needs: Needs, pickler: SourcePickler) -> dict[int, object]:
    """By id, what stands for each container that the pickle holds other than as its global."""
    memo = pickler.memo.copy() if needs.containers else {}
    if memo.keys().isdisjoint(needs.containers):
        return {}
    holders = [each for _, each in memo.values() if type(each) in (dict, list, tuple)]
    counts = Counter(filter(needs.containers.__contains__, map(id, gc.get_referents(*holders))))
    return {
        key: _Global(*needs.containers[key], is_sent=key in needs.changed_ids)
        for key in needs.containers
        if key in memo
        and (key not in needs.changed_ids or counts[key] != needs.changed_ids.count(key))
    }


class HeldGlobalsPickler(SourcePickler):
    """Uses `persistent_id`, the only hook that sees plain containers, which slows all pickling."""

    def __init__(
        self, file: IO[bytes], needs: Needs, method: Method, held: Mapping[int, object]
    ) -> None:
        super().__init__(file, needs, method)
        self._held = held

    def persistent_id(self, obj: Any) -> object:
        return self._held.get(id(obj))
