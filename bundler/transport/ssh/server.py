"""The background process that holds a login, and runs commands on it for `shared_link`."""

from __future__ import annotations

import functools
import os
import pickle
import shutil
import socket
import sys
import threading
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from bundler.transport.base import Pipe, in_background
from bundler.transport.ssh.shared_link import LoginRequest, inode_of

if TYPE_CHECKING:
    from bundler.transport.ssh.link import SshLink

_CHUNK = 1 << 20


def main(descriptor: int) -> None:
    if os.fork():  # So that the client has no child to wait for.
        os._exit(0)
    # paramiko would spend 60 ms importing this, for a `Match exec` that `ssh -G` reads for us.
    if shutil.which("ssh"):
        sys.modules["invoke"] = None  # type: ignore[assignment]
    with suppress(KeyboardInterrupt, EOFError, OSError):  # The client has gone.
        _log_in_and_serve(_Client(socket.socket(fileno=descriptor)))


def _log_in_and_serve(first: _Client) -> None:
    from bundler.transport.ssh.link import SshLink

    assert first.login
    with closing(SshLink(first.login.address, first.login.password)) as link:
        try:
            link.log_in()
        except Exception as error:
            first.reply(error)
            return
        listener = _listen(first.login.socket_path)
        _leave_terminal()
        if listener:
            _serve(link, listener, first.login, in_background(lambda: first.run(link)))
        else:
            first.run(link)


def _listen(path: str) -> socket.socket | None:
    """Takes the place of any earlier server, which ends when its commands have."""
    listener, private = socket.socket(socket.AF_UNIX), f"{path}.{os.getpid()}"
    try:
        listener.bind(private)
    except OSError as error:  # AFS, for one, has no sockets.
        reason = f"{os.path.dirname(path)} cannot hold a socket ({error.strerror})"
        print(f"note: the login is not kept, since {reason}", file=sys.stderr, flush=True)
        return None
    os.chmod(private, 0o600)
    listener.listen()
    listener.settimeout(0.5)
    os.replace(private, path)
    return listener


def _leave_terminal() -> None:
    """Whoever reads the client's output would otherwise wait for this process too."""
    os.setsid()
    os.chdir("/")
    with open(os.devnull, "r+b") as nothing:
        for descriptor in range(3):
            os.dup2(nothing.fileno(), descriptor)


def _serve(
    link: SshLink, listener: socket.socket, login: LoginRequest, first: threading.Thread
) -> None:
    """Until no command runs, and the login is idle, lost, or replaced by a newer server's."""
    path, running, last_used = login.socket_path, [first], time.monotonic()
    ours = inode_of(path)

    def is_wanted() -> bool:
        is_idle = time.monotonic() > last_used + login.idle_seconds
        return link.is_logged_in and inode_of(path) == ours and not is_idle

    while running or is_wanted():
        with suppress(TimeoutError):
            running.append(in_background(functools.partial(_answer, listener.accept()[0], link)))
        if running:
            last_used = time.monotonic()
        running = [thread for thread in running if thread.is_alive()]
    if inode_of(path) == ours:
        os.unlink(path)


def _answer(connection: socket.socket, link: SshLink) -> None:
    with connection, suppress(EOFError, OSError):
        _Client(connection).run(link)


class _Client:
    """One connection, which runs one command."""

    login: LoginRequest | None

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._input = connection, connection.makefile("rb")
        descriptors = socket.recv_fds(connection, 1, 1)[1]
        self._command, self.login = pickle.load(self._input)
        self._errors = open(descriptors[0], "w", encoding="utf-8")  # noqa: SIM115

    def reply(self, error: Exception | None) -> None:
        self._connection.sendall(pickle.dumps(error))

    def run(self, link: SshLink) -> None:
        with self._connection, self._input, self._errors:
            try:
                pipe = link.run(self._command)
            except Exception as error:
                self.reply(error)
                return
            output = in_background(lambda: self._send_output(pipe))
            in_background(self._send_heartbeats)
            with closing(pipe), suppress(OSError):
                while data := self._input.read1(_CHUNK):
                    # Discard input after a disconnect, or a client would block on its write.
                    with suppress(EOFError):
                        pipe.write(data)
            output.join()

    def _send_heartbeats(self) -> None:
        with suppress(ValueError, OSError):  # The file is closed when the command has ended.
            while True:
                os.utime(self._errors.fileno())
                time.sleep(1)

    def _send_output(self, pipe: Pipe) -> None:
        with suppress(OSError):
            self.reply(None)
            while data := pipe.read(_CHUNK):
                self._connection.sendall(data)
            self._errors.write(pipe.complaints())
            self._errors.flush()
            self._connection.shutdown(socket.SHUT_RDWR)
