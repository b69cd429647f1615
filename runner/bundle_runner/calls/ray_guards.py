"""Tells whether the answer to `ray.is_initialized()` may decide if `ray.init()` is called.

It reads bytecode, since a function that was sent by value has no source in the job.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

_UNKNOWN = object()
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


def is_guard(target: FunctionType, asker: FrameType) -> bool:
    """Whether the code that asks might call `target`, without being sure to."""
    sure = _named(_sure_steps(asker), {**asker.f_globals, **asker.f_locals})
    return not any(value is target for _, value in sure) and _leads_to(target, asker)


def _sure_steps(frame: FrameType) -> Iterator[dis.Instruction]:
    """From where the frame stands to its next branch. An `assert` that holds is none."""
    steps = dis.get_instructions(frame.f_code)
    ahead = [each for each in steps if each.offset > frame.f_lasti and each.opname != "NOT_TAKEN"]
    for index, step in enumerate(ahead[:-1]):
        after = ahead[index + 1]
        raises = after.opname == "LOAD_ASSERTION_ERROR" or after.argrepr == "AssertionError"
        is_branch = step.opcode in dis.hasjrel + dis.hasjabs or step.opname.startswith("RETURN")
        if is_branch and not (raises and step.opname.endswith("IF_TRUE")):
            return
        yield step


def _leads_to(target: FunctionType, asker: FrameType) -> bool:
    """Whether the asker or one of its callers names `target`, or a helper of theirs does."""
    seen: set[CodeType] = set()
    frame: FrameType | None = asker
    while frame and (package := _package(frame.f_globals)) != "bundle_runner":
        pending = [(frame.f_code, {**frame.f_globals, **frame.f_locals})]
        while pending:
            code, scope = pending.pop()
            if code in seen:
                continue
            seen.add(code)
            pending += [(inner, scope) for inner in code.co_consts if isinstance(inner, CodeType)]
            for name, value in _named(dis.get_instructions(code), scope):
                if value is target or (value is _UNKNOWN and name == target.__name__):
                    return True
                helpers = (f for f in _functions(value) if _is_helper(f, package))
                pending += [(helper.__code__, helper.__globals__) for helper in helpers]
        frame = frame.f_back
    return False


def _named(
    steps: Iterable[dis.Instruction], scope: Mapping[str, Any]
) -> Iterator[tuple[str, object]]:
    """Each variable and attribute that the steps read, with its value if that can be known."""
    value: object = _UNKNOWN
    imported: object = _UNKNOWN
    for step in steps:
        # Python 3.13 joins two instructions into one, with two names.
        name = step.argval[-1] if step.argval and type(step.argval) is tuple else step.argval
        if step.opname.startswith(_VARIABLES):
            value = scope.get(name, sys.modules.get(name, _UNKNOWN))
        elif step.opname in _ATTRIBUTES:
            value = inspect.getattr_static(value, name, _UNKNOWN)
        elif step.opname == "IMPORT_FROM":
            value = inspect.getattr_static(imported, name, _UNKNOWN)
        else:
            if step.opname == "IMPORT_NAME":
                imported = sys.modules.get(name, _UNKNOWN)
            value = value if step.opname == "EXTENDED_ARG" else _UNKNOWN
            continue
        yield name, value


def _functions(value: object) -> list[FunctionType]:
    """A function, what it wraps, or the methods of a class or of an instance."""
    kind = type(value)  # Unlike isinstance, this runs none of a proxy's code.
    if kind is ModuleType:
        return []
    found = [value, inspect.getattr_static(value, "__wrapped__", None)]
    owner: Any = value if issubclass(kind, type) else kind
    found += [member for base in owner.__mro__ for member in vars(base).values()]
    bound = (MethodType, staticmethod, classmethod)
    plain: list[Any] = [each.__func__ if type(each) in bound else each for each in found]  # type: ignore[attr-defined]
    return [each for each in plain if type(each) is FunctionType]


def _is_helper(function: FunctionType, package: str) -> bool:
    """Other installed packages are left out: reading all that they reach would take seconds."""
    is_installed = function.__code__.co_filename.startswith((sys.prefix, sys.base_prefix + "/lib"))
    own = _package(function.__globals__)
    return own == package or not (is_installed or own in ("ray", "bundler", "bundle_runner"))


def _package(variables: Mapping[str, Any]) -> str:
    return str(variables.get("__name__")).partition(".")[0]
