"""Walks a tree, and keeps track of where in the file it is."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from bundler.scan.source.facts import Necessity


class Place(NamedTuple):
    owner: str = ""
    enclosing_class: str = ""
    need: Necessity = Necessity.CERTAIN
    why_never: str = ""
    instead_of: tuple[str, ...] = ()
    is_guarded: bool = False  # An `except` here may deal with a missing file or program.


class Visitor:
    """Calls `on_Name` for an `ast.Name`, and so on."""

    # By exact type: `ast.NodeVisitor` looks each method up by name, which doubles the time.
    _handlers: ClassVar[dict[type, Callable[[Any, Any], None]]]

    def __init_subclass__(cls) -> None:
        names = [name[3:] for name in dir(cls) if name.startswith("on_")]
        cls._handlers = {getattr(ast, n): getattr(cls, f"on_{n}") for n in names if hasattr(ast, n)}

    def __init__(self) -> None:
        self.at = Place()

    def visit_all(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            handler = self._handlers.get(type(node))
            if handler:
                handler(self, node)
            elif isinstance(node, ast.AST) and node._fields:
                self.visit_children(node)

    def visit_children(self, node: ast.AST) -> None:
        children: list[Any] = []
        for name in node._fields:
            child = getattr(node, name, None)
            if type(child) is list:
                children += child
            elif child is not None:
                children.append(child)
        self.visit_all(children)

    @contextmanager
    def within(self, need: Necessity = Necessity.CERTAIN, **changes: Any) -> Iterator[None]:
        before = self.at
        self.at = before._replace(need=min(before.need, need), **changes)
        yield
        self.at = before
