"""Lets one process at a time do a piece of work, on a file system with no trustworthy locks.

A lease only saves double work: two holders at once must be harmless.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_runner.processes import is_alive

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 15.0


@contextmanager
def lease(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    _acquire(path, on_wait)
    with held(path, HEARTBEAT_SECONDS):
        yield


@contextmanager
def held(path: Path, seconds: float) -> Iterator[None]:
    """Touches a file that often, and removes it at the end."""
    released = threading.Event()

    def beat() -> None:
        while not released.wait(seconds):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        path.unlink(missing_ok=True)


def _acquire(path: Path, on_wait: Callable[[], None]) -> None:
    # Hosts' clocks differ, so silence is timed by ours alone.
    last_beat, heard_at = None, time.monotonic()
    while True:
        with suppress(FileExistsError), open(path, "x") as file:
            file.write(f"{os.uname().nodename} {os.getpid()}")
            return
        with suppress(FileNotFoundError):
            holder, beat = path.read_text(), path.stat().st_mtime_ns
            if last_beat is None:
                on_wait()
            if beat != last_beat:
                last_beat, heard_at = beat, time.monotonic()
            if _is_dead(holder) or time.monotonic() - heard_at > SILENCE_SECONDS:
                path.unlink()
        time.sleep(0.1)


def _is_dead(holder: str) -> bool:
    host, _, pid = holder.partition(" ")
    return host == os.uname().nodename and pid.isdigit() and not is_alive(int(pid))
