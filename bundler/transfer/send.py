"""Sends content by hash, so that a host never gets the same bytes twice, even after a cut."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import field

from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import DataSet, Member
from bundle_runner.frozen import frozen
from bundler.config.units import counted, show_size
from bundler.contents.listing import Chunks, ListedFiles
from bundler.transport.base import FileInfo, Store, Upload

_WORTH_A_ROUND_TRIP = 256 << 10
_WORTH_RESUMING = 4 << 20

OnSent = Callable[[int, int], None]  # Is told the bytes sent so far, and the total.


@frozen
class Places:
    """The folders that a cluster's profile names, as the host has resolved them."""

    root: str
    runs: str
    platform: str | None = None  # The login node's.
    paths: dict[str, str] = field(default_factory=dict)  # The user's, made absolute.

    def blob(self, sha256: str) -> str:
        return f"{self.root}/blobs/{sha256}"

    def data(self, data: DataSet) -> str:
        return f"{self.root}/{rundir.DATA}/{data.digest}"

    def folder_for(self, listing: Sequence[Member]) -> str:
        return f"{self.root}/code/{records.identify(listing)}"


def link_listing(listing: Sequence[Member], store: Store, places: Places) -> str:
    """Makes the folder in which files that were sent have their names, and returns it."""
    folder = places.folder_for(listing)
    store.link(folder, {member.path: places.blob(member.sha256) for member in listing})
    return folder


def send_listing(
    listing: Sequence[Member], files: ListedFiles, store: Store, places: Places, on_sent: OnSent
) -> str:
    """Reads from `files` only what the host lacks, and returns a summary of that."""
    sizes = {member.sha256: member.size for member in listing}
    # The files are touched, so that neither retention nor a scratch purge takes what is in use.
    present = store.touch([places.blob(digest) for digest in sizes])
    missing = {d: n for (d, n), there in zip(sizes.items(), present, strict=True) if there != n}
    if not missing:
        return "nothing new"
    parts = _earlier_parts(missing, store, places)
    count, resumed = len(missing), sum(part.size for part in parts.values())
    total, sent = sum(missing.values()) - resumed, 0

    def rest(chunks: Chunks, skip: int) -> Iterator[bytes]:
        nonlocal sent
        for chunk in chunks:
            piece, skip = bytes(chunk[skip:]), max(skip - len(chunk), 0)
            yield piece
            sent += len(piece)
            on_sent(sent, total)

    def uploads() -> Iterator[Upload]:
        for member, chunks in files:
            if missing.pop(digest := member.sha256, None) is not None:
                part = parts.get(digest)
                resume, offset = (places.blob(part.path), part.size) if part else (None, 0)
                size = member.size - offset
                yield Upload(
                    places.blob(digest), size, rest(chunks, offset), digest, 0o400, resume, offset
                )
            if not missing:
                return

    # `put` can hold a list back, and send it with the next request.
    is_small = total < _WORTH_A_ROUND_TRIP
    store.put([u._replace(chunks=list(u.chunks)) for u in uploads()] if is_small else uploads())
    after = f", after {show_size(resumed)} from an earlier try" if resumed else ""
    return f"{counted(count, 'file')}, {show_size(total)}{after}"


def _earlier_parts(missing: dict[str, int], store: Store, places: Places) -> dict[str, FileInfo]:
    if max(missing.values()) < _WORTH_RESUMING:
        return {}
    parts = sorted(store.matching(places.blob(""), "*.partial"), key=lambda part: part.size)
    by_digest = {part.path.partition(".")[0]: part for part in parts}
    return {d: part for d, part in by_digest.items() if part.size <= missing.get(d, -1)}
