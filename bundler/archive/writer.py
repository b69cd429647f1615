"""Writes a bundle: sorted members, and no clock, owner or host."""

from __future__ import annotations

import hashlib
import os
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import MANIFEST, Member
from bundler.archive.gzip_stream import GzipStream

Content = bytes | Path | list[memoryview]

CHUNK = 1 << 20
SAMPLE = 1 << 15
# 1980, the earliest that a zip file can hold: some tools refuse to pack files that are older.
_TIME = 315532800


@dataclass(frozen=True)
class Payload:
    """A member of a bundle, with its content."""

    member: Member
    content: Content
    modified: int | None = None  # When a file was hashed, to notice an edit before it is packed.

    @classmethod
    def of(cls, path: str, content: Content, executable: bool = False) -> Payload:
        modified = content.stat().st_mtime_ns if isinstance(content, Path) else None
        digest, size = hashlib.sha256(), 0
        for chunk in chunks_of(content):
            digest.update(chunk)
            size += len(chunk)
        return cls(Member(path, digest.hexdigest(), size, executable), content, modified)


def write_bundle(
    path: Path, manifest: bytes, payloads: Iterable[Payload], most_mode: int = 0o666
) -> None:
    ordered = sorted(payloads, key=lambda payload: payload.member.path)
    with records.replacing(path) as file:
        os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode & most_mode)
        stream = GzipStream(file)
        for payload in (Payload.of(MANIFEST, manifest), *ordered):
            _write_member(stream, payload)
        stream.write(bytes(2 * tarfile.BLOCKSIZE))
        stream.finish()


def _write_member(stream: GzipStream, payload: Payload) -> None:
    member, content = payload.member, payload.content
    header = tarfile.TarInfo(member.path)
    header.size, header.mtime = member.size, _TIME
    header.mode = 0o755 if member.executable else 0o644
    stream.write(header.tobuf(tarfile.PAX_FORMAT))
    is_sampled = False
    for chunk in chunks_of(content):
        # A pickle may open with a few bytes of names, which say nothing of the rest.
        if not is_sampled and len(chunk) >= min(member.size, SAMPLE):
            stream.adapt(member.size, chunk[-SAMPLE:])
            is_sampled = True
        stream.write(chunk)
    stream.write(bytes(-member.size % tarfile.BLOCKSIZE))
    if isinstance(content, Path) and payload.modified not in (None, os.stat(content).st_mtime_ns):
        raise BundleError(f"{content} changed while it was being packed", "build again")


def chunks_of(content: Content) -> Iterator[bytes | memoryview]:
    if isinstance(content, Path):
        with open(content, "rb") as file:
            yield from iter(lambda: file.read(CHUNK), b"")
        return
    for piece in [memoryview(content)] if isinstance(content, bytes) else content:
        yield from (piece[start : start + CHUNK] for start in range(0, len(piece), CHUNK))
