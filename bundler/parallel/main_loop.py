"""Chooses the loop to split, and describes it for the job."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import libcst as cst
import libcst.matchers as m
from libcst.helpers import get_full_name_for_node

from bundle_runner.decorated import Decorated
from bundle_runner.errors import warn
from bundle_runner.lazy import regex
from bundle_runner.values.pickler import CACHED_FUNCTION
from bundle_runner.wrappers.loop_rewriting import Loop
from bundle_runner.wrappers.random_generators import is_random_generator
from bundle_runner.wrappers.shared_state import Reach
from bundler.config.project import Project
from bundler.parallel.independence import IndependenceCheck
from bundler.parallel.tree import FunctionTree, NotSplittable, iterable_of
from bundler.serialize.cached_results import is_result_changed
from bundler.serialize.code import Sources

_COMPREHENSIONS = (cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)
_MAKER = regex(r"(.*\.)?(default_rng|Random|RandomState)")
_SEEDER = regex(r"(random|np\.random|numpy\.random|torch)\.(manual_)?seed")
_DRAW = regex(
    r"random|rand[n]?|rand(int|range|perm)|integers|choices?|sample|shuffle|permutation|uniform"
    r"|gauss|\w*normal|\w+variate|standard_\w+|beta|gamma|binomial|poisson|exponential"
)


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
        loop = find_main_loop(raw, bound.arguments)
        _refuse_changed_caches(raw, list(bound.arguments.values()), project)
        return loop
    except NotSplittable as refusal:
        file = getattr(getattr(inspect.unwrap(raw), "__code__", None), "co_filename", "?")
        where = f"{project.show(file)}:{refusal.line}"  # type: ignore[arg-type]
        warn(f"{where}: {function.__qualname__} runs serially, as {refusal.reason}")
        return None


def _refuse_changed_caches(function: FunctionType, given: list[object], project: Project) -> None:
    """The job cannot see a change to a value that a share has only just cached."""
    sources = Sources(project)
    for each in Reach(function, given).values():
        if type(each) is CACHED_FUNCTION and is_result_changed(each.__name__, sources):
            reason = f"what `{each.__name__}` has cached is changed, and iterations may share it"
            raise NotSplittable(function.__code__.co_firstlineno, reason)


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


def refuse_shared_generators(
    tree: FunctionTree, place: int, loop: cst.CSTNode, given: Mapping[str, object]
) -> None:
    before = tree.statements[:place]
    known = {n: v for n, v in tree.function.__globals__.items() if not tree.is_own(n)} | {**given}
    shared = {name for name, value in known.items() if is_random_generator(value)}
    for statement in before:
        stored = {name.value for name in tree.stores(statement)}
        called = _called(getattr(statement, "value", None))
        shared = shared | stored if _MAKER.fullmatch(called) else shared - stored
        if seeder := _SEEDER.fullmatch(called):
            shared.add(seeder[1])
    shared -= {name.value for name in tree.stores(loop)}
    once = set(m.findall(iterable_of(loop), m.Call()))
    calls = [call for call in m.findall(loop, m.Call()) if call not in once]
    if any("seed" in _called(call) for call in calls):
        return
    for call in calls:
        owner, _, method = _called(call).rpartition(".")
        if owner in shared and _DRAW.fullmatch(method):
            raise tree.refuse(
                call,
                f"`{owner}` would give each share of the loop the same random numbers: "
                "seed inside the loop, from the loop variable",
            )


def _called(node: cst.CSTNode | None) -> str:
    return (get_full_name_for_node(node.func) or "") if isinstance(node, cst.Call) else ""
