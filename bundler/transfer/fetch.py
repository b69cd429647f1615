"""Reads files from a host, and writes a listing of them into a folder here."""

from __future__ import annotations

import filecmp
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats import records
from bundle_runner.frozen import frozen
from bundler.config.files import state_folder
from bundler.transport.agent import Agent
from bundler.transport.base import FileInfo, Span, Store, begin
from bundler.transport.connect import with_reconnect

_LARGEST_SMALL = 4 << 20
_BATCH_FILES = 2000
Verdict = Literal["fetched", "current", "kept"]


@frozen
class Pulled:
    """For each file that was fetched: its size and time there, then its size and time here."""

    files: dict[str, tuple[int, ...]] = field(default_factory=dict)
    format: int = 1


class Output(NamedTuple):
    """A file that a job has written."""

    remote: str
    file: FileInfo  # With its place among the outputs.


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


def read_files(store: Store, files: Sequence[tuple[str, int]]) -> Iterator[Iterable[bytes]]:
    """The content of each path, whose size is about as given. Small ones share a round trip."""

    def read_small(paths: list[str]) -> Sequence[bytes | None]:
        if len(paths) > 1 and isinstance(store, Agent):
            return with_reconnect(partial(store.read_whole, paths, _LARGEST_SMALL))
        return [None] * len(paths)

    # The host reads each batch while the one before it is written here.
    started = ((paths, begin(partial(read_small, paths))) for paths in _batches(files))
    following = next(started, None)
    while following:
        paths, wait_for_contents = following
        contents = wait_for_contents()
        following = next(started, None)
        for path, content in zip(paths, contents, strict=True):
            yield read_file(store, Span(path)) if content is None else [content]


def _batches(files: Sequence[tuple[str, int]]) -> Iterator[list[str]]:
    """A large file is a batch by itself."""
    batch: list[str] = []
    total = 0
    for path, size in files:
        if batch and (total + size > _LARGEST_SMALL or len(batch) == _BATCH_FILES):
            yield batch
            batch, total = [], 0
        batch.append(path)
        total += size
    if batch:
        yield batch


def _read(store: Store, span: Span) -> bytes | None:
    return with_reconnect(lambda: store.read([span])[0])


def pull(
    store: Store, owner_id: str, outputs: Iterable[Output], folder: Path, force: bool
) -> Iterator[tuple[str, Verdict]]:
    """A local file is replaced only if it is our own earlier copy, untouched, or with `force`."""
    memo = state_folder("pulls") / f"{owner_id}.json"
    pulled = records.decode(Pulled, memo.read_bytes(), str(memo), 1) if memo.exists() else Pulled()
    wanted: list[_Fetch] = []
    links: list[_Fetch] = []
    top, is_folder = str(folder), cache(os.path.isdir)
    try:
        for remote, file in outputs:
            local = file.below(top)
            here = _stamp(local) if is_folder(local.rpartition("/")[0] or "/") else ()
            before = pulled.files.get(local, ())
            is_ours = bool(here) and before[2:] == here
            if is_ours and before[:2] == file[1:3]:
                yield local, "current"
            else:
                fetch = _Fetch(remote, file, local, not here or is_ours or force, bool(here))
                (links if file.link else wanted).append(fetch)
        for parent in {each.local.rpartition("/")[0] or "/" for each in wanted}:
            os.makedirs(parent, exist_ok=True)
        contents = read_files(store, [(each.remote, each.file.size) for each in wanted])
        written = zip(wanted, map(_write, wanted, contents), strict=True)
        # Links come last, so that nothing is written through one.
        linked = ((each, _link(each)) for each in links if _stays_inside(each, folder))
        for each, verdict in itertools.chain(written, linked):
            if verdict != "kept":
                pulled.files[each.local] = (*each.file[1:3], *_stamp(each.local))
            yield each.local, verdict
    except OSError as error:
        message = f"cannot write {error.filename}: {error.strerror}"
        raise BundleError(message, "pull into another folder with --to") from None
    finally:
        records.publish(memo, records.encode(pulled))


def left_alone(files: Iterable[str], hint: str) -> BundleError:
    return BundleError(f"these differ here, and were left as they are: {', '.join(files)}", hint)


class _Fetch(NamedTuple):
    remote: str
    file: FileInfo
    local: str  # Making a Path for each would take as long as writing the files.
    may_replace: bool
    exists: bool


def _stamp(file: str) -> tuple[int, ...]:
    """The result is empty if nothing is there."""
    try:
        status = os.lstat(file)
    except (FileNotFoundError, NotADirectoryError):
        return ()
    return status.st_size, status.st_mtime_ns


def _write(fetch: _Fetch, content: Iterable[bytes]) -> Verdict:
    local, mode = fetch.local, 0o777 if fetch.file.is_executable else 0o666
    # A new file that has arrived whole needs no rename, which costs as much as writing it.
    is_direct = isinstance(content, list) and not fetch.exists
    arriving = local if is_direct else f"{os.path.dirname(local)}/.{os.urandom(6).hex()}.partial"
    descriptor = os.open(arriving, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as output:
            output.writelines(content)
        if is_direct:
            return "fetched"
        if fetch.may_replace:
            os.replace(arriving, local)
            return "fetched"
        is_same = os.path.isfile(local) and filecmp.cmp(arriving, local, False)
        os.unlink(arriving)
        return "current" if is_same else "kept"
    except BaseException:
        Path(arriving).unlink(missing_ok=True)
        raise


def _stays_inside(fetch: _Fetch, folder: Path) -> bool:
    """The host chose the target, and a later pull would write through it."""
    parent = Path(fetch.local).parent
    ends = (parent, parent / str(fetch.file.link))
    top = os.path.realpath(folder)
    if not (is_inside := all(Path(os.path.realpath(end)).is_relative_to(top) for end in ends)):
        warn(
            f"{fetch.file.path} is not fetched: it links to {fetch.file.link}, outside the outputs"
        )
    return is_inside


def _link(fetch: _Fetch) -> Verdict:
    local, target = Path(fetch.local), str(fetch.file.link)
    if local.is_symlink() and os.readlink(local) == target:
        return "current"
    if not fetch.may_replace or (local.is_dir() and not local.is_symlink()):
        return "kept"
    local.parent.mkdir(parents=True, exist_ok=True)
    local.unlink(missing_ok=True)
    local.symlink_to(target)
    return "fetched"
