"""Keeps apart the calls that one job makes in turn, so that each behaves as it would alone.

Calls share a working folder until one changes it. The folder then stays that call's, and the next
call gets a new one, in a new process, since modules remember paths.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from bundle_runner.formats.journal import Journal
from bundle_runner.run import Run


class OwnFolders:
    """Picks each call's working folder. It must be made before any of the user's code runs."""

    def __init__(self, run: Run, journal: Journal) -> None:
        self._number, self._work = run.work_number, str(run.work)
        self._earlier = {call: number for number, call in journal.owners.items()}
        self._unused = max([run.work_number, *journal.owners]) + 1
        self._is_first_call = True
        # What a call inherits is passed on from its own folder.
        inherits = run.has_earlier_files
        self._is_new = run.work_number not in journal.owners
        self._at_start = set(_listing(self._work)) if self._is_new and not inherits else None

    def folder_for(self, call: int, needs_new_process: bool) -> int:
        """A call that is made again goes on with what it has written."""
        is_first, self._is_first_call = self._is_first_call, False
        if call in self._earlier:
            return self._earlier[call]
        can_go_on = is_first or (not needs_new_process and self._is_unchanged())
        return self._number if self._is_new and can_go_on else self._unused

    def _is_unchanged(self) -> bool:
        try:
            return self._at_start is not None and self._at_start == set(_listing(self._work))
        except OSError:
            return False


def _listing(folder: str) -> Iterator[tuple[object, ...]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                yield entry.path, status.st_size, status.st_mtime_ns, status.st_mode
            elif entry.name != "__pycache__":
                yield (entry.path,)
                yield from _listing(entry.path)
