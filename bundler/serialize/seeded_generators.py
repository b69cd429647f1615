"""Shares the global random generators that this process has seeded with its jobs.

One that nobody has seeded stays here, so that the same script still builds the same bytes.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from bundle_runner.values.process_state import seed
from bundle_runner.values.seeded import seeded_generators
from bundle_runner.wrappers.random_generators import get_state, global_generators, set_state

_LOCK = threading.Lock()  # Two threads must not send the same numbers.


class SentGenerators(NamedTuple):
    """The generators' states as a job was given them, and as this process was left with them."""

    sent: dict[str, bytes]
    left: dict[str, bytes]

    def resume_from(self, final: Mapping[str, bytes | None]) -> None:
        """Goes on from where the job has stopped, unless something here has drawn meanwhile."""
        with _LOCK:
            for module, generator in global_generators().items():
                if module in final and get_state(generator) == self.left.get(module):
                    set_state(generator, final[module] or self.sent[module])


def current_states() -> dict[str, bytes]:
    return {module: get_state(generator) for module, generator in seeded_generators().items()}


def send_states() -> SentGenerators:
    """For one call. This process moves to another stream, so the next call gets other numbers."""
    with _LOCK:
        seeded = seeded_generators()
        sent = {module: get_state(generator) for module, generator in seeded.items()}
        for generator in seeded.values():
            seed(generator, _draw_seed(generator))
        left = {module: get_state(generator) for module, generator in seeded.items()}
        return SentGenerators(sent, left)


def draw_seeds() -> dict[str, int]:
    """For one of many calls. A seed is far smaller than a state."""
    return {module: _draw_seed(generator) for module, generator in seeded_generators().items()}


def _draw_seed(generator: Any) -> int:
    if hasattr(generator, "manual_seed"):  # torch uses only 32 bits of a seed.
        return int(sys.modules["torch"].randint(2**32, (), generator=generator, device="cpu"))
    if hasattr(generator, "getstate"):
        return int(generator.getrandbits(64))
    return int.from_bytes(generator.bytes(8), "big")
