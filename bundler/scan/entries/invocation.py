"""One start of a program, as far as the source shows it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from bundler.scan.graph import UseSite
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import GAP

# Stands before an absolute path that the job works out for itself, as from `$PWD` or `__file__`.
# Any other absolute path names a place on the host.
ANCHOR = "\3"
# Keys for the files that a shell itself writes, reads and runs, as after `>`, `<` and `source`.
WRITTEN, READ, SOURCED = ">", "<", "source"


@dataclass(frozen=True)
class Invocation:
    words: tuple[str, ...]  # With a GAP wherever a part is computed.
    site: UseSite
    cwd: Path
    need: Necessity = Necessity.CERTAIN
    python_path: str = ""
    stdin: str | None = None
    # Keys and values that it is given apart from its words: variables, and redirected files.
    settings: tuple[tuple[str, str], ...] = ()
    is_fatal: bool = True  # If it fails, so does the job.
    is_checked: bool = True  # False where Python code starts it and ignores how it ends.
    is_first: bool = True  # No program has run before it, which might have made its files.
    depth: int = 0  # How many shell scripts it lies within.

    @property
    def need_to_succeed(self) -> Necessity:
        return self.need if self.is_checked else min(self.need, Necessity.MAYBE)

    def place_of(self, text: str) -> Path | None:
        return place_of(text, self.cwd)


def place_of(text: str, cwd: Path) -> Path | None:
    """None for a path that is computed, or is the host's."""
    if not text or GAP in text or "\0" in text or text.startswith(("/", "~")):
        return None
    return Path(os.path.normpath(cwd / text.removeprefix(ANCHOR)))
