"""The indices of an array, as sbatch's `--array` spells them."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from bundle_runner.errors import BundleError

MOST_TASKS = 100_000


class ArrayRange(NamedTuple):
    indices: tuple[int, ...]  # In rising order. A task's call has the number of its place here.
    throttle: int | None

    @property
    def step(self) -> int:
        """Slurm gives 1 for indices that are unevenly spaced."""
        steps = {after - before for before, after in zip(self.indices, self.indices[1:])}
        return steps.pop() if len(steps) == 1 else 1


@functools.cache
def parse_array(text: str, flag: str = "--array") -> ArrayRange:
    error = BundleError(
        f"{flag} {text!r} is not a range of indices",
        "write 1-10, 0,4,8 or 0-20:5, and add %4 to run four at a time",
    )
    listed, has_throttle, throttle = text.partition("%")
    if has_throttle and not re.fullmatch(r"[0-9]{1,9}", throttle):
        raise error
    indices: set[int] = set()
    for part in listed.removeprefix("[").removesuffix("]").rstrip(",").split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", part)
        own = found and range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if not own:
            raise error
        indices.update(own[: MOST_TASKS + 1])
        if len(indices) > MOST_TASKS:
            message = f"{flag} {text} has over {MOST_TASKS:,} tasks, which is the limit"
            raise BundleError(message, "have each task do the work of several")
    return ArrayRange(tuple(sorted(indices)), int(throttle or 0) or None)
