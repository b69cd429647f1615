"""A gzip stream whose level can change as it goes, so that floats are stored and text is packed."""

from __future__ import annotations

import struct
import zlib
from typing import BinaryIO

GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # With no name, time or system.
_DEFAULT_LEVEL = 2
_LARGEST_BLOCK = 0xFFFF
_LARGE = 1 << 20
_HUGE = 16 << 20


class GzipStream:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._level, self._deflate = _DEFAULT_LEVEL, _deflater(_DEFAULT_LEVEL)
        self._crc = self._size = 0
        file.write(GZIP_HEADER)

    def adapt(self, size: int, sample: bytes | memoryview) -> None:
        """Chooses the level for a member of this size, of which `sample` is a part."""
        level = _DEFAULT_LEVEL
        if size > _LARGE:
            # Packing runs at tens of megabytes a second, so for a huge member it must pay well.
            worthwhile = 0.1 if size > _HUGE else 0.7
            level = int(len(zlib.compress(sample, 1)) < worthwhile * len(sample))
        if level != self._level:
            # After a full flush, what follows depends on nothing before it.
            self._file.write(self._deflate.flush(zlib.Z_FULL_FLUSH))
            self._level, self._deflate = level, _deflater(level)

    def write(self, data: bytes | memoryview) -> None:
        self._crc, self._size = zlib.crc32(data, self._crc), self._size + len(data)
        if self._level:
            self._file.write(self._deflate.compress(data))
            return
        # Stored blocks, which zlib would copy twice on their way.
        view = memoryview(data)
        for start in range(0, len(view), _LARGEST_BLOCK):
            block = view[start : start + _LARGEST_BLOCK]
            self._file.writelines([struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF), block])

    def finish(self) -> None:
        self._file.write(self._deflate.flush() + struct.pack("<II", self._crc, self._size % 2**32))


def _deflater(level: int) -> zlib._Compress:
    return zlib.compressobj(level, zlib.DEFLATED, -zlib.MAX_WBITS)
