"""Notices that a bundle's data files are no longer as they were when it was built."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from bundler.contents.data_sets import Mappings
from bundler.contents.listing import Payload
from bundler.project.inventory import CLOCK_TICK, TOOLS_OWN, is_settled, stamp_of


class WatchedFiles:
    """A file is read again only if its `stat` has changed, or cannot be trusted."""

    def __init__(self, hashes: Mapping[Path, str], folders: set[Path], built_at: int) -> None:
        """`built_at` is when the build began, by `time.time_ns`."""
        self._hashes = hashes
        self._stamps: dict[Path, object] = {}
        # A folder that has changed during the build may hold a file that the scan did not see.
        ages = {f: built_at - f.stat().st_ctime_ns for f in filter(os.path.isdir, folders)}
        self._listings = {f: _names_in(f) if age > CLOCK_TICK else None for f, age in ages.items()}

    def have_changed(self) -> bool:
        try:
            unsure = [
                (path, status)
                for path in (*self._hashes, *self._listings)
                if stamp_of(status := os.stat(path)) != self._stamps.get(path)
            ]
            mappings = Mappings() if any(is_settled(status) for _, status in unsure) else None
            for path, status in unsure:
                is_trusted = mappings and not mappings.may_hide_writes(str(path), status)
                if self._differs(path):
                    return True
                if is_trusted and is_settled(status):
                    self._stamps[path] = stamp_of(status)
        except OSError:  # It has been removed.
            return True
        return False

    def _differs(self, path: Path) -> bool:
        if path in self._listings:
            return _names_in(path) != self._listings[path]
        return Payload.of("", path).member.sha256 != self._hashes[path]


def _names_in(folder: Path) -> set[str]:
    return set(os.listdir(folder)) - TOOLS_OWN
