"""Connects from a node back to the laptop, over TLS, and runs the command that it is told.

The laptop sends this file's text as a job. It stands alone and runs on Python 3.6, because no
module is loaded yet. After each command it calls again, until nobody answers.
"""

import fcntl
import json
import os
import select
import shlex
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import suppress

VARIABLE = "BUNDLE_INVITATION"
STAY_VARIABLE = "BUNDLE_STAY"  # As in `agent.py`.
CHUNK = 1 << 16  # More than a record of TLS, so that a read leaves nothing that select cannot see.
PATIENCE_SECONDS = 20


def main() -> int:
    """The scheduler would kill a clean-up that is still running, so the job waits for its lock."""
    with tempfile.TemporaryFile() as lock:  # It has no name, so a killed job leaves nothing.
        os.environ[STAY_VARIABLE] = f"/proc/{os.getpid()}/fd/{lock.fileno()}"
        status = call_back()
        with suppress(OSError):  # A file system may have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        return status


def call_back() -> int:
    host, port, certificate, key = json.loads(os.environ.pop(VARIABLE))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # The one certificate that is trusted is the laptop's own.
    context.load_verify_locations(cadata=certificate)
    status = 1
    while True:
        try:
            plain = socket.create_connection((host, port), PATIENCE_SECONDS)
            keep_alive(plain)
            connection = context.wrap_socket(plain)
            connection.sendall(key.encode())
            command = connection.recv(CHUNK).decode()
        except OSError:
            return status
        if not command:
            return status
        status = 0
        with connection:
            serve(connection, command)


def keep_alive(connection: socket.socket) -> None:
    """So that an end which vanishes is missed within minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 15)


def serve(connection: ssl.SSLSocket, command: str) -> None:
    pipe = subprocess.PIPE
    process = subprocess.Popen(shlex.split(command), bufsize=0, stdin=pipe, stdout=pipe)
    assert process.stdin
    assert process.stdout
    with process.stdin, process.stdout, suppress(OSError):
        carry(connection, process.stdin.fileno(), process.stdout.fileno())
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


def carry(connection: ssl.SSLSocket, stdin: int, stdout: int) -> None:
    """In one thread, since a TLS connection cannot be shared between two."""
    wire, inward, outward = connection.fileno(), b"", b""
    connection.setblocking(False)
    os.set_blocking(stdin, False)
    while True:
        sources = [fd for fd, unsent in ((wire, inward), (stdout, outward)) if not unsent]
        sinks = [fd for fd, unsent in ((stdin, inward), (wire, outward)) if unsent]
        readable, writable, _ = select.select(sources, sinks, [])
        with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            if wire in readable:
                inward = connection.recv(CHUNK)
                if not inward:
                    return
        with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            if wire in writable:
                outward = outward[connection.send(outward) :]
        if stdin in writable:
            inward = inward[os.write(stdin, inward) :]
        if stdout in readable:
            outward = os.read(stdout, CHUNK)
            if not outward:
                return


if __name__ == "__main__":
    sys.exit(main())
