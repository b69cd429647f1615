"""The host's side of `--data`. The agent is sent this text, so it keeps to Python 3.6.

ROOT/data/DIGEST/files/ is one version of a data set, which is whole once READY is beside it. It is
written in named batches, and each leaves a mark in sent/. Every writer writes the same bytes
to the same places, so a batch may be repeated, and two laptops may send it at once.

Every file is read-only, and no file or folder is newer than READY. Any other shows a job's edit.
"""

import filecmp
import hashlib
import os
import shutil
import stat
import time
from contextlib import contextmanager, suppress
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

FILES = "files"
CHUNK_BYTES = 4 << 20
HASH_DIGITS = 32
_READY, _SENT = "READY", "sent"
_MOST_THREADS = 4
_RENEWAL_NANOSECONDS = 86400 * 10**9
_MODES = {"file": 0o400, "program": 0o500}

Reply = Dict[str, Any]


def hash_of(chunk: Any) -> str:
    return hashlib.sha256(chunk).hexdigest()[:HASH_DIGITS]


def hash_of_sizes(sizes: Dict[bytes, int]) -> str:
    """The hash of the names and sizes of one folder's files."""
    return hash_of(b"".join(b"%s/%d/" % each for each in sorted(sizes.items())))


def look(folder: str, payload: bytes, files: int, earlier: List[str]) -> Reply:
    """Whether the version is whole. If not, the batches that it has, and a version to copy from."""
    ready, sent = os.path.join(folder, _READY), os.path.join(folder, _SENT)
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    with suppress(FileNotFoundError):  # This keeps a clean-up from taking it meanwhile.
        os.utime(folder)
    if os.path.exists(ready):
        count, edited, sealed = 0, [], os.stat(ready)
        now = int(time.time() * 1e9)
        unused_since = now - _RENEWAL_NANOSECONDS
        folder_times: Dict[bytes, int] = {}
        is_edited = _edit_test(sealed)
        for path, parent, names in _folders_in(os.path.join(folder, FILES)):
            count += len(names)
            folder_times[path] = os.stat(parent).st_mtime_ns
            for name in names:
                status = os.lstat(name, dir_fd=parent)  # The kernel then walks no long path.
                if is_edited(status) and stat.S_ISREG(status.st_mode):
                    edited.append(os.path.join(path, name))
                elif status.st_atime_ns < unused_since:  # A purge goes by this time.
                    times = (now, status.st_mtime_ns)
                    os.utime(name, ns=times, dir_fd=parent, follow_symlinks=False)
        is_renamed = count >= files and any(at > sealed.st_mtime_ns for at in folder_times.values())
        if count == files and not (edited or is_renamed):
            return {"is_whole": True}
        os.unlink(ready)  # A scratch purge or a job has changed the files.
        shutil.rmtree(sent, ignore_errors=True)
        for path in folder_times:
            os.chmod(path, 0o700)
        for path in edited:
            os.unlink(path)
        if is_renamed:  # The host has no list of the right names, so every file goes.
            shutil.rmtree(os.path.join(folder, FILES))
    os.makedirs(sent, 0o700, exist_ok=True)
    whole = (name for name in earlier if os.path.exists(os.path.join(folder, "..", name, _READY)))
    return {"is_whole": False, "sent": os.listdir(sent), "base": next(whole, None)}


def share(
    folder: str,
    payload: bytes,
    base: str,
    kept: Dict[str, str],
    dropped: List[str],
    moved: List[Any],
) -> Reply:
    """Links the files of the version `base` that this one has too, if they are not empty.

    Every file but the `dropped` ones is kept, and `kept` has their `hash_of_sizes` by folder.
    `moved` has the new name, the old name and the size of those that change their place.
    """
    from concurrent.futures import ThreadPoolExecutor

    tree = _bytes(os.path.join(folder, FILES, ""))
    old_tree = _bytes(os.path.join(os.path.dirname(folder), base, FILES, ""))
    skipped = set(map(_bytes, dropped))
    try:
        is_edited = _edit_test(os.stat(os.path.join(os.path.dirname(folder), base, _READY)))
    except FileNotFoundError:
        return {"is_base_damaged": True}

    def size_if_unedited(status: os.stat_result) -> int:
        is_unedited = stat.S_ISREG(status.st_mode) and not is_edited(status)
        return status.st_size if is_unedited else 0

    def link_folder(name: str) -> bool:
        prefix = os.path.join(_bytes(name), b"")
        os.makedirs(tree + prefix, 0o700, exist_ok=True)
        # With open folders, the kernel does not walk two whole paths for each file.
        with _opened(old_tree + prefix) as old, _opened(tree + prefix) as new:
            names = (each for each in os.listdir(old_tree + prefix) if prefix + each not in skipped)
            sizes = ((each, size_if_unedited(os.lstat(each, dir_fd=old))) for each in names)
            files = {each: size for each, size in sizes if size}
            if hash_of_sizes(files) != kept[name]:
                return False
            for each in files:
                try:
                    os.link(each, each, src_dir_fd=old, dst_dir_fd=new)
                except OSError:
                    _link_or_copy(old_tree + prefix + each, tree + prefix + each, folder)
        return True

    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            if not all(pool.map(link_folder, kept)):
                return {"is_base_damaged": True}
        for name, old_name, size in moved:
            if size_if_unedited(os.stat(old_tree + _bytes(old_name))) != size:
                return {"is_base_damaged": True}
            os.makedirs(os.path.dirname(tree + _bytes(name)), 0o700, exist_ok=True)
            _link_or_copy(old_tree + _bytes(old_name), tree + _bytes(name), folder)
    except FileNotFoundError:
        return {"is_base_damaged": True}
    return {}


def write(folder: str, payload: bytes, batch: str, base: Optional[str], pieces: List[Any]) -> Reply:
    """A piece with a source comes from the version `base`, and any other from the payload."""
    tree, rest, made = _bytes(os.path.join(folder, FILES)), memoryview(payload), set()
    old_tree = _bytes(os.path.join(os.path.dirname(folder), base or "", FILES))
    for name, kind, size, offset, length, digest, source in pieces:
        path = os.path.join(tree, _bytes(name))
        parent = path if kind == "folder" else os.path.dirname(path)
        if parent not in made:
            os.makedirs(parent, 0o700, exist_ok=True)
            made.add(parent)
        if kind == "link":
            with suppress(FileExistsError):
                os.symlink(_bytes(digest), path)
        elif kind != "folder":
            chunk: Any = rest[:length]
            if source:
                chunk = _read(os.path.join(old_tree, _bytes(source[0])), source[1], length)
            else:
                rest = rest[length:]
            if hash_of(chunk) != digest:
                return {"is_base_damaged": True} if source else {"differs": name}
            _write_chunk(path, kind, size, offset, chunk)
    open(os.path.join(folder, _SENT, batch), "w").close()
    return {}


def seal(
    folder: str, payload: bytes, files: int, large: Dict[str, str], times: Dict[str, int]
) -> Reply:
    """`large` gives the kind of each file that came in several chunks."""
    tree = os.path.join(folder, FILES)
    os.makedirs(tree, 0o700, exist_ok=True)
    if os.path.exists(os.path.join(folder, _READY)):  # Another laptop was quicker.
        return {"is_whole": True}
    counts = {path: len(names) for path, _, names in _folders_in(tree)}
    count = sum(counts.values())
    if count != files:  # Some were purged between two tries, or a job has added some.
        shutil.rmtree(os.path.join(folder, _SENT))
        if count > files:
            shutil.rmtree(tree)
        return {"is_whole": False}
    for name, kind in large.items():
        os.chmod(os.path.join(_bytes(tree), _bytes(name)), _MODES[kind])
    for name, modified in times.items():
        os.utime(os.path.join(_bytes(tree), _bytes(name)), ns=(modified, modified))
    for path in counts:
        os.chmod(path, 0o500)
    partial = os.path.join(folder, os.urandom(6).hex() + ".partial")
    os.close(os.open(partial, os.O_RDONLY | os.O_CREAT, _MODES["file"]))
    newest = max([os.stat(partial).st_mtime_ns, *times.values()])  # The laptop's clock may lead.
    os.utime(partial, ns=(newest, newest))
    os.replace(partial, os.path.join(folder, _READY))
    return {"is_whole": True}


@contextmanager
def _opened(folder: bytes) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _read(path: bytes, offset: int, length: int) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        return file.read(length)
    return b""


def _link_or_copy(old: bytes, path: bytes, spare: str) -> None:
    """`spare` is a folder for a copy that is not whole yet."""
    try:
        os.link(old, path)
    except OSError:  # It is there already, or this file system has no such links.
        if not (os.path.exists(path) and _is_same(old, path)):
            partial = _bytes(os.path.join(spare, os.urandom(6).hex() + ".partial"))
            try:
                shutil.copy(old, partial)
                os.replace(partial, path)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(partial)


def _is_same(old: bytes, path: bytes) -> bool:
    return os.path.samefile(old, path) or filecmp.cmp(old, path, shallow=False)


def _write_chunk(path: bytes, kind: str, size: int, offset: int, chunk: Any) -> None:
    mode = 0o600 if size > CHUNK_BYTES else _MODES[kind]
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        # Another writer may have finished, and then writing the same bytes would look like an edit.
        if _read(path, offset, len(chunk)) == chunk:
            return
        os.chmod(path, 0o600)
        descriptor = os.open(path, os.O_WRONLY)
        os.chmod(path, mode)
    try:
        chunk = memoryview(chunk)
        while chunk:
            written = os.pwrite(descriptor, chunk, offset)
            chunk, offset = chunk[written:], offset + written
    finally:
        os.close(descriptor)


def _folders_in(tree: str) -> Iterator[Tuple[bytes, int, List[bytes]]]:
    """Yields each folder's path, its descriptor, and the names of its files and links."""
    folders = [_bytes(tree)]
    for folder in folders:
        with suppress(FileNotFoundError), _opened(folder) as descriptor:
            names = []
            for entry in os.scandir(folder):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                else:
                    names.append(entry.name)
            yield folder, descriptor, names


def _edit_test(ready: os.stat_result) -> Callable[[os.stat_result], Any]:
    """A file system that keeps no modes shows READY as writable too."""
    writable, sealed_at = stat.S_IWUSR & ~ready.st_mode, ready.st_mtime_ns
    return lambda file: file.st_mode & writable or file.st_mtime_ns > sealed_at


def _bytes(name: str) -> bytes:
    """Whatever the host's locale is."""
    return name.encode("utf-8", "surrogateescape")
