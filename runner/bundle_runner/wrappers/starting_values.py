"""Checks that the jobs of a split loop start from the same values.

Each runs the code before the loop by itself, and that code may draw random numbers.
"""

from __future__ import annotations

import hashlib
import pickle
import sys
import types
from collections.abc import Container
from contextlib import suppress
from typing import Any, cast

from bundle_runner.errors import BundleError
from bundle_runner.values.names import users_modules
from bundle_runner.wrappers.loop_rewriting import Body
from bundle_runner.wrappers.routes import description
from bundle_runner.wrappers.shared_state import Global, Snapshot


def described_globals() -> dict[Global, str]:
    return {
        Global(module, name): description(value, depth=2)
        for module in users_modules()
        for name, value in list(vars(sys.modules[module]).items())
        if not name.startswith("__")
    }


def refuse_other_start(digest: str, other: str) -> None:
    if differing := set(digest.splitlines()).symmetric_difference(other.splitlines()):
        names = ", ".join(sorted({f"`{each.rpartition('=')[0]}`" for each in differing}))
        raise BundleError(
            "the code before the loop gave other items or values in one job than in another: "
            + names,
            "seed what is random there, or use parallel=True, which runs that code once",
        )


class _PlainParts(pickle.Pickler):
    """Pickles plain data and arrays, and only describes other objects."""

    attributes: Container[str] | None  # Those that count, of the user's objects.

    def persistent_id(self, obj: Any) -> Any:
        """The order of a set may depend on its members' addresses."""
        if type(obj) not in (set, frozenset):
            return None
        return sorted(description(each, self.attributes) for each in obj)

    def reducer_override(self, obj: Any) -> Any:
        if obj is str:
            return NotImplemented
        if type(obj).__name__ == "ndarray" and not obj.dtype.hasobject:
            return str, (hashlib.sha256(obj.tobytes()).hexdigest(),)
        if type(obj).__module__.startswith("networkx.") and hasattr(obj, "edges"):
            return str, (list(obj.edges(data=True)),)  # It has no array that would differ.
        return str, (description(obj, self.attributes),)


def digest_of(body: Body, items: list[Any], start: Snapshot, earlier: dict[Global, str]) -> str:
    """A line of `name=hash` for the items, and for each variable that the iterations start from.

    `earlier` describes the globals as the function found them. Those may differ by machine.
    """
    cells = dict(zip(body.__code__.co_freevars, body.__closure__ or ()))
    cells["<items>"] = types.CellType((len(items), start.unseen, items))
    for each, text in described_globals().items():
        if earlier.get(each, text) != text and each.name in start.names:
            cells[each.name] = types.CellType(text)
    # An attribute that the loop never reads may differ, as a start time does.
    attributes, words = start.attributes_read(), []
    for name, cell in cells.items():
        digest = hashlib.sha256()
        with suppress(ValueError, RecursionError):  # It is not set yet, or holds itself.
            pickler = _PlainParts(cast(Any, types.SimpleNamespace(write=digest.update)), 4)
            pickler.fast = True  # No memo, so that the identity of equal strings is ignored.
            pickler.attributes = attributes
            pickler.dump(cell.cell_contents)
        words.append(f"{name}={digest.hexdigest()}")
    # Those inside objects too, such as the weights of a model that nobody has seeded.
    arrays = (f"{name}={hashlib.sha256(each).hexdigest()}" for each, name in start.arrays().items())
    return "\n".join([*words, *sorted(arrays)])
