"""What a file's statements bind and change."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_CHANGING_METHODS = (
    *("add", "append", "clear", "discard", "extend", "fit", "insert", "load", "merge", "pop"),
    *("register", "remove", "reverse", "seed", "set", "sort", "update"),
)


class Write(NamedTuple):
    """A change to the object at a dotted path, such as `config.OPTIONS`."""

    path: tuple[str, ...]
    attribute: str | None  # The one that is assigned. None where its contents change otherwise.


def lines_of(node: ast.stmt) -> range:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or node.lineno) + 1)


def in_scope(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a module or a class, with those in branches and loops."""
    for node in body:
        if isinstance(node, ast.stmt):
            yield node
        for block in () if isinstance(node, DEFINITIONS) else _BLOCKS:
            yield from in_scope(getattr(node, block, []))


def conditions_of(statement: ast.stmt, body: list[ast.stmt]) -> Iterator[ast.expr]:
    """The expressions of the branches and loops around it."""
    for outer in body:
        if outer is not statement and outer.lineno <= statement.lineno <= (outer.end_lineno or 0):
            yield from (n for n in ast.iter_child_nodes(outer) if isinstance(n, ast.expr))
            for block in _BLOCKS:
                inner = getattr(outer, block, [])
                inner = [s for case in inner for s in case.body] if block == "cases" else inner
                yield from conditions_of(statement, inner)


def bindings_in(body: list[ast.stmt]) -> dict[str, list[ast.stmt]]:
    found: dict[str, list[ast.stmt]] = {}
    for statement in in_scope(body):
        for name in _names_bound_by(statement):
            found.setdefault(name, []).append(statement)
    return found


def aliases_in(tree: ast.AST) -> dict[str, str]:
    """What each imported name stands for. A relative import keeps its leading dots."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                found[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            found |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    return found


def declared_global(tree: ast.AST) -> set[str]:
    return {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}


def writes_in(tree: ast.AST) -> Iterator[Write]:
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store() | ast.Del()):
                yield from _write(owner, name)
            case ast.Subscript(value=owner, ctx=ast.Store() | ast.Del()):
                yield from _write(owner, None)
            case ast.Call(func=ast.Name("setattr"), args=[owner, name, _]):
                yield from _write(owner, getattr(name, "value", None) if _is_text(name) else None)
            case ast.Call(func=ast.Attribute(value=owner, attr=name)):
                if name.startswith(_CHANGING_METHODS):
                    yield from _write(owner, None)


def annotations_in(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        for annotation in (getattr(part, "annotation", None), getattr(part, "returns", None)):
            if annotation:
                yield ast.unparse(annotation)


def words_in(text: str) -> list[str]:
    return "".join(c if c.isalnum() or c == "_" else " " for c in text).split()


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _write(owner: ast.expr, attribute: str | None) -> Iterator[Write]:
    """`a.b[0].c = 1` changes the contents of `a.b`."""
    path: list[str] = []
    while isinstance(owner, (ast.Attribute, ast.Subscript, ast.Call)):
        if isinstance(owner, ast.Attribute):
            path.insert(0, owner.attr)
        else:
            path, attribute = [], None
        owner = owner.func if isinstance(owner, ast.Call) else owner.value
    if isinstance(owner, ast.Name):
        yield Write((owner.id, *path), attribute)


def _names_bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, DEFINITIONS):
        return {statement.name}
    if isinstance(statement, IMPORTS):
        return set(aliases_in(statement))
    if isinstance(statement, ast.AnnAssign) and not statement.value:
        return set()
    own = (n for n in ast.iter_child_nodes(statement) if isinstance(n, (ast.expr, ast.withitem)))
    return {name for node in own for name in _stored(node)}


def _stored(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.comprehension):
            yield from _stored(child)
