"""The `__main__` of `runner.pyz`. Starts on Python 3.6, and moves on to a newer one."""

import os
import shutil
import sys
from importlib.machinery import PathFinder
from typing import Any

OLDEST = (3, 9)
EXIT_INFRASTRUCTURE = 3  # As in errors.py, which an older Python cannot import.


def unzipped(archive: str) -> str:
    """Python compiles a zip's modules at every start, and a folder's only once."""
    folder = archive + ".d"
    if not os.path.isdir(folder):
        import zipfile

        partial = f"{folder}.{os.urandom(6).hex()}"
        try:
            with zipfile.ZipFile(archive) as content:
                content.extractall(partial)
            os.rename(partial, folder)
        except OSError:  # Another process was first, or nothing can be written here.
            shutil.rmtree(partial, ignore_errors=True)
            return archive
    return folder


class ZipFallback:
    """Finds in the zip what a scratch purge has taken from its copy."""

    def __init__(self, archive: str) -> None:
        self.archive = archive

    def find_spec(self, name: str, *where: object) -> Any:
        packages = name.split(".")[:-1]
        if packages[:1] != ["bundle_runner"]:
            return None
        return PathFinder.find_spec(name, [os.path.join(self.archive, *packages)])


def start() -> None:
    if sys.version_info < OLDEST:
        for minor in range(OLDEST[1], 30):
            newer = shutil.which(f"python3.{minor}")
            if newer:
                os.execv(newer, [newer, *sys.argv])
        sys.stderr.write(
            f"error: the runner needs Python 3.9 or later, and {sys.executable} is older\n"
            "  hint: load a newer one, as with --module python\n"
        )
        sys.exit(EXIT_INFRASTRUCTURE)

    if sys.argv[1:]:
        archive = sys.path[0]
        sys.path.insert(0, unzipped(archive))
        sys.meta_path.append(ZipFallback(archive))
        was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        __import__("bundle_runner.system.bytecode")
        sys.dont_write_bytecode = was_off
        del sys.path[0]

    from bundle_runner.main import main

    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    start()
