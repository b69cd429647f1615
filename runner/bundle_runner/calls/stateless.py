"""Recognises a function that can leave nothing behind, so that its calls may share a process."""

from __future__ import annotations

import builtins
import dis
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from bundle_runner.decorated import Decorated
from bundle_runner.revive import code_objects, kept_by
from bundle_runner.values.code import attributes_named, globals_read

_CONSTANTS = (int, float, complex, bool, str, bytes, type(None))
_MODULES = ("math", "cmath")
_CHANGING_STEPS = {
    *("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"),
    *("STORE_DEREF", "DELETE_DEREF"),
}
# These reach other state by its name, or read the process's input.
_REFLECTION = {
    *("eval", "exec", "globals", "vars", "getattr", "setattr", "delattr", "input", "breakpoint")
}


def is_stateless(function: object) -> bool:
    """Whether it reaches only constants, Python's built-ins, `math` and functions like itself."""
    if not callable(function):
        return False
    pending: list[Any] = [function]
    for value in pending:
        parts = _parts_of(value)
        if parts is None:
            return False
        pending += [part for part in parts if not any(part is each for each in pending)]
    return True


def _parts_of(value: Any) -> list[object] | None:
    """Returns None if the value can change, or can change something else."""
    kind = type(value)
    if kind in _CONSTANTS:
        return []
    if kind in (tuple, frozenset):
        return [part for part in value if type(part) not in _CONSTANTS]
    if kind is ModuleType:
        return [] if value.__name__ in _MODULES else None
    if kind in (type, BuiltinFunctionType):
        is_known = value.__module__ in ("builtins", *_MODULES) and value.__name__ not in _REFLECTION
        return [] if is_known else None
    if issubclass(kind, Decorated):
        return [value.__wrapped__]
    return _read_by(value) if kind is FunctionType and not vars(value) else None


def _read_by(function: FunctionType) -> list[object] | None:
    code = function.__code__
    if any(name.startswith("__") for name in attributes_named(code)):
        return None
    for each in (code, *code_objects(code)):
        for step in dis.get_instructions(each):
            is_own_variable = step.opname.endswith("DEREF") and step.argval not in code.co_freevars
            if step.opname in _CHANGING_STEPS and not is_own_variable:
                return None
    names = function.__globals__
    return [
        *(names.get(name, getattr(builtins, name, None)) for name in globals_read(code)),
        *kept_by(function).values(),
    ]
