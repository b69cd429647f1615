"""Measures what lies in a host's folder. The agent is sent this text, so it keeps to Python 3.6."""

import glob
import os
import stat
from contextlib import suppress
from typing import Any, Dict, Iterator, Tuple


def measure(folder: str, payload: bytes, patterns: Dict[str, bool]) -> Dict[str, Any]:
    """The bytes on disk and the last change of each match. Linked files count once in the total.

    A pattern that maps to False counts only the files that no earlier match has.
    """
    counted: Dict[Tuple[int, int], int] = {}
    found = {}
    for pattern, counts_shared in patterns.items():
        for path in sorted(glob.glob(os.path.join(glob.escape(folder), pattern))):
            statuses = list(_statuses(path))
            sizes = {(each.st_dev, each.st_ino): each.st_blocks * 512 for each in statuses}
            size = sum(size for key, size in sizes.items() if counts_shared or key not in counted)
            changed = max((each.st_mtime for each in statuses), default=0)
            found[os.path.relpath(path, folder)] = [size, changed]
            counted.update(sizes)
    return {"found": found, "total": sum(counted.values())}


def _statuses(top: str) -> Iterator[os.stat_result]:
    pending = [top]
    while pending:
        path = pending.pop()
        with suppress(OSError):  # A job or a clean-up may just have removed it.
            status = os.lstat(path)
            yield status
            if stat.S_ISDIR(status.st_mode):
                pending += (os.path.join(path, name) for name in os.listdir(path))
