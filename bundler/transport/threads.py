"""Threads that copy data between connections, and must not keep the process alive."""

from __future__ import annotations

import threading
from collections.abc import Callable


def in_background(action: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    return thread
