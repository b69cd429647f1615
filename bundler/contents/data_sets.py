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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import DataSet
from bundle_runner.scripts.data_store import CHUNK_BYTES, hash_of
from bundler.config.files import cache_folder
from bundler.project.inventory import TOOLS_OWN, is_settled, stamp_of
from bundler.project.secrets import has_credential_name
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


class Totals(NamedTuple):
    """What a manifest says of one version of a data set."""

    digest: str
    files: int
    size: int


class _Memo(NamedTuple):
    """What the last build found in a data set."""

    stamps: dict[str, int | str | None]  # By name. None makes the next build hash the file again.
    rows: bytes  # Their pickle, by name and with the times. Only a change needs it loaded.
    totals: dict[bool, Totals]  # By whether they cover the files' times.


def describe(
    workspace: Workspace, base: Path, findings: Findings, with_times: bool
) -> tuple[DataSet, ...]:
    """`base` is the folder that the job's working folder stands for."""
    project, selection, found = workspace.project, workspace.selection, []
    for path, is_relative in selection.data.items():

        def is_left_out(name: str, path: Path = path) -> bool:
            if selection.has_patterns and selection.matches_exclude(path / name):
                return True
            if has_credential_name(name) and not selection.names_exactly(path / name):
                shown = project.show(path / name)
                message = f"--data holds {shown}, which has the name of a file of credentials"
                flag = shlex.quote(shown)
                hint = f"leave it out with --exclude {flag}, or send it with --include {flag}"
                findings.report("error", "secret-file", findings.root, message, hint)
                return True
            return False

        name = os.path.relpath(path, project.root) if is_relative else _from_home(path)
        totals = index(path, is_left_out, with_times)
        place = data_place(workspace, path, base)
        found.append(DataSet(name, place, *totals, path.is_dir(), with_times))
    return tuple(found)


def _from_home(path: Path) -> str:
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)


def index(path: Path, is_left_out: Callable[[str], bool], with_times: bool) -> Totals:
    """Stores the data set's listing under its digest. With no change, it only reads each `stat`."""
    memo = _memo_of(path)
    stamps: dict[str, int | str | None] = {
        name: _target_inside(path, name) if stat.S_ISLNK(status.st_mode) else hash(stamp_of(status))
        for name, status in _walk(path, is_left_out)
    }
    totals = memo.totals if stamps == memo.stamps else {}
    if with_times in totals and _listing_file(totals[with_times].digest).exists():
        return totals[with_times]
    rows, folder = pickle.loads(memo.rows), path if path.is_dir() else path.parent
    mappings = Mappings()
    for name in sorted(name for name, stamp in stamps.items() if stamp != memo.stamps.get(name)):
        if isinstance(target := stamps[name], str):
            rows[name] = (name, "link", 0, target, 0)
            continue
        status = os.stat(f"{folder}/{name}")
        if not is_settled(status) or mappings.may_hide_writes(f"{folder}/{name}", status):
            stamps[name] = None
        rows[name] = _row_of(folder, name, status)
    rows = {name: rows[name] for name in sorted(stamps)}
    listed = [row if with_times else row[:-1] for row in rows.values()]
    listing = json.dumps({"format": _FORMAT, "items": listed}, separators=(",", ":")).encode()
    digest, count = records.digest(listing), sum(row[1] != "folder" for row in listed)
    totals[with_times] = Totals(digest, count, sum(row[2] for row in listed))
    versions = list(dict.fromkeys([digest, *versions_of(path)]))[:_REMEMBERED_VERSIONS]
    records.publish(_listing_file(digest), listing)
    records.publish(_memo_file(path), pickle.dumps(_Memo(stamps, pickle.dumps(rows), totals)))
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
    return _Memo({}, pickle.dumps({}), {})


def _memo_file(path: Path) -> Path:
    return cache_folder("data") / f"of-{records.identify(str(path))}.memo"


def _walk(path: Path, is_left_out: Callable[[str], bool]) -> Iterator[tuple[str, os.stat_result]]:
    """Each name, with its status. Of folders, only the empty ones."""
    if not path.is_dir():
        yield path.name, path.stat()
        return
    folders, count = [""], 0
    for prefix in folders:
        is_empty = True
        with _listing(f"{path}/{prefix}") as entries:
            for entry in entries:
                name, count = prefix + entry.name, count + 1
                if count > MOST_FILES:
                    hint = "pack it into a few archives, or link the host's copy with --mount"
                    raise BundleError(
                        f"--data: {path} has over {MOST_FILES:,} files, the limit", hint
                    )
                if entry.name in TOOLS_OWN or is_left_out(name):
                    continue
                is_empty = False
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{name}/")
                else:
                    yield name, entry.stat(follow_symlinks=False)
        if is_empty and prefix:
            yield prefix[:-1], os.stat(f"{path}/{prefix}")


@contextmanager
def _listing(folder: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    """With an open folder, the kernel does not walk the whole path for each `stat`."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with os.scandir(descriptor) as entries:
            yield entries
    finally:
        os.close(descriptor)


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
