"""One SSH login for many commands, as OpenSSH's ControlPersist gives. `server` holds the login."""

from __future__ import annotations

import hashlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from bundle_runner.errors import BundleError
from bundler.config.clusters import Address
from bundler.config.files import locked, state_folder
from bundler.transport.base import Pipe, Unreachable
from bundler.transport.processes import LOGIN_SECONDS, socket_folder
from bundler.transport.ssh.settings import read_settings

T = TypeVar("T")

_PROTOCOL = 2  # A server may have been started by another release.
# After a network change or a laptop's sleep, a kept login may never answer.
_ANSWER_SECONDS = 5
_SEND_BUFFER = 1 << 20  # The buffer holds a whole chunk of an upload.
_START_SERVER = "import sys; sys.path[:] = {!r}; from {}.server import main; main({})"


class LoginRequest(NamedTuple):
    """The first message to a new server. A password must not be on its command line."""

    address: Address
    password: str | None
    socket_path: str
    idle_seconds: int


class SharedSshLink:
    def __init__(self, address: Address, password: str | None, idle_seconds: int) -> None:
        self._address, self._password, self._idle_seconds = address, password, idle_seconds
        self._pipes: list[Pipe] = []

    def open(self, command: str) -> Pipe:
        path = _socket_path(self._address)
        tried = inode_of(path)
        if not (pipe := _open_on_kept_login(path, command)):
            with locked(f"login-{os.path.basename(path)}", LOGIN_SECONDS):
                if inode_of(path) != tried:  # Another command has just logged in.
                    pipe = _open_on_kept_login(path, command)
                pipe = pipe or self._open_on_new_login(path, command)
        self._pipes.append(pipe)
        return pipe

    def open_without_login(self, command: str) -> Pipe | None:
        pipe = _open_on_kept_login(_socket_path(self._address), command)
        self._pipes += [pipe] if pipe else []
        return pipe

    def close(self) -> None:
        while self._pipes:
            self._pipes.pop().close()

    def _open_on_new_login(self, path: str, command: str) -> Pipe:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.settimeout(None)  # The program may have set a default.
        with theirs:
            code = _START_SERVER.format(list(map(str, sys.path)), __package__, theirs.fileno())
            # It keeps the terminal until it has logged in, so that it can ask questions.
            subprocess.run(
                [sys.executable, "-c", code], stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        login = LoginRequest(self._address, self._password, path, self._idle_seconds)
        try:
            return _SocketPipe(ours, command, login)
        except (EOFError, ConnectionError):
            message = f"the process that was logging in to {self._address.host} has ended"
            raise Unreachable(message, "try again, or set BUNDLE_KEEP_LOGIN=0") from None


def _open_on_kept_login(path: str, command: str) -> Pipe | None:
    """Returns None if there is none, it is dead, or it has as many sessions as sshd allows."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_ANSWER_SECONDS)
    try:
        connection.connect(path)
        return _SocketPipe(connection, command)
    except (OSError, EOFError, BundleError):
        connection.close()
        return None


def inode_of(path: str) -> int | None:
    with suppress(FileNotFoundError):
        return os.stat(path).st_ino
    return None


def _socket_path(address: Address) -> str:
    """It changes with any setting that could lead to another host or account."""
    settings = replace(read_settings(address), agent_socket=None)
    # Several machines may mount one folder.
    home = (socket.gethostname(), state_folder("ssh").resolve())
    identity = repr((_PROTOCOL, home, address.ssh_config, settings))
    return os.path.join(socket_folder(), hashlib.sha256(identity.encode()).hexdigest()[:32])


class _SocketPipe:
    """A command that the server runs. After one request and reply, the socket is its I/O."""

    def __init__(
        self, connection: socket.socket, command: str, login: LoginRequest | None = None
    ) -> None:
        self._connection, self._output = connection, connection.makefile("rb", 0)
        self._owner = os.getpid()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
            socket.send_fds(connection, [b"\0"], [self._errors.fileno()])
            connection.sendall(pickle.dumps((command, login)))
            if error := pickle.load(self._output):
                raise error
        except BaseException:
            self.close()
            raise
        connection.settimeout(_ANSWER_SECONDS)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._unless_server_stops(partial(self._connection.send, rest)) :]

    def read(self, most: int) -> bytes:
        try:
            return self._unless_server_stops(partial(self._connection.recv, most))
        except OSError:  # Closed at this end, or with our input unread.
            return b""

    def _unless_server_stops(self, action: Callable[[], T]) -> T:
        """The server touches the file of errors each second. One that is stopped does not."""
        touches: list[int] = []
        while not (touches[2:] and touches[-1] == touches[-3]):
            try:
                return action()
            except TimeoutError:
                touches = [*touches[-2:], os.fstat(self._errors.fileno()).st_mtime_ns]
        raise ConnectionError("the process that keeps the login has stopped")

    def complaints(self) -> str:
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace")

    def close(self) -> None:
        if os.getpid() != self._owner:  # A forked child is exiting.
            return
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # Wakes any thread that is reading.
        for each in (self._output, self._connection, self._errors):
            each.close()
