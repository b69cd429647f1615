"""Notices random generators that a share of a loop draws from without seeding them first."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.revive import code_objects
from bundle_runner.wrappers.loop_rewriting import Body, is_random_generator

Stream = tuple[str, str]  # A generator's name, and a digest of the state that a share found it in.

_DEPTH, _BREADTH, _OBJECTS = 6, 1000, 50_000  # So that looking through large data stays quick.
_GLOBAL = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


def run_watched(
    body: Body, part: list[Any], items: Iterable[Any] = ()
) -> tuple[list[Any], frozenset[Stream]]:
    """The additions of a part of the items, and the streams that it drew from."""
    found = dict(_generators(body, list(items)))
    starts = {name: _state(generator) for name, generator in found.items()}
    additions: list[Any] = []
    drawn: set[Stream] = set()
    with _noting_seeds(found.values()) as was_seeded:
        # The first is looked at alone, lest a later iteration's seed hide its draws.
        for some in (part[:1], part[1:]):
            additions += [addition for item in some for addition in body(item)]
            drawn.update(
                (name, starts[name])
                for name, generator in found.items()
                if not was_seeded(generator) and _state(generator) != starts[name]
            )
    return additions, frozenset(drawn)


def check_apart(earlier: set[Stream], drawn: frozenset[Stream]) -> None:
    """Adds a share's streams to those of the earlier shares, unless one is there already."""
    if repeated := earlier & drawn:
        raise BundleError(
            f"{min(repeated)[0]} gave the same random numbers to several shares of the loop",
            "seed inside the loop, from the loop variable: rng = np.random.default_rng(i)",
        )
    earlier |= drawn


def _state(generator: Any) -> str:
    state: object
    if isinstance(generator, random.Random):
        state = generator.getstate()
    elif hasattr(generator, "bit_generator"):
        bits = generator.bit_generator
        state = bits.state, getattr(getattr(bits, "_seed_seq", None), "n_children_spawned", 0)
    elif hasattr(generator, "manual_seed"):
        state = generator.get_state().tolist()
    else:
        state = generator.get_state(legacy=False)
    return hashlib.sha256(pickle.dumps(state)).hexdigest()


@contextmanager
def _noting_seeds(generators: Iterable[Any]) -> Iterator[Any]:
    """States cannot tell: a loop that seeds with 0 again ends where one that only draws does."""
    seeded: set[int] = set()
    marked: dict[int, Any] = {}
    first_seeds = {id(g): g.initial_seed() for g in generators if hasattr(g, "initial_seed")}

    def set_gauss(generator: Any, value: Any) -> None:
        vars(generator)["gauss_next"] = value
        if sys._getframe(1).f_code.co_name in ("seed", "setstate"):
            seeded.add(id(generator))

    def was_seeded(generator: Any) -> bool:
        key = id(generator)
        is_unmarked = key in marked and getattr(marked[key], "_seed_seq", None) is None
        is_changed = key in first_seeds and generator.initial_seed() != first_seeds[key]
        return key in seeded or is_unmarked or is_changed

    for generator in generators:
        # Seeding a RandomState drops the seed sequence that this gives it.
        bits: Any = getattr(generator, "_bit_generator", None)
        if hasattr(generator, "seed") and type(bits).__name__ == "MT19937":
            marked[id(generator)], state = bits, bits.state
            bits.__init__(0)
            bits.state = state
    with ExitStack() as undo:
        # Unlike a wrapper of `random.seed`, this also sees `from random import seed`.
        random.Random.gauss_next = property(lambda g: vars(g).get("gauss_next"), set_gauss)  # type: ignore[attr-defined]
        undo.callback(delattr, random.Random, "gauss_next")
        torch: Any = sys.modules.get("torch")
        if original := getattr(torch, "manual_seed", None):

            @functools.wraps(original)
            def manual_seed(seed: int) -> Any:
                seeded.add(id(torch.default_generator))
                return original(seed)

            torch.manual_seed = manual_seed
            undo.callback(setattr, torch, "manual_seed", original)
        yield was_seeded


def _generators(body: Body, items: list[Any]) -> Iterator[tuple[str, Any]]:
    """Nearest first, each under the name by which the loop gets to it."""
    seen: dict[int, Any] = {}
    for module, attribute in _GLOBAL:
        if is_random_generator(own := getattr(sys.modules.get(module), attribute, None)):
            seen[id(own)] = own
            yield f"the global generator of {module.removesuffix('.mtrand')}", own
    queue: deque[tuple[str, Any, int]] = deque([("", body, 0), ("items", items, 1)])
    while queue:
        name, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_random_generator(value):
            yield f"`{name}`", value
        elif depth < _DEPTH and len(seen) + len(queue) < _OBJECTS:
            with suppress(Exception):  # An object that resists being looked at is not an error.
                for inner, part in itertools.islice(_parts(name, value), _BREADTH):
                    if type(part) not in (int, float, str, bytes):
                        queue.append((inner, part, depth + 1))


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _named_by(value, f"{value.__name__}: " if name else "")
    elif kind in (types.MethodType, types.BuiltinMethodType, functools.partial):
        for field in ("__self__", "__func__", "func", "args", "keywords"):
            yield name, getattr(value, field, None)
    elif issubclass(kind, dict):
        for index, (key, part) in enumerate(dict.items(value)):
            yield f"{name}[{key if type(key) in (str, int) else index!r}]", part
    elif issubclass(kind, (list, tuple)):
        yield from ((f"{name}[{index}]", part) for index, part in enumerate(value))
    elif not issubclass(kind, (type, types.ModuleType)):
        fields = object.__getattribute__(value, "__dict__")
        yield from ((f"{name}.{field}", part) for field, part in fields.items())


def _named_by(function: types.FunctionType, prefix: str) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    names = sorted({name for each in (code, *code_objects(code)) for name in each.co_names})
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # It is not set yet.
            found[name] = cell.cell_contents
    for name, value in found.items():
        yield prefix + name, value
        if inspect.ismodule(value):
            yield from ((f"{name}.{n}", vars(value)[n]) for n in names if n in vars(value))
    yield f"{prefix}defaults", (function.__defaults__, function.__kwdefaults__)
