"""One SSH login, through jump hosts if there are any."""

from __future__ import annotations

import logging
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import IO

import paramiko

from bundle_runner.errors import HostError
from bundler.config.clusters import Address, variable_prefix
from bundler.transport.base import Pipe, UnknownHost, Unreachable, in_background
from bundler.transport.ssh.host_keys import check_host_key, known_keys
from bundler.transport.ssh.login import Login
from bundler.transport.ssh.settings import Settings, read_settings

_WINDOW = 64 << 20  # paramiko's 2 MiB starves a link with any delay.
_KEEPALIVE_SECONDS = 15
_SILENCE_SECONDS = 60
_AUTH_SECONDS = 180  # Time to find a phone.
_MOST_JUMPS = 8

# With no handler at all, logging would print paramiko's own tracebacks.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class SshLink:
    def __init__(self, address: Address, password: str | None) -> None:
        self._address, self._password = address, password
        self._transport: paramiko.Transport | None = None
        self._opened = ExitStack()

    @property
    def is_logged_in(self) -> bool:
        return bool(self._transport and self._transport.is_active())

    def open(self, command: str) -> Pipe:
        try:
            if not self.is_logged_in:
                self.log_in()
            return self.run(command)
        except BaseException:
            self.close()
            raise

    def log_in(self) -> None:
        self.close()
        settings = read_settings(self._address)
        with self._as_host_errors():
            self._transport = self._log_in(settings, self._password, _MOST_JUMPS)

    def run(self, command: str) -> Pipe:
        """Uses the current login. A failure leaves its other commands running."""
        assert self._transport
        with self._as_host_errors():
            channel = self._transport.open_session(timeout=_SILENCE_SECONDS)
            channel.exec_command(command)
        return _ChannelPipe(channel)

    def close(self) -> None:
        self._opened.close()

    def _log_in(
        self, settings: Settings, password: str | None, jumps_left: int
    ) -> paramiko.Transport:
        transport = paramiko.Transport(
            self._reach(settings, jumps_left), default_window_size=_WINDOW
        )
        self._opened.callback(transport.close)
        transport.auth_timeout, transport.banner_timeout = _AUTH_SECONDS, settings.timeout
        security = transport.get_security_options()
        # Ask for a kind of key that is on record, or the host would seem to have changed.
        kinds = {key.kind for key in known_keys(settings)}
        on_record = {
            t for t in security.key_types if re.sub(r"rsa-sha2-\d+$", "ssh-rsa", t) in kinds
        }
        plain = [kind for kind in security.key_types if "-cert-" not in kind]
        security.key_types = sorted(plain, key=lambda kind: kind not in on_record)
        security.ciphers = sorted(security.ciphers, key=lambda name: "gcm" not in name)  # Faster.
        transport.start_client(timeout=settings.timeout)
        check_host_key(transport.get_remote_server_key(), settings, self._address.host)
        Login(transport, settings, password, variable_prefix(self._address.name)).run()
        transport.set_keepalive(_KEEPALIVE_SECONDS)
        return transport

    def _reach(self, settings: Settings, jumps_left: int) -> socket.socket | paramiko.Channel:
        if settings.jump:
            if not jumps_left:
                raise HostError("the jump hosts lead in a circle", "fix ProxyJump in ssh_config")
            earlier, _, last = settings.jump.rpartition(",")
            user, _, place = last.removeprefix("ssh://").rpartition("@")
            host, port = re.findall(r"^\[?(.*?)\]?(?::(\d+))?$", place)[0]
            via = replace(
                self._address,
                key_file=None,
                host=host,
                user=user or None,
                port=int(port or 0) or None,
            )
            hop = read_settings(via)
            # The cluster's password is not for another host's eyes.
            jump = self._log_in(replace(hop, jump=earlier or hop.jump), None, jumps_left - 1)
            destination = (settings.host, settings.port)
            return jump.open_channel("direct-tcpip", destination, ("", 0), timeout=settings.timeout)
        if settings.proxy_command:
            ours, theirs = socket.socketpair()
            with theirs:
                proxy = subprocess.Popen(
                    # Ctrl-C and Ctrl-Z are for one command, and the login may serve others.
                    f"trap '' INT TSTP; exec {settings.proxy_command}",
                    shell=True,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                )
            messages = proxy.stderr
            assert messages
            in_background(lambda: _copy_to_stderr(messages))
            self._opened.callback(proxy.wait)
            self._opened.callback(proxy.kill)
            return ours
        connection = socket.create_connection((settings.host, settings.port), settings.timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Or a dead link is noticed after 15 minutes.
            connection.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_SECONDS * 1000
            )
        return connection

    @contextmanager
    def _as_host_errors(self) -> Iterator[None]:
        host = self._address.host
        try:
            yield
        except (socket.gaierror, UnicodeError):
            hint = "check its name, and that the VPN is on"
            raise UnknownHost(f"cannot find the host {host}", hint) from None
        except (paramiko.SSHException, OSError, EOFError) as error:
            reason = getattr(error, "strerror", None) or str(error) or "the connection was closed"
            hint = f"check the VPN, and that `ssh {host}` works"
            raise Unreachable(f"cannot reach {host}: {reason}", hint) from None


def _copy_to_stderr(messages: IO[bytes]) -> None:
    """If the proxy inherited our standard error, it would keep that open until the login ends."""
    with messages:
        while data := os.read(messages.fileno(), 4096):  # A prompt has no line end.
            print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)


class _ChannelPipe:
    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel

    def write(self, data: bytes) -> None:
        # `sendall` would copy what is left of the data after every packet.
        step = self._channel.out_max_packet_size - 64
        try:
            for start in range(0, len(data), step):
                self._channel.sendall(data[start : start + step])
        except (OSError, paramiko.SSHException):
            raise EOFError from None

    def read(self, most: int) -> bytes:
        return self._channel.recv(most)

    def complaints(self) -> str:
        return self._channel.makefile_stderr("rb").read().decode(errors="replace")

    def close(self) -> None:
        with suppress(EOFError, OSError):
            self._channel.close()
