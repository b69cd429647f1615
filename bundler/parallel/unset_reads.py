"""Where a loop assigns its names, and which of them it may read before that."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import libcst as cst
import libcst.matchers as m

from bundle_runner.wrappers.loop_rewriting import ADDING, EXTREMES
from bundler.parallel.tree import FunctionTree, statements_of


class UnsetReads:
    """Collects in `found` each read of a watched variable that may not be set yet."""

    def __init__(self, tree: FunctionTree, watched: Collection[str]) -> None:
        self._tree, self._watched = tree, watched
        self.found: list[cst.Name] = []

    def through(self, statements: Iterable[cst.CSTNode], known: set[str]) -> set[str]:
        """Returns the variables that are certainly set afterwards."""
        for statement in statements:
            known = self._step(statement, known)
        return known

    def _step(self, node: cst.CSTNode, known: set[str]) -> set[str]:
        if isinstance(node, cst.If):
            self._read(node.test, known)
            rest = (
                self._step(node.orelse, known)
                if isinstance(node.orelse, cst.If)
                else self._block(node.orelse, known)
            )
            return self._block(node, known) & rest
        if isinstance(node, (cst.For, cst.While)):
            self._read(node.iter if isinstance(node, cst.For) else node.test, known)
            self._block(node, self._set(node.target, known) if isinstance(node, cst.For) else known)
            self._block(node.orelse, known)
            return known  # The body may never run.
        if isinstance(node, cst.With):
            for item in node.items:
                known = self._set(item, known)
            return self._block(node, known)
        if isinstance(node, cst.Try):
            return self._try(node, known)
        if isinstance(node, cst.AugAssign):
            self._note(self._tree.names(node), known)
            return known
        if isinstance(node, (cst.Continue, cst.Break, cst.Raise, cst.Return)):
            self._read(node, known)
            return {*self._watched}  # Nothing after it is reached this way.
        if isinstance(node, cst.BaseSmallStatement) and getattr(node, "value", True):
            return self._set(node, known)
        self._read(node, known)
        return known

    def _try(self, node: cst.Try, known: set[str]) -> set[str]:
        after = self._block(node.orelse, self._block(node, known))
        for handler in node.handlers:
            caught = self._set(handler.name, known) if handler.name else known
            after &= self._block(handler, caught) - (caught - known)
        return after | self._block(node.finalbody, known)

    def _block(self, block: Any, known: set[str]) -> set[str]:
        return self.through(statements_of(block.body), known) if block else known

    def _set(self, node: cst.CSTNode, known: set[str]) -> set[str]:
        self._read(node, known)
        return known | {name.value for name in self._tree.stores(node)}

    def _read(self, node: cst.CSTNode, known: set[str]) -> None:
        self._note(iter(self._tree.reads(node)), known)

    def _note(self, names: Iterator[cst.Name], known: set[str]) -> None:
        self.found += [n for n in names if n.value in self._watched and n.value not in known]


def assigned_value(
    name: cst.Name, holder: cst.CSTNode, statement: cst.CSTNode, tree: FunctionTree
) -> cst.CSTNode | None:
    if isinstance(statement, cst.WithItem):
        return statement.item
    if isinstance(statement, cst.AnnAssign):
        return statement.value
    if isinstance(statement, cst.Assign):
        return None if statement.targets[1:] else statement.value
    if isinstance(holder, cst.Element) and isinstance(statement, cst.Tuple):  # a, b = [], {}
        outer = tree.parents[tree.parents[statement]]
        if (
            isinstance(outer, cst.Assign)
            and isinstance(outer.value, cst.Tuple)
            and not outer.targets[1:]
        ):
            is_plain = all(
                isinstance(e, cst.Element) for e in (*statement.elements, *outer.value.elements)
            )
            return (
                outer.value.elements[statement.elements.index(holder)].value if is_plain else None
            )
    return None


def accumulator_names(statement: cst.CSTNode) -> list[cst.Name]:
    """Each mention of the variable that the statement adds to. Empty if it is no addition."""
    target: cst.CSTNode
    if isinstance(statement, cst.Expr):
        one = [m.Arg(keyword=None, star="")]
        if not m.matches(
            statement.value, m.Call(m.Attribute(attr=m.OneOf(*map(m.Name, ADDING))), one)
        ):
            return []
        target = statement.value.func.value  # type: ignore[attr-defined]
    elif isinstance(statement, cst.AugAssign):
        target = statement.target
    elif isinstance(statement, cst.Assign) and not statement.targets[1:]:
        target, value = statement.targets[0].target, statement.value
        if isinstance(target, cst.Name):
            same = m.Name(target.value)
            extreme = m.Call(
                m.OneOf(*map(m.Name, EXTREMES)),
                [m.Arg(same, star=""), m.Arg(keyword=None, star="")],
            )
            if isinstance(value, cst.BinaryOperation) and m.matches(value.left, same):
                return [target, cst.ensure_type(value.left, cst.Name)]
            return [target, value.args[0].value] if m.matches(value, extreme) else []  # type: ignore[attr-defined]
    else:
        return []
    while isinstance(target, cst.Subscript):
        target = target.value
    return [target] if isinstance(target, cst.Name) else []
