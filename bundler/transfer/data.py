"""Brings the host's store up to a bundle's data sets, sending only the chunks that it lacks."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import DataSet
from bundle_runner.scripts import data_store
from bundle_runner.scripts.data_store import CHUNK_BYTES, HASH_DIGITS
from bundler.config.units import counted, show_size
from bundler.contents.data_sets import Row, index, listing_of, versions_of
from bundler.project.secrets import with_credential_names
from bundler.transfer.fetch import in_batches
from bundler.transfer.send import OnSent, Places
from bundler.transport.agent import Agent

_NAME, _KIND, _SIZE, _CONTENT = range(4)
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
    source: tuple[str, int] | None = None  # Its file and offset in the earlier version.


def send_data(data: DataSet, root: Path, host: Agent, places: Places, on_sent: OnSent) -> str:
    """`root` is the project's root. Returns a summary of what was sent."""
    path = Path(os.path.normpath(root / os.path.expanduser(data.path)))
    folder, sent = places.data(data), 0
    for _ in range(2):
        state = host.call(data_store.look, folder, files=data.files, earlier=[])
        if state["is_whole"]:
            return f"{data.path}: nothing new"
        rows = _rows(data, path)
        earlier = [digest for digest in versions_of(path) if digest != data.digest]
        state = host.call(data_store.look, folder, files=data.files, earlier=earlier)
        sent += _Sender(data, path, host, folder, state.get("base")).send(
            rows, state.get("sent", ()), on_sent
        )
        large = {row[_NAME]: row[_KIND] for row in rows if row[_SIZE] > CHUNK_BYTES}
        times = {row[_NAME]: row[-1] for row in rows if data.has_times and row[-1]}
        sealed = host.call(data_store.seal, folder, files=data.files, large=large, times=times)
        if sealed["is_whole"]:
            whole = f"{counted(data.files, 'file')}, {show_size(data.size)}"
            return f"{data.path}: {whole}, of which {show_size(sent)} had to be sent"
    hint = "if its file system ignores case, no two names may differ only by that"
    raise HostError(f"{folder} does not keep the files of {data.path} that are written to it", hint)


def _rows(data: DataSet, path: Path) -> list[Row]:
    if not path.exists():
        hint = "ship it from the project that it was built in"
        raise BundleError(f"the host lacks the bundle's --data, and {path} is not here", hint)
    if (rows := listing_of(data.digest)) is not None:
        return rows
    index(path, with_credential_names, data.has_times)
    if (rows := listing_of(data.digest)) is None:
        raise _changed(path)
    return rows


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

    def send(self, rows: Sequence[Row], done: Sequence[str], on_sent: OnSent) -> int:
        """Returns the bytes that had to travel. `done` are batches from an earlier try."""
        rows = self._share_with_base(rows)
        sent, passed = 0, self._data.size - sum(row[_SIZE] for row in rows)
        batches = in_batches(_pieces(rows), lambda piece: piece.length, _BATCH_BYTES, _BATCH_PIECES)
        for batch in batches:
            # Another laptop, with another release, may divide the same pieces differently.
            if (name := records.identify(batch)) not in done:
                sent += self._send_batch(name, batch)
            passed += sum(piece.length for piece in batch)
            on_sent(passed, self._data.size)
        return sent

    def _share_with_base(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Has the host link the files that the base has too, and gives the other rows."""
        listing = listing_of(self._base) if self._base else None
        if listing is None:
            self._base = None
            return rows
        old_rows, kept, new = set(listing), [], []
        sizes: dict[str, dict[bytes, int]] = defaultdict(dict)
        for row in rows:
            if row[_SIZE] and row in old_rows:
                kept.append(row)
                parent, _, name = row[_NAME].rpartition("/")
                sizes[parent][name.encode("utf-8", "surrogateescape")] = row[_SIZE]
            else:
                new.append(row)
        hashes = {parent: data_store.hash_of_sizes(files) for parent, files in sizes.items()}
        wanted = {row[1:] for row in new if row[_SIZE]}
        contents = {row[_CONTENT] for row in new}
        alike = (row for row in listing if row[_CONTENT] in contents)
        sources = {row[1:]: row[_NAME] for row in alike if row[1:] in wanted}
        moved = [(row[_NAME], sources[row[1:]], row[_SIZE]) for row in new if row[1:] in sources]
        dropped = sorted(old_rows.difference(kept))
        changes = {"kept": hashes, "dropped": [row[_NAME] for row in dropped], "moved": moved}
        if self._host.call(data_store.share, self._folder, b"", base=self._base, **changes):
            self._base = None  # The base has been damaged.
            return rows
        old = (*dropped, *(row for row in kept if row[_SIZE] > CHUNK_BYTES))
        self._old_chunks = {p.digest: (p.name, p.offset) for p in _pieces(old) if p.size}
        return [row for row in new if row[1:] not in sources]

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


def _pieces(rows: Iterable[Row]) -> Iterator[_Piece]:
    for name, kind, size, content, *_ in rows:
        if size <= CHUNK_BYTES:
            yield _Piece(name, kind, size, 0, size, content)
            continue
        for number, offset in enumerate(range(0, size, CHUNK_BYTES)):
            digest = content[number * HASH_DIGITS : (number + 1) * HASH_DIGITS]
            yield _Piece(name, kind, size, offset, min(CHUNK_BYTES, size - offset), digest)
