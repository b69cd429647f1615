"""The `bundle` program: the command line, in a process that starts and ends quickly."""

import atexit
import gc
import os
import sys
from contextlib import suppress


def main() -> None:
    statuses: list[int] = []
    # `sweep --debug` runs the user's code here, and an open file of theirs is written at exit.
    if not any(word.startswith("--debug") for word in sys.argv):
        gc.set_threshold(1_000_000)  # Imports and a scan make millions of objects and few cycles.
        atexit.register(_exit_without_freeing, statuses)  # The first handler is the last to run.
    from bundler import cli

    try:
        cli.main()
    except SystemExit as ending:
        statuses += [ending.code] if isinstance(ending.code, int) else []
        raise


def _exit_without_freeing(statuses: list[int]) -> None:
    """Skips freeing every module and object. `statuses` is empty after a crash."""
    with suppress(OSError, ValueError, AttributeError):  # A stream is closed or full.
        for status in statuses:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)


if __name__ == "__main__":
    main()
