"""Finds which globals, and which of their attributes, the caller's code may have changed."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from bundle_runner.lazy import regex
from bundle_runner.values.names import is_users
from bundler.scan.source.patterns import dotted
from bundler.serialize import statements
from bundler.serialize.callers_code import CallersCode, Ran, Scope, methods_in, namespace_of
from bundler.serialize.code import SourceFile

_CHANGES_ARGUMENT = regex(r"heap\w+|insort\w*|shuffle|copyto|fill_diagonal")
_MISSING = object()


class CallersWrites:
    """Matches each write to a live object, so that a local of the same name does not count."""

    def __init__(self, code: CallersCode) -> None:
        self._code = code

    def rebinds(self, module: ModuleType, name: str) -> bool:
        return any(
            isinstance(statement, ast.Global) and name in statement.names
            for source, _, statement, _ in self._code.ran
            if self._code.module_of_file(source) == module.__name__
        )

    def changed_parts(self, value: object, only_assigned: bool = False) -> set[str]:
        """The attributes that are assigned or changed. An empty name stands for the items.

        With `only_assigned`, those that its own methods assign.
        """
        classes = {kind.__name__ for kind in type(value).__mro__ if is_users(kind.__module__)}
        found = set()
        for (source, scope, *_), write in self._writes:
            if only_assigned and not (write.path == ("self",) and write.attribute):
                continue
            if write.path[0] == "self":
                is_constructor = getattr(scope, "name", "").endswith("init__")
                if not is_constructor and scope in methods_in(source, classes):
                    found.add((*write.path, write.attribute or "")[1])
                continue
            for holder, path in self._paths_of(source, scope, write.path):
                along = objects_along(namespace_of(self._code.module_of_file(holder)), holder, path)
                named = zip(along, (*path[1:], write.attribute or ""), strict=False)
                found.update(name for each, name in named if each is value)
        return found

    @functools.cached_property
    def _writes(self) -> list[tuple[Ran, statements.Write]]:
        """A call whose value is not used is taken to change the attribute that it is made on."""
        found = []
        for each in (each for each in self._code.ran if not hasattr(each.statement, "body")):
            found += [(each, write) for write in statements.writes_in(each.statement)]
            match each.statement:
                case ast.Expr(ast.Call(ast.Attribute(owner, name), given)):
                    owner = given[0] if given and _CHANGES_ARGUMENT.fullmatch(name) else owner
                    if (path := _path_of(owner))[:1] == ("self",) and path[1:]:
                        found.append((each, statements.Write(path, None)))
        return found

    def _paths_of(
        self, source: SourceFile, scope: Scope, path: tuple[str, ...]
    ) -> Iterator[tuple[SourceFile, tuple[str, ...]]]:
        """The same path from a global. A parameter stands for all that its callers pass."""
        if isinstance(scope, ast.Module) or path[0] not in _locals_of(scope):
            yield source, path
        elif any(path[0] == each.arg for each in (*scope.args.args, *scope.args.kwonlyargs)):
            for caller, call in self._calls.get(scope.name, ()):
                given = filter(None, map(_path_of, (*call.args, *(k.value for k in call.keywords))))
                starts = (each for each in given if each[0] not in _locals_of(caller.scope))
                yield from ((caller.source, (*start, *path[1:])) for start in starts)

    @functools.cached_property
    def _calls(self) -> dict[str, list[tuple[Ran, ast.Call]]]:
        found: dict[str, list[tuple[Ran, ast.Call]]] = {}
        for each in (each for each in self._code.ran if not hasattr(each.statement, "body")):
            for call in (node for node in ast.walk(each.statement) if isinstance(node, ast.Call)):
                found.setdefault("".join(_path_of(call.func)[-1:]), []).append((each, call))
        return found


def objects_along(
    namespace: dict[str, Any], source: SourceFile, path: tuple[str, ...]
) -> Iterator[object]:
    """As far as the path leads without running any code."""
    found = namespace.get(path[0], _MISSING)
    if found is _MISSING and (meaning := source.aliases.get(path[0])):  # A function imports it.
        module, _, name = meaning.rpartition(".")
        found = sys.modules.get(meaning) or _attribute(sys.modules.get(module), name)
    for name in path[1:]:
        if found is not _MISSING:
            yield found
            found = _attribute(found, name)
    if found is not _MISSING:
        yield found


def _attribute(owner: object, name: str) -> object:
    if type(owner) is ModuleType:
        return vars(owner).get(name, _MISSING)
    return inspect.getattr_static(owner, name, _MISSING)


def _path_of(node: ast.expr) -> tuple[str, ...]:
    return tuple(filter(None, (dotted(node, {}) or "").split(".")))


@functools.lru_cache(1024)
def _locals_of(scope: Scope) -> set[str]:
    """Without what the function imports."""
    if isinstance(scope, ast.Module):
        return set()
    bound = statements.bindings_in(scope.body).items()
    names = {name for name, (first, *_) in bound if not isinstance(first, statements.IMPORTS)}
    names.update(node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg))
    return names - statements.declared_global(scope)
