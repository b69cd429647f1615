"""Reads a gzip stream in large pieces. Before Python 3.12, `gzip` takes 8 kB at a time."""

from __future__ import annotations

import zlib
from typing import BinaryIO

from bundle_runner.formats.records import ShapeError

MOST_AT_ONCE = 1 << 20
_PACKED_PIECE = 256 << 10
_WITH_HEADER = 16 + zlib.MAX_WBITS


class Gunzip:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._inflate = file, zlib.decompressobj(_WITH_HEADER)
        self._piece, self._used, self._before = b"", 0, 0

    def read_some(self, most: int) -> bytes:
        """Empty only at the end, where gzip's own sum has been checked."""
        while self._used == len(self._piece) and not self._inflate.eof:
            packed = self._inflate.unconsumed_tail or self._file.read(_PACKED_PIECE)
            self._before += self._used
            self._piece, self._used = self._inflate.decompress(packed, MOST_AT_ONCE), 0
            if not (packed or self._piece or self._inflate.eof):
                raise EOFError
        data = self._piece[self._used : self._used + most]
        self._used += len(data)
        return data

    def read(self, size: int) -> bytes:
        # `tarfile` reads a long-name header whole, whatever size it claims to have.
        if not 0 <= size <= MOST_AT_ONCE:
            raise ShapeError("a member's header is far too large")
        data = self.read_some(size)
        while len(data) < size and (more := self.read_some(size - len(data))):
            data += more
        return data

    def tell(self) -> int:
        return self._before + self._used

    def seek(self, position: int) -> None:
        if position < self.tell():
            raise ShapeError("its members overlap")
        while position > self.tell() and self.read_some(position - self.tell()):
            pass

    def is_at_end(self) -> bool:
        """Whether only padding is left."""
        has_more = self.read(MOST_AT_ONCE).strip(b"\0") or self.read(1)
        return not (has_more or self._inflate.unused_data or self._file.read(1))
