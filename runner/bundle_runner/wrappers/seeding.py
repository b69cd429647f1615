"""Notices which random generators are seeded before anything draws from them.

States alone cannot show that, and the other ways cost more: tracing slows every call, and running
an iteration twice repeats its side effects. So each generator object reports its own seeding, and
draws as it always does.
"""

from __future__ import annotations

import _random
import functools
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from bundle_runner.wrappers.random_generators import get_state, global_generator

BeforeSeeding = Callable[[], None]


@contextmanager
def watch_seeding(generators: dict[str, Any], start: dict[str, bytes]) -> Iterator[dict[str, bool]]:
    """For each that is seeded inside the block, whether it was still in its `start` state."""
    seeded: dict[str, bool] = {}

    def before_seeding(name: str) -> None:
        if name not in seeded:
            seeded[name] = get_state(generators[name]) == start[name]

    with ExitStack() as watching:
        for name, generator in generators.items():
            report = functools.partial(before_seeding, name)
            if isinstance(generator, random.Random):
                watching.enter_context(_watch_python(generator, report))
            elif generator is global_generator("torch"):
                watching.enter_context(_watch_torch(sys.modules["torch"], report))
            elif hasattr(generator, "seed") and type(_bits(generator)).__name__ == "MT19937":
                watching.enter_context(_watch_numpy(generator, report))
        yield seeded


@contextmanager
def _watch_python(generator: random.Random, report: BeforeSeeding) -> Iterator[None]:
    """`Random` hands both methods on to its base class, even after `from random import seed`."""

    class Reporting(_random.Random):
        def seed(self, value: object = None, /) -> None:
            if id(self) == id(generator):
                report()
            super().seed(value)

        def setstate(self, state: Any, /) -> None:
            if id(self) == id(generator):
                report()
            super().setstate(state)

    kind = type(generator)

    def as_its_own_class(self: random.Random) -> Any:
        return kind, *kind.__reduce__(self)[1:]

    generator.__class__ = type(kind.__name__, (kind, Reporting), {"__reduce__": as_its_own_class})
    try:
        yield
    finally:
        generator.__class__ = kind


def _bits(generator: Any) -> Any:
    return getattr(generator, "_bit_generator", None)


@contextmanager
def _watch_numpy(generator: Any, report: BeforeSeeding) -> Iterator[None]:
    """A `RandomState` hands a seed on to its bit generator."""
    bits = _bits(generator)

    class MT19937(type(bits)):  # type: ignore[misc]  # A state holds the name of its class.
        def _legacy_seeding(self, seed: object) -> None:
            report()
            super()._legacy_seeding(seed)

        def __reduce__(self) -> Any:
            bits.state = self.state
            return bits.__reduce__()

    def draw_from(source: object) -> None:
        state = generator.get_state(legacy=False)
        generator.__init__(source)
        generator.set_state(state)

    draw_from(MT19937(0))
    try:
        yield
    finally:
        draw_from(bits)


@contextmanager
def _watch_torch(torch: Any, report: BeforeSeeding) -> Iterator[None]:
    """torch's generator cannot be subclassed, so this wraps the first call in `manual_seed`."""
    original = torch.cuda.manual_seed_all

    @functools.wraps(original)
    def manual_seed_all(seed: int) -> Any:
        if sys._getframe(1).f_globals is vars(torch.random):  # noqa: SLF001
            report()
        return original(seed)

    torch.cuda.manual_seed_all = manual_seed_all
    try:
        yield
    finally:
        torch.cuda.manual_seed_all = original
