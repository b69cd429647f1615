"""Finds the files whose checksums a run has saved. To a program, a changed one looks damaged."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from bundle_runner.supervision.saved_paths.rewriting import text_of
from bundle_runner.supervision.saved_paths.search import chunks_of

_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # By their number of digits.
_DIGEST = re.compile(r"[0-9a-fA-F]{32,}")


class Checksums:
    """Those in some files' names and texts, which are read when one is first asked for."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = files

    def cover(self, file: Path) -> bool:
        if file.is_symlink() or not self._saved:
            return False
        hashes = {n: hashlib.new(_ALGORITHMS[n], usedforsecurity=False) for n in self._saved}
        with open(file, "rb") as stream:
            for chunk in chunks_of(stream):
                for each in hashes.values():
                    each.update(chunk)
        return any(each.hexdigest() in self._saved[digits] for digits, each in hashes.items())

    @functools.cached_property
    def _saved(self) -> dict[int, set[str]]:
        found: dict[int, set[str]] = {}
        for file in self._files:
            text = f"{file.name} {'' if file.is_symlink() else text_of(file)}"
            for digest in (each for each in _DIGEST.findall(text) if len(each) in _ALGORITHMS):
                found.setdefault(len(digest), set()).add(digest.lower())
        return found
