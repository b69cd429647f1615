"""Writes a bundle: sorted members, and no clock, owner or host."""

from __future__ import annotations

import itertools
import os
import struct
import tarfile
import weakref
import zlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32  # Packing stays with `zlib`, whose version decides the bytes.

from bundle_runner.formats import records
from bundle_runner.formats.manifest import MANIFEST, Member
from bundler.config.files import cache_folder
from bundler.contents.listing import Chunks, Contents, Payload, listed_files, reporting_disk_errors
from bundler.contents.reader import BundleFile
from bundler.contents.tar_headers import header_of

SAMPLE = 1 << 13
GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # With no name, time or system.
_LAST_BLOCK = b"\x03\x00"
_PACKED_BLOCK = 128 << 10
_STORED_BLOCK = 0xFFFF
_LARGE = 1 << 16
_HUGE = 16 << 20
_THREADS = min(os.cpu_count() or 1, 8)


@reporting_disk_errors()
def write_bundle(
    contents: Contents, output: Path | None = None, most_mode: int = 0o600
) -> BundleFile:
    """With no `output`, the file is temporary, and lasts as long as the BundleFile does."""
    path = output or cache_folder("building") / f"{os.urandom(8).hex()}.bundle.tar.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    manifest = Payload.of(MANIFEST, contents.raw_manifest)
    with records.replacing(path) as file:
        os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode & most_mode)
        stream = GzipStream(file)
        for member, chunks in itertools.chain(listed_files([manifest]), contents.files()):
            _write_member(stream, member, chunks)
        stream.write(bytes(2 * tarfile.BLOCKSIZE))
        stream.finish()
    bundle = BundleFile(
        contents.manifest, contents.raw_manifest, contents.provenance, path=path.absolute()
    )
    if output is None:
        weakref.finalize(bundle, _remove, bundle.path, os.getpid())
    return bundle


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not a forked child that is exiting.
        path.unlink(missing_ok=True)


def _write_member(stream: GzipStream, member: Member, chunks: Chunks) -> None:
    stream.write(header_of(member))
    is_sampled = False
    for chunk in chunks:
        # A pickle may open with a few bytes of names, which say nothing of the rest.
        if not is_sampled and len(chunk) >= min(member.size, SAMPLE):
            stream.adapt(member.size, chunk[-SAMPLE:])
            is_sampled = True
        stream.write(chunk)
    stream.write(bytes(-member.size % tarfile.BLOCKSIZE))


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
        self._size += len(data)
        if not self._is_packing:
            self._crc = crc32(data, self._crc)
            self._store(memoryview(data))
            return
        for start in range(0, len(data), _PACKED_BLOCK):
            self._unpacked += data[start : start + _PACKED_BLOCK]
            if len(self._unpacked) >= _PACKED_BLOCK:
                self._write_packed(leaving=8 * _THREADS)

    def finish(self) -> None:
        self._write_packed(leaving=0)
        self._pool.shutdown()
        self._file.write(_LAST_BLOCK + struct.pack("<II", self._crc, self._size % 2**32))

    def _write_packed(self, leaving: int) -> None:
        if self._unpacked:
            self._crc = crc32(self._unpacked, self._crc)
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
