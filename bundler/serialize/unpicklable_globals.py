"""Decides what the job is given of a module's global that cannot be pickled as a whole."""

from __future__ import annotations

import io
from abc import ABC
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Generic

from bundle_runner import revive
from bundle_runner.values.names import is_users
from bundle_runner.values.standard_types import holds_no_data
from bundle_runner.wrappers.shared_state import slots_of
from bundler.serialize.module_globals import is_mutable
from bundler.serialize.needs import Needs, Refusal
from bundler.serialize.pickler import pickling_error

_PLAIN_BASES = (object, SimpleNamespace, ABC, Generic)  # They hold nothing beside attributes.


def may_have_changed(needs: Needs, name: str) -> bool:
    """Whether the caller's code uses the global, or the function that keeps the variable."""
    return _without_variable(name).rpartition(".")[2] in needs.callers_code.names


def _without_variable(name: str) -> str:
    return name.partition(f".{revive.KEPT}")[0]


def parts_of(
    needs: Needs,
    module: str,
    name: str,
    value: Any,
    is_replaced: bool,
    holders: tuple[int, ...] = (),
) -> Iterator[tuple[str, object]]:
    """The attributes that may have changed. Any other may be private, or only for this machine."""
    if id(value) in holders or _is_made_again(value):
        return
    kind = type(value)
    is_own = all(each in _PLAIN_BASES or is_users(each.__module__) for each in kind.__mro__)
    is_plain = is_own and hasattr(value, "__dict__") and not list(slots_of(kind))
    if not is_plain or is_replaced:  # The import may not make an object to set them on.
        place = f"{module}.{_without_variable(name)}"
        if any(f"{place}.".startswith(f"{each}.") for each in needs.workspace.content.exclude):
            return
        raise Refusal(
            f"{place} holds a {kind.__name__} that cannot be pickled, and code that does not run "
            "in the job may have changed it",
            "make it inside the function; if the one that an import makes will do, "
            f"add exclude=[{place!r}]",
        )
    writes = needs.callers_writes
    changed, assigned = writes.changed_parts(value), writes.changed_parts(value, only_assigned=True)
    for attribute, part in vars(value).items():
        is_used = attribute in needs.callers_code.names and is_mutable(part)
        inner = f"{name}.{attribute}"
        if attribute not in changed and not is_used:
            continue
        if pickling_error(part, needs):
            yield from parts_of(
                needs, module, inner, part, attribute in assigned, (*holders, id(value))
            )
        elif attribute in changed or writes.changed_parts(part) or _has_only_numbers(part):
            yield inner, part


def _has_only_numbers(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        parts = value.values() if type(value) is dict else value
        return all(isinstance(part, (int, float)) for part in parts)
    return hasattr(type(value), "dtype") and getattr(value.dtype, "kind", "f") in "biufc"


def _is_made_again(value: object) -> bool:
    """Whether the job's own will serve, as a lock or a log does."""
    if type(value).__module__ == "sqlite3" and hasattr(value, "total_changes"):
        return _has_no_rows_of_its_own(value)
    return holds_no_data(value) or (isinstance(value, io.IOBase) and _is_log(value))


def _is_log(file: io.IOBase) -> bool:
    return not file.readable() or str(getattr(file, "mode", "")).startswith("a")


def _has_no_rows_of_its_own(connection: Any) -> bool:
    """Whether all that this SQLite connection has changed is in its file."""
    with suppress(connection.Error):  # It is closed, or belongs to another thread.
        cursor = connection.cursor()
        cursor.row_factory = None
        is_saved = (
            cursor.execute("pragma database_list").fetchone()[2] and not connection.in_transaction
        )
        return bool(is_saved or not connection.total_changes)
    return False
