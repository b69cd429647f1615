"""Finds functions that could have changed a parser, had something that we do not model run them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping

from bundler.scan.evaluation.values import (
    UNKNOWN,
    Function,
    Imported,
    Modelled,
    Scope,
    Value,
    parts_of,
)

_CHANGES_NOTHING = ("error", "exit", "print_help", "print_usage", "parse_args", "parse_known_args")


def may_change_parser(function: Function, modules: Mapping[str, Scope]) -> bool:
    """Whether it names a parser of a scope around it."""
    nodes = list(ast.walk(function.node))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    local -= {name for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal)) for name in n.names}
    body = function.node.body
    used = (node for top in (body if isinstance(body, list) else [body]) for node in _names_in(top))

    def value_of(node: ast.expr) -> Value:
        value: Value = UNKNOWN
        if isinstance(node, ast.Name) and node.id not in local:
            value = next(
                (s.table[node.id] for s in function.scope.chain() if node.id in s.table), None
            )
        elif isinstance(node, ast.Attribute):
            value = value_of(node.value)
            value = Imported(value.module, node.attr) if type(value) is Imported else value
        if type(value) is Imported and value.name and value.module in modules:
            return modules[value.module].table.get(
                value.name, Imported(f"{value.module}.{value.name}")
            )
        return value

    return any(isinstance(part, Modelled) for part in parts_of(map(value_of, used)))


def _names_in(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.Attribute) and node.attr in _CHANGES_NOTHING:
        return
    if isinstance(node, (ast.Name, ast.Attribute)):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _names_in(child)
