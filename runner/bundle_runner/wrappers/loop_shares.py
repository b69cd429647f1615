"""Runs one share of a loop, and joins the shares so that random numbers are the serial run's.

Every share starts with the random generators as they were before the loop, whereas a serial run
would find them as the earlier shares left them. That is harmless only if the share seeds them
before it draws.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Optional

from bundle_runner.errors import BundleError
from bundle_runner.wrappers.loop_rewriting import Body
from bundle_runner.wrappers.random_generators import find_generators, get_state, set_state
from bundle_runner.wrappers.seeding import watch_seeding


class GeneratorUse(NamedTuple):
    """What a share did with a random generator."""

    name: str
    at_start: bytes
    at_end: bytes
    is_seeded: bool
    is_seeded_first: bool  # Before anything drew from it.


class Share(NamedTuple):
    """The result of one part of the loop. Stored results hold its fields in this order."""

    digest: Optional[str]  # Of what a job's iterations started from. None if it ran no loop.
    additions: list[Any]
    generators: tuple[GeneratorUse, ...] = ()
    error: Optional[BaseException] = None
    traceback: str = ""


def part_of(items: list[Any], number: int, count: int) -> list[Any]:
    return items[len(items) * number // count : len(items) * (number + 1) // count]


def run_share(body: Body, part: list[Any], generators: dict[str, Any]) -> Share:
    start = _states(generators)
    with watch_seeding(generators, start) as seeded:
        additions = [addition for item in part for addition in body(item)]
    uses = tuple(
        GeneratorUse(name, start[name], end, name in seeded, seeded.get(name, False))
        for name, end in _states(generators).items()
        if end != start[name]
    )
    return Share(None, additions, uses)


def join_shares(shares: Iterable[Share], body: Body, items: list[Any]) -> Iterator[Any]:
    """Yields their additions in order, and leaves the generators as a serial run would."""
    generators = find_generators(body, items)
    start = _states(generators)
    earlier: list[GeneratorUse] = []
    for share in shares:
        for use in share.generators:
            _check_independent(use, earlier)
        earlier += share.generators
        yield from share.additions
    for use in earlier:
        if use.name in generators and (use.is_seeded or use.at_start == start[use.name]):
            set_state(generators[use.name], use.at_end)


def _check_independent(use: GeneratorUse, earlier: list[GeneratorUse]) -> None:
    """Generators that nobody seeded start in different states, and so repeat nothing."""
    if not use.is_seeded_first and any(
        other.name == use.name and (other.is_seeded or other.at_start == use.at_start)
        for other in earlier
    ):
        raise BundleError(
            f"{use.name} gave the same random numbers to several shares of the loop, "
            "or other numbers than a serial run would get",
            "seed inside the loop, from the loop variable: rng = np.random.default_rng(i)",
        )


def _states(generators: dict[str, Any]) -> dict[str, bytes]:
    return {name: get_state(generator) for name, generator in generators.items()}
