"""Copies a run directory to this machine, before the one that was rented for it goes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from bundler.transport.base import FileInfo, Span, Store

_PIECE = 8 << 20
_MOST_AT_ONCE = 256


class _Piece(NamedTuple):
    file: FileInfo
    offset: int


def copy_folder(store: Store, folder: str, copy: Path) -> None:
    """Goes on where an earlier try was cut off. Raises OSError."""
    copy.mkdir(parents=True, exist_ok=True)
    for batch in _batches(_missing(store.files_in(folder), copy)):
        spans = [Span(f"{folder}/{file.path}", offset, _PIECE) for file, offset in batch]
        for piece, data in zip(batch, store.read(spans), strict=True):
            _write(piece, data or b"", copy)


def _missing(files: Iterable[FileInfo], copy: Path) -> Iterator[_Piece]:
    for file in files:
        here = Path(file.below(copy))
        had = here.stat() if here.exists() else None
        is_same = had and had.st_mtime_ns == file.modified and had.st_size <= file.size
        start = had.st_size if had and is_same else 0
        if not is_same or start < file.size:
            yield from (_Piece(file, offset) for offset in range(start, file.size or 1, _PIECE))


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Small files share a round trip."""
    batch: list[_Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += piece.file.size - piece.offset
        if size >= _PIECE or len(batch) == _MOST_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield batch


def _write(piece: _Piece, data: bytes, copy: Path) -> None:
    file, here = piece.file, Path(piece.file.below(copy))
    here.parent.mkdir(parents=True, exist_ok=True)
    with open(here, "ab" if piece.offset else "wb") as output:
        output.write(data)
    here.chmod(0o700 if file.is_executable else 0o600)
    os.utime(here, ns=(file.modified, file.modified))  # It tells outputs from inputs.
