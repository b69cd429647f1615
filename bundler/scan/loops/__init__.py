"""Finds a function's main loop, and shows from its source that the iterations are independent."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Iterator, Mapping
from types import FunctionType

import libcst as cst
import libcst.matchers as m

from bundle_runner.wrappers.loop_rewriting import Loop
from bundler.scan.loops.independence import Proof
from bundler.scan.loops.randomness import check_streams
from bundler.scan.loops.tree import Entangled, Tree, head_of

__all__ = ["Entangled", "find_main_loop"]

_COMPREHENSIONS = (cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)


def find_main_loop(function: FunctionType, arguments: Mapping[str, object] | None = None) -> Loop:
    """Raises `Entangled`, with the line and the reason, where it cannot be split."""
    first = function.__code__.co_firstlineno
    if hasattr(function, "__wrapped__"):
        raise Entangled(
            inspect.unwrap(function).__code__.co_firstlineno, "another decorator wraps it"
        )
    try:
        tree = Tree(function)
    except (OSError, cst.ParserSyntaxError, StopIteration):
        raise Entangled(first, "it has no `def` to be read") from None
    loops = list(_loops(tree.statements))
    if not loops:
        raise Entangled(first, "it has no `for` loop or comprehension at its top level")
    # The main one has the most calls beyond the built-in ones, and of equals is the last.
    ordinal = max(range(len(loops)), key=lambda n: (_weight(loops[n][1]), n))
    place, loop = loops[ordinal]
    accumulators = Proof(tree, place, loop).accumulators()
    check_streams(tree, place, loop, arguments or {})
    return Loop(ordinal, accumulators)


def _loops(statements: list[cst.CSTNode]) -> Iterator[tuple[int, cst.CSTNode]]:
    """In the order in which the runner counts them too."""
    for place, statement in enumerate(statements):
        if isinstance(statement, cst.For):
            yield place, statement
        elif isinstance(
            statement, (cst.Assign, cst.AnnAssign, cst.AugAssign, cst.Return, cst.Expr)
        ):
            yield from ((place, found) for found in _outermost(statement))


def _outermost(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    if isinstance(node, _COMPREHENSIONS):
        yield node
    elif not isinstance(node, cst.Lambda):
        for child in node.children:
            yield from _outermost(child)


def _weight(loop: cst.CSTNode) -> tuple[int, int]:
    head = head_of(loop)
    is_cheap = m.Attribute(attr=m.Name("append")) | m.Name(
        m.MatchIfTrue(vars(builtins).__contains__)
    )

    def count(pattern: m.BaseMatcherNode) -> int:
        return len(m.findall(loop, pattern)) - len(m.findall(head, pattern))

    return count(m.Call(func=~is_cheap) | m.While()), count(m.Call() | m.For())
