"""Sends content by hash, so that a host never gets the same bytes twice, even after a cut."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from bundle_runner.formats.manifest import Member
from bundler.archive.reader import BundleFile, members
from bundler.archive.writer import Payload, chunks_of
from bundler.config.units import counted, show_size
from bundler.jobs.progress import Progress
from bundler.jobs.request import Places
from bundler.transport.base import FileInfo, Store, Upload

_WORTH_RESUMING = 4 << 20

Contents = Iterable[tuple[Member, Iterable[bytes | memoryview]]]


def send_bundle(
    bundle: BundleFile, store: Store, places: Places, code: str, progress: Progress
) -> str:
    """Says what was sent."""
    manifest = bundle.manifest
    # The store checks each hash as the file arrives.
    summary = _send(manifest.files, members(bundle, checked=False), store, places, progress)
    gather(manifest.code_files, store, places, code)
    return summary


def send_payloads(
    payloads: Sequence[Payload], store: Store, places: Places, folder: str, progress: Progress
) -> str:
    files = [payload.member for payload in payloads]
    contents = ((payload.member, chunks_of(payload.content)) for payload in payloads)
    summary = _send(files, contents, store, places, progress)
    gather(files, store, places, folder)
    return summary


def gather(files: Sequence[Member], store: Store, places: Places, folder: str) -> None:
    store.link(folder, {member.path: places.blob(member.sha256) for member in files})


def _send(
    files: Sequence[Member], contents: Contents, store: Store, places: Places, progress: Progress
) -> str:
    sizes = {member.sha256: member.size for member in files}
    # Touched, so that neither retention nor a scratch purge takes what is in use.
    present = store.touch([places.blob(digest) for digest in sizes])
    missing = {d: n for (d, n), there in zip(sizes.items(), present, strict=True) if there != n}
    if not missing:
        return "nothing new"
    parts = _earlier_parts(missing, store, places)
    count, resumed = len(missing), sum(part.size for part in parts.values())
    total, sent = sum(missing.values()) - resumed, 0

    def rest(chunks: Iterable[bytes | memoryview], skip: int) -> Iterator[bytes]:
        nonlocal sent
        for chunk in chunks:
            piece, skip = bytes(chunk[skip:]), max(skip - len(chunk), 0)
            yield piece
            sent += len(piece)
            progress.sending(sent, total)

    def uploads() -> Iterator[Upload]:
        for member, chunks in contents:
            if missing.pop(digest := member.sha256, None) is not None:
                part = parts.get(digest)
                resume, offset = (places.blob(part.path), part.size) if part else (None, 0)
                size = member.size - offset
                yield Upload(
                    places.blob(digest), size, rest(chunks, offset), digest, 0o400, resume, offset
                )
            if not missing:
                return

    store.put(uploads())
    after = f", after {show_size(resumed)} from an earlier try" if resumed else ""
    return f"{counted(count, 'file')}, {show_size(total)}{after}"


def _earlier_parts(missing: dict[str, int], store: Store, places: Places) -> dict[str, FileInfo]:
    if max(missing.values()) < _WORTH_RESUMING:
        return {}
    parts = sorted(store.matching(places.blob(""), "*.partial"), key=lambda part: part.size)
    by_digest = {part.path.partition(".")[0]: part for part in parts}
    return {d: part for d, part in by_digest.items() if part.size <= missing.get(d, -1)}
