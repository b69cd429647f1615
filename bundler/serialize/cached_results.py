"""Finds in the user's source whether anything changes what a cached function has returned."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Mapping

from bundle_runner.lazy import regex
from bundle_runner.values.names import users_modules
from bundler.serialize import statements
from bundler.serialize.code import SourceFile, Sources

_Parameter = tuple[str, int | str]  # A function's name, and a place or a keyword in its call.
# A name that ends in `_` is one of torch's changes in place.
_CHANGES = regex(
    r"add|append|clear|discard|extend|fill|(partial_)?fit|insert|pop|popitem|remove|reverse|set"
    r"|setdefault|sort|update|merge_(with|from_\w+)|[a-z]\w*[a-z]_"
)


def is_result_changed(function: str, sources: Sources) -> bool:
    """Whether code such as `settings().lr = 5` exists, also through a variable or a parameter."""
    modules = (sys.modules[name] for name in users_modules() if name != "__main__")
    files = [*sources.of_script(vars(sys.modules["__main__"]))]
    files += filter(None, (sources.open(module.__file__ or "") for module in modules))
    parameters = dict(each for file in files for each in _changed_parameters(file))
    naming = (file for file in files if function in file.words)
    scopes = (scope for file in naming for scope in (file.tree, *file.functions.values()))
    return any(_changes_result(scope, f"{function}()", parameters) for scope in scopes)


def _changed_parameters(file: SourceFile) -> Iterator[tuple[_Parameter, bool]]:
    for node in file.functions.values():
        names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        names = [name for name in names if name not in ("self", "cls")]
        changes = sorted((_root_of(target), is_sure) for target, is_sure in _changes_in(node, {}))
        for name, is_sure in changes:
            yield (node.name, name), is_sure
            if name in names:
                yield (node.name, names.index(name)), is_sure


def _changes_in(
    scope: ast.AST, parameters: Mapping[_Parameter, bool]
) -> Iterator[tuple[ast.expr, bool]]:
    """Each expression whose object is changed. It is not sure for `+=`, which may only rebind."""
    for node in ast.walk(scope):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                yield node.value, True
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield node.value, True
            case ast.AugAssign(target=ast.Name() as target):
                yield target, False
            case ast.Call(func=ast.Name("setattr"), args=[owner, *_]):
                yield owner, True
            case ast.Call(func=ast.Attribute(owner, name)) if _CHANGES.fullmatch(name):
                yield owner, True
            case ast.Call():
                name = _root_of(node).removesuffix("()")
                given: list[tuple[int | str, ast.expr]] = [*enumerate(node.args)]
                given += ((each.arg or "", each.value) for each in node.keywords)
                yield from ((v, parameters[name, k]) for k, v in given if (name, k) in parameters)


def _changes_result(scope: ast.AST, call: str, parameters: Mapping[_Parameter, bool]) -> bool:
    """A variable counts only in the scope that gives it the result, and in those inside."""
    is_whole = {call: True}  # For each name, whether it holds the result and not a part of it.
    for each in statements.in_scope(getattr(scope, "body", [])):
        if isinstance(each, (ast.Assign, ast.AnnAssign)) and _root_of(each.value) == call:
            names = statements.bindings_in([each])
            is_whole |= dict.fromkeys(names, isinstance(each.value, ast.Call) and len(names) == 1)
    return any(
        is_sure or (is_whole[root] and isinstance(target, (ast.Name, ast.Call)))
        for target, is_sure in _changes_in(scope, parameters)
        if (root := _root_of(target)) in is_whole
    )


def _root_of(node: ast.AST | None) -> str:
    """For `a.b[0]` it is "a", and for `lib.load(x).b` it is "load()"."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    if isinstance(node, ast.Call):
        return f"{getattr(node.func, 'attr', None) or getattr(node.func, 'id', '')}()"
    return getattr(node, "id", "")
