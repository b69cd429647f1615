"""Other processes that read a large package's files before the scan gets to them.

They go through the files in reverse, and only fill the cache, so they cannot change the result.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

_MOST_HELPERS = 4
_DIGEST_BYTES = 32
_PROGRAM = """import pickle, sys
path, arguments = pickle.loads(bytes.fromhex(sys.argv[1]))
sys.path[:] = path
from bundler.scan.source.parser import Parser
settings, *share = pickle.loads(arguments)
Parser(*settings).read_share(*share, sys.stdout.buffer)"""


class ClaimedFiles:
    """In a helper: the hashes of the files that the scan has come to first."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()
        os.set_blocking(0, False)

    def __contains__(self, digest: bytes) -> bool:
        with suppress(BlockingIOError):
            news = os.read(0, 2048 * _DIGEST_BYTES)
            starts = range(0, len(news), _DIGEST_BYTES)
            self._digests.update(news[start : start + _DIGEST_BYTES] for start in starts)
        return digest in self._digests


class ReadAhead:
    def __init__(self, settings: object, deliver: Callable[[Any, bytes], None]) -> None:
        self._settings, self._deliver = settings, deliver
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._listeners: list[threading.Thread] = []

    def start(self, package: Path) -> None:
        self.stop()
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = min((cpus or 1) - 1, _MOST_HELPERS)
        path = [os.path.abspath(folder) for folder in sys.path if folder]
        with suppress(OSError):
            for share in range(count):
                arguments = pickle.dumps((self._settings, package, share, count))
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                command = [
                    sys.executable,
                    "-I",
                    "-S",
                    "-c",
                    _PROGRAM,
                    pickle.dumps((path, arguments)).hex(),
                ]
                helper = subprocess.Popen(command, stderr=subprocess.DEVNULL, **pipes)
                self._helpers.append(helper)
                os.set_blocking(_input_of(helper).fileno(), False)
                self._listeners.append(threading.Thread(target=self._listen, args=[helper.stdout]))
                self._listeners[-1].start()

    def claim(self, digest: bytes) -> None:
        """Spares the helpers a file that is being read here."""
        for helper in self._helpers:
            with suppress(OSError):  # It has finished, or is far behind.
                os.write(_input_of(helper).fileno(), digest)

    def stop(self) -> None:
        for helper in self._helpers:
            helper.kill()
            helper.wait()
            _input_of(helper).close()
        for listener in self._listeners:
            listener.join()
        self._helpers, self._listeners = [], []

    def _listen(self, answers: IO[bytes]) -> None:
        with answers, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._deliver(*pickle.load(answers))


def _input_of(helper: subprocess.Popen[bytes]) -> IO[bytes]:
    assert helper.stdin
    return helper.stdin
