"""The `__main__` of `runner.pyz`. Starts on Python 3.6, and moves on to a newer one."""

import os
import shutil
import sys

OLDEST = (3, 9)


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
        sys.exit(3)

    from bundle_runner.main import main

    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    start()
