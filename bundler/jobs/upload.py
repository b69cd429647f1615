"""Sends a bundle's content by hash, so that a host never gets the same bytes twice."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from bundler.archive.reader import Bundle, members
from bundler.config.units import counted, show_size
from bundler.jobs.planning import Places
from bundler.jobs.progress import Progress
from bundler.transport.seams import Store, Upload


def upload_bundle(
    bundle: Bundle, store: Store, places: Places, code: str, progress: Progress
) -> str:
    """Says what was sent."""
    manifest = bundle._manifest
    sizes = {member.sha256: member.size for member in manifest.files}
    present = store.sizes([places.blob(digest) for digest in sizes])
    missing = {
        d: size for (d, size), there in zip(sizes.items(), present, strict=True) if there != size
    }
    count, total, sent = len(missing), sum(missing.values()), 0

    def counting(chunks: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal sent
        for chunk in chunks:
            yield chunk
            sent += len(chunk)
            progress.sending(sent, total)

    def uploads() -> Iterator[Upload]:
        for member, chunks in members(bundle):
            if missing.pop(member.sha256, None) is not None:
                yield Upload(
                    places.blob(member.sha256), member.size, counting(chunks), member.sha256, 0o400
                )
            if not missing:
                return

    if missing:
        store.put(uploads())
    store.link(code, {member.path: places.blob(member.sha256) for member in manifest.code_files})
    return f"{counted(count, 'file')}, {show_size(total)}" if count else "nothing new"
