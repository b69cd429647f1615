"""What the source shows of a loop's random numbers. The job checks the other cases."""

from __future__ import annotations

import re
from collections.abc import Mapping

import libcst as cst
import libcst.matchers as m
from libcst.helpers import get_full_name_for_node

from bundle_runner.wrappers.random_generators import is_random_generator
from bundler.parallel.tree import FunctionTree, iterable_of

_MAKER = re.compile(r"(.*\.)?(default_rng|Random|RandomState)")
_SEEDER = re.compile(r"(random|np\.random|numpy\.random|torch)\.(manual_)?seed")
_DRAW = re.compile(
    r"random|rand[n]?|rand(int|range|perm)|integers|choices?|sample|shuffle|permutation|uniform"
    r"|gauss|\w*normal|\w+variate|standard_\w+|beta|gamma|binomial|poisson|exponential"
)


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
