"""A function's syntax tree, with where each node is and which names are the function's own."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FunctionType, ModuleType

import libcst as cst
import libcst.matchers as m
from libcst import metadata


class NotSplittable(Exception):
    """The loop must run serially, for this reason at this line."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line, self.reason = line, reason


class FunctionTree:
    """A function's statements, with the parent, position and scope of each node."""

    def __init__(self, function: FunctionType) -> None:
        lines, first = inspect.getsourcelines(function)
        # An indented function is put under an `if`, since dedenting would change its strings.
        heading = ["if True:\n"] if lines[0][0].isspace() else []
        wrapper = metadata.MetadataWrapper(cst.parse_module("".join(heading + lines)))
        self.function, self._offset = function, first - 1 - len(heading)
        self._positions = wrapper.resolve(metadata.PositionProvider)
        self._scopes = wrapper.resolve(metadata.ScopeProvider)
        self._contexts = wrapper.resolve(metadata.ExpressionContextProvider)
        self.parents = wrapper.resolve(metadata.ParentNodeProvider)
        named = m.FunctionDef(name=m.Name(function.__code__.co_name))
        self.definition = cst.ensure_type(
            next(iter(m.findall(wrapper.module, named))), cst.FunctionDef
        )
        self.statements = statements_of(self.definition.body)
        self._scope = self._scopes[self.statements[0]]
        self.parameters = {*inspect.signature(function).parameters}

    def refuse(self, node: cst.CSTNode, reason: str) -> NotSplittable:
        return NotSplittable(self._positions[node].start.line + self._offset, reason)

    def names(self, node: cst.CSTNode) -> Iterator[cst.Name]:
        """The variables in it, except those of its own comprehensions and lambdas."""
        for name in m.findall(node, m.Name()):
            assert isinstance(name, cst.Name)
            parent, scope = self.parents[name], self._scopes.get(name)
            is_label = name is getattr(parent, "attr", None) or name is getattr(
                parent, "keyword", None
            )
            while scope and scope is not self._scope and not scope.assignments[name.value]:
                scope = scope.parent if scope.parent is not scope else None
            if not is_label and scope is self._scope:
                yield name

    def reads(self, node: cst.CSTNode) -> list[cst.Name]:
        return [name for name in self.names(node) if not self.is_store(name)]

    def stores(self, node: cst.CSTNode) -> list[cst.Name]:
        return [name for name in self.names(node) if self.is_store(name)]

    def is_store(self, name: cst.CSTNode) -> bool:
        return self._contexts.get(name) == metadata.ExpressionContext.STORE

    def is_own(self, name: str) -> bool:
        return bool(self._scope and self._scope.assignments[name])

    def is_library(self, name: str) -> bool:
        """Whether it is a module or a logger, whose methods are assumed to change no variable."""
        if self.is_own(name):
            return self._is_imported(name)
        found = self.function.__globals__.get(name)
        return isinstance(found, ModuleType) or type(found).__module__.startswith(
            ("logging", "loguru")
        )

    def _is_imported(self, name: str) -> bool:
        assignments = self._scope.assignments[name] if self._scope else ()
        return all(isinstance(each, metadata.ImportAssignment) for each in assignments)


def statements_of(block: cst.BaseSuite) -> list[cst.CSTNode]:
    lines = (s.body if isinstance(s, cst.SimpleStatementLine) else [s] for s in block.body)
    return [statement for line in lines for statement in line]


def root_of(node: cst.CSTNode) -> cst.Name | None:
    """`a`, of `a.b[c].d`."""
    while isinstance(node, (cst.Attribute, cst.Subscript)):
        node = node.value
    return node if isinstance(node, cst.Name) else None


def iterable_of(loop: cst.CSTNode) -> cst.BaseExpression:
    """What a loop or a comprehension iterates over, which is evaluated only once."""
    if isinstance(loop, cst.For):
        return loop.iter
    assert isinstance(loop, (cst.BaseSimpleComp, cst.DictComp))
    return loop.for_in.iter
