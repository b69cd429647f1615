"""Decides what the job is given of a module's global that cannot be pickled as a whole."""

from __future__ import annotations

import ast
import io
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from bundle_runner import revive
from bundle_runner.values.names import is_users
from bundle_runner.values.standard_types import holds_no_data
from bundler.serialize.kept_variables import asks_for_value
from bundler.serialize.needs import Needs, Refusal
from bundler.serialize.pickler import pickling_error


def may_have_changed(needs: Needs, name: str) -> bool:
    """Whether the caller's code uses the global, or the function that keeps the variable."""
    return _without_variable(name).rpartition(".")[2] in needs.callers_code.names


def _without_variable(name: str) -> str:
    return name.partition(f".{revive.KEPT}")[0]


def parts_of(
    needs: Needs, module: str, name: str, value: Any, holders: tuple[int, ...] = ()
) -> Iterator[tuple[str, object]]:
    """The attributes that can be pickled. It is refused if the import's rest may not serve."""
    if id(value) in holders or _is_made_again(needs, name, value):
        return
    kind = type(value)
    is_own = kind is SimpleNamespace or all(is_users(each.__module__) for each in kind.__mro__[:-1])
    if not is_own or hasattr(kind, "__slots__") or revive.KEPT in name:
        place = f"{module}.{_without_variable(name)}"
        if any(f"{place}.".startswith(f"{each}.") for each in needs.workspace.content.exclude):
            return
        raise Refusal(
            f"{place} holds a {kind.__name__} that cannot be pickled, and code that does not run "
            "in the job may have changed it",
            f"make it inside the function; if the one that an import makes will do, "
            f"add exclude=[{place!r}]",
        )
    for attribute, part in vars(value).items():
        if pickling_error(part, needs) is None:
            yield f"{name}.{attribute}", part
        else:
            yield from parts_of(needs, module, f"{name}.{attribute}", part, (*holders, id(value)))


def _is_made_again(needs: Needs, name: str, value: object) -> bool:
    """Whether it is a lock or a log, or the module makes it whenever it is missing."""
    if holds_no_data(value) or (isinstance(value, io.IOBase) and not value.readable()):
        return True
    last = name.rpartition(".")[2]
    return any(
        asks_for_value(last, f"if {ast.unparse(statement.test)}:")
        and re.search(rf"\b{last}(\[.*\])? = ", ast.unparse(statement))
        for *_, statement, _ in needs.callers_code.ran
        if isinstance(statement, ast.If)
    )
