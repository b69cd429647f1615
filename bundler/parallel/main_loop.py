"""Chooses the loop to split, and describes it for the job."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import libcst as cst
import libcst.matchers as m

from bundle_runner.decorated import Decorated
from bundle_runner.errors import warn
from bundle_runner.wrappers.loop_rewriting import Loop
from bundler.config.project import Project
from bundler.parallel.independence import IndependenceCheck
from bundler.parallel.randomness import refuse_shared_generators
from bundler.parallel.tree import FunctionTree, NotSplittable, iterable_of

_COMPREHENSIONS = (cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)


def loop_to_split(
    function: Any, args: Sequence[object], kwargs: Mapping[str, object], project: Project
) -> Loop | None:
    """None, after a warning that gives the reason, if the call must run serially."""
    raw: Any = function.__wrapped__ if isinstance(function, Decorated) else function
    owner = [raw.__self__] if inspect.ismethod(raw) else []
    raw = getattr(raw, "__func__", raw)
    try:
        if not inspect.isfunction(raw):
            raise NotSplittable(0, "it is not a plain function")
        bound = inspect.signature(raw, follow_wrapped=False).bind(*owner, *args, **kwargs)
        bound.apply_defaults()
        return find_main_loop(raw, bound.arguments)
    except NotSplittable as refusal:
        file = getattr(getattr(inspect.unwrap(raw), "__code__", None), "co_filename", "?")
        where = f"{project.show(file)}:{refusal.line}"  # type: ignore[arg-type]
        warn(f"{where}: {function.__qualname__} runs serially, as {refusal.reason}")
        return None


def find_main_loop(function: FunctionType, arguments: Mapping[str, object] | None = None) -> Loop:
    """Raises `NotSplittable`, with the line and the reason, where it cannot be split."""
    first = function.__code__.co_firstlineno
    if hasattr(function, "__wrapped__"):
        raise NotSplittable(
            inspect.unwrap(function).__code__.co_firstlineno, "another decorator wraps it"
        )
    try:
        tree = FunctionTree(function)
    except (OSError, cst.ParserSyntaxError, StopIteration):
        raise NotSplittable(first, "it has no `def` to be read") from None
    loops = list(_loops(tree.statements))
    if not loops:
        raise NotSplittable(first, "it has no `for` loop or comprehension at its top level")
    # The main one has the most calls beyond the built-in ones. In a tie, it is the last.
    place, loop = max(reversed(loops), key=lambda found: _weight(found[1]))
    accumulators = IndependenceCheck(tree, place, loop).accumulators()
    refuse_shared_generators(tree, place, loop, arguments or {})
    if isinstance(loop, cst.For):
        return Loop(place, None, accumulators)
    is_comprehension: m.MatchIfTrue[cst.CSTNode] = m.MatchIfTrue(
        lambda node: isinstance(node, _COMPREHENSIONS)
    )
    comprehensions = m.findall(tree.statements[place], is_comprehension)
    return Loop(place, comprehensions.index(loop), accumulators)


def _loops(statements: list[cst.CSTNode]) -> Iterator[tuple[int, cst.CSTNode]]:
    """The top-level loops and comprehensions, each with the place of its statement."""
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
    iterable = iterable_of(loop)
    is_cheap = m.Attribute(attr=m.Name("append")) | m.Name(
        m.MatchIfTrue(vars(builtins).__contains__)
    )

    def count(pattern: m.BaseMatcherNode) -> int:
        return len(m.findall(loop, pattern)) - len(m.findall(iterable, pattern))

    return count(m.Call(func=~is_cheap) | m.While()), count(m.Call() | m.For())
