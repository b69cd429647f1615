"""Runs a command as on a Mac: with no /proc, in a folder that ignores case and Unicode form.

unshare --mount python3 mac_model.py FOLDER COMMAND...

As on APFS, a name is listed as it was written, and found by any spelling.
"""

import os
import subprocess
import sys
import time
import unicodedata

from fusepy import FUSE, Operations


def folded(name):
    return unicodedata.normalize("NFD", name).casefold()


def on_disk(path):
    found = "."
    for name in filter(None, path.split("/")):
        names = os.listdir(found) if os.path.isdir(found) else []
        found += "/" + next((each for each in names if folded(each) == folded(name)), name)
    return found


class Folding(Operations):
    """It works inside the real folder, which the mount then hides from everyone else."""

    use_ns = True
    chmod, chown, mkdir, readlink, rmdir, unlink, open = map(
        staticmethod, (os.chmod, os.chown, os.mkdir, os.readlink, os.rmdir, os.unlink, os.open)
    )

    def __call__(self, operation, path, *arguments):
        return super().__call__(operation, on_disk(path), *arguments)

    def getattr(self, path, handle=None):
        status = os.lstat(path)
        plain = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_ino")
        times = {name: getattr(status, f"{name}_ns") for name in ("st_mtime", "st_ctime")}
        return {name: getattr(status, name) for name in plain} | times

    def readdir(self, path, handle):
        return [".", "..", *os.listdir(path)]

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def read(self, path, size, offset, handle):
        return os.pread(handle, size, offset)

    def write(self, path, data, offset, handle):
        return os.pwrite(handle, data, offset)

    def release(self, path, handle):
        os.close(handle)

    def rename(self, old, new):
        is_respelled = on_disk(new) == old
        os.rename(old, f".{new}" if is_respelled else on_disk(new))

    def truncate(self, path, size, handle=None):
        os.truncate(path, size)

    def utimens(self, path, times=None):
        os.utime(path, **({"ns": times} if times else {}))


if __name__ == "__main__":
    folder, *command = sys.argv[1:]
    os.chdir(folder)
    if not (server := os.fork()):
        options = {"attr_timeout": 0, "entry_timeout": 0, "use_ino": True, "nonempty": True}
        FUSE(Folding(), folder, foreground=True, nothreads=True, **options)
        os._exit(0)
    os.chdir("/")
    while not os.path.ismount(folder):
        assert os.waitpid(server, os.WNOHANG) == (0, 0), "the folder could not be mounted"
        time.sleep(0.01)
    subprocess.run(["mount", "--no-mtab", "-t", "tmpfs", "none", "/proc"], check=True)
    try:
        sys.exit(subprocess.run(command, cwd=folder).returncode)
    finally:
        os.kill(server, 9)
