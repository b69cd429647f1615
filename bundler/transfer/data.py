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
_SHARED_AT_ONCE = 20_000


class _Piece(NamedTuple):
    """One chunk of a file, or a whole link or folder, as `data_store.write` takes it."""

    name: str
    kind: str
    size: int
    offset: int
    length: int
    digest: str
    source: tuple[str, int] | None = None  # Its file and offset in the earlier version.


def send_data(data: DataSet, root: Path, host: Agent, places: Places, on_sent: OnSent) -> str:
    """`root` is the project's root. Returns a summary of what was sent."""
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
    index(path, has_credential_name, data.has_times)
    if (items := listing_of(data.digest)) is None:
        raise _changed(path)
    return items


def _changed(path: Path) -> BundleError:
    hint = "let whatever writes to it finish, and build again; jobs that have it are not affected"
    return BundleError(f"{path} has changed since the bundle was built", hint)


class _Sender:
    def __init__(
        self, data: DataSet, path: Path, host: Agent, folder: str, base: str | None
    ) -> None:
        self._host, self._folder, self._base, self._data = host, folder, base, data
        self._parent = path if data.is_folder else path.parent
        self._old_chunks: dict[str, tuple[str, int]] = {}

    def send(self, items: Sequence[Item], done: Sequence[str], on_sent: OnSent) -> int:
        """Returns the bytes that had to travel. `done` are batches from an earlier try."""
        items = self._share_with_base(items)
        sent, passed = 0, self._data.size - sum(item.size for item in items)
        prefix = f"{self._base}-" if self._base else ""
        for number, batch in enumerate(_batches(items)):
            if f"{prefix}{number}" not in done:
                sent += self._send_batch(f"{prefix}{number}", batch)
            passed += sum(piece.length for piece in batch)
            on_sent(passed, self._data.size)
        return sent

    def _share_with_base(self, items: Sequence[Item]) -> Sequence[Item]:
        """Has the host link the files that the base has too, and gives the other items."""
        listing = listing_of(self._base) if self._base else None
        if listing is None:
            self._base = None
            return items
        old = {item[1:]: item for item in listing if item.size}
        same = [(i.name, old[i[1:]].name, i.size) for i in items if i[1:] in old]
        for start in range(0, len(same), _SHARED_AT_ONCE):
            files = same[start : start + _SHARED_AT_ONCE]
            if self._host.call(data_store.share, self._folder, base=self._base, files=files):
                self._base = None  # The base has been damaged.
                return items
        used = {name for _, name, size in same if size <= CHUNK_BYTES}
        others = (item for item in old.values() if item.name not in used)
        self._old_chunks = {p.digest: (p.name, p.offset) for i in others for p in _pieces(i)}
        return [item for item in items if item[1:] not in old]

    def _send_batch(self, name: str, batch: list[_Piece]) -> int:
        sources = self._old_chunks if self._base else {}
        pieces = [p._replace(source=sources[p.digest]) if p.digest in sources else p for p in batch]
        payload = b"".join(self._read(p) for p in pieces if p.length and not p.source)
        arguments = {"batch": name, "base": self._base, "pieces": pieces}
        answer = self._host.call(data_store.write, self._folder, payload, **arguments)
        if answer.get("differs"):
            raise _changed(self._parent / answer["differs"])
        if answer.get("is_base_damaged"):
            self._base = None
            return len(payload) + self._send_batch(name, batch)
        return len(payload)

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
    """Batches depend on the listings alone, so every try and laptop numbers them alike."""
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
