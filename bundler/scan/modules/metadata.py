"""`importlib.metadata`, which takes 30 ms to import and so is imported only when a build asks."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.metadata import PathDistribution
from pathlib import Path


class LenientDistribution(PathDistribution):
    """Old packages' metadata may not be UTF-8, which the standard class refuses."""

    def __init__(self, info: Path) -> None:
        super().__init__(info)
        self._info = info

    def read_text(self, filename: str | os.PathLike[str]) -> str | None:
        with suppress(OSError):
            return (self._info / filename).read_text("utf-8", "replace")
        return None
