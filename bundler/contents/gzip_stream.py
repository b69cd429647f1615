"""Writes a gzip stream whose level can change as it goes, so that floats are only stored.

Each block is packed by itself, so several threads can, and the bytes do not depend on how many.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # With no name, time or system.
_LAST_BLOCK = b"\x03\x00"
_PACKED_BLOCK = 512 << 10
_STORED_BLOCK = 0xFFFF
_LARGE = 1 << 20
_HUGE = 16 << 20
_THREADS = min(os.cpu_count() or 1, 8)


class GzipStream:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._is_packing = True
        self._unpacked = bytearray()
        self._pool = ThreadPoolExecutor(_THREADS)
        self._blocks: deque[Future[bytes]] = deque()
        self._crc = self._size = 0
        file.write(GZIP_HEADER)

    def adapt(self, size: int, sample: bytes | memoryview) -> None:
        """Chooses whether to pack a member of this size, of which `sample` is a part."""
        # Packing runs at tens of megabytes a second, so a huge member must shrink a lot.
        worthwhile = 0.1 if size > _HUGE else 0.7
        self._is_packing = size <= _LARGE or len(_pack(sample)) < worthwhile * len(sample)
        if not self._is_packing:
            self._write_packed(leaving=0)

    def write(self, data: bytes | memoryview) -> None:
        self._crc, self._size = zlib.crc32(data, self._crc), self._size + len(data)
        if not self._is_packing:
            self._store(memoryview(data))
            return
        self._unpacked += data
        if len(self._unpacked) >= _PACKED_BLOCK:
            self._write_packed(leaving=2 * _THREADS)

    def finish(self) -> None:
        self._write_packed(leaving=0)
        self._pool.shutdown()
        self._file.write(_LAST_BLOCK + struct.pack("<II", self._crc, self._size % 2**32))

    def _write_packed(self, leaving: int) -> None:
        if self._unpacked:
            self._blocks.append(self._start(self._unpacked))
            self._unpacked = bytearray()
        while len(self._blocks) > leaving:
            self._file.write(self._blocks.popleft().result())

    def _start(self, block: bytearray) -> Future[bytes]:
        try:
            return self._pool.submit(_pack, block)
        except RuntimeError:  # Python is exiting, and an Executor still has calls to make.
            packed: Future[bytes] = Future()
            packed.set_result(_pack(block))
            return packed

    def _store(self, data: memoryview) -> None:
        """By hand, since zlib would copy it twice on the way."""
        for start in range(0, len(data), _STORED_BLOCK):
            block = data[start : start + _STORED_BLOCK]
            self._file.writelines([struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF), block])


def _pack(block: bytes | bytearray | memoryview) -> bytes:
    deflate = zlib.compressobj(1, zlib.DEFLATED, -zlib.MAX_WBITS)
    return deflate.compress(block) + deflate.flush(zlib.Z_SYNC_FLUSH)
