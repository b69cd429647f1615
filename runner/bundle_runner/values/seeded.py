"""Tells which of the global random generators have been seeded, from their states."""

from __future__ import annotations

import functools
import itertools
import linecache
import sys
import traceback
from collections.abc import Container
from typing import Any

from bundle_runner import revive
from bundle_runner.lazy import regex
from bundle_runner.values.names import users_modules
from bundle_runner.wrappers.random_generators import global_generators

_SEEDS = regex(r"seed\w*\(|setstate\(")


def seeded_generators(known: Container[str] = ()) -> dict[str, Any]:
    """By module. Those of the `known` modules are seeded, and need no look."""
    return {
        module: each
        for module, each in global_generators().items()
        # TensorFlow has a generator only once it is seeded.
        if module in known or module == "tensorflow" or _is_seeded(each)
    }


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
    # In a job, the script's module has no file, and only its running functions name one.
    frames = (frame for frame, _ in traceback.walk_stack(None))
    files += {f.f_code.co_filename for f in frames if f.f_globals.get("__name__") in revive.SCRIPTS}
    return any(_SEEDS.search("".join(linecache.getlines(name))) for name in (*files, *cells))
