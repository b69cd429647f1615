"""The laptop's end of `breakpoint()`: shows what pdb says, and sends it what the user types."""

from __future__ import annotations

import codecs
import select
import socket
import sys
from contextlib import suppress

from bundle_runner.formats import rundir
from bundler.jobs.handle import JobHandle
from bundler.jobs.tunnel import Tunnel
from bundler.transport.base import in_background

_QUIET_SECONDS = 0.5  # After that long the job is taken to run on, and its log is followed again.
_FIRST_OUTPUT_SECONDS = 10


class Debugger:
    """One connection serves all the stops of one process."""

    def __init__(self, job: JobHandle) -> None:
        self._job, self._endpoint = job, ""
        self._tunnel: Tunnel | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def serve(self, stop: str) -> None:
        """Returns when the job runs on. `stop` is a status's `breakpoint`."""
        endpoint, timeout = stop.partition(" ")[2], _QUIET_SECONDS
        if endpoint != self._endpoint:
            self.close()
            self._tunnel, self._endpoint = Tunnel(self._job, endpoint), endpoint
            self._socket, theirs = socket.socketpair()
            self._tunnel.join(theirs)
            in_background(self._tunnel.pump)
            timeout = _FIRST_OUTPUT_SECONDS
        text = ""
        with suppress(OSError):
            while select.select([self._socket], [], [], timeout)[0]:
                if not (data := self._socket.recv(1 << 16)):
                    break
                text, timeout = text + self._decoder.decode(data), _QUIET_SECONDS
                if text.endswith(rundir.WANTS_INPUT):
                    self._answer(text[:-1])
                    text = ""
        print(text, end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._tunnel:
            self._socket.close()
            self._tunnel.close()
        self._tunnel = None

    def _answer(self, text: str) -> None:
        said, newline, prompt = text.rpartition("\n")
        is_typed = sys.stdout.isatty() or "ipykernel" in sys.modules
        # Standard output is for the job's result, but line editing needs the prompt there.
        print(said + newline if is_typed else text, end="", file=sys.stderr, flush=True)
        if is_typed:
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives `input` a history)
        try:
            line = input(prompt if is_typed else "")
        except (EOFError, OSError, RuntimeError):  # The last two: there is no standard input.
            print("\nnote: the input has ended, so the job goes on", file=sys.stderr)
            self._socket.shutdown(socket.SHUT_WR)
        else:
            self._socket.sendall(f"{line}\n".encode(errors="replace"))
