"""Finds the paths of earlier runs in any file, also in a compressed or an encoded part."""

from __future__ import annotations

import base64
import binascii
import functools
import importlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from bundle_runner.formats import rundir
from bundle_runner.system.shared_files import names_in

_MOST_DECOMPRESSED = 250_000_000
_PIECE_BYTES, _OVERLAP, _LONGEST_PATH = 1 << 22, 8192, 1024

# How the files of each kind start.
_CODECS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
    b"\x5d\0\0": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",
}
_ZLIB = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")  # joblib uses it.
_OTHER_CODECS = (b"\x04\x22\x4d\x18", b"PAR1", b"ARROW1", b"\x89HDF", b"MATLAB")

_TENSOR = re.compile(r"[^/]+/data/\d+")  # In one of torch's checkpoints.
_ENCODED = re.compile(rb"[\w+/-]{24,}=*")
_REST = re.compile(rb"[^\x00-\x1f]{0,%d}" % _LONGEST_PATH)
_BETWEEN_PARTS = rb"(?:/|.{0,3}?[^ -~].{0,12}?)"  # A pickled `Path` has each part on its own.


class Mention(NamedTuple):
    top: str  # The folder of an earlier task or point.
    rest: bytes | None  # What follows it. None if the file may hold it, and cannot be searched.


class PathSearch:
    """Searches one job's files. It decompresses a limited amount in all."""

    def __init__(self) -> None:
        self._left = _MOST_DECOMPRESSED

    def mentions(self, file: Path, tops: Iterable[str]) -> Iterator[Mention]:
        by_needle: dict[bytes, list[str]] = {}
        for top in tops:
            by_needle.setdefault(_needle_of(top), []).append(top)
        for piece in self._pieces_of(file):
            for needle, its_tops in by_needle.items():
                if piece is None:
                    yield from (Mention(top, None) for top in its_tops)
                    continue
                for text in _decodings_with(needle, piece):
                    yield from (each for top in its_tops for each in _mentions_in(text, top))

    def _pieces_of(self, file: Path) -> Iterator[bytes | None]:
        """None stands for a part that cannot be searched."""
        if file.is_symlink():
            yield os.fsencode(os.readlink(file)) + b"\n"
            return
        with open(file, "rb") as stream:
            start = stream.read(8)
            try:
                yield from self._inner_pieces_of(file, start)
                if start.startswith(b"PK") and is_zip(file):
                    return
            except Exception:  # The file is damaged, or this Python lacks its codec.
                yield None
            stream.seek(0)
            yield from _overlapping(chunks_of(stream))

    def _inner_pieces_of(self, file: Path, start: bytes) -> Iterator[bytes | None]:
        codec = next((name for magic, name in _CODECS.items() if start.startswith(magic)), None)
        if codec:
            with importlib.import_module(codec).open(file) as stream:
                yield from self._within_limit(chunks_of(stream))
        elif start.startswith(_ZLIB):
            yield from self._within_limit(_inflated(file))
        elif start.startswith(_OTHER_CODECS):
            yield None
        elif start.startswith(b"PK") and is_zip(file):
            with zipfile.ZipFile(file) as archive:
                for member in (m for m in archive.infolist() if not _TENSOR.fullmatch(m.filename)):
                    with archive.open(member) as stream:
                        is_stored = member.compress_type == zipfile.ZIP_STORED
                        chunks = chunks_of(stream)
                        yield from _overlapping(chunks) if is_stored else self._within_limit(chunks)

    def _within_limit(self, chunks: Iterable[bytes]) -> Iterator[bytes | None]:
        pieces = _overlapping(chunks)
        while self._left > 0:
            if not (piece := next(pieces, None)):
                return
            self._left -= len(piece)
            yield piece
        yield None


def is_zip(file: Path) -> bool:
    """A `.distcp` file of torch has several zips in a row, whose offsets are stored elsewhere."""
    return file.suffix != ".distcp" and zipfile.is_zipfile(file)


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(functools.partial(stream.read, _PIECE_BYTES), b"")


def _inflated(file: Path) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    with open(file, "rb") as stream:
        while data := inflater.unconsumed_tail or stream.read(_PIECE_BYTES):
            yield inflater.decompress(data, _PIECE_BYTES)


def _overlapping(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Each path lies whole in some piece. The last piece gets a line end."""
    piece = b""
    for chunk in chunks:
        if piece:
            yield piece
        piece = piece[-_OVERLAP:] + chunk
    yield piece + b"\n"


@functools.cache
def _needle_of(top: str) -> bytes:
    """What every path into that folder has: its job's id, or the name of its sweep."""
    job, parent, _ = Path(top).parts[-3:]
    return os.fsencode(job if parent == rundir.TASKS else parent)


def _decodings_with(needle: bytes, piece: bytes) -> Iterator[bytes]:
    if needle in piece:
        yield piece.replace(rb"\/", b"/")  # JSON may escape a slash.
    if os.fsdecode(needle).encode("utf-32-le", "replace") in piece:  # NumPy's strings.
        yield piece.replace(b"\0\0\0", b"")
    if piece.isascii() and any(each in piece for each in _encodings_of(needle)):
        for word in _ENCODED.findall(piece):
            for decode, group in ((binascii.unhexlify, 2), (base64.urlsafe_b64decode, 4)):
                with suppress(ValueError):
                    yield decode(word[: len(word) // group * group]) + b"\n"


@functools.cache
def _encodings_of(needle: bytes) -> list[bytes]:
    """In hex, and in base64 for each of the three places that it can have in a group of bytes."""
    groups = (rest[: len(rest) // 3 * 3] for rest in (needle, needle[1:], needle[2:]))
    return [binascii.hexlify(needle), *map(base64.b64encode, groups)]


@functools.cache
def _pattern_of(top: str) -> re.Pattern[bytes]:
    *_, name = parts = Path(top).parts[-3:]
    longer = [each for each in names_in(Path(top).parent) if each.startswith(name) and each != name]
    not_those = b"".join(b"(?!%s)" % re.escape(os.fsencode(n.removeprefix(name))) for n in longer)
    return re.compile(
        _BETWEEN_PARTS.join(re.escape(os.fsencode(part)) for part in parts) + not_those, re.DOTALL
    )


def _mentions_in(text: bytes, top: str) -> Iterator[Mention]:
    if os.fsencode(os.path.basename(top)) not in text:
        return
    for match in _pattern_of(top).finditer(text):
        rest = _REST.match(text, match.end())
        if not os.fsencode(top).endswith(match[0]):
            yield Mention(top, b"")  # Other pickled `Path`s may reuse these parts unseen.
        elif rest and rest.end() < len(text):  # Otherwise the next piece has all of it.
            # In an array, the next path follows with no separator.
            yield Mention(top, rest[0].partition(os.fsencode(top))[0])
