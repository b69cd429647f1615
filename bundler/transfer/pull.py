"""Writes a job's outputs into a folder here. Each file is one whole version, or is not written."""

from __future__ import annotations

import errno
import filecmp
import hashlib
import itertools
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import field
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from bundle_runner.errors import BundleError, HostError, warn
from bundle_runner.formats import records
from bundle_runner.frozen import frozen
from bundle_runner.guard.table import folded
from bundle_runner.mlflow_paths import holds_paths
from bundle_runner.system.lease import is_dead, this_process
from bundler.config.files import state_folder
from bundler.transfer import trackers
from bundler.transfer.fetch import PIECE_BYTES, Output, read_file, read_files, stamp_here
from bundler.transfer.open_outputs import REPORT_SECONDS, Reports, is_log, running_among
from bundler.transport.agent import Agent
from bundler.transport.base import FileInfo, Piece, Span, Stamp, Store
from bundler.transport.connect import with_reconnect

# kept: the local file differs, and is not ours. changing: the job has it open, or wrote to it
# during every try. clashing: this file system takes its name and another output's for one.
Verdict = Literal["fetched", "current", "kept", "changing", "unreadable", "clashing"]
_TRIES, _PAUSE_SECONDS = 3, 0.3
_PARTIAL = ".bundle-partial "  # The id of the writing process follows this prefix.
# Lustre keeps whole seconds, so a new file may change again and keep its time. The next pull
# fetches such a file once more. This allows for the difference between two clocks.
_RECENT_NANOSECONDS = 30 * 10**9
_TOO_RECENT = (-1, -1)
_COMPARED_BYTES = 4096
_GONE = (errno.ENOENT, errno.ENOTDIR)


@frozen
class Pulled:
    """For each file that was fetched: its size and time there, then its size and time here."""

    files: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # For each folder here, the host's folders that its files came from.
    origins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    format: int = 1


class _Wanted(NamedTuple):
    """An output that is not here yet. Making Paths would take as long as writing the files."""

    folder: str
    name: str
    remote: str
    file: FileInfo
    replaceable: tuple[int, ...]  # The stamp of a local file that may be replaced.
    home: str | None
    is_log: bool
    sha256: str | None = None  # Of the whole file, when it had the size and time in `file`.
    is_as_listed: bool = True

    def with_stamp(self, stamp: Stamp) -> _Wanted:
        file = self.file._replace(size=stamp[0], modified=stamp[1])
        return self._replace(file=file, is_as_listed=False)

    @property
    def local(self) -> str:
        return f"{self.folder}/{self.name}"


class _NotWhole(Exception):
    """The file on the host has changed while it was read, or could not be read."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece


def pull(
    store: Store, owner_id: str, outputs: Iterable[Output], folder: Path, force: bool
) -> dict[str, Verdict]:
    """Without `force`, a local file is replaced only if it is as it was sent, or last fetched.

    A file that the job has removed since it was listed gets no verdict.
    """
    memo, pulled = _memo_of(owner_id, folder)
    puller, listed = _Puller(store, pulled), list(outputs)
    hidden = [str(folder / each.file.path) for each in listed if each.file.is_hidden]
    puller.verdicts |= dict.fromkeys(hidden, "unreadable")
    try:
        outputs = [each for each in listed if not each.file.is_hidden]
        outputs = trackers.kept_apart(outputs, str(folder), owner_id, puller.is_own)
        paths = [each.file.below(str(folder)) for each in outputs]
        clashing = _clashing(set(paths), folder)
        puller.verdicts |= dict.fromkeys(clashing, "clashing")
        outputs = [each for each, path in zip(outputs, paths, strict=True) if path not in clashing]
        wanted = puller.not_current(outputs, str(folder), force)
        puller.fetch_files([each for each in wanted if not each.file.link])
        # Links come last, so that nothing is written through one.
        for each in wanted:
            if each.file.link and _stays_inside(each, folder):
                puller.make_link(each)
        puller.remove_outdated()
    except OSError as error:
        message = f"cannot write {error.filename or folder}: {error.strerror}"
        raise BundleError(message, "pull into another folder with --to") from None
    finally:
        records.publish(memo, records.encode(pulled))
    if logs := [path for path in puller.open_logs if puller.verdicts.get(path) == "fetched"]:
        names = ", ".join(map(os.path.relpath, logs))
        warn(f"the job may not have finished these, so they are as far as it has written: {names}")
    return puller.verdicts


def to_fetch(
    store: Store, owner_id: str, outputs: Iterable[Output], folder: Path
) -> dict[str, int]:
    """The local path and the size of each file that `pull` would look at, since it is not here."""
    puller = _Puller(store, _memo_of(owner_id, folder)[1])
    outputs = trackers.kept_apart(list(outputs), str(folder), owner_id, puller.is_own)
    return {each.local: each.file.size for each in puller.not_current(outputs, str(folder), False)}


def never_pulled(outputs: Iterable[Output]) -> list[Output]:
    """Those that have no copy here of their present version."""
    copies: dict[str, set[tuple[int, ...]]] = {}  # By the path on the host.
    for memo in state_folder("pulls").glob("*.json"):
        with suppress(BundleError):
            pulled = _load(memo)
            for local, stamps in pulled.files.items():
                folder, _, name = local.rpartition("/")
                for origin in pulled.origins.get(folder, ()) if os.path.lexists(local) else ():
                    copies.setdefault(f"{origin}/{name}", set()).add(stamps[:2])
    return [
        o for o in outputs if copies.get(o.remote, set()).isdisjoint((o.file[1:3], _TOO_RECENT))
    ]


def _memo_of(owner_id: str, folder: Path) -> tuple[Path, Pulled]:
    memo = state_folder("pulls") / f"{owner_id}-{records.identify(str(folder))}.json"
    # Earlier releases kept one record for all of a job's destinations.
    stored = next(filter(Path.exists, (memo, memo.with_name(f"{owner_id}.json"))), None)
    return memo, _load(stored) if stored else Pulled()


def _clashing(paths: Collection[str], folder: Path) -> set[str]:
    """Those that differ from another only in case or Unicode form, if the folder ignores that."""
    counts = Counter(map(folded, paths))
    if len(counts) == len(paths):
        return set()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".bundle-case-") as probe:
        is_one = os.path.exists(folder / os.path.basename(probe.name).upper())
    return {path for path in paths if is_one and counts[folded(path)] > 1}


def _load(memo: Path) -> Pulled:
    return records.decode(Pulled, memo.read_bytes(), str(memo), 1)


def _copies_of_other_outputs(store: Store, stamps: dict[str, tuple[int, ...]]) -> set[str]:
    """Those of the local files, given with their stamps, that some pull could fetch again.

    A purge may have taken the original, and then the local file is the only copy.
    """
    originals: dict[str, str] = {}  # Each with its local copy.
    memos = state_folder("pulls").glob("*.json") if stamps else ()
    for memo in sorted(memos, key=lambda memo: -memo.stat().st_mtime):
        with suppress(BundleError):  # Another job's damaged record only protects more files.
            pulled = _load(memo)
            for local in (
                path for path, its in pulled.files.items() if its[2:] == stamps.get(path)
            ):
                folder, _, name = local.rpartition("/")
                originals |= {f"{each}/{name}": local for each in pulled.origins.get(folder, ())}
        if len(set(originals.values())) == len(stamps):
            break
    sizes = with_reconnect(partial(store.sizes, list(originals))) if originals else []
    found = zip(originals.items(), sizes, strict=True)
    # The other job may have run on this machine.
    return {local for (path, local), size in found if size is not None or os.path.lexists(path)}


def _has_hash(file: str, start: str | None) -> bool:
    if not start or os.path.islink(file) or not os.path.isfile(file):
        return False
    digest = hashlib.sha256()
    with open(file, "rb") as stream:
        while chunk := stream.read(PIECE_BYTES):
            digest.update(chunk)
    return digest.hexdigest().startswith(start)


def errors_of(verdicts: Mapping[str, Verdict], hint_for_kept: str) -> Iterator[BundleError]:
    """One error for each reason why files were not fetched."""
    for verdict, kind, what, hint in (
        ("kept", BundleError, "these differ here, and were left as they are", hint_for_kept),
        ("changing", HostError, "the job may still be writing these", "pull again later"),
        (
            "unreadable",
            HostError,
            "the host cannot read these",
            "check their permissions there, or on NFS pull again in a minute",
        ),
        (
            "clashing",
            BundleError,
            "these would be one file here, since their names differ only in case or Unicode form",
            "fetch each into a folder of its own, with --only NAME --to DIR",
        ),
    ):
        if files := [path for path, its in verdicts.items() if its == verdict]:
            yield kind(f"{what}: {', '.join(files)}", hint)


class _Puller:
    def __init__(self, store: Store, pulled: Pulled) -> None:
        self._store, self._stamps, self._origins = store, pulled.files, pulled.origins
        self._partial = f"{_PARTIAL}{this_process()}-{os.urandom(4).hex()}"
        self._running: set[str] = set()  # The folders of the tasks that are running.
        self._outdated: set[str] = set()  # Places whose files have moved to their tasks' folders.
        self.open_logs: list[str] = []
        self.verdicts: dict[str, Verdict] = {}

    def is_own(self, local: str, output: Output) -> bool:
        return local in self._stamps or _has_hash(local, output.sent_hash)

    def not_current(self, outputs: Iterable[Output], top: str, force: bool) -> list[_Wanted]:
        wanted, is_folder, unknown = [], cache(os.path.isdir), {}
        for remote, file, sent_hash, home, is_a_log, moved_from in outputs:
            if moved_from:
                self._outdated.add(f"{top}/{moved_from}")
            local = file.below(top)
            folder, _, name = local.rpartition("/")
            here = stamp_here(local) if is_folder(f"{folder}/") else ()
            before = self._stamps.get(local, ())
            is_ours = bool(here) and before[2:] == here
            if is_ours and before[:2] == file[1:3]:
                self.verdicts[local] = "current"
                continue
            may_replace = not here or is_ours or force or _has_hash(local, sent_hash)
            replaceable, is_a_log = here if may_replace else (), is_a_log or is_log(name)
            wanted.append(_Wanted(folder, name, remote, file, replaceable, home, is_a_log))
            if not may_replace:
                unknown[local] = here
        if fetched := _copies_of_other_outputs(self._store, unknown):
            return [
                each._replace(replaceable=unknown[each.local]) if each.local in fetched else each
                for each in wanted
            ]
        return wanted

    def fetch_files(self, wanted: Sequence[_Wanted]) -> None:
        folders = {each.folder or "/" for each in wanted}
        for folder in folders.union(map(os.path.dirname, folders)):
            _remove_partials_of_dead_pulls(folder)
        wanted = sorted(self._without_open_files(wanted), key=lambda each: each.folder)
        wanted = [each for each in wanted if not self._extend(each)]
        for tried in range(1, _TRIES + 1):
            wanted = self._try(wanted)
            if wanted and tried == _TRIES - 1:
                wanted = self._with_hashes_of_logs(wanted)
            time.sleep(_PAUSE_SECONDS if wanted and tried < _TRIES else 0)

    def remove_outdated(self) -> None:
        """An earlier pull's copy of one task's file would pass for the result of them all."""
        if set(self.verdicts.values()) <= {"fetched", "current"}:
            for local in self._outdated:
                if self._stamps.get(local, ())[2:] == stamp_here(local) != ():
                    os.unlink(local)
                    del self._stamps[local]

    def make_link(self, link: _Wanted) -> None:
        local, target = Path(link.local), str(link.file.link)
        if local.is_symlink() and os.readlink(local) == target:
            self._note(link, "current", (*link.file[1:3], *stamp_here(link.local)))
        elif not _may_replace(link, link.local) or (local.is_dir() and not local.is_symlink()):
            self._note(link, "kept", ())
        else:
            local.parent.mkdir(parents=True, exist_ok=True)
            local.unlink(missing_ok=True)
            local.symlink_to(target)
            self._note(link, "fetched", (*link.file[1:3], *stamp_here(link.local)))

    def _without_open_files(self, wanted: Sequence[_Wanted]) -> Sequence[_Wanted]:
        """An open log is fetched, unless the job has begun to write it anew since the last pull."""
        self._running = running_among(self._store, {each.home for each in wanted if each.home})
        lately = time.time_ns() - _RECENT_NANOSECONDS
        if any(each.home in self._running and each.file.modified > lately for each in wanted):
            time.sleep(REPORT_SECONDS)
        reports, closed = {home: Reports(self._store, home) for home in self._running}, []
        for each in wanted:
            report = reports.get(each.home or "")
            is_open = report and report.may_be_open(each.remote)
            has_shrunk = each.file.size < self._stamps.get(each.local, (0,))[0]
            if is_open and (has_shrunk or not each.is_log):
                self.verdicts[each.local] = "changing"
            else:
                closed.append(each)
                self.open_logs += [each.local] if is_open else []
        return closed

    def _extend(self, wanted: _Wanted) -> bool:
        """Says whether it has added the new events to a TensorBoard file that is here in part.

        TensorBoard keeps the file open, so it would not see one that has replaced it.
        """
        is_here = "tfevents" in wanted.name and os.path.isfile(wanted.local)
        size = os.path.getsize(wanted.local) if is_here and not os.path.islink(wanted.local) else 0
        if not 0 < size < wanted.file.size:
            return False
        start = max(size - _COMPARED_BYTES, 0)
        with open(wanted.local, "r+b") as file:
            span = Span(wanted.remote, start, size - start)
            if with_reconnect(partial(self._store.read, [span])) != [
                os.pread(file.fileno(), size - start, start)
            ]:
                return False
            file.seek(size)
            file.writelines(read_file(self._store, Span(wanted.remote, size)))
        self._note(wanted, "fetched", (*wanted.file[1:3], *stamp_here(wanted.local)))
        return True

    def _try(self, wanted: Sequence[_Wanted]) -> list[_Wanted]:
        """Returns those that have changed on the host, with their new stamps."""
        changed = []
        contents = read_files(self._store, [(each.remote, each.file.size) for each in wanted])
        for folder, files in itertools.groupby(wanted, lambda each: each.folder):
            with self._writing_into(folder or "/") as place:
                for each, pieces in zip(files, contents, strict=False):
                    try:
                        self._fetch(each, pieces, place)
                    except _NotWhole as failure:
                        changed += self._to_try_again(each, failure.piece)
        return changed

    def _to_try_again(self, wanted: _Wanted, piece: Piece) -> list[_Wanted]:
        if piece.errno in _GONE:
            self.verdicts.pop(wanted.local, None)
        elif piece.errno not in (None, errno.ESTALE):  # On NFS, a replaced file is stale.
            self.verdicts[wanted.local] = "unreadable"
        else:
            self.verdicts[wanted.local] = "changing"
            return [wanted if piece.errno else wanted.with_stamp(piece.stamp)]
        return []

    def _with_hashes_of_logs(self, wanted: Sequence[_Wanted]) -> Sequence[_Wanted]:
        """A log may never stop growing. With its hash, it can be fetched as it is now."""
        if not isinstance(self._store, Agent):
            return wanted
        logs = [each.remote for each in wanted if each.is_log]
        hashes = dict(zip(logs, with_reconnect(partial(self._store.hash_texts, logs)), strict=True))
        return [
            each.with_stamp(found[0])._replace(sha256=found[1])
            if (found := hashes.get(each.remote))
            else each
            for each in wanted
        ]

    @contextmanager
    def _writing_into(self, folder: str) -> Iterator[str]:
        """A new folder is filled under another name. Renaming each file would double the time."""
        if os.path.isdir(folder):
            yield folder
            return
        place = os.path.join(os.path.dirname(folder), self._partial)
        os.makedirs(place)
        try:
            yield place
        finally:
            try:
                os.rename(place, folder)
            except OSError as error:
                shutil.rmtree(place)
                raise OSError(error.errno, error.strerror, folder) from None

    def _fetch(self, wanted: _Wanted, pieces: Iterable[Piece], place: str) -> None:
        target = f"{place}/{wanted.name}"
        arriving, descriptor = self._create(target, place, wanted.file.is_executable)
        is_direct = arriving == target
        try:
            try:  # A file object would cost as much as writing a small file does.
                there = _write_one_version(descriptor, wanted, pieces)
            finally:
                os.close(descriptor)
            # If the job writes this file in place, only the listed version is known to be closed.
            is_newer = not wanted.is_as_listed or there != wanted.file[1:3]
            if is_newer and wanted.home in self._running and not wanted.is_log:
                reports = Reports(self._store, wanted.home or "")
                if reports.may_be_open(wanted.remote, or_lately=True):
                    raise _NotWhole(Piece(stamp=there))
            if wanted.home and holds_paths(wanted.remote):
                trackers.relocate_artifacts(arriving, wanted.remote, wanted.home, wanted.folder)
            verdict = "fetched" if is_direct else _publish(arriving, target, wanted)
        except BaseException:
            Path(arriving).unlink(missing_ok=True)
            raise
        self._note(wanted, verdict, (*there, *stamp_here(target)))

    def _create(self, target: str, place: str, is_executable: bool) -> tuple[str, int]:
        """The path and descriptor of a new file. In a new folder, that is the target itself."""
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if is_executable else 0o666
        if place.endswith(self._partial):
            try:  # This runs for every file, and `suppress` is slower.
                return target, os.open(target, flags, mode)
            except FileExistsError:
                pass
        partial_file = f"{place}/{self._partial}"
        return partial_file, os.open(partial_file, flags, mode)

    def _note(self, wanted: _Wanted, verdict: Verdict, stamps: tuple[int, ...]) -> None:
        self.verdicts[wanted.local] = verdict
        if verdict != "kept":
            if stamps[1] % 10**9 == 0 and stamps[1] > time.time_ns() - _RECENT_NANOSECONDS:
                stamps = (*_TOO_RECENT, *stamps[2:])
            self._stamps[wanted.local] = stamps
            origin, known = wanted.remote.rpartition("/")[0], self._origins.get(wanted.folder, ())
            if origin not in known:
                self._origins[wanted.folder] = (*known, origin)


def _write_one_version(descriptor: int, wanted: _Wanted, pieces: Iterable[Piece]) -> Stamp:
    """Raises _NotWhole unless the bytes have the known hash, or the file's stamp never changes."""
    stamp, written = wanted.file[1:3], 0
    digest = hashlib.sha256() if wanted.sha256 else None
    for piece in pieces:
        if not (written or digest) and len(piece.data) == PIECE_BYTES < piece.stamp[0]:
            stamp = piece.stamp  # It may be newer than the listing, and later pieces confirm it.
        if piece.errno or not (digest or piece.stamp == stamp):
            raise _NotWhole(piece)
        data = piece.data[: stamp[0] - written]
        written += len(data)
        if digest:
            digest.update(data)
        while data:
            data = data[os.write(descriptor, data) :]
    if written != stamp[0] or (digest and digest.hexdigest() != wanted.sha256):
        raise _NotWhole(piece)
    return stamp


def _may_replace(wanted: _Wanted, file: str) -> bool:
    """This is asked last of all, since the user may write the file during a long download."""
    return stamp_here(file) in ((), wanted.replaceable)


def _publish(arrived: str, file: str, wanted: _Wanted) -> Verdict:
    if _may_replace(wanted, file):
        os.replace(arrived, file)
        return "fetched"
    is_same = os.path.isfile(file) and filecmp.cmp(arrived, file, False)
    os.unlink(arrived)
    return "current" if is_same else "kept"


def _remove_partials_of_dead_pulls(folder: str) -> None:
    with suppress(OSError):  # The folder may be new, or another pull may be cleaning it too.
        for name in os.listdir(folder):
            if name.startswith(_PARTIAL) and is_dead(name[len(_PARTIAL) :].rpartition("-")[0]):
                path = os.path.join(folder, name)
                (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)


def _stays_inside(link: _Wanted, folder: Path) -> bool:
    """The host chose the target, and a later pull would write through it."""
    ends = (f"{link.folder}/", os.path.join(f"{link.folder}/", str(link.file.link)))
    top = os.path.realpath(folder)
    if not (is_inside := all(Path(os.path.realpath(end)).is_relative_to(top) for end in ends)):
        warn(f"{link.file.path} is not fetched: it links to {link.file.link}, outside the outputs")
    return is_inside
