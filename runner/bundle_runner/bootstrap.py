"""The `__main__` of `runner.pyz`. Starts on Python 3.6, and moves on to a newer one."""

import os
import sys
from contextlib import suppress

OLDEST = (3, 9)
EXIT_INFRASTRUCTURE = 3  # As in errors.py, which an older Python cannot import.


def link_unzipped(archive: str) -> None:
    """Links ROOT/code/ID/runner.pyz.d to a copy in ROOT/runners, which all bundles share.

    Each missing file is written by a rename, so jobs may do this at once, and purged files return.
    """
    import hashlib
    import zipfile

    with open(archive, "rb") as file:
        target = os.path.join("..", "..", "runners", hashlib.sha256(file.read()).hexdigest()[:32])
    with zipfile.ZipFile(archive) as content:
        for name in content.namelist():
            path = os.path.join(os.path.dirname(archive), target, name)
            if not os.path.exists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                partial = f"{path}.{os.urandom(6).hex()}"
                with open(partial, "wb") as copy:
                    copy.write(content.read(name))
                os.replace(partial, path)
    os.symlink(target, archive + ".d")


def start() -> None:
    if sys.version_info < OLDEST:
        import shutil

        for minor in range(OLDEST[1], 30):
            newer = shutil.which(f"python3.{minor}")
            if newer:
                os.execv(newer, [newer, *sys.argv])
        sys.stderr.write(
            f"error: the runner needs Python 3.9 or later, and {sys.executable} is older\n"
            "  hint: load a newer one, as with --module python\n"
        )
        sys.exit(EXIT_INFRASTRUCTURE)

    archive = sys.path[0]
    if archive.split("/")[-3:-2] == ["code"] and sys.argv[1:] and not os.path.isdir(archive + ".d"):
        with suppress(OSError):  # Without the link, the runner is imported from the zip.
            link_unzipped(archive)

    from bundle_runner.main import main

    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    start()
