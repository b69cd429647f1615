"""Finds the global random generators that this process has seeded, and shares them with jobs.

One that nobody has seeded stays here, so that the same script still builds the same bytes.
"""

from __future__ import annotations

import functools
import itertools
import linecache
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from bundle_runner.lazy import regex
from bundle_runner.values.names import users_modules
from bundle_runner.values.process_state import seed
from bundle_runner.wrappers.random_generators import get_state, global_generators, set_state

_SEEDS = regex(r"seed\w*\(|setstate\(")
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
    return {module: get_state(generator) for module, generator in _seeded().items()}


def send_states() -> SentGenerators:
    """For one call. This process moves to another stream, so the next call gets other numbers."""
    with _LOCK:
        seeded = _seeded()
        sent = {module: get_state(generator) for module, generator in seeded.items()}
        for generator in seeded.values():
            seed(generator, _draw_seed(generator))
        left = {module: get_state(generator) for module, generator in seeded.items()}
        return SentGenerators(sent, left)


def draw_seeds() -> dict[str, int]:
    """For one of many calls. A seed is far smaller than a state."""
    return {module: _draw_seed(generator) for module, generator in _seeded().items()}


def _draw_seed(generator: Any) -> int:
    if hasattr(generator, "manual_seed"):  # torch uses only 32 bits of a seed.
        return int(sys.modules["torch"].randint(2**32, (), generator=generator, device="cpu"))
    if hasattr(generator, "getstate"):
        return int(generator.getrandbits(64))
    return int.from_bytes(generator.bytes(8), "big")


def _seeded() -> dict[str, Any]:
    found = global_generators().items()  # TensorFlow has one only once it is seeded.
    return {module: each for module, each in found if module == "tensorflow" or _is_seeded(each)}


def _is_seeded(generator: Any) -> bool:
    if hasattr(generator, "manual_seed"):  # By itself, torch takes 64 random bits.
        return bool(generator.initial_seed() < 2**32) or _has_seeded_gpus(generator.initial_seed())
    if not hasattr(generator, "getstate"):  # Seeding drops the entropy that NumPy started from.
        return generator._bit_generator._seed_seq is None  # noqa: SLF001 (public only since 1.25)
    *words, position = generator.getstate()[1]
    if words[0] == 2**31 and position == len(words):  # Nothing has been drawn since its seeding.
        return _has_short_seed(tuple(words))
    return _users_code_seeds(len(sys.modules), len(linecache.cache))


def _has_seeded_gpus(number: int) -> bool:
    """`torch.manual_seed` also seeds the GPUs, or queues that until CUDA starts."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized():
        return bool(cuda.initial_seed() == number)
    return any(cuda._lazy_seed_tracker.get_calls())  # noqa: SLF001 (no public way)


@functools.lru_cache(1)
def _has_short_seed(state: tuple[int, ...]) -> bool:
    """Undoes the Mersenne Twister's `init_by_array`, which repeats a seed to fill its 624 words.

    By itself, Python takes 624 random words, of which none repeats.
    """

    def mixed(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor % 2**32

    def next_constant(word: int, index: int) -> int:
        return (mixed(word, 1812433253) + index) % 2**32

    constants = list(itertools.accumulate(range(1, 624), next_constant, initial=19650218))
    before = {i: (state[i] + i) % 2**32 ^ mixed(state[i - 1], 1566083941) for i in range(3, 624)}
    keys = [
        (before[i] - (constants[i] ^ mixed(before[i - 1], 1664525))) % 2**32 for i in range(4, 624)
    ]
    return len(set(keys)) < len(keys) / 2


@functools.lru_cache(1)
def _users_code_seeds(*counts: int) -> bool:
    """Once `random` has drawn, its state no longer shows a seed. `counts` only expire the cache."""
    files = [getattr(sys.modules.get(name), "__file__", None) or "" for name in users_modules()]
    cells = [name for name, entry in list(linecache.cache.items()) if entry[1:2] == (None,)]
    return any(_SEEDS.search("".join(linecache.getlines(name))) for name in (*files, *cells))
