"""Makes one pickle by the first method that works, or says which value cannot be pickled."""

from __future__ import annotations

import enum
import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePath
from types import CellType, FunctionType, SimpleNamespace
from typing import IO, Any, NamedTuple, cast

from bundle_runner.errors import BundleError
from bundler.config.machine import this_machine
from bundler.scan.findings import Site
from bundler.scan.workspace import Workspace
from bundler.serialize import Pieces
from bundler.serialize.array_views import Arrays, arrays_in, arrays_over, sharing_groups, views_of
from bundler.serialize.code import Sources
from bundler.serialize.held_globals import HeldGlobalsPickler, held_globals
from bundler.serialize.module_globals import is_mutable
from bundler.serialize.needs import Needs, Refusal
from bundler.serialize.pickler import Method, SourcePickler, pickling_error


class Pickled(NamedTuple):
    pieces: Pieces
    needs: Needs
    pickler: SourcePickler


def dump(
    workspace: Workspace, sources: Sources, why: str, prepare: Callable[[Needs], object]
) -> Pickled:
    """`prepare` gives the value anew for each try, since each has its own record of needs."""
    failures = []
    for method in Method:
        needs = Needs(workspace, sources, why)
        try:
            pickled = _dump_by(prepare(needs), needs, method, {})
            # Only pickling shows which values there are, and so which of them share something.
            views = views_of(_arrays_of(pickled)) if _count_arrays(pickled) > 1 else {}
            if (held := held_globals(needs, pickled.pickler)) or views:
                needs = Needs(workspace, sources, why, views=views)
                pickled = _dump_by(prepare(needs), needs, method, held)
        except Exception as error:
            failures.append((error, needs))
            continue
        if method is Method.NO_ANNOTATIONS:
            message = f"functions travel without their annotations: {failures[-1][0]}"
            needs.cautions.append((Site(""), message, "put that annotation in quotes"))
        return pickled
    raise _explain(*failures[0])


def share_state(function: Pickled, arguments: Pickled, given: Collection[int]) -> bool:
    """Whether both pickles hold one object, which loading them would make into two.

    `given` has the ids of all that the arguments hold.
    """
    pickler = function.pickler
    if pickler.storages.keys() & arguments.pickler.storages.keys():
        return True
    held = {key for key, (_, value) in pickler.memo.copy().items() if _has_state(pickler, value)}
    return not held.union(function.needs.containers).isdisjoint(given)


def share_memory(function: Pickled, arguments: Pickled) -> bool:
    """Whether an array or a tensor among the arguments shares memory with one of the function's."""
    if not (_count_arrays(function) and _count_arrays(arguments)):
        return False
    given = _arrays_of(arguments)
    groups = sharing_groups(_arrays_of(function) | given)
    return any(len({key in given for key in group}) == 2 for group in groups)


def _count_arrays(pickled: Pickled) -> int:
    count = pickled.needs.array_count + len(pickled.pickler.storages)
    return count if "numpy" in sys.modules else 0


def _arrays_of(pickled: Pickled) -> Arrays:
    values = [*(value for _, value in pickled.needs.values), *pickled.needs.given]
    return arrays_in(values) | arrays_over(pickled.pickler.storages)


def _has_state(pickler: SourcePickler, value: Any) -> bool:
    """Classes are left out, since they have ids."""
    if isinstance(value, (FunctionType, CellType)):
        return isinstance(value, CellType) or not pickler.is_importable(value)
    if isinstance(value, (tuple, type, enum.Enum, PurePath)):
        return False
    return is_mutable(value) or hasattr(value, "__dict__")


def _dump_by(value: object, needs: Needs, method: Method, held: Mapping[int, object]) -> Pickled:
    """An array's piece is a view of its own memory, so it is not copied until it is written."""
    pieces: Pieces = []
    sink = SimpleNamespace(write=lambda data: pieces.append(pickle.PickleBuffer(data).raw()))
    file = cast(IO[bytes], sink)
    pickler = (
        HeldGlobalsPickler(file, needs, method, held)
        if held
        else SourcePickler(file, needs, method)
    )
    pickler.dump(value)
    _refuse_foreign_bytecode(needs)
    return Pickled(pieces, needs, pickler)


def _explain(error: Exception, needs: Needs) -> BundleError:
    if isinstance(error, Refusal):
        return BundleError(error.message, error.hint)
    label = "the call"
    # The last value that was reached is the deepest, and so the most specific.
    for candidate, value in reversed(needs.values):
        if found := pickling_error(value, needs):
            label, error = candidate, found
            break
    reason = error.message if isinstance(error, BundleError) else str(error)
    return BundleError(
        f"{label} cannot be pickled: {reason}",
        "pass plain data or a path instead, and make the object inside the function",
    )


def _refuse_foreign_bytecode(needs: Needs) -> None:
    here, there = this_machine().python, needs.workspace.target.python
    if needs.bytecode and here != there:
        raise Refusal(
            f"{needs.bytecode[0]} has no source, and its bytecode is for Python {here}, "
            f"while the bundle is for Python {there}",
            f"define it at the top level of a file, or build with python={here!r}",
        )
