"""Spells out what a name in the source stands for."""

from __future__ import annotations

import ast
from collections.abc import Mapping


def dotted(node: ast.expr, aliases: Mapping[str, str]) -> str:
    """`np.linalg.norm` gives `numpy.linalg.norm`; anything but a chain of names gives ""."""
    tail = ""
    while type(node) is ast.Attribute:
        tail = f".{node.attr}{tail}"
        node = node.value
    return aliases.get(node.id, node.id) + tail if type(node) is ast.Name else ""


def position_of(node: ast.expr) -> str:
    """Names an expression within its file."""
    return f"@{node.lineno}:{node.col_offset}:{node.end_col_offset}"


def argument(call: ast.Call, position: int, keyword: str = "") -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return keyword_argument(call, keyword)


def keyword_argument(call: ast.Call, keyword: str) -> ast.expr | None:
    return next((given.value for given in call.keywords if given.arg == keyword), None)


def absolute(name: str, package: str) -> str | None:
    """Resolves leading dots as an import in `package` would. None if they climb out of it."""
    rest = name.lstrip(".")
    level = len(name) - len(rest)
    if not level:
        return name
    parts = package.split(".") if package else []
    if level > len(parts):
        return None
    return ".".join([*parts[: len(parts) - level + 1], *filter(None, [rest])])
