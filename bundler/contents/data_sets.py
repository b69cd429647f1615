"""Lists and hashes what `--data` names. Only files that have changed are read again."""

from __future__ import annotations

import json
import os
import pickle
import posixpath
import re
import shlex
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import DataSet
from bundle_runner.scripts.data_store import CHUNK_BYTES, hash_of
from bundler.config.files import cache_folder
from bundler.project.inventory import TOOLS_OWN, is_settled, opened_folder, stamp_of
from bundler.project.secrets import with_credential_names
from bundler.scan.findings import Findings
from bundler.scan.layout import data_place
from bundler.scan.workspace import Workspace

MOST_FILES = 2_000_000
_FORMAT = 1
_REMEMBERED_VERSIONS = 8

# An entry of a listing, as a plain tuple since there may be millions: its name, its kind ("file",
# "program", "link" or "folder"), its size, and its chunks' hashes or where it links to. Its time in
# nanoseconds comes last, which a listing leaves out unless the job needs times.
Row = tuple[Any, ...]
# It takes a folder of the data set, as "" or "a/b/", and its entries. Gives the names to leave out.
LeftOut = Callable[[str, list[str]], Iterable[str]]
Stamp = int | str | None  # A link has its target. None makes the next build hash the file again.


class Totals(NamedTuple):
    """What a manifest says of one version of a data set."""

    digest: str
    files: int
    size: int


class _Memo(NamedTuple):
    """What the last build found in a data set."""

    format: int  # A memo from before this field fails to load, and is made again.
    stamps: dict[str, dict[str, Stamp]]  # By folder, and then by name.
    rows: bytes  # Their pickle, by name and with the times. Only a change needs it loaded.
    totals: dict[bool, Totals]  # By whether they cover the files' times.


def describe(
    workspace: Workspace, base: Path, findings: Findings, with_times: bool
) -> tuple[DataSet, ...]:
    """`base` is the folder that the job's working folder stands for."""
    project, selection, found = workspace.project, workspace.selection, []
    for path, is_relative in selection.data.items():
        left_out = partial(_left_out, workspace, findings, path)
        name = os.path.relpath(path, project.root) if is_relative else _from_home(path)
        totals = index(path, left_out, with_times)
        place = data_place(workspace, path, base)
        found.append(DataSet(name, place, *totals, path.is_dir(), with_times))
    return tuple(found)


def _left_out(
    workspace: Workspace, findings: Findings, path: Path, folder: str, names: list[str]
) -> Iterator[str]:
    selection, excluded = workspace.selection, set[str]()
    if selection.has_patterns:
        excluded = {name for name in names if selection.matches_exclude(path / folder / name)}
    yield from excluded
    for name in with_credential_names(folder, names):
        if name not in excluded and not selection.names_exactly(path / folder / name):
            shown = workspace.project.show(path / folder / name)
            message = f"--data holds {shown}, which has the name of a file of credentials"
            flag = shlex.quote(shown)
            hint = f"leave it out with --exclude {flag}, or send it with --include {flag}"
            findings.report("error", "secret-file", findings.root, message, hint)
            yield name


def _from_home(path: Path) -> str:
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)


def index(path: Path, left_out: LeftOut, with_times: bool) -> Totals:
    """Stores the data set's listing under its digest. With no change, it only reads each `stat`."""
    memo, stamps = _memo_of(path), _stamps_in(path, left_out)
    totals = memo.totals if stamps == memo.stamps else {}
    if with_times in totals and _listing_file(totals[with_times].digest).exists():
        return totals[with_times]
    rows, top = pickle.loads(memo.rows), path if path.is_dir() else path.parent
    mappings = Mappings()
    folders = stamps.keys() | memo.stamps.keys()
    for folder in sorted(each for each in folders if stamps.get(each) != memo.stamps.get(each)):
        now, before = stamps.get(folder, {}), memo.stamps.get(folder, {})
        for name in before.keys() - now.keys():
            del rows[folder + name]
        for name, stamp in sorted(now.items() - before.items()):
            if isinstance(stamp, str):
                rows[folder + name] = (folder + name, "link", 0, stamp, 0)
                continue
            status = os.stat(file := f"{top}/{folder}{name}")
            if not is_settled(status) or mappings.may_hide_writes(file, status):
                now[name] = None
            rows[folder + name] = _row_of(top, folder + name, status)
    rows = {name: rows[name] for name in sorted(rows)}
    listed = [row if with_times else row[:-1] for row in rows.values()]
    listing = json.dumps({"format": _FORMAT, "items": listed}, separators=(",", ":")).encode()
    digest, count = records.digest(listing), sum(row[1] != "folder" for row in listed)
    totals[with_times] = Totals(digest, count, sum(row[2] for row in listed))
    versions = list(dict.fromkeys([digest, *versions_of(path)]))[:_REMEMBERED_VERSIONS]
    records.publish(_listing_file(digest), listing)
    records.publish(
        _memo_file(path), pickle.dumps(_Memo(_FORMAT, stamps, pickle.dumps(rows), totals))
    )
    records.publish(
        _versions_file(path), json.dumps({"format": _FORMAT, "versions": versions}).encode()
    )
    return totals[with_times]


class Mappings:
    """Tells which files a write through `mmap` could change without changing their times."""

    def __init__(self) -> None:
        self._are_visible = sys.platform == "linux" and os.path.exists("/proc/self/maps")
        self._mapped, self._in_memory = _mapped_inodes(), _memory_devices()
        self._is_flushed: dict[int, bool] = {}  # By device.

    def may_hide_writes(self, file: str, status: os.stat_result) -> bool:
        """Must be called before the file is read."""
        if not stat.S_ISREG(status.st_mode):
            return False
        if not self._are_visible or status.st_ino in self._mapped:
            return True
        if status.st_dev in self._in_memory:
            return True
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            return False
        # /proc hides other users' mappings. After a flush, their next write changes the time.
        if status.st_dev not in self._is_flushed:
            self._is_flushed[status.st_dev] = _flush_file_system(file)
        return not self._is_flushed[status.st_dev]


def _flush_file_system(file: str) -> bool:
    import ctypes

    with open(file, "rb", 0) as opened:
        return not ctypes.CDLL(None).syncfs(opened.fileno())


def _mapped_inodes() -> set[int]:
    """The files that a process may write through `mmap`, which changes a time only at first."""
    inodes: set[int] = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):  # The process has ended, or is another user's.
            inodes.update(map(int, re.findall(rb" .w.s \w+ \S+ (\d+)", maps.read_bytes())))
    return inodes


def _memory_devices() -> set[int]:
    """The tmpfs mounts, on which a write through `mmap` may change no time at all."""
    with suppress(FileNotFoundError):
        mounts = Path("/proc/self/mountinfo").read_bytes()
        found = re.findall(rb"(?m)^\d+ \d+ (\d+):(\d+) .* - tmpfs ", mounts)
        return {os.makedev(int(major), int(minor)) for major, minor in found}
    return set()


def listing_of(digest: str) -> list[Row] | None:
    """Returns None unless this machine has seen that version."""
    with suppress(FileNotFoundError, ValueError):  # It is only a cache.
        return list(map(tuple, json.loads(_listing_file(digest).read_bytes())["items"]))
    return None


def versions_of(path: Path) -> list[str]:
    """The digests that the data set has had here, the latest first."""
    with suppress(FileNotFoundError, ValueError):
        return list(json.loads(_versions_file(path).read_bytes())["versions"])
    return []


def _versions_file(path: Path) -> Path:
    return _memo_file(path).with_suffix(".json")


def _memo_of(path: Path) -> _Memo:
    with suppress(Exception):  # It is only a cache: whatever is wrong with it, it is made again.
        return _Memo(*pickle.loads(_memo_file(path).read_bytes()))
    return _Memo(_FORMAT, {}, pickle.dumps({}), {})


def _memo_file(path: Path) -> Path:
    return cache_folder("data") / f"of-{records.identify(str(path))}.memo"


def _stamps_in(path: Path, left_out: LeftOut) -> dict[str, dict[str, Stamp]]:
    """For each folder, the stamps of its files, its links and its empty folders."""
    if not path.is_dir():
        return {"": {path.name: hash(stamp_of(path.stat()))}}
    found: dict[str, dict[str, Stamp]] = {}
    folders, count = [""], 0
    for folder in folders:
        with opened_folder(f"{path}/{folder}") as descriptor, os.scandir(descriptor) as listing:
            entries = {each.name: each for each in islice(listing, MOST_FILES + 1 - count)}
            if (count := count + len(entries)) > MOST_FILES:
                hint = "pack it into a few archives, or link the host's copy with --mount"
                raise BundleError(f"--data: {path} has over {MOST_FILES:,} files, the limit", hint)
            for name in TOOLS_OWN & entries.keys():
                del entries[name]
            for name in list(left_out(folder, list(entries))):
                del entries[name]
            stamps = found[folder] = {}
            for name, entry in entries.items():
                if entry.is_symlink():
                    stamps[name] = _target_inside(path, folder + name)
                elif entry.is_dir():
                    folders.append(f"{folder}{name}/")
                else:
                    stamps[name] = hash(stamp_of(entry.stat()))
            if folder and not entries:
                parent, slash, name = folder[:-1].rpartition("/")
                found[parent + slash][name] = hash(stamp_of(os.stat(descriptor)))
    return found


def _target_inside(folder: Path, name: str) -> str:
    link, top = folder / name, os.path.realpath(folder)
    target = os.path.realpath(link)
    if not Path(target).is_relative_to(top):
        raise BundleError(
            f"--data: {link} is a link to {target}, which is outside {folder}",
            "put the file itself there, or leave the link out with --exclude",
        )
    return os.path.relpath(target, posixpath.dirname(f"{top}/{name}"))


def _row_of(folder: Path, name: str, status: os.stat_result) -> Row:
    if stat.S_ISDIR(status.st_mode):
        return name, "folder", 0, "", 0
    if not stat.S_ISREG(status.st_mode):
        message = f"--data: {folder / name} is neither a file, a folder nor a link"
        raise BundleError(message, "leave it out with --exclude")
    size, hashes = 0, []
    with open(f"{folder}/{name}", "rb") as content:
        while chunk := content.read(CHUNK_BYTES):
            size += len(chunk)
            hashes.append(hash_of(chunk))
    kind = "program" if status.st_mode & 0o100 else "file"
    return name, kind, size, "".join(hashes) or hash_of(b""), status.st_mtime_ns


def _listing_file(digest: str) -> Path:
    return cache_folder("data") / f"{digest}.json"
