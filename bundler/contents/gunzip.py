"""Unpacks a gzip file as a stream that only goes forwards, in pieces of a limited size."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import BinaryIO

from bundle_runner.formats.records import ShapeError

_MOST_AT_ONCE = 1 << 20
_PACKED_PIECE = 256 << 10
_WITH_HEADER = 16 + zlib.MAX_WBITS
_PIECES_AHEAD = 16


class Gunzip:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._inflate = file, zlib.decompressobj(_WITH_HEADER)
        self._next_piece = self._unpack_piece
        self._piece, self._used, self._before = b"", 0, 0

    @contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """Unpacks in another thread. The stream cannot be read after the block."""
        wanted, ready = SimpleQueue[bool](), SimpleQueue[bytes | Exception]()

        def unpack() -> None:
            while wanted.get():
                try:
                    ready.put(self._unpack_piece())
                except Exception as error:
                    ready.put(error)

        def next_piece() -> bytes:
            wanted.put(True)
            if isinstance(piece := ready.get(), Exception):
                raise piece
            return piece

        for _ in range(_PIECES_AHEAD):
            wanted.put(True)
        thread, self._next_piece = threading.Thread(target=unpack), next_piece
        thread.start()
        try:
            yield
        finally:
            wanted.put(False)
            thread.join()

    def _unpack_piece(self) -> bytes:
        """The result is empty only at the end, where gzip's own sum has been checked."""
        while not self._inflate.eof:
            packed = self._inflate.unconsumed_tail or self._file.read(_PACKED_PIECE)
            if piece := self._inflate.decompress(packed, _MOST_AT_ONCE):
                return piece
            if not (packed or self._inflate.eof):
                raise EOFError
        return b""

    def read_some(self, most: int) -> bytes:
        """The result is empty only at the end."""
        if self._used == len(self._piece):
            self._piece, self._used, self._before = self._next_piece(), 0, self.tell()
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
        """Goes past these bytes, if they come next and are unpacked already."""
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
