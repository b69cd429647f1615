"""Lists and hashes what `--data` names. Only files that have changed are read again."""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
import shlex
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import DataSet
from bundle_runner.scripts.data_store import CHUNK_BYTES, hash_of
from bundler.config.files import cache_folder
from bundler.project.inventory import TOOLS_OWN
from bundler.project.secrets import has_credential_name
from bundler.scan.findings import Findings
from bundler.scan.layout import data_place
from bundler.scan.workspace import Workspace

MOST_FILES = 2_000_000
_FORMAT = 1
_REMEMBERED_VERSIONS = 8
# A file that changed this recently could change again within the same tick of its clock.
_SETTLED_NANOSECONDS = 2 * 10**9


class Item(NamedTuple):
    """A file, a link or an empty folder in a data set."""

    name: str
    kind: Literal["file", "program", "link", "folder"]
    size: int
    content: str  # The hashes of a file's chunks, joined; or where a link leads.
    modified: int = 0  # The time in nanoseconds, or 0 if the job does not need it.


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
        totals = _totals(path, is_left_out, with_times)
        place = data_place(workspace, path, base)
        found.append(DataSet(name, place, *totals, path.is_dir(), with_times))
    return tuple(found)


def _from_home(path: Path) -> str:
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)


def _totals(
    path: Path, is_left_out: Callable[[str], bool], with_times: bool
) -> tuple[str, int, int]:
    """The digest, the number of files and their size. With no change, no listing is read."""
    file = _memo_file(path).with_suffix(".timed" if with_times else ".totals")
    last = _read(file)
    if last and _listing_file(last["digest"]).exists():
        stamps = hashlib.sha256()
        for name, _, status in _walk(path, is_left_out):
            stamps.update(_stamp_with_name(path, name, status))
        if stamps.hexdigest() == last["stamps"]:
            return last["digest"], last["files"], last["size"]
    digest, items, stamps_hash = index(path, is_left_out, with_times)
    files, size = sum(item.kind != "folder" for item in items), sum(item.size for item in items)
    totals = {
        "format": _FORMAT,
        "stamps": stamps_hash,
        "digest": digest,
        "files": files,
        "size": size,
    }
    records.publish(file, json.dumps(totals).encode())
    return digest, files, size


def index(
    path: Path, is_left_out: Callable[[str], bool], with_times: bool
) -> tuple[str, list[Item], str | None]:
    """The digest, the listing, and a hash of all the stamps, unless one is too recent to trust."""
    memo = _read(_memo_file(path)) or {"files": {}, "versions": []}
    items, hashes, settled = [], {}, time.time_ns() - _SETTLED_NANOSECONDS
    stamps, is_settled = hashlib.sha256(), True
    for name, file, status in _walk(path, is_left_out):
        stamps.update(_stamp_with_name(path, name, status))
        is_settled &= status.st_ctime_ns < settled
        if stat.S_ISDIR(status.st_mode):
            items.append(Item(name, "folder", 0, ""))
        elif stat.S_ISLNK(status.st_mode):
            items.append(Item(name, "link", 0, _target_inside(path, name)))
        elif stat.S_ISREG(status.st_mode):
            stamp, known = _stamp(status), memo["files"].get(name)
            size, content = (
                (status.st_size, known[1]) if known and known[0] == stamp else _hash(file)
            )
            if status.st_ctime_ns < settled and size == status.st_size:
                hashes[name] = [stamp, content]
            item = Item(name, "program" if status.st_mode & 0o100 else "file", size, content)
            items.append(item._replace(modified=status.st_mtime_ns) if with_times else item)
        else:
            hint = "leave it out with --exclude"
            raise BundleError(f"--data: {file} is neither a file, a folder nor a link", hint)
    items.sort()
    rows = items if with_times else [item[:-1] for item in items]
    listing = json.dumps({"format": _FORMAT, "items": rows}, separators=(",", ":")).encode()
    digest = records.digest(listing)
    if not _listing_file(digest).exists():
        records.publish(_listing_file(digest), listing)
    versions = list(dict.fromkeys([digest, *memo["versions"]]))[:_REMEMBERED_VERSIONS]
    if (hashes, versions) != (memo["files"], memo["versions"]):
        memo = {"format": _FORMAT, "files": hashes, "versions": versions}
        records.publish(_memo_file(path), json.dumps(memo).encode())
    return digest, items, stamps.hexdigest() if is_settled else None


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _stamp_with_name(folder: Path, name: str, status: os.stat_result) -> bytes:
    target = _target_inside(folder, name) if stat.S_ISLNK(status.st_mode) else ""
    return f"{name}\0{target}\0{_stamp(status)}\0".encode(errors="surrogateescape")


def listing_of(digest: str) -> list[Item] | None:
    """Of a version that this machine has seen."""
    stored = _read(_listing_file(digest))
    return None if stored is None else [Item(*row) for row in stored["items"]]


def versions_of(path: Path) -> list[str]:
    """The digests that it has had here, the latest first."""
    return list((_read(_memo_file(path)) or {}).get("versions", []))


def _walk(
    path: Path, is_left_out: Callable[[str], bool]
) -> Iterator[tuple[str, str, os.stat_result]]:
    """Each name, with its path and status. Of folders, only the empty ones."""
    if not path.is_dir():
        yield path.name, str(path), path.stat()
        return
    folders, count = [""], 0
    for prefix in folders:
        is_empty = True
        with os.scandir(f"{path}/{prefix}") as entries:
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
                    yield name, entry.path, entry.stat(follow_symlinks=False)
        if is_empty and prefix:
            yield prefix[:-1], f"{path}/{prefix}", os.stat(f"{path}/{prefix}")


def _target_inside(folder: Path, name: str) -> str:
    link, top = folder / name, os.path.realpath(folder)
    target = os.path.realpath(link)
    if not Path(target).is_relative_to(top):
        raise BundleError(
            f"--data: {link} is a link to {target}, which is outside {folder}",
            "put the file itself there, or leave the link out with --exclude",
        )
    return os.path.relpath(target, posixpath.dirname(f"{top}/{name}"))


def _hash(file: str) -> tuple[int, str]:
    size, hashes = 0, []
    with open(file, "rb") as content:
        while chunk := content.read(CHUNK_BYTES):
            size += len(chunk)
            hashes.append(hash_of(chunk))
    return size, "".join(hashes) or hash_of(b"")


def _memo_file(path: Path) -> Path:
    return cache_folder("data") / f"of-{records.identify(str(path))}.json"


def _listing_file(digest: str) -> Path:
    return cache_folder("data") / f"{digest}.json"


def _read(file: Path) -> Any:
    with suppress(FileNotFoundError, ValueError):  # It is only a cache.
        stored = json.loads(file.read_bytes())
        return stored if stored["format"] == _FORMAT else None
    return None
