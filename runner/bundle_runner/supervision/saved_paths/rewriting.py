"""Changes the paths in a link, a text, a pickle, a checkpoint of torch or MLflow's database."""

from __future__ import annotations

import io
import json
import os
import re
import stat
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats import records, rundir
from bundle_runner.mlflow_paths import move_artifacts
from bundle_runner.supervision.reused_files import is_small
from bundle_runner.supervision.saved_paths.pickles import NothingToChange, copy_changed
from bundle_runner.supervision.saved_paths.search import is_zip

_Change = Callable[[str], str]

# No text has these bytes. Other binary files are not changed, since they store lengths.
_BINARY = re.compile(rb"[\x00-\x07\x0e-\x1a\x1c-\x1f]")
_ESCAPED_PATH = re.compile(r'(?:\\/[^"\\/\n]*)+')  # As pandas writes JSON.
_PATH_IN_YAML = re.compile(r"(python/object/apply:pathlib\.[\w.]*Path\n)(( *- ).*\n(?:\3.*\n)*)")


def rewrite(file: Path, change: _Change) -> bool:
    """Says whether it has changed the file, which keeps its time, since code may go by that."""
    if file.is_symlink():
        return _rewrite_link(file, change)
    status = file.stat()
    file.chmod(status.st_mode | stat.S_IWUSR)
    with open(file, "rb") as stream:
        start = stream.read(16)
    if re.match(rb"\x80[\x02-\x05]", start):
        is_changed = _rewrite_pickle(file, change)
    elif start.startswith(b"PK") and is_zip(file):
        is_changed = _rewrite_torch(file, change)
    elif start == b"SQLite format 3\0":
        is_changed = _rewrite_mlflow(file, change)
    else:
        is_changed = _rewrite_text(file, change)
    file.chmod(status.st_mode)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    return is_changed


def _rewrite_link(link: Path, change: _Change) -> bool:
    target = os.readlink(link)
    if is_changed := change(target) != target:
        link.unlink()
        link.symlink_to(change(target))
    return is_changed


def _rewrite_text(file: Path, change: _Change) -> bool:
    """A large text stays as it is, since an index may hold the offsets of its lines."""
    data = file.read_bytes() if is_small(file) else b""
    with suppress(UnicodeDecodeError):
        text = "" if _BINARY.search(data) else data.decode()
        if (new := _changed_text(text, change)) != text:
            file.write_bytes(new.encode(errors="surrogateescape"))
            return True
    return False


def _changed_text(text: str, change: _Change) -> str:
    def escaped(match: re.Match[str]) -> str:
        return change(match[0].replace("\\/", "/")).replace("/", "\\/")

    def in_parts(match: re.Match[str]) -> str:
        tag, lines, dash = match.groups()
        parts = [line.removeprefix(dash) for line in lines.splitlines()]
        path = os.path.join(*(part.strip("'") for part in parts))
        is_plain = not re.search(r"""['"]""", path) and path.startswith("/")
        is_folded = match.string.startswith(" " * len(dash), match.end())
        if is_folded or not is_plain or change(path) == path:
            return match[0]
        return f"{tag}{dash}{json.dumps(change(path), ensure_ascii=False)}\n"

    return change(_ESCAPED_PATH.sub(escaped, _PATH_IN_YAML.sub(in_parts, text)))


def _rewrite_mlflow(file: Path, change: _Change) -> bool:
    """Changes only MLflow's tables. Skips a database with a journal, which SQLite would delete."""
    before = rundir.stamp(file)
    if not any(os.path.lexists(f"{file}-{journal}") for journal in ("wal", "journal")):
        with suppress(ImportError):  # A Python may be built without SQLite.
            move_artifacts(file, is_database=True, moved=change)
    return rundir.stamp(file) != before


def _rewrite_pickle(file: Path, change: _Change) -> bool:
    try:
        with open(file, "rb") as stream, records.replacing(file) as output:
            copy_changed(stream, output, change)
    except NothingToChange:
        return False
    return True


def _rewrite_torch(file: Path, change: _Change) -> bool:
    """The new pickle is appended to the zip, so that the tensors keep their aligned offsets."""
    try:
        with zipfile.ZipFile(file) as archive:
            name = next(each for each in archive.namelist() if each.partition("/")[2] == "data.pkl")
            copy_changed(io.BytesIO(archive.read(name)), new := io.BytesIO(), change)
    except (zipfile.BadZipFile, StopIteration, NothingToChange):
        return False
    with zipfile.ZipFile(file, "a") as archive:
        archive.filelist.remove(archive.NameToInfo.pop(name))
        archive.writestr(zipfile.ZipInfo(name), new.getvalue())
    return True
