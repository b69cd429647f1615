"""Finds the random generators that a loop can reach, and reads and sets their states.

It imports neither NumPy nor torch.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from bundle_runner.revive import code_objects

_DEPTH, _BREADTH, _OBJECTS = 6, 1000, 50_000  # So that looking through large data stays quick.
_GLOBAL = {
    "random": "_inst",
    "numpy.random": "mtrand._rand",
    "torch": "default_generator",
    "tensorflow": "_context._rng",  # Once a seed is set, it seeds each operation.
}
TENSORFLOW_CONTEXT = "tensorflow.python.eager.context"


def is_random_generator(value: object) -> bool:
    """Whether its copies would all draw the same numbers."""
    # For Cython's own types, `__module__` is not a string.
    kinds = {f"{str(k.__module__).partition('.')[0]}.{k.__name__}" for k in type(value).__mro__}
    known = {"random.Random", "numpy.Generator", "numpy.RandomState", "torch.Generator"}
    return bool(kinds & known) and "random.SystemRandom" not in kinds


def global_generator(module: str) -> Any:
    """Returns None unless that library has been imported."""
    found: Any = sys.modules.get(TENSORFLOW_CONTEXT if module == "tensorflow" else module)
    for name in _GLOBAL[module].split("."):
        found = getattr(found, name, None)
    return found if is_random_generator(found) else None


def global_generators() -> dict[str, Any]:
    found = {module: global_generator(module) for module in _GLOBAL if module in sys.modules}
    return {module: generator for module, generator in found.items() if generator is not None}


def get_state(generator: Any) -> bytes:
    state: object
    if isinstance(generator, random.Random):
        state = generator.getstate()
    elif hasattr(generator, "bit_generator"):
        state = generator.bit_generator.state, _children_spawned(generator)
    elif hasattr(generator, "manual_seed"):
        state = generator.get_state().tolist()
    else:
        state = generator.get_state(legacy=False)
    return pickle.dumps(state)


def set_state(generator: Any, pickled: bytes) -> None:
    state = pickle.loads(pickled)
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state, spawned = state
        if spawned > _children_spawned(generator):
            _seed_sequence(generator).spawn(spawned - _children_spawned(generator))
    elif hasattr(generator, "manual_seed"):
        generator.set_state(generator.get_state().new_tensor(state))
    else:
        generator.set_state(state)


def _seed_sequence(generator: Any) -> Any:
    return getattr(generator.bit_generator, "_seed_seq", None)  # Public only since NumPy 1.25.


def _children_spawned(generator: Any) -> int:
    return getattr(_seed_sequence(generator), "n_children_spawned", 0)


def find_generators(body: Callable[..., object], items: list[Any]) -> dict[str, Any]:
    """Each under the shortest name by which the loop reaches it."""
    found = {f"the global generator of {name}": each for name, each in global_generators().items()}
    seen = {id(each): each for each in found.values()}
    queue: deque[tuple[str, Any, int]] = deque([("", body, 0), ("items", items, 1)])
    while queue:
        name, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_random_generator(value):
            found[f"`{name}`"] = value
        elif depth < _DEPTH and len(seen) + len(queue) < _OBJECTS:
            with suppress(Exception):  # Some objects cannot be inspected.
                for inner, part in itertools.islice(parts_of(name, value), _BREADTH):
                    if type(part) not in (int, float, str, bytes):
                        queue.append((inner, part, depth + 1))
    return found


def parts_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What the value holds directly, each under a name that starts with its own."""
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
