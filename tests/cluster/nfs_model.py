"""A model of one NFS client's caches, mounted over a folder that other hosts see too.

python3 nfs_model.py FOLDER SWITCH

A folder's attributes are cached for 30 s and a file's for 3 s. A name that was missing stays so
until its folder's cached attributes change. Opening a file or a folder refreshes its attributes,
and so does this host's own change to it. There are no hard links between folders.

While the file SWITCH exists, the caches are harsher, as some FUSE clients' are: a missing name stays
so for the number of seconds in that file, whatever is opened meanwhile.
"""

import errno
import os
import posixpath
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path

from fusepy import FUSE, FuseOSError, Operations, fuse_get_context

FOLDER_SECONDS, FILE_SECONDS = 30, 3


class Client(Operations):
    """It works inside the real folder, which the mount then hides from everyone else."""

    use_ns = True

    def __init__(self, switch):
        self.switch, self.attributes, self.missing = switch, {}, {}

    def refresh(self, path):
        self.attributes.pop(path, None)
        self.attributes[path] = os.lstat(f".{path}"), time.monotonic()
        return self.attributes[path][0]

    def cached(self, path):
        status, since = self.attributes.get(path, (None, 0))
        seconds = FOLDER_SECONDS if status and stat.S_ISDIR(status.st_mode) else FILE_SECONDS
        return status if status and time.monotonic() < since + seconds else self.refresh(path)

    def folder_version(self, path):
        # The clock ticks too coarsely to tell two changes apart, where NFS has a counter.
        status = self.cached(posixpath.dirname(path))
        return status.st_mtime_ns, status.st_size, status.st_nlink

    def changed(self, *paths):
        for path in paths:
            self.attributes.pop(path, None)
            self.missing.pop(path, None)
            self.refresh(posixpath.dirname(path))

    def created(self, path):
        os.lchown(f".{path}", *fuse_get_context()[:2])
        self.changed(path)

    def getattr(self, path, handle=None):
        version, until = self.missing.get(path, (None, 0))
        if version and (time.monotonic() < until or version == self.folder_version(path)):
            raise FuseOSError(errno.ENOENT)
        self.missing.pop(path, None)
        try:
            status = os.fstat(handle) if handle else self.cached(path)
        except FileNotFoundError:
            seconds = float(self.switch.read_text() or 0) if self.switch.exists() else 0
            self.missing[path] = self.folder_version(path), time.monotonic() + seconds
            raise
        plain = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_ino", "st_blocks")
        times = {name: getattr(status, f"{name}_ns") for name in ("st_mtime", "st_ctime")}
        return {name: getattr(status, name) for name in plain} | times

    def opendir(self, path):
        self.refresh(path)
        return 0

    def readdir(self, path, handle):
        names = os.listdir(f".{path}")
        self.refresh(path)
        return [".", "..", *names]

    def open(self, path, flags):
        self.refresh(path)
        return os.open(f".{path}", flags)

    def create(self, path, mode):
        handle = os.open(f".{path}", os.O_RDWR | os.O_CREAT, mode)
        self.created(path)
        return handle

    def read(self, path, size, offset, handle):
        return os.pread(handle, size, offset)

    def write(self, path, data, offset, handle):
        self.attributes.pop(path, None)
        return os.pwrite(handle, data, offset)

    def release(self, path, handle):
        os.close(handle)

    def mkdir(self, path, mode):
        try:
            os.mkdir(f".{path}", mode)
        finally:
            self.changed(path)
        self.created(path)

    def symlink(self, path, target):
        os.symlink(target, f".{path}")
        self.created(path)

    def readlink(self, path):
        return os.readlink(f".{path}")

    def unlink(self, path):
        try:
            os.unlink(f".{path}")
        finally:
            self.changed(path)

    def rmdir(self, path):
        os.rmdir(f".{path}")
        self.changed(path)

    def rename(self, old, new):
        os.rename(f".{old}", f".{new}")
        for cache in (self.attributes, self.missing) if os.path.isdir(f".{new}") else ():
            for path in [path for path in cache if path.startswith((f"{old}/", f"{new}/"))]:
                del cache[path]
        self.changed(old, new)

    def link(self, new, old):
        if posixpath.dirname(new) != posixpath.dirname(old):
            raise FuseOSError(errno.EXDEV)
        os.link(f".{old}", f".{new}")
        self.changed(new)

    def chmod(self, path, mode):
        os.chmod(f".{path}", mode)
        self.refresh(path)

    def chown(self, path, user, group):
        os.lchown(f".{path}", user, group)
        self.refresh(path)

    def truncate(self, path, size, handle=None):
        os.truncate(f".{path}", size)
        self.refresh(path)

    def utimens(self, path, times=None):
        with suppress(OverflowError):  # It stands for "now".
            os.utime(f".{path}", **({"ns": times} if times else {}))
        self.refresh(path)

    def statfs(self, path):
        status = os.statvfs(".")
        return {name: getattr(status, name) for name in dir(status) if name.startswith("f_")}


if __name__ == "__main__":
    folder, switch = sys.argv[1:]
    os.chdir(folder)
    os.umask(0)
    # The kernel must cache no absence and no attributes by itself.
    options = {"attr_timeout": 0, "negative_timeout": 0, "direct_io": True, "use_ino": True}
    options |= {"allow_other": True, "nonempty": True, "big_writes": True}
    FUSE(Client(Path(switch)), folder, foreground=True, nothreads=True, **options)
