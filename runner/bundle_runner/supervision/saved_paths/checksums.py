"""Finds the files whose checksums a run has saved. To a program, a changed one looks damaged."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from bundle_runner.supervision.reused_files import is_small
from bundle_runner.supervision.saved_paths.search import chunks_of

_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # By their number of digits.
_HEX_AS_ZEROS = bytes.maketrans(b"123456789abcdefABCDEF", b"0" * 21)
_DIGEST = re.compile(b"0" * min(_ALGORITHMS) + b"0*")


class Checksums:
    """The checksums in some files' names and contents. The files are read on first use."""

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
            content = file.read_bytes() if not file.is_symlink() and is_small(file) else b""
            for digest in _digests_in(os.fsencode(file.name) + b" " + content):
                found.setdefault(len(digest), set()).add(digest.lower())
        return found


def _digests_in(data: bytes) -> Iterator[str]:
    """A search for a literal is many times quicker than one for a class of characters."""
    runs = _DIGEST.finditer(data.translate(_HEX_AS_ZEROS))
    return (data[run.start() : run.end()].decode() for run in runs if len(run[0]) in _ALGORITHMS)
