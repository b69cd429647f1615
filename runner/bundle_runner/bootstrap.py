"""The `__main__` of `runner.pyz`. Starts on Python 3.6, and moves on to a newer one."""

import os
import shutil
import sys
from contextlib import suppress

OLDEST = (3, 9)
EXIT_INFRASTRUCTURE = 3  # As in errors.py, which an older Python cannot import.


def link_unzipped(archive: str) -> None:
    """Links ROOT/code/ID/runner.pyz.d to a copy in ROOT/runners, which all bundles share."""
    import hashlib

    with open(archive, "rb") as file:
        target = os.path.join("..", "..", "runners", hashlib.sha256(file.read()).hexdigest()[:32])
    folder = os.path.join(os.path.dirname(archive), target)
    partial = f"{folder}.{os.urandom(6).hex()}"
    if not os.path.isdir(folder):
        import zipfile

        try:
            with zipfile.ZipFile(archive) as content:
                content.extractall(partial)
            os.rename(partial, folder)
        except OSError:  # Another process was first, or nothing can be written here.
            shutil.rmtree(partial, ignore_errors=True)
    os.symlink(target, archive + ".d")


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

    if sys.argv[1:] and not os.path.isdir(sys.path[0] + ".d"):
        with suppress(OSError):  # Without the link, the runner is imported from the zip.
            link_unzipped(sys.path[0])

    from bundle_runner.main import main

    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    start()
