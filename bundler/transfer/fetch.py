"""Reads files from a host, and writes a listing of them into a folder here."""

from __future__ import annotations

import filecmp
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats import records
from bundle_runner.frozen import frozen
from bundler.config.files import state_folder
from bundler.transport.agent import Agent
from bundler.transport.base import FileInfo, Span, Store, begin
from bundler.transport.connect import with_reconnect

T = TypeVar("T")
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
    batches = in_batches(files, itemgetter(1), _LARGEST_SMALL, _BATCH_FILES)
    path_lists = ([path for path, _ in batch] for batch in batches)
    started = ((paths, begin(partial(read_small, paths))) for paths in path_lists)
    following = next(started, None)
    while following:
        paths, wait_for_contents = following
        contents = wait_for_contents()
        following = next(started, None)
        for path, content in zip(paths, contents, strict=True):
            yield read_file(store, Span(path)) if content is None else [content]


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


def pull(
    store: Store, owner_id: str, outputs: Iterable[Output], folder: Path, force: bool
) -> Iterator[tuple[str, Verdict]]:
    """A local file is replaced only if it is our own earlier copy, untouched, or with `force`."""
    memo = state_folder("pulls") / f"{owner_id}-{records.identify(str(folder))}.json"
    # Earlier releases kept one record for all of a job's destinations.
    stored = next(filter(Path.exists, (memo, memo.with_name(f"{owner_id}.json"))), None)
    pulled = records.decode(Pulled, stored.read_bytes(), str(stored), 1) if stored else Pulled()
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
        try:  # A file object would cost as much as writing a small file does.
            for chunk in content:
                while chunk:
                    chunk = chunk[os.write(descriptor, chunk) :]
        finally:
            os.close(descriptor)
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


def copy_folder(store: Store, folder: str, copy: Path) -> None:
    """Copies a folder from the host, and resumes an earlier copy. Raises OSError.

    The files keep their times, which tell outputs from inputs.
    """
    copy.mkdir(parents=True, exist_ok=True)
    missing = []
    for file in store.files_in(folder):
        size, modified = _stamp(file.below(copy)) or (0, None)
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
