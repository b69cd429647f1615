"""Describes a function object as a bundle's entry."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from bundle_runner.decorated import undecorated
from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Entry
from bundle_runner.values.names import is_found_by_name
from bundler.scan.entries.function import Target, find_entry
from bundler.scan.source.facts import annotated
from bundler.scan.workspace import Workspace

_KINDS: dict[object, Any] = {
    inspect.Parameter.POSITIONAL_ONLY: "positional",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_KEYWORD: "**",
}


def has_own_state(function: object) -> bool:
    """Whether it is a bound method, a partial or a callable object."""
    return not isinstance(undecorated(function), (FunctionType, type))


def entry_of(workspace: Workspace, function: Callable[..., object]) -> Entry:
    if not callable(function):
        raise BundleError(
            f"{function!r:.60} is not a function", 'give one, or its name as "mod:func"'
        )
    inner: Any = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    named = inner if hasattr(inner, "__qualname__") else type(inner)
    target = Target(getattr(named, "__module__", None) or "builtins", named.__qualname__)
    module = workspace.finder.find(target.module)
    if named is function and is_found_by_name(function) and module and module.file:
        return find_entry(workspace, target)
    name = f"{target.module}:{target.qualname}"
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return Entry(name, "(...)", None, kind="pickled")
    parameters = tuple(
        annotated(
            p.name,
            _KINDS[p.kind],
            p.default is p.empty and "*" not in _KINDS[p.kind],
            "" if p.annotation is p.empty else inspect.formatannotation(p.annotation),
            type(p.default).__name__,
        )
        for p in signature.parameters.values()
    )
    # A default's text may be long, or hold an address or a secret.
    shown = [
        p.replace(default=...) if p.default is not p.empty else p
        for p in signature.parameters.values()
    ]
    text = re.sub(r" at 0x\w+", "", str(signature.replace(parameters=shown))).replace(
        "Ellipsis", "..."
    )
    return Entry(name, text, parameters, hasattr(function, "__wrapped__"), kind="pickled")
