"""Unpacks a gzip file as a stream that only goes forwards, in pieces of a limited size."""

from __future__ import annotations

from typing import BinaryIO, cast

from zlib_ng import zlib_ng  # zlib-ng unpacks about three times as quickly as `zlib`.

from bundle_runner.formats.records import ShapeError

GzipError = cast(type[Exception], zlib_ng.error)

_MOST_AT_ONCE = 1 << 20
_PACKED_PIECE = 256 << 10
_WITH_HEADER = 16 + zlib_ng.MAX_WBITS


class Gunzip:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._inflate = file, zlib_ng.decompressobj(_WITH_HEADER)
        self._piece, self._used, self._before = b"", 0, 0

    def read_some(self, most: int) -> bytes:
        """The result is empty only at the end, where gzip's own sum has been checked."""
        while self._used == len(self._piece) and not self._inflate.eof:
            packed = self._inflate.unconsumed_tail or self._file.read(_PACKED_PIECE)
            self._before += self._used
            self._piece, self._used = self._inflate.decompress(packed, _MOST_AT_ONCE), 0
            if not (packed or self._piece or self._inflate.eof):
                raise EOFError
        data = self._piece[self._used : self._used + most]
        self._used += len(data)
        return data

    def read(self, size: int) -> bytes:
        # `tarfile` reads a long-name header whole, whatever size it claims to have.
        if not 0 <= size <= _MOST_AT_ONCE:
            raise ShapeError("a member's header is far too large")
        data = self.read_some(size)
        while len(data) < size and (more := self.read_some(size - len(data))):
            data += more
        return data

    def skips(self, expected: bytes) -> bool:
        """Skips these bytes if they come next in the unpacked piece, and says whether it did."""
        comes_next = self._piece.startswith(expected, self._used)
        self._used += len(expected) if comes_next else 0
        return comes_next

    def tell(self) -> int:
        return self._before + self._used

    def seek(self, position: int) -> None:
        if position < self.tell():
            raise ShapeError("its members overlap")
        while position > self.tell() and self.read_some(position - self.tell()):
            pass

    def is_at_end(self) -> bool:
        """Whether only padding is left."""
        has_more = self.read(_MOST_AT_ONCE).strip(b"\0") or self.read(1)
        return not (has_more or self._inflate.unused_data or self._file.read(1))
