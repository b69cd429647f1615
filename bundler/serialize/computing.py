"""Tells whether a function only computes, so that what it has stored is not private."""

from __future__ import annotations

import sys
from types import CellType, FunctionType, ModuleType

from bundle_runner.lazy import regex
from bundle_runner.values.classes import functions_behind
from bundle_runner.values.code import attributes_named
from bundle_runner.values.names import is_users, module_of
from bundler.serialize.code import imports_in

_COMPUTING_LIBRARIES = {
    *("builtins", "abc", "collections", "copy", "dataclasses", "enum", "functools", "itertools"),
    *("operator", "re", "string", "types", "typing", "datetime", "time", "uuid", "random"),
    *("cmath", "decimal", "fractions", "math", "statistics", "numpy", "scipy", "torch", "jax"),
}
# Functions of those libraries, and methods of any object, that may read from outside the process.
_READS = regex(
    r"(?i)open|input|read|load|fetch|request|glob$|from_?(file|pretrained)|genfromtxt|memmap"
    r"|secret|passw|token$|credential"
)


def only_computes(function: FunctionType) -> bool:
    """Whether all the user's code that it reaches keeps to libraries which read nothing."""
    pending: list[object] = [function]
    seen: set[int] = set()
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if not is_users(home := module_of(each)):
            if home.partition(".")[0] not in _COMPUTING_LIBRARIES:
                return False
        elif isinstance(each, FunctionType):
            names = attributes_named(each.__code__)
            if any(map(_READS.search, (each.__name__, *names))):
                return False
            pending += named_by(each, names)
        elif isinstance(each, type):
            methods = (f for member in vars(each).values() for f in functions_behind(member))
            pending += (*each.__bases__, *methods)
        elif not isinstance(each, ModuleType):
            pending.append(getattr(each, "__wrapped__", type(each)))
    return True


def named_by(function: FunctionType, names: set[str]) -> list[object]:
    found = [function.__globals__[name] for name in names & function.__globals__.keys()]
    found += filter(None, map(sys.modules.get, imports_in(function.__code__)))
    found += (cell.cell_contents for cell in function.__closure__ or () if cell != CellType())
    modules = [each for each in found if isinstance(each, ModuleType) and is_users(each.__name__)]
    for module in modules:
        inner = [vars(module)[name] for name in names & vars(module).keys()]
        found += inner
        own = (m for m in inner if isinstance(m, ModuleType) and is_users(m.__name__))
        modules += [each for each in own if each not in modules]
    return found
