"""Reads a bundle as a stream, and trusts nothing in it."""

from __future__ import annotations

import gzip
import hashlib
import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import MANIFEST, Manifest, Member, parse_manifest
from bundle_runner.formats.records import ShapeError
from bundler.archive.validation import MOST_MANIFEST_BYTES, is_inside, validate

_CHUNK = 1 << 20
_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError)


@dataclass(frozen=True)
class Bundle:
    """A built bundle: `path` is its file, and `id` names its content."""

    path: Path
    _manifest: Manifest = field(repr=False)
    # For a bundle that was just built: what it was built from, and the Jobs among its arguments.
    _origin: tuple[object, tuple[str, ...]] | None = field(default=None, repr=False, compare=False)
    _jobs: tuple[object, ...] = field(default=(), repr=False, compare=False)

    @property
    def id(self) -> str:
        return self._manifest.id

    def __fspath__(self) -> str:
        return str(self.path)


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Reads the manifest alone."""
    with _opened(Path(path)) as archive:
        return Bundle(Path(path).absolute(), parse_and_validate(_manifest_bytes(archive)))


def parse_and_validate(raw: bytes) -> Manifest:
    manifest = parse_manifest(raw)
    validate(manifest, raw)
    return manifest


def members(bundle: Bundle) -> Iterator[tuple[Member, Iterator[bytes]]]:
    """Each member with its content. Every hash is checked, of what the caller skips too."""
    expected = {member.path: member for member in bundle._manifest.files}
    seen = {MANIFEST}
    with _opened(bundle.path) as archive:
        raw = _manifest_bytes(archive)
        if raw != records.encode(bundle._manifest) and parse_and_validate(raw).id != bundle.id:
            raise ShapeError("it was replaced while in use")
        while header := archive.next():
            _check_header(header)
            if header.name in seen:
                raise ShapeError(f"it holds {header.name!r} twice")
            if header.name not in expected:
                raise ShapeError(f"it holds {header.name!r}, which its manifest does not list")
            seen.add(header.name)
            content = _verified(bundle.path, archive, header, expected[header.name])
            yield expected[header.name], content
            for _ in content:
                pass
        if missing := expected.keys() - seen:
            raise ShapeError(f"{min(missing)!r} is missing from it")
        # Reading to the end makes gzip check its own sum.
        if archive.fileobj.read(_CHUNK).strip(b"\0") or archive.fileobj.read(1):
            raise ShapeError("something follows its last member")


def verify(bundle: Bundle) -> None:
    for _ in members(bundle):
        pass


class _Gunzip(gzip.GzipFile):
    """`tarfile` reads a long-name header whole, whatever size it claims to have."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= 2 * _CHUNK:
            raise ShapeError("a member's header is of an absurd size")
        return super().read(size)


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    with _refusing(path):
        if not path.stat().st_size and path.is_file():
            raise ShapeError("it is empty")
        with _Gunzip(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            yield archive


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    hint = "build it again with `bundle build`, or get a fresh copy"
    try:
        yield
    except ShapeError as error:
        raise BundleError(f"{path} is not a sound bundle: {error.message}", hint) from None
    except _DAMAGE as error:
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


def _verified(
    path: Path, archive: tarfile.TarFile, header: tarfile.TarInfo, member: Member
) -> Iterator[bytes]:
    with _refusing(path):
        digest = hashlib.sha256()
        for chunk in _content(archive, header) if header.size == member.size else ():
            digest.update(chunk)
            yield chunk
        if header.size != member.size or digest.hexdigest() != member.sha256:
            raise ShapeError(f"{member.path!r} was altered: its hash does not match")


def _content(archive: tarfile.TarFile, header: tarfile.TarInfo) -> Iterator[bytes]:
    left = header.size
    while left > 0:
        chunk = archive.fileobj.read(min(left, _CHUNK))
        if not chunk:
            raise EOFError
        left -= len(chunk)
        yield chunk
