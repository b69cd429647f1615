"""`breakpoint()` in a job: pdb on a private socket, which an attached laptop connects to."""

from __future__ import annotations

import atexit
import functools
import io
import itertools
import os
import pdb
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import IO, Any, TextIO, cast

from bundle_runner import context
from bundle_runner.formats import records, rundir
from bundle_runner.run import read_if_there
from bundle_runner.system.processes import is_alive
from bundle_runner.system.scratch import claimed, new_scratch
from bundle_runner.system.shared_files import is_listed

_CONNECT_SECONDS = 120  # The laptop may poll only every 30 s, and NFS caches for up to 60.
_CLAIM = "debugger"


class _NoDebugger(Exception):
    """Its message says why a breakpoint is skipped."""


def set_trace(*_: object, **__: object) -> None:
    frame = sys._getframe(1)  # noqa: SLF001 (the documented way to the caller)
    _hook_of(os.getpid()).stop_in(frame)


@functools.cache
def _hook_of(pid: int) -> _Hook:
    """A forked child has one of its own."""
    return _Hook()


class _Hook:
    def __init__(self) -> None:
        self._debugger: _Debugger | None = None
        self._why_not: str | None = None
        self._mentioned: set[str] = set()

    def stop_in(self, frame: FrameType) -> None:
        try:
            if self._debugger is None and self._why_not is None:
                self._debugger = _connect(context.task_folder())
        except (_NoDebugger, OSError) as reason:
            self._why_not = str(reason)
        if self._debugger and not self._debugger.channel.has_ended:
            self._debugger.set_trace(frame)
            return
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        if place not in self._mentioned:
            self._mentioned.add(place)
            why = self._why_not or "the debugger has been closed"
            print(f"note: breakpoint() at {place} is passed over: {why}", file=sys.stderr)


def _connect(task: Path) -> _Debugger:
    run, started = task.parents[1], read_if_there(rundir.Started, task / rundir.STARTED)
    spec = rundir.parse(rundir.RunSpec, (run / rundir.SPEC).read_bytes())
    if not spec.is_attached or is_listed(run / rundir.DETACHED):
        raise _NoDebugger("no terminal is attached to this job")
    if started is None or started.host != os.uname().nodename:
        raise _NoDebugger("only the job's first node can be debugged")
    _claim(task / f"{_CLAIM}-{started.attempt}")
    stack, folder = ExitStack(), new_scratch()
    atexit.register(stack.close)
    stack.enter_context(claimed(folder))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "pdb"))
        listener.listen()
        listener.settimeout(1)
        channel = _Channel(task / rundir.BREAKPOINT, str(folder / "pdb"))
        channel.announce()
        deadline = time.monotonic() + _CONNECT_SECONDS
        while time.monotonic() < deadline and not is_listed(run / rundir.DETACHED):
            with suppress(socket.timeout):
                channel.stream = stack.enter_context(listener.accept()[0]).makefile("rwb", 0)
                return _Debugger(channel)
    channel.withdraw()
    raise _NoDebugger("nobody is attached to this job any more")


def _claim(link: Path) -> None:
    with suppress(FileNotFoundError):
        if not is_alive(int(os.readlink(link))):
            link.unlink()
    try:
        link.symlink_to(str(os.getpid()))
    except FileExistsError:
        raise _NoDebugger("another of the job's processes has the debugger") from None


class _Channel(io.TextIOBase):
    """pdb's input and output. A lost connection reads as the end of the input."""

    stream: Any

    def __init__(self, mark: Path, endpoint: str) -> None:
        self._mark, self._endpoint, self._stops = mark, endpoint, itertools.count(1)
        self.has_ended = False

    def announce(self) -> None:
        records.publish(self._mark, f"{next(self._stops)} {self._endpoint}".encode())

    def withdraw(self) -> None:
        self._mark.unlink(missing_ok=True)

    def close(self) -> None:
        """`exit()` closes the standard input, which pdb still needs."""

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with suppress(OSError):
            while data:
                data = data[self.stream.write(data) :]
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        self.announce()  # After a slow command, the laptop has gone back to the log.
        self.write(rundir.WANTS_INPUT)
        with suppress(OSError):
            return str(self.stream.readline().decode(errors="replace"))
        return ""


class _Debugger(pdb.Pdb):
    def __init__(self, channel: _Channel) -> None:
        stream = cast(IO[str], channel)
        super().__init__(stdin=stream, stdout=stream, nosigint=True, readrc=False)
        self.channel = channel

    def postloop(self) -> None:
        self.channel.withdraw()

    def do_interact(self, arg: str) -> None:
        """It uses the process's own streams, and before Python 3.13 `exit()` would end the job."""
        streams = sys.stdin, sys.stdout, sys.stderr
        sys.stdin = sys.stdout = sys.stderr = cast(TextIO, self.channel)
        try:
            with suppress(SystemExit):
                super().do_interact(arg)
        finally:
            sys.stdin, sys.stdout, sys.stderr = streams

    def do_EOF(self, arg: str) -> bool | None:
        """Where pdb would end the program, a job goes on."""
        self.channel.has_ended = True
        self.clear_all_breaks()
        return self.do_continue(arg)
