"""Reads files from a host: one from an offset, or a listing of them in few round trips."""

from __future__ import annotations

import errno
import glob
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from bundler.transport.agent import Agent
from bundler.transport.base import FileInfo, Piece, Span, Store, begin
from bundler.transport.connect import with_reconnect

T = TypeVar("T")
PIECE_BYTES = 8 << 20
_BATCH_FILES = 2000


class Output(NamedTuple):
    """A file that a job has written."""

    remote: str
    file: FileInfo  # With its place among the outputs.
    sent_hash: str | None = None  # A prefix of the SHA-256 of the file that was sent to that place.
    home: str | None = None  # The task's folder or the point's, which `remote` lies in.
    is_log: bool = False  # It is one, whatever its name.
    moved_from: str | None = None  # Its place, until another task wrote a file there too.


def read_file(store: Store, span: Span) -> Iterator[bytes]:
    """Reads from the span's offset to the end. A file that is not there reads as empty."""
    yield from read_on(store, span, _read(store, span))


def read_on(store: Store, span: Span, data: bytes | None) -> Iterator[bytes]:
    """As `read_file`, where `data` is what a first reading of the span gave."""
    while data:
        yield data
        span = span._replace(offset=span.offset + len(data))
        data = _read(store, span) if len(data) == span.limit else None


def read_whole(store: Store, path: str) -> bytes:
    return b"".join(read_file(store, Span(path)))


def read_files(store: Store, files: Sequence[tuple[str, int]]) -> Iterator[Iterable[Piece]]:
    """The pieces of each path, which was listed with that size. Small ones share a round trip."""

    def read_small(batch: list[tuple[str, int]]) -> list[Piece]:
        return [] if batch[0][1] > PIECE_BYTES else _read_pieces(store, batch)

    # The host reads each batch while the one before it is written here.
    batches = in_batches(files, itemgetter(1), PIECE_BYTES, _BATCH_FILES)
    started = ((batch, begin(partial(read_small, batch))) for batch in batches)
    following = next(started, None)
    while following:
        batch, wait_for_pieces = following
        pieces = wait_for_pieces()
        following = next(started, None)
        yield from ([piece] for piece in pieces) if pieces else [_read_large(store, batch[0][0])]


def _read_large(store: Store, path: str) -> Iterator[Piece]:
    """Reads up to the size that the file has at its first piece."""
    [piece] = _read_pieces(store, [(path, PIECE_BYTES)], 0)
    yield piece
    size, offset = piece.stamp[0], len(piece.data)
    while piece.data and offset < size:
        [piece] = _read_pieces(store, [(path, min(PIECE_BYTES, size - offset))], offset)
        yield piece
        offset += len(piece.data)


def _read_pieces(
    store: Store, files: Sequence[tuple[str, int]], offset: int | None = None
) -> list[Piece]:
    """As `Agent.read_pieces`. Any other store is listed after the read, for the stamps."""
    if isinstance(store, Agent):
        return with_reconnect(partial(store.read_pieces, files, offset))
    spans = [Span(path, offset or 0, length) for path, length in files]
    contents = with_reconnect(partial(store.read, spans))
    folder = posixpath.commonpath([posixpath.dirname(span.path) for span in spans])
    name = glob.escape(posixpath.basename(spans[0].path))
    listed = with_reconnect(
        lambda: store.files_in(folder) if spans[1:] else store.matching(folder, name)
    )
    stamps = {f"{folder}/{file.path}": file[1:3] for file in listed}
    return [
        Piece(data or b"", stamps[path]) if path in stamps else Piece(errno=errno.ENOENT)
        for (path, _), data in zip(files, contents, strict=True)
    ]


def in_batches(
    things: Iterable[T], size_of: Callable[[T], int], most_bytes: int, most_things: int
) -> Iterator[list[T]]:
    """Groups items up to both limits. One that is over `most_bytes` is a batch by itself."""
    batch: list[T] = []
    total = 0
    for thing in things:
        size = size_of(thing)
        if batch and (total + size > most_bytes or len(batch) == most_things):
            yield batch
            batch, total = [], 0
        batch.append(thing)
        total += size
    if batch:
        yield batch


def _read(store: Store, span: Span) -> bytes | None:
    return with_reconnect(lambda: store.read([span])[0])


def copy_folder(store: Store, folder: str, copy: Path) -> None:
    """Copies a folder from the host, and resumes an earlier copy. Raises OSError.

    The files keep their times, which tell outputs from inputs.
    """
    copy.mkdir(parents=True, exist_ok=True)
    missing = []
    for file in store.files_in(folder):
        size, modified = stamp_here(file.below(copy)) or (0, None)
        start = size if modified == file.modified and size <= file.size else 0
        if modified != file.modified or size != file.size:
            missing += [(file, at) for at in range(start, file.size or 1, Span("").limit)]
    for batch in in_batches(missing, lambda piece: piece[0].size, Span("").limit, _BATCH_FILES):
        spans = [Span(f"{folder}/{file.path}", offset) for file, offset in batch]
        for (file, offset), data in zip(batch, store.read(spans), strict=True):
            here = Path(file.below(copy))
            here.parent.mkdir(parents=True, exist_ok=True)
            with open(here, "ab" if offset else "wb") as output:
                output.write(data or b"")
            here.chmod(0o700 if file.is_executable else 0o600)
            os.utime(here, ns=(file.modified, file.modified))


def stamp_here(file: str) -> tuple[int, ...]:
    """A local file's size and time. The result is empty if nothing is there."""
    try:
        status = os.lstat(file)
    except (FileNotFoundError, NotADirectoryError):
        return ()
    return status.st_size, status.st_mtime_ns
