"""Keeps apart the calls that one job makes in turn, so that each behaves as it would alone.

Calls share a working folder and a process until one changes the folder or a global. The folder then
stays that call's, and the next call gets a new one, in a new process, since modules remember paths.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from bundle_runner.formats.journal import Journal
from bundle_runner.run import Run
from bundle_runner.supervision.node import say
from bundle_runner.values.process_state import changed_settings
from bundle_runner.wrappers.shared_state import Snapshot


class OwnFolders:
    """Picks each call's working folder. It must be made before any of the user's code runs."""

    def __init__(self, run: Run, journal: Journal) -> None:
        self._number, self._work = run.work_number, str(run.work)
        self._earlier = {call: number for number, call in journal.owners.items()}
        self._unused = max([run.work_number, *journal.owners]) + 1
        self._modules = [source.module for source in run.manifest.sources if source.module]
        self._is_first_call = True
        self._function: object = None
        self._globals: Snapshot | None = None
        self._variables, self._settings = _variables(), changed_settings()
        # What a call inherits is passed on from its own folder.
        inherits = any(each.gives_files for each in run.spec.after)
        self._is_new = run.work_number not in journal.owners
        self._at_start = set(_listing(self._work)) if self._is_new and not inherits else None

    def watch(self, function: Any) -> None:
        """To be called when the function is loaded, just before each call."""
        self._variables, self._settings = _variables(), changed_settings()
        if function is not self._function:
            self._function = function
            if self._globals:
                self._globals.close()
            inner = [getattr(function, "__wrapped__", None)]
            self._globals = Snapshot(function, inner, self._modules, is_exact=True)

    def folder_for(self, call: int) -> int:
        """A call that is made again goes on with what it has written."""
        is_first, self._is_first_call = self._is_first_call, False
        if call in self._earlier:
            return self._earlier[call]
        is_unchanged = self._is_new and (is_first or self._can_go_on())
        return self._number if is_unchanged else self._unused

    def _can_go_on(self) -> bool:
        """Undoes what the last call did to variables and caches. No other change can be undone."""
        # Importing a library often sets a variable, which is not worth a new process.
        if (variables := _variables()) != self._variables:
            for name in variables.keys() - self._variables.keys():
                del os.environb[name]
            os.environb.update(self._variables)
        if self._globals:
            self._globals.clear_new_caches()
        changed = self._globals and self._globals.first_change()
        if changed := changed or ("a setting" if changed_settings() != self._settings else None):
            say(f"note: a call has changed {changed}, so the next one gets a new process")
            return False
        try:
            return self._at_start is not None and self._at_start == set(_listing(self._work))
        except OSError:
            return False


def _variables() -> dict[bytes, bytes]:
    """Copying `os.environ` itself decodes every entry, which takes longer than a short call."""
    return dict(vars(os.environ)["_data"])


def _listing(folder: str) -> Iterator[tuple[object, ...]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                yield entry.path, status.st_size, status.st_mtime_ns, status.st_mode
            elif entry.name != "__pycache__":
                yield (entry.path,)
                yield from _listing(entry.path)
