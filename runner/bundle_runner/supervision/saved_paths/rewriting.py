"""Changes the paths in a link, a text, a pickle or one of torch's checkpoints."""

from __future__ import annotations

import io
import os
import re
import stat
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats import records
from bundle_runner.supervision.reused_files import is_small
from bundle_runner.supervision.saved_paths.pickles import edits_of, write_edited
from bundle_runner.supervision.saved_paths.search import is_zip

_Change = Callable[[str], str]

# No text has these bytes. Other binary files are not changed, since they store lengths.
_BINARY = re.compile(rb"[\x00-\x07\x0e-\x1a\x1c-\x1f]")


def rewrite(file: Path, change: _Change) -> bool:
    """Says whether it has changed the file, which keeps its time, since code may go by that."""
    if file.is_symlink():
        return _rewrite_link(file, change)
    status = file.stat()
    file.chmod(status.st_mode | stat.S_IWUSR)
    with open(file, "rb") as stream:
        start = stream.read(2)
    if re.match(rb"\x80[\x02-\x05]", start):
        is_changed = _rewrite_pickle(file, change)
    elif start == b"PK" and is_zip(file):
        is_changed = _rewrite_torch(file, change)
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
        if (new := change(text)) != text:
            file.write_bytes(new.encode(errors="surrogateescape"))
            return True
    return False


def _rewrite_pickle(file: Path, change: _Change) -> bool:
    with open(file, "rb") as stream:
        if edits := edits_of(stream, change):
            with records.replacing(file) as output:
                write_edited(stream, edits, output)
    return bool(edits)


def _rewrite_torch(file: Path, change: _Change) -> bool:
    """The new pickle is appended to the zip, so that the tensors keep their aligned offsets."""
    name, old, new = "", io.BytesIO(), io.BytesIO()
    with suppress(zipfile.BadZipFile, StopIteration), zipfile.ZipFile(file) as archive:
        name = next(each for each in archive.namelist() if each.partition("/")[2] == "data.pkl")
        old = io.BytesIO(archive.read(name))
    if edits := edits_of(old, change):
        write_edited(old, edits, new)
        with zipfile.ZipFile(file, "a") as archive:
            archive.filelist.remove(archive.NameToInfo.pop(name))
            archive.writestr(zipfile.ZipInfo(name), new.getvalue())
    return bool(edits)
