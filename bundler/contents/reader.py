"""Reads a bundle as a stream, and trusts nothing in it."""

from __future__ import annotations

import hashlib
import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import MANIFEST, Member
from bundle_runner.formats.records import ShapeError
from bundler.contents.listing import Contents, ListedFiles
from bundler.contents.validation import MOST_MANIFEST_BYTES, is_inside, parse_and_validate

_DAMAGE_ERRORS = (tarfile.TarError, zlib.error, EOFError, ValueError, RecursionError)
MOST_AT_ONCE = 1 << 20
_PACKED_PIECE = 256 << 10
_WITH_HEADER = 16 + zlib.MAX_WBITS


@dataclass(frozen=True, eq=False)
class BundleFile(Contents):
    """Contents that lie in a tarball."""

    path: Path = field(kw_only=True)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> BundleFile:
        """Reads the manifest alone."""
        with _opened(Path(path)) as archive:
            raw_manifest = _manifest_bytes(archive)
            return cls(parse_and_validate(raw_manifest), raw_manifest, path=Path(path).absolute())

    def verify(self) -> None:
        for _ in members(self):
            pass

    def files(self) -> ListedFiles:
        """The hashes are left to `verify`, and to the host that receives the files."""
        return members(self, checked=False)


def members(bundle: BundleFile, checked: bool = True) -> Iterator[tuple[Member, Iterator[bytes]]]:
    """Each member with its content. If `checked`, so is each hash, of what is skipped too."""
    expected = {member.path: member for member in bundle.manifest.files}
    seen = {MANIFEST}
    with _opened(bundle.path) as archive:
        if _manifest_bytes(archive) != bundle.raw_manifest:
            raise ShapeError("it was replaced while in use")
        while header := archive.next():
            _check_header(header)
            if header.name in seen:
                raise ShapeError(f"it holds {header.name!r} twice")
            if header.name not in expected:
                raise ShapeError(f"it holds {header.name!r}, which its manifest does not list")
            seen.add(header.name)
            member = expected[header.name]
            content = _content_of(member, archive, header, checked)
            yield member, _with_damage_reported(bundle.path, content)
            for _ in content:
                pass
        if missing := expected.keys() - seen:
            raise ShapeError(f"{min(missing)!r} is missing from it")
        if not _stream(archive).is_at_end():
            raise ShapeError("something follows its last member")


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    with _reporting_damage(path):
        if not path.stat().st_size and path.is_file():
            raise ShapeError("it is empty")
        with open(path, "rb") as file:
            yield tarfile.TarFile(fileobj=cast(Any, Gunzip(file)))


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    hint = "build it again with `bundle build`, or get a fresh copy"
    try:
        yield
    except ShapeError as error:
        raise BundleError(f"{path} is not a sound bundle: {error.message}", hint) from None
    except _DAMAGE_ERRORS as error:
        is_cut = isinstance(error, EOFError) or "unexpected end" in str(error)
        reason = "it is cut short" if is_cut else f"it is damaged, or no gzipped tar ({error})"
        raise BundleError(f"{path} is not a sound bundle: {reason}", hint) from None
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}", "give a bundle's file") from None


def _manifest_bytes(archive: tarfile.TarFile) -> bytes:
    header = archive.next()
    if header is None or header.name != MANIFEST:
        raise ShapeError(f"its first member is not {MANIFEST}")
    _check_header(header)
    if header.size > MOST_MANIFEST_BYTES:
        raise ShapeError(f"its manifest is over the limit of {MOST_MANIFEST_BYTES >> 20} MiB")
    return b"".join(_content(archive, header))


def _check_header(header: tarfile.TarInfo) -> None:
    if not is_inside(header.name):
        raise ShapeError(f"its member {header.name!r} lies outside the tree")
    if header.type not in (tarfile.REGTYPE, tarfile.AREGTYPE) or header.sparse is not None:
        kind = "a link" if header.issym() or header.islnk() else "not a plain file"
        raise ShapeError(f"its member {header.name!r} is {kind}")


def _content_of(
    member: Member, archive: tarfile.TarFile, header: tarfile.TarInfo, checked: bool
) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for chunk in _content(archive, header) if header.size == member.size else ():
        digest.update(chunk if checked else b"")
        yield chunk
    if header.size != member.size or (checked and digest.hexdigest() != member.sha256):
        raise ShapeError(f"{member.path!r} was altered: its hash does not match")


def _with_damage_reported(path: Path, content: Iterator[bytes]) -> Iterator[bytes]:
    with _reporting_damage(path):
        for chunk in content:  # noqa: UP028  `yield from` would close it with this one.
            yield chunk


def _stream(archive: tarfile.TarFile) -> Gunzip:
    return cast(Gunzip, archive.fileobj)


def _content(archive: tarfile.TarFile, header: tarfile.TarInfo) -> Iterator[bytes]:
    left = header.size
    while left > 0:
        chunk = _stream(archive).read_some(left)
        if not chunk:
            raise EOFError
        left -= len(chunk)
        yield chunk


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
