"""What threads need: a caller's deadline, a lock that keeps to it, and work in the background."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# With less, a loop over short timeouts would never get an answer from the scheduler.
_LEAST_SECONDS = 1.0
_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextmanager
def until(deadline: float | None) -> Iterator[None]:
    """`deadline` is a time of `time.monotonic`."""
    token = _DEADLINE.set(min(_DEADLINE.get(), math.inf if deadline is None else deadline))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def seconds_left() -> float:
    return max(_DEADLINE.get() - time.monotonic(), _LEAST_SECONDS)


class DeadlineLock:
    """A reentrant lock that raises `TimeoutError` rather than wait past the deadline."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(timeout=min(seconds_left(), threading.TIMEOUT_MAX)):
            raise TimeoutError("another thread is still waiting for the cluster")

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def in_background(action: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    return thread
