"""Reads a bundle as a stream, and validates its manifest. A bundle may come from anyone."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import (
    CALL,
    FUNCTION,
    LINKS,
    MANIFEST,
    MOST_MANIFEST_BYTES,
    MOST_MEMBERS,
    MOST_UNPACKED_BYTES,
    PYTHON_VERSION,
    REQUIREMENTS,
    RUNNER,
    SOURCES,
    WHEELS,
    Manifest,
    Member,
    is_inside,
    parse_manifest,
    requirements_text,
)
from bundle_runner.formats.records import ShapeError
from bundle_runner.lazy import regex
from bundler.config.machine import PLATFORMS
from bundler.contents.gunzip import Gunzip, GzipError
from bundler.contents.listing import Contents, ListedFiles
from bundler.contents.tar_headers import header_of

_DAMAGE_ERRORS = (tarfile.TarError, GzipError, EOFError, ValueError, RecursionError)

_ALWAYS_THERE = {CALL, PYTHON_VERSION, REQUIREMENTS, RUNNER}
_SHA256 = regex(r"[0-9a-f]{64}")
_PIN_LINE = regex(
    r"[A-Za-z0-9][\w.-]*(\[[\w.,-]+\])?(==[\w.!+-]+| @ [\w+]+://\S+)( \\\n    --hash=\w+:\w+)*"
)
_CONDA_FILE = regex(
    r"(https?|file)://[^\s#]+/(?:[\w.+!=-]|%2[1Bb]|%3[Dd])+\.(conda|tar\.bz2)#([0-9a-f]{64})?"
)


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

    def checked_files(self) -> Iterator[tuple[Member, Iterator[bytes]]]:
        return _members(self, checked=True)

    def files(self) -> ListedFiles:
        """The hashes are left to `verify`, and to the host that receives the files."""
        return _members(self, checked=False)


def _members(bundle: BundleFile, checked: bool) -> Iterator[tuple[Member, Iterator[bytes]]]:
    """Each member with its content. If `checked`, so is each hash, of what is skipped too."""
    expected = {member.path: member for member in bundle.manifest.files}
    seen = {MANIFEST}
    with _opened(bundle.path) as archive:
        if _manifest_bytes(archive) != bundle.raw_manifest:
            raise ShapeError("it was replaced while in use")
        for name, size in _headers(archive, bundle.manifest.files):
            if name in seen:
                raise ShapeError(f"it holds {name!r} twice")
            if name not in expected:
                raise ShapeError(f"it holds {name!r}, which its manifest does not list")
            seen.add(name)
            content = _content_of(expected[name], archive, size, checked)
            yield expected[name], _with_damage_reported(bundle.path, content)
            for _ in content:
                pass
        if missing := expected.keys() - seen:
            raise ShapeError(f"{min(missing)!r} is missing from it")
        if not _stream(archive).is_at_end():
            raise ShapeError("something follows its last member")


def _headers(archive: tarfile.TarFile, members: Iterable[Member]) -> Iterator[tuple[str, int]]:
    """Yields each member's name and size. A header that equals `header_of` is not parsed."""
    stream = _stream(archive)
    for member in itertools.chain(members, itertools.repeat(None)):
        stream.seek(archive.offset)
        # A global PAX header changes the meaning of every later header.
        if member and not archive.pax_headers and stream.skips(header_of(member)):
            archive.offset = stream.tell() + member.size + -member.size % tarfile.BLOCKSIZE
            yield member.path, member.size
        elif header := archive.next():
            _check_header(header)
            yield header.name, header.size
        else:
            return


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
        from bundler.scan.entries.command_line import is_script_name

        if is_script_name(str(path)):
            hint = f"make one of it with `bundle build {path}`"
            raise BundleError(f"{path} is a script, and no bundle", hint) from None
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
    return b"".join(_content(archive, header.size))


def _check_header(header: tarfile.TarInfo) -> None:
    if not is_inside(header.name):
        raise ShapeError(f"its member {header.name!r} lies outside the tree")
    if header.type not in (tarfile.REGTYPE, tarfile.AREGTYPE) or header.sparse is not None:
        kind = "a link" if header.issym() or header.islnk() else "not a plain file"
        raise ShapeError(f"its member {header.name!r} is {kind}")


def _content_of(
    member: Member, archive: tarfile.TarFile, size: int, checked: bool
) -> Iterator[bytes]:
    digest = hashlib.sha256()
    if size == member.size:
        for chunk in _content(archive, size):
            digest.update(chunk if checked else b"")
            yield chunk
    if size != member.size or (checked and digest.hexdigest() != member.sha256):
        raise ShapeError(f"{member.path!r} was altered: its hash does not match")


def _with_damage_reported(path: Path, content: Iterator[bytes]) -> Iterator[bytes]:
    with _reporting_damage(path):
        for chunk in content:  # noqa: UP028  `yield from` would close it with this one.
            yield chunk


def _stream(archive: tarfile.TarFile) -> Gunzip:
    return cast(Gunzip, archive.fileobj)


def _content(archive: tarfile.TarFile, size: int) -> Iterator[bytes]:
    left = size
    while left > 0:
        chunk = _stream(archive).read_some(left)
        if not chunk:
            raise EOFError
        left -= len(chunk)
        yield chunk


def validate(manifest: Manifest, raw: bytes) -> None:
    _check_members(manifest)
    paths = {member.path for member in manifest.files}
    listed = {SOURCES + source.path for source in manifest.sources}
    if listed != {path for path in paths if path.startswith(SOURCES)}:
        raise ShapeError("its list of sources differs from its list of files")
    places = [source.place for source in manifest.sources]
    places += [*manifest.import_roots, *manifest.site_roots, *manifest.venv_links]
    places += [*manifest.relocations.values(), *manifest.relocated, *manifest.time_order]
    places += manifest.globs
    places += (each.dotenv for each in manifest.variables if each.dotenv is not None)
    for each in manifest.extensions:
        places += [each.folder, each.import_root, *each.inputs]
    for place in (*places, *manifest.folders, manifest.cwd, manifest.project):
        if place != "." and not is_inside(place):
            raise ShapeError(f"the place {place!r} is outside the working folder")
    for data in manifest.data:
        if not (is_inside(data.place) and re.fullmatch(r"[0-9a-f]{32}", data.digest)):
            raise ShapeError(f"its data set {data.path!r} has no valid place and digest")
    _check_models(manifest)
    if (manifest.entry.kind == "command") != bool(manifest.entry.command):
        raise ShapeError("its entry is neither a function nor a command")
    for pin in manifest.pins(with_ray=True):
        if not _PIN_LINE.fullmatch(pin.line):
            raise ShapeError(f"{pin.line!r:.100} is not a pin")
        if pin.index and not re.fullmatch(r"https?://[!-~]+", pin.index.removeprefix(LINKS)):
            raise ShapeError(f"{pin.index!r:.100} is not the address of an index")
    _check_conda(manifest)
    pins_hash = hashlib.sha256(requirements_text(manifest.requirements)).hexdigest()
    if not any(m.path == REQUIREMENTS and m.sha256 == pins_hash for m in manifest.files):
        raise ShapeError(f"{REQUIREMENTS} differs from the manifest's pins")
    if not re.fullmatch(r"3\.\d{1,3} \w+-\w+", f"{manifest.python} {manifest.platform}", re.ASCII):
        raise ShapeError("it names no Python version or no platform")
    if not manifest.is_sealed_in(raw):
        raise ShapeError("its manifest was altered: the id does not match")


def _check_models(manifest: Manifest) -> None:
    """Their names become paths on the host, and on the machine that sends them."""
    for model in manifest.models:
        from bundle_runner.downloads.libraries import LIBRARIES

        names = [model.name, model.revision, model.commit or "-", *(model.other_files or ())]
        hashes = (_SHA256.fullmatch(file.sha256) for file in model.files)
        is_whole = model.library in LIBRARIES and all(hashes)
        if not (is_whole and all(map(is_inside, [*names, *(file.path for file in model.files)]))):
            raise ShapeError(f"its model {model.name!r:.100} has no valid names and hashes")


def _check_conda(manifest: Manifest) -> None:
    for pin in manifest.conda:
        if not _CONDA_FILE.fullmatch(f"{pin.url}#{pin.sha256 or ''}"):
            raise ShapeError(f"{pin.url!r:.100} is not a conda package")
    needs_conda = manifest.conda or any(pin.from_conda for pin in manifest.requirements)
    has_python = any(pin.name == "python" for pin in manifest.conda)
    if needs_conda and not (has_python and manifest.platform in PLATFORMS):
        raise ShapeError("its conda packages have no Python for a known platform")


def _check_members(manifest: Manifest) -> None:
    if len(manifest.files) > MOST_MEMBERS:
        raise ShapeError(f"it lists more than {MOST_MEMBERS:,} members, which is the limit")
    if sum(member.size for member in manifest.files) > MOST_UNPACKED_BYTES:
        raise ShapeError(f"it unpacks to more than {MOST_UNPACKED_BYTES >> 30} GiB, the limit")
    paths, fixed = set[str](), {*_ALWAYS_THERE, FUNCTION}
    for member in manifest.files:
        is_known = member.path in fixed or member.path.startswith((SOURCES, WHEELS))
        if not is_inside(member.path) or not is_known:
            raise ShapeError(f"it lists {member.path!r}, which is outside a bundle's tree")
        if member.path in paths:
            raise ShapeError(f"it lists {member.path!r} twice")
        if member.size < 0 or not _SHA256.fullmatch(member.sha256):
            raise ShapeError(f"it gives {member.path!r} no valid size and hash")
        paths.add(member.path)
    if missing := _ALWAYS_THERE - paths:
        raise ShapeError(f"it does not list {min(missing)}")


def parse_and_validate(raw: bytes) -> Manifest:
    manifest = parse_manifest(raw)
    validate(manifest, raw)
    return manifest
