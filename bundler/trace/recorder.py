"""Copied as `sitecustomize` into each traced Python, whose version may not be ours.

It appends a line to a log for each file that is opened and each program that is started.
"""

import os
import sys
from typing import Any

LOG_VARIABLE = "BUNDLE_TRACE_LOG"
CACHES_VARIABLE = "BUNDLE_TRACE_CACHES"  # The folders that libraries download into.


def start(log: int) -> None:
    seen: set[tuple[str, str]] = set()

    def record(kind: str, path: Any) -> None:
        if isinstance(path, (str, bytes, os.PathLike)):
            name = os.fsdecode(path)
            event = (kind, name if kind == "start" else os.path.abspath(name))
            if event not in seen:
                seen.add(event)
                os.write(log, os.fsencode(" ".join(event)) + b"\0")

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        try:
            if event == "open":
                is_made = arguments[2] & (os.O_TRUNC | os.O_EXCL | os.O_WRONLY)
                record("write" if is_made else "read", arguments[0])
            elif event in ("import", "ctypes.dlopen", "sqlite3.connect"):
                record("read", arguments[1 if event == "import" else 0])
            elif event == "os.rename":
                record("write", arguments[1])
            elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
                words = arguments[1]
                is_line = isinstance(words, list) and words[1:2] == ["-c"] and words[0] == "/bin/sh"
                record("start", words[2].split()[0] if is_line else arguments[0])
            elif event == "os.system":
                record("start", arguments[0].split()[0])
        except (OSError, IndexError):  # The program must run as it does untraced.
            pass

    stat, caches = os.stat, tuple(filter(None, os.environ[CACHES_VARIABLE].split(os.pathsep)))

    def recording_stat(path: Any, *args: Any, **kwargs: Any) -> Any:
        """Compiled code opens weights unseen, but the library has looked for them before."""
        if isinstance(path, (str, os.PathLike)) and str(path).startswith(caches):
            record("look", path)
        return stat(path, *args, **kwargs)

    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        functions.add(recording_stat)
    os.stat = recording_stat
    sys.addaudithook(on_event)


if __name__ == "sitecustomize" and LOG_VARIABLE in os.environ:
    start(os.open(os.environ[LOG_VARIABLE], os.O_WRONLY | os.O_APPEND))
