"""Makes one pickle by the first method that works, or says which value cannot be pickled."""

from __future__ import annotations

import enum
import pickle
from collections.abc import Callable
from pathlib import PurePath
from types import CellType, FunctionType, SimpleNamespace
from typing import IO, Any, NamedTuple, cast

from bundle_runner.errors import BundleError
from bundler.config.machine import this_machine
from bundler.scan.findings import Site
from bundler.scan.workspace import Workspace
from bundler.serialize import Arguments, Pieces
from bundler.serialize.array_views import arrays_in, sharing_groups, views_in
from bundler.serialize.code import Sources
from bundler.serialize.module_globals import is_mutable
from bundler.serialize.needs import Needs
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
            pickled = _dump_by(prepare(needs), needs, method)
            # Only pickling shows which values there are.
            if needs.array_count > 1 and (views := views_in(_values_of(needs))):
                needs = Needs(workspace, sources, why, views=views)
                pickled = _dump_by(prepare(needs), needs, method)
        except Exception as error:
            failures.append((error, needs))
            continue
        if method is Method.NO_ANNOTATIONS:
            message = f"functions travel without their annotations: {failures[-1][0]}"
            needs.cautions.append((Site(""), message, "put that annotation in quotes"))
        return pickled
    raise _explain(*failures[0])


def share_state(function: SourcePickler, arguments: SourcePickler) -> bool:
    """Whether both pickles hold one object, which loading them would make into two."""
    if function.storages.keys() & arguments.storages.keys():
        return True
    held = {key for key, (_, value) in function.memo.copy().items() if _has_state(function, value)}
    return not held.isdisjoint(arguments.memo.copy()) if held else False


def share_memory(function: Needs, arguments: Arguments) -> bool:
    """Whether an array among the arguments shares its memory with one of the function's."""
    if not function.array_count:
        return False
    given = set(map(id, arrays_in(arguments.values())))
    groups = sharing_groups([*_values_of(function), *arguments.values()]) if given else ()
    return any(len({id(array) in given for array in group}) == 2 for group in groups)


def _values_of(needs: Needs) -> list[object]:
    return [*(value for _, value in needs.values), *needs.given]


def _has_state(pickler: SourcePickler, value: Any) -> bool:
    """Classes are left out, since they have ids."""
    if isinstance(value, (FunctionType, CellType)):
        return isinstance(value, CellType) or not pickler.is_importable(value)
    if isinstance(value, (tuple, type, enum.Enum, PurePath)):
        return False
    return is_mutable(value) or hasattr(value, "__dict__")


def _dump_by(value: object, needs: Needs, method: Method) -> Pickled:
    """An array's piece is a view of its own memory, so it is not copied until it is written."""
    pieces: Pieces = []
    sink = SimpleNamespace(write=lambda data: pieces.append(pickle.PickleBuffer(data).raw()))
    pickler = SourcePickler(cast(IO[bytes], sink), needs, method)
    pickler.dump(value)
    _refuse_foreign_bytecode(needs)
    return Pickled(pieces, needs, pickler)


class _ForeignBytecode(BundleError):
    """Code has no source, and the job has another Python."""


def _explain(error: Exception, needs: Needs) -> BundleError:
    if isinstance(error, _ForeignBytecode):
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
        raise _ForeignBytecode(
            f"{needs.bytecode[0]} has no source, and its bytecode is for Python {here}, "
            f"while the bundle is for Python {there}",
            f"define it at the top level of a file, or build with python={here!r}",
        )
