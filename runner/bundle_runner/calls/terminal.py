"""Inside the venv: a shell or a command that the laptop connects to."""

from __future__ import annotations

import fcntl
import json
import os
import pty
import select
import signal
import socket
import struct
import subprocess
import termios
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from bundle_runner.calls.outcomes import CommandFailed
from bundle_runner.formats import records, rundir
from bundle_runner.run import Run
from bundle_runner.system.scratch import claimed, new_scratch

_CONNECT_SECONDS = 300


def open_terminal_beside(run: Run, request: str) -> int:
    """Its endpoint has the name of the request, in the task's folder."""
    os.environ["PYTHONPATH"] = os.environ.pop("BUNDLE_PYTHONPATH")
    try:
        return open_terminal(run, request)
    except CommandFailed:
        return 1
    finally:
        (run.task / request).unlink(missing_ok=True)


def open_terminal(run: Run, endpoint: str = rundir.ENDPOINT) -> int:
    """The first connection is the terminal, and each later one only tells its new size."""
    os.environ.pop("PYTHONBREAKPOINT", None)  # Here pdb has a terminal.
    folder = new_scratch()
    with claimed(folder), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "shell"))
        listener.listen()
        listener.settimeout(_CONNECT_SECONDS)
        records.publish(run.task / endpoint, bytes(folder / "shell"))
        try:
            user, _ = listener.accept()
        except socket.timeout:
            raise CommandFailed(f"nobody connected to the shell in {_CONNECT_SECONDS} s") from None
        settings = _settings(user)
        if "command" in settings:
            return _run_command(str(settings["command"]), user)
        pid, terminal = pty.fork()
        if not pid:
            prompt = {"TERM": str(settings["term"]), "PS1": f"({run.spec.id}) \\u@\\h:\\W\\$ "}
            # A start-up file would put its own Python before the bundle's.
            os.execvpe("bash", ["bash", "--norc", "-i"], {**os.environ, **prompt})
        _resize(terminal, settings)
        with ThreadPoolExecutor(1) as pool:
            ending = pool.submit(os.waitpid, pid, 0)
            with user, suppress(OSError):  # Reading fails once its processes have ended.
                _relay(listener, user, terminal, ending.done)
            os.close(terminal)
        return os.waitstatus_to_exitcode(ending.result()[1])


def _run_command(line: str, user: socket.socket) -> int:
    """Sends the command's output and its status as frames. It ends if the laptop hangs up."""
    # As under nohup, reading fails, where an empty input would give another answer.
    with open(os.devnull, "wb") as no_input:
        streams: Any = {"stdin": no_input, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process: Any = subprocess.Popen(["bash", "-c", line], start_new_session=True, **streams)
    kinds = {process.stdout.fileno(): 1, process.stderr.fileno(): 2}
    try:
        while True:
            has_ended = process.poll() is not None
            ready, _, _ = select.select([user.fileno(), *kinds], [], [], 0 if has_ended else 0.1)
            if user.fileno() in ready:
                raise ConnectionError
            if has_ended and not ready:
                break
            for descriptor in ready:
                if data := os.read(descriptor, 1 << 16):
                    user.sendall(struct.pack(rundir.FRAME, kinds[descriptor], len(data)) + data)
                else:
                    del kinds[descriptor]
        status = process.returncode
        user.sendall(struct.pack(rundir.FRAME, 0, status if status >= 0 else 128 - status))
    except ConnectionError:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return 0


def _relay(
    listener: socket.socket, user: socket.socket, terminal: int, has_ended: Callable[[], bool]
) -> None:
    while True:
        ready, _, _ = select.select([listener.fileno(), user.fileno(), terminal], [], [], 0.2)
        if not ready and has_ended():  # A background process still has the terminal open.
            return
        if listener.fileno() in ready:
            with listener.accept()[0] as connection:
                _resize(terminal, _settings(connection))
        if terminal in ready:
            user.sendall(os.read(terminal, 1 << 16))
        if user.fileno() in ready and not os.write(terminal, user.recv(1024)):
            return


def _settings(connection: socket.socket) -> dict[str, object]:
    with connection.makefile("rb", buffering=0) as stream:
        return dict(json.loads(stream.readline()))


def _resize(terminal: int, settings: dict[str, object]) -> None:
    size = struct.pack("HHHH", settings["lines"], settings["columns"], 0, 0)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
