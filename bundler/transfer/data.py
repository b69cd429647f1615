"""Brings the host's store up to a bundle's data sets, sending only the chunks that it lacks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats.manifest import DataSet
from bundle_runner.scripts import data_store
from bundle_runner.scripts.data_store import CHUNK_BYTES, HASH_DIGITS
from bundler.config.units import counted, show_size
from bundler.contents.data_sets import Item, index, listing_of, versions_of
from bundler.project.secrets import has_credential_name
from bundler.transfer.send import OnSent, Places
from bundler.transport.agent import Agent

_BATCH_BYTES = 32 << 20
_BATCH_PIECES = 5000


class _Piece(NamedTuple):
    """One chunk of a file, or a whole link or folder, as `data_store.write` takes it."""

    name: str
    kind: str
    size: int
    offset: int
    length: int
    digest: str
    source: tuple[str, int | None] | None = None  # In the earlier version. With None, all of it.


def send_data(data: DataSet, root: Path, host: Agent, places: Places, on_sent: OnSent) -> str:
    """`root` is the project's. Says what was sent."""
    path = Path(os.path.normpath(root / os.path.expanduser(data.path)))
    folder, sent = places.data(data), 0
    for _ in range(2):
        state = host.call(data_store.look, folder, files=data.files, earlier=[])
        if state["is_whole"]:
            return f"{data.path}: nothing new"
        items = _items(data, path)
        earlier = [digest for digest in versions_of(path) if digest != data.digest]
        state = host.call(data_store.look, folder, files=data.files, earlier=earlier)
        sent += _Sender(data, path, host, folder, state.get("base")).send(
            items, state.get("sent", ()), on_sent
        )
        large = {item.name: item.kind for item in items if item.size > CHUNK_BYTES}
        times = {item.name: item.modified for item in items if item.modified}
        sealed = host.call(data_store.seal, folder, files=data.files, large=large, times=times)
        if sealed["is_whole"]:
            whole = f"{counted(data.files, 'file')}, {show_size(data.size)}"
            return f"{data.path}: {whole}, of which {show_size(sent)} had to be sent"
    hint = "if its file system ignores case, no two names may differ only by that"
    raise HostError(f"{folder} does not keep the files of {data.path} that are written to it", hint)


def _items(data: DataSet, path: Path) -> list[Item]:
    if not path.exists():
        hint = "ship it from the project that it was built in"
        raise BundleError(f"the host lacks the bundle's --data, and {path} is not here", hint)
    if (items := listing_of(data.digest)) is not None:
        return items
    digest, items, _ = index(path, has_credential_name, data.has_times)
    if digest != data.digest:
        raise _changed(path)
    return items


def _changed(path: Path) -> BundleError:
    hint = "let whatever writes to it finish, and build again; jobs that have it are not affected"
    return BundleError(f"{path} has changed since the bundle was built", hint)


class _Sender:
    def __init__(
        self, data: DataSet, path: Path, host: Agent, folder: str, base: str | None
    ) -> None:
        self._host, self._folder, self._base, self._size = host, folder, base, data.size
        self._parent = path if data.is_folder else path.parent
        old = [item for item in (base and listing_of(base)) or () if item.size]
        # Two versions cannot share a file if each must keep its own time for it.
        shared = () if data.has_times else old
        self._old_files = {(item.kind, item.content): item.name for item in shared}
        self._old_chunks = {p.digest: (p.name, p.offset) for item in old for p in _pieces(item)}

    def send(self, items: Sequence[Item], done: Sequence[str], on_sent: OnSent) -> int:
        """Gives the bytes that had to travel. `done` are batches from an earlier try."""
        sent = passed = 0
        same = {item.name: self._old_files.get((item.kind, item.content)) for item in items}
        for number, batch in enumerate(_batches(items)):
            if str(number) not in done:
                sent += self._send_batch(str(number), batch, same)
            passed += sum(piece.length for piece in batch)
            on_sent(passed, self._size)
        return sent

    def _send_batch(self, name: str, batch: list[_Piece], same: dict[str, str | None]) -> int:
        pieces = (
            [self._from_base(piece, same[piece.name]) for piece in batch] if self._base else batch
        )
        payload = b"".join(self._read(p) for p in pieces if p.length and not p.source)
        arguments = {"batch": name, "base": self._base, "pieces": pieces}
        answer = self._host.call(data_store.write, self._folder, payload, **arguments)
        if answer.get("differs"):
            raise _changed(self._parent / answer["differs"])
        if answer.get("is_base_damaged"):
            self._base = None
            return len(payload) + self._send_batch(name, batch, same)
        return len(payload)

    def _from_base(self, piece: _Piece, same_file: str | None) -> _Piece:
        if not piece.length:
            return piece
        source = (same_file, None) if same_file else self._old_chunks.get(piece.digest)
        return piece._replace(source=source)

    def _read(self, piece: _Piece) -> bytes:
        file = f"{self._parent}/{piece.name}"
        try:
            descriptor = os.open(file, os.O_RDONLY)
        except FileNotFoundError:
            raise _changed(Path(file)) from None
        try:
            chunk = os.pread(descriptor, piece.length, piece.offset)
        finally:
            os.close(descriptor)
        if len(chunk) != piece.length:
            raise _changed(Path(file))
        return chunk


def _pieces(item: Item) -> Iterator[_Piece]:
    if item.size <= CHUNK_BYTES:
        yield _Piece(item.name, item.kind, item.size, 0, item.size, item.content)
        return
    for number, offset in enumerate(range(0, item.size, CHUNK_BYTES)):
        digest = item.content[number * HASH_DIGITS : (number + 1) * HASH_DIGITS]
        length = min(CHUNK_BYTES, item.size - offset)
        yield _Piece(item.name, item.kind, item.size, offset, length, digest)


def _batches(items: Sequence[Item]) -> Iterator[list[_Piece]]:
    """They depend on the listing alone, so that every try and every laptop numbers them alike."""
    batch: list[_Piece] = []
    size = 0
    for piece in (piece for item in items for piece in _pieces(item)):
        batch.append(piece)
        size += piece.length
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
