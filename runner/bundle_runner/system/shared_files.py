"""Reads files that another host writes.

NFS remembers a name that was looked up in vain, so a file is looked for in its folder's listing.
"""

from __future__ import annotations

import errno
import os
import time
from pathlib import Path

from bundle_runner.formats.rundir import STALE_SECONDS


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def is_listed(file: Path) -> bool:
    return file.name in names_in(file.parent)


def read_if_listed(file: Path) -> bytes | None:
    """Waits for a file that is listed and cannot be opened yet."""
    deadline = time.monotonic() + STALE_SECONDS
    while is_listed(file):
        try:
            return file.read_bytes()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE) or time.monotonic() > deadline:
                raise
        time.sleep(0.2)
    return None
