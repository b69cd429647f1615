"""Finds the user's statements that may have run in this process, and that a job does not repeat.

Those are the script's, and those of the functions that it may have called. Names are followed
without regard to types, so a few statements are listed that have not run.
"""

from __future__ import annotations

import ast
import functools
import math
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from bundle_runner.lazy import regex
from bundle_runner.values.names import is_users, module_of
from bundler.scan.source.patterns import absolute
from bundler.serialize import statements
from bundler.serialize.code import SourceFile, Sources

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
_Frame = tuple[str, str, int, int]  # Its module, its file, its code's first line, and its line.

_SUBMITS = regex(r"remote|submit|map|build|sweep|ship|Executor")
_RUNS_UNNAMED = regex(r"__\w+__|forward")
_OUR_PACKAGES = ("bundler.", "bundle_runner.")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class Ran(NamedTuple):
    source: SourceFile
    scope: Scope
    statement: ast.stmt
    is_running: bool  # It holds the call that submits.


def callers_code(sources: Sources) -> CallersCode:
    stack = []
    for frame, line in traceback.walk_stack(None):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if is_users(module) and frame.f_globals is namespace_of(module):
            first = 0 if code.co_name == "<module>" else code.co_firstlineno
            stack.append((module, code.co_filename, first, line or 0))
    files = tuple(each.code.co_filename for each in sources.of_script(namespace_of("__main__")))
    return _callers_code(sources, files, tuple(reversed(stack)))


class CallersCode:
    """`scripts` has the script's file or a notebook's cells. `stack` is outermost first."""

    def __init__(self, sources: Sources, scripts: tuple[str, ...], stack: tuple[_Frame, ...]):
        self.ran: list[Ran] = []
        self.names: set[str] = set()  # All that those statements use.
        self._sources = sources
        self._modules: dict[str, tuple[SourceFile, str]] = {}  # By file, each with its name.
        self._seen: set[Scope] = set()
        self._read_running(stack)
        for source in filter(None, (self._open("__main__", file) for file in scripts)):
            self._read(source, source.tree)
        count = 0
        while count < len(self.names) + len(self._modules):
            count = len(self.names) + len(self._modules)
            for source, module in list(self._modules.values()):
                self._follow_globals(source, namespace_of(module))
                for function in self._called_in(source):
                    self._read(source, function)

    def module_of_file(self, source: SourceFile) -> str:
        return self._modules[source.code.co_filename][1]

    def _read_running(self, stack: tuple[_Frame, ...]) -> None:
        """What follows a running line has not run, unless its function may have run before."""
        may_repeat = False
        for module, file, first, line in stack:
            source = self._open(module, file)
            if source and (scope := source.functions.get(first) if first else source.tree):
                name = getattr(scope, "name", None)
                may_repeat |= bool(name and source.text.count(f"{name}(") > 2)
                loops = (
                    each for each in statements.in_scope(scope.body) if isinstance(each, _LOOPS)
                )
                ends = [each.end_lineno or 0 for each in loops if line in statements.lines_of(each)]
                self._read(source, scope, line, math.inf if may_repeat else max([line, *ends]))
                may_repeat |= bool(ends)

    def _open(self, module: str, file: str) -> SourceFile | None:
        if source := self._sources.open(file):
            self._modules.setdefault(file, (source, module))
        return source

    def _read(
        self, source: SourceFile, scope: Scope, line: int = 0, last: float = math.inf
    ) -> None:
        if scope not in self._seen:
            self._seen.add(scope)
            namespace = namespace_of(self.module_of_file(source))
            for each in (each for each in statements.in_scope(scope.body) if each.lineno <= last):
                self.ran.append(Ran(source, scope, each, line in statements.lines_of(each)))
                self.names.update(_names_used(each, source, namespace))

    def _follow_globals(self, source: SourceFile, namespace: dict[str, Any]) -> None:
        """Adds the modules that the names lead to, and the names that they stand for."""
        for name in self.names & (namespace.keys() | source.aliases.keys()):
            meaning = absolute(source.aliases.get(name, ""), namespace.get("__package__") or "")
            owner, _, original = (meaning or "").rpartition(".")
            self.names.add(original)
            value: Any = namespace.get(name)
            kinds = value.__mro__ if issubclass(type(value), type) else type(value).__mro__
            self.names.update(kind.__name__ for kind in kinds)
            is_code = isinstance(value, ModuleType) or callable(value)
            homes = (meaning, owner, is_code and module_of(value), *(k.__module__ for k in kinds))
            for home in (each for each in homes if isinstance(each, str) and is_users(each)):
                self._open(home, namespace_of(home).get("__file__") or "")
            for each in source.bindings.get(name, ()):  # As `add = TABLE.add` does.
                if isinstance(each, ast.Assign) and callable(value) and not _is_remote(value):
                    self.names.update(_names_used(each, source, namespace))

    def _called_in(self, source: SourceFile) -> Iterator[Scope]:
        methods = methods_in(source, self.names)
        for function in source.functions.values():
            is_unnamed = _RUNS_UNNAMED.fullmatch(function.name)
            is_called = function in methods if is_unnamed else function.name in self.names
            # Calling a Hydra app starts its launcher. If the app itself runs, it is on the stack.
            decorators = map(ast.unparse, function.decorator_list)
            if is_called and not any(each.startswith("hydra.main") for each in decorators):
                yield function


_callers_code = functools.lru_cache(1)(CallersCode)  # The calls of a batch share one.


def namespace_of(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def methods_in(source: SourceFile, classes: set[str]) -> set[ast.stmt]:
    found = (each for name in classes for each in source.bindings.get(name, ()))
    return {method for each in found if isinstance(each, ast.ClassDef) for method in each.body}


def _is_remote(value: object) -> bool:
    return str(type(value).__module__).startswith(_OUR_PACKAGES)


def _names_used(node: ast.AST, source: SourceFile, namespace: dict[str, Any]) -> Iterator[str]:
    """Without those of inner statements, of what is only assigned, and of what is submitted."""
    inner = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt)]
    match node:
        case ast.Name(name, ast.Load()) if not _is_remote(namespace.get(name)):
            yield name
        case ast.Attribute(ctx=ast.Store()):
            return
        case ast.Attribute(ast.Name(name) | ast.Attribute(attr=name), "local"):
            yield name
        case ast.Attribute(ast.Name(owner), name):
            module = namespace.get(owner)
            if not (type(module) is ModuleType and _is_remote(vars(module).get(name))):
                yield name
        case ast.Attribute(attr=name):
            yield name
        case ast.Call(func=called) if _submits(called, source, namespace):
            inner = [each for each in inner if each is not _function_in(node)]
    for each in inner:
        yield from _names_used(each, source, namespace)


def _submits(called: ast.expr, source: SourceFile, namespace: dict[str, Any]) -> bool:
    """A pool of threads or processes has such methods too, and so does the built-in `map`."""
    if isinstance(called, ast.Call):  # As `remote(time="1h")(fit)` does.
        return _submits(called.func, source, namespace)
    if isinstance(called, ast.Name):
        is_ours = source.aliases.get(called.id, "").startswith(_OUR_PACKAGES)
        return is_ours or _is_remote(namespace.get(called.id))
    if not (isinstance(called, ast.Attribute) and _SUBMITS.fullmatch(called.attr)):
        return False
    return called.attr not in ("map", "submit") or "Pool" not in source.text


def _function_in(call: ast.Call) -> ast.expr | None:
    """Its first argument, if that may be a function."""
    match call.args:
        case [ast.Name() | ast.Attribute() | ast.Lambda() as first, *_]:
            return first
        case [ast.Call(ast.Name("partial") | ast.Attribute(attr="partial")) as first, *_]:
            return first
    return None
