"""The forms that an assignment and an addition to an accumulator take."""

from __future__ import annotations

import libcst as cst
import libcst.matchers as m

from bundle_runner.wrappers.loop_rewriting import ADDING, EXTREMES
from bundler.parallel.tree import FunctionTree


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
