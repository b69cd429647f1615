"""Finds what a module's function keeps between calls, in its defaults or a decorator's closure."""

from __future__ import annotations

import ast
import re
import sys
from collections import deque
from types import FunctionType
from typing import Any

from bundle_runner import revive
from bundle_runner.values.names import is_users, name_in
from bundle_runner.wrappers.random_generators import is_random_generator
from bundler.serialize import module_globals, statements
from bundler.serialize.cached_results import is_result_changed
from bundler.serialize.code import SourceFile
from bundler.serialize.machine_values import MachineReader
from bundler.serialize.needs import Needs, Refusal


def variables_with_state(function: FunctionType) -> dict[str, object]:
    """Those that may change, except those that travel as a global."""
    home, cells = function.__globals__["__name__"], function.__code__.co_freevars
    return {
        name: value
        for name, value in revive.kept_by(function).items()
        if module_globals.has_state(value)
        and (not name_in(home, value) if module_globals.is_mutable(value) else name in cells)
    }


def must_be_sent(needs: Needs, function: FunctionType, name: str, value: object) -> bool:
    """Whether a variable such as `memo={}` may differ from what the job's import makes."""
    module = sys.modules[function.__globals__["__name__"]]
    source = needs.source_of(module)
    node = _first_value(source, function, name) if source else None
    if source is None or node is None:
        return False
    if isinstance(node, (ast.Attribute, ast.Subscript)):  # It is part of a global.
        holder = statements.words_in(ast.unparse(node))[0]
        is_global = module_globals.has_state(vars(module).get(holder, object()))
        return is_global and module_globals.must_be_sent(needs, module, holder)
    if isinstance(node, ast.Call):
        if MachineReader(needs, False).of_nodes(module, source, [node]).is_machine:
            return False
        if is_random_generator(value):
            return bool(node.args or node.keywords)  # It is seeded.
        if ast.unparse(node.func).rpartition(".")[2] != type(value).__name__:
            return False  # Only a constructor is sure to return a new object.
    elif not module_globals.differs_from(node, value):
        return False
    if module_globals.keeps_only_computed_values(needs, module, function):
        return True
    # The function reads from outside, so what its calls have stored may be private.
    definition = source.functions.get(function.__code__.co_firstlineno)
    changes = _changes_to(name, definition) if definition else []
    if definition and _is_memo(name, definition, changes):
        return is_result_changed(function.__name__, needs.sources)
    reads_machine = MachineReader(needs, True).of_nodes(module, source, changes).is_machine
    if not reads_machine and _is_public(value, source):
        return True
    if changes or not isinstance(node, ast.Call):
        raise Refusal(
            f"{function.__qualname__} keeps values from earlier calls in {name!r}, which the job "
            "would lack, and which may have been read from this machine",
            "keep them in a global, which travels, or submit before the first call here",
        )
    return False


def _changes_to(name: str, definition: ast.AST) -> list[ast.stmt]:
    """The simple statements that assign to the variable, or change what it holds."""
    kinds = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return, ast.Delete)
    return [
        node
        for node in ast.walk(definition)
        if isinstance(node, kinds)
        and (
            name in statements.bindings_in([node])
            or any(write.path[0] == name for write in statements.writes_in(node))
        )
    ]


def _is_memo(name: str, definition: ast.AST, changes: list[ast.stmt]) -> bool:
    """Whether it is stored to only if it lacks a value, so that the job fills it as a cache."""
    if not changes or any(isinstance(each, ast.AugAssign) for each in changes):
        return False
    text = ast.unparse(definition)
    if re.search(rf"\b{name}\.(append|add|extend|insert|pop)\(", text):
        return False
    targets = [ast.unparse(each).partition(" = ")[0] for each in changes]
    return len(set(targets)) == len(targets) and _asks_for_value(name, text)


def _asks_for_value(name: str, text: str) -> bool:
    """Whether the code tests if the variable has its value yet."""
    pattern = (
        rf"\bin (\w+\.)?{name}\b|\b{name}\S* is (not )?None|\bif (not )?(\w+\.)?{name}\S*:"
        rf"|\b{name}\.(get|setdefault)\(|except KeyError"
    )
    return bool(re.search(pattern, text))


def _is_public(value: Any, source: SourceFile, depth: int = 4) -> bool:
    """Whether it holds only numbers, and words that its module's source has."""
    if isinstance(value, str):
        return all(word in source.words for word in statements.words_in(value))
    if isinstance(value, (*module_globals.CONTAINERS, tuple, deque)):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
    elif is_users(type(value).__module__) and hasattr(value, "__dict__"):
        parts = vars(value).values()
    else:
        return value is None or isinstance(value, (int, float))
    return bool(depth) and all(_is_public(part, source, depth - 1) for part in parts)


def _first_value(source: SourceFile, function: FunctionType, name: str) -> ast.expr | None:
    """The parameter's default, or what the function around a closure assigns to its variable."""
    code = function.__code__
    if name in code.co_freevars:
        around = (f for f in source.functions.values() if f.lineno < code.co_firstlineno)
        for outer in sorted(around, key=lambda each: -each.lineno):
            is_around = code.co_firstlineno in statements.lines_of(outer)
            if is_around and (bound_by := statements.bindings_in(outer.body).get(name)):
                return _assigned_to(name, bound_by[0])
        return None
    if not (definition := source.functions.get(code.co_firstlineno)):
        return None
    listed = definition.args
    positional = reversed([*listed.posonlyargs, *listed.args]), reversed(listed.defaults)
    pairs = (
        *zip(*positional, strict=False),
        *zip(listed.kwonlyargs, listed.kw_defaults, strict=True),
    )
    return next((node for parameter, node in pairs if parameter.arg == name), None)


def _assigned_to(name: str, statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Assign(targets=[ast.Tuple(targets), *_], value=ast.Tuple(values)):
            pairs = zip(targets, values, strict=False)
            return next((value for target, value in pairs if ast.unparse(target) == name), None)
        case ast.Assign(targets=[ast.Name(), *_]) | ast.AnnAssign():
            return statement.value
    return None
