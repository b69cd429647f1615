"""Runs one share of a loop, and joins the shares so that random numbers are the serial run's.

Every share starts with the random generators as they were before the loop, whereas a serial run
would find them as the earlier shares left them. That is harmless only if the share seeds them
before it draws. States alone do not show that, so its first iterations are run again from the
serial state. If they end in the same state as they did in the share, the rest of the share stands.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Optional

from bundle_runner.errors import BundleError
from bundle_runner.wrappers.loop_rewriting import Body, Loop
from bundle_runner.wrappers.random_generators import find_generators, get_state, set_state


class GeneratorUse(NamedTuple):
    """The states of a random generator that a share changed."""

    name: str
    at_start: bytes
    after_first_items: bytes
    at_end: bytes


class Share(NamedTuple):
    """The result of one part of the loop. Stored results hold its fields in this order."""

    digest: Optional[str]  # Of what a job's iterations started from. None if it ran no loop.
    additions: list[Any]
    generators: tuple[GeneratorUse, ...] = ()
    error: Optional[BaseException] = None
    traceback: str = ""
    first_items: int = 0  # By the end of this many, each of `generators` had changed.
    first_additions: int = 0  # How many of `additions` those items made.


def part_of(items: list[Any], number: int, count: int) -> list[Any]:
    return items[len(items) * number // count : len(items) * (number + 1) // count]


def run_share(body: Body, part: list[Any], generators: dict[str, Any]) -> Share:
    start = first = end = _states(generators)
    additions: list[Any] = []
    changed: set[str] = set()
    done = first_items = first_additions = 0
    while done < len(part):
        # The batches double, because reading the states can cost more than an iteration.
        batch = part[done : 2 * done or 1]
        additions += _run(body, batch)
        done += len(batch)
        end = _states(generators)
        if newly_changed := {name for name in start if end[name] != start[name]} - changed:
            changed |= newly_changed
            first, first_items, first_additions = end, done, len(additions)
    uses = tuple(GeneratorUse(n, start[n], first[n], end[n]) for n in sorted(changed))
    return Share(None, additions, uses, first_items=first_items, first_additions=first_additions)


def join_shares(
    shares: Iterable[Share], count: int, loop: Loop, body: Body, items: list[Any]
) -> Iterator[Any]:
    """Yields their additions in order, and leaves the generators as a serial run would."""
    generators = find_generators(body, items)
    start = _states(generators)
    # By name and starting state: generators that start in different states repeat nothing.
    serial: dict[tuple[str, bytes], bytes] = {}
    for number, share in enumerate(shares):
        uses = {(use.name, use.at_start): use for use in share.generators}
        stale = [use for key, use in uses.items() if key in serial and use.name not in loop.seeded]
        additions = share.additions
        if stale:
            for key, use in uses.items():
                if use.name in generators:
                    set_state(generators[use.name], serial.get(key, use.at_start))
            first_items = part_of(items, number, count)[: share.first_items]
            repeated = _run_again(body, first_items, stale, generators)
            additions = repeated + additions[share.first_additions :]
        serial.update((key, use.at_end) for key, use in uses.items())
        yield from additions
    for name, state in start.items():
        if (name, state) in serial:
            set_state(generators[name], serial[name, state])


def _run_again(
    body: Body, items: list[Any], stale: list[GeneratorUse], generators: dict[str, Any]
) -> list[Any]:
    print(
        f"note: several shares of the loop used {stale[0].name} from the same state, "
        f"so {len(items)} of the iterations run again to check that they seed it",
        file=sys.stderr,
    )
    additions = _run(body, items)
    for use in stale:
        if use.name not in generators or get_state(generators[use.name]) != use.after_first_items:
            raise BundleError(
                f"{use.name} gave the same random numbers to several shares of the loop, "
                "or other numbers than a serial run would get",
                "seed inside the loop, from the loop variable: rng = np.random.default_rng(i)",
            )
    return additions


def _run(body: Body, items: list[Any]) -> list[Any]:
    return [addition for item in items for addition in body(item)]


def _states(generators: dict[str, Any]) -> dict[str, bytes]:
    return {name: get_state(generator) for name, generator in generators.items()}
