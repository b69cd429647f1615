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

from bundle_runner.system.processes import is_alive

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 15.0


@contextmanager
def lease(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    _acquire(path, on_wait)
    with held(path, HEARTBEAT_SECONDS):
        yield


@contextmanager
def held(path: Path, seconds: float) -> Iterator[None]:
    """Touches a file every `seconds`, and removes it at the end."""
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


class Heartbeat:
    """A file that another host touches. Their clocks differ, so silence is timed by ours alone."""

    def __init__(self, path: Path) -> None:
        self._path, self._heard_at = path, time.monotonic()
        self.last_beat: int | None = None

    def silence(self) -> float:
        # Opening it makes NFS ask for its time afresh.
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            if (beat := os.fstat(file.fileno()).st_mtime_ns) != self.last_beat:
                self.last_beat, self._heard_at = beat, time.monotonic()
        return time.monotonic() - self._heard_at


def _acquire(path: Path, on_wait: Callable[[], None]) -> None:
    heartbeat = Heartbeat(path)
    while True:
        with suppress(FileExistsError), open(path, "x") as file:
            file.write(this_process())
            return
        with suppress(FileNotFoundError):
            holder = path.read_text()
            if heartbeat.last_beat is None:
                on_wait()
            if heartbeat.silence() > SILENCE_SECONDS or is_dead(holder):
                path.unlink()
        time.sleep(0.1)


def this_process() -> str:
    return f"{os.uname().nodename} {os.getpid()}"


def is_dead(holder: str) -> bool:
    host, _, pid = holder.partition(" ")
    return host == os.uname().nodename and pid.isdigit() and not is_alive(int(pid))
