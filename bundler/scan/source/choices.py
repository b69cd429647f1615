"""Follows a value that is picked from a literal table, as in `import_module(BACKENDS[name])`."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

_MODULE_NAME = re.compile(r"\.*[A-Za-z_][\w.]*")


class Choice(NamedTuple):
    texts: tuple[str, ...]
    are_alike: bool  # The table is flat, so that each text plays the same part.


class Choices:
    def __init__(self) -> None:
        self._values: dict[str, ast.expr] = {}
        self._top_level: dict[str, ast.expr] | None = None

    def note_assignment(self, target: ast.expr, value: ast.expr) -> None:
        for name in target.elts if isinstance(target, ast.Tuple) else [target]:
            if isinstance(name, ast.Name):
                self._values[name.id] = value

    def enter_function(self, parameters: set[str]) -> None:
        if self._top_level is None:
            self._top_level = self._values
        self._values = self._top_level.copy()
        for name in parameters:
            self._values.pop(name, None)

    def value_of(self, node: ast.expr | None) -> ast.expr | None:
        """For a variable, what was last assigned to it."""
        return self._values.get(node.id, node) if isinstance(node, ast.Name) else node

    def of(self, node: ast.expr | None) -> Choice | None:
        for _ in range(8):  # `x = x[0]` would go round for ever.
            match node:
                case ast.Name(name):
                    node = self._values.get(name)
                case ast.Subscript(table):
                    node = table
                case ast.Call(ast.Attribute(table, "get" | "values"), [] | [_]):
                    node = table
                case ast.Dict(_, items) | ast.List(items) | ast.Tuple(items) | ast.Set(items):
                    return _literal_choice(items)
        return None


def _literal_choice(items: list[ast.expr]) -> Choice | None:
    leaves = [leaf for item in items for leaf in getattr(item, "elts", [item])]
    if not leaves or not all(isinstance(leaf, ast.Constant) for leaf in leaves):
        return None
    texts = [str(leaf.value) for leaf in leaves if _MODULE_NAME.fullmatch(str(leaf.value))]
    return Choice(tuple(texts), len(leaves) == len(items)) if texts else None
