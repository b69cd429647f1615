"""Folders on a node's own disk, for sockets, whose paths may have only 103 bytes."""

from __future__ import annotations

import fcntl
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_runner.errors import HostError

_PARENT = Path("/tmp")
_PREFIX = "bundle-job-"
_LOCK = "in-use"


def new_scratch() -> Path:
    return _PARENT / f"{_PREFIX}{os.urandom(4).hex()}"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes the folder, and removes it at the end unless another runner is still in it."""
    # Clean up after earlier jobs that were killed before they could do so.
    for other in _PARENT.glob(f"{_PREFIX}*"):
        _remove_if_unused(other)
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise HostError(f"{folder} on {socket.gethostname()} is another user's", "ship it again")
    fresh = folder / f"{_LOCK}-{os.getpid()}"
    with open(fresh, "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fresh.rename(fresh.with_suffix(".lock"))  # Others see it only once it is locked.
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)
            _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if folder.is_symlink() or folder.stat().st_uid != os.getuid():
            return
        locks = list(folder.glob(f"{_LOCK}-*.lock"))
        for name in locks:
            with open(name, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if locks:
            shutil.rmtree(folder, ignore_errors=True)
