"""Links that are a process on this machine: a shell, or the system's `ssh`."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress

from bundle_runner.errors import BundleError, HostError, quoted
from bundle_runner.formats import records
from bundler.config.clusters import Address
from bundler.config.files import locked, state_folder
from bundler.transport.base import Pipe, Unreachable

_LONGEST_SOCKET_FOLDER = 45  # Of the 103 bytes of a socket's path, ssh takes 58 for its name.
LOGIN_SECONDS = 200  # How long a command waits for another's login, which may need a phone.


class ProcessPipe:
    """The input and output of a process on this machine."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            argv,
            bufsize=0,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,  # Ctrl-C is ours to answer.
        )

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        view = memoryview(data)
        while view:
            view = view[self._process.stdin.write(view) :]

    def read(self, most: int) -> bytes:
        assert self._process.stdout
        return self._process.stdout.read(most)

    def complaints(self) -> str:
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace")

    def close(self) -> None:
        for stream in filter(None, (self._process.stdin, self._process.stdout, self._errors)):
            stream.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)


class LocalLink:
    """This machine as a host."""

    def __init__(self) -> None:
        self._pipes: list[Pipe] = []

    def open(self, command: str) -> Pipe:
        self._pipes.append(ProcessPipe(self._argv(command)))
        return self._pipes[-1]

    def close(self) -> None:
        while self._pipes:
            self._pipes.pop().close()

    def _argv(self, command: str) -> list[str]:
        return shlex.split(command)


class OpenSshLink(LocalLink):
    """Shares one login between commands, which a second factor or Kerberos makes dear."""

    def __init__(self, address: Address, idle_seconds: int) -> None:
        super().__init__()
        self._address = address
        self._idle_seconds = max(idle_seconds, 1)  # To ssh, 0 means for ever.

    def _argv(self, command: str) -> list[str]:
        path = socket_folder().replace("%", "%%")
        ssh = ["ssh", *ssh_flags(self._address), "-T", f'-oControlPath="{path}/%C"']
        ssh += ["-oControlMaster=auto", f"-oControlPersist={self._idle_seconds}"]
        ssh += ["-oServerAliveInterval=15", "-oConnectTimeout=20", "-oRemoteCommand=none"]
        # The login is a step of its own, which keeps the terminal so that it can ask questions.
        batch = [] if sys.stdin and sys.stdin.isatty() else ["-oBatchMode=yes"]
        turn = locked(f"login-{records.identify(self._address.host)}", LOGIN_SECONDS)
        with turn, tempfile.TemporaryFile() as errors:
            try:
                login = subprocess.run(
                    [*ssh, *batch, "--", self._address.host, "true"],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                )
            except FileNotFoundError:
                raise BundleError(
                    "ssh is not installed", 'install it, or set ssh = "paramiko"'
                ) from None
            errors.seek(0)
            if login.returncode:
                host, said = self._address.host, quoted(errors.read().decode(errors="replace"))
                is_refused = re.search(r"denied|[Hh]ost key|authentication", said)
                kind = HostError if is_refused else Unreachable
                raise kind(f"ssh could not log in to {host}{said}", f"make `ssh {host}` work")
        return [*ssh, "-oBatchMode=yes", "--", self._address.host, command]


def ssh_flags(address: Address) -> list[str]:
    given = {
        "-F": address.ssh_config,
        "-l": address.user,
        "-p": address.port,
        "-i": address.key_file,
    }
    return [part for flag, value in given.items() if value for part in (flag, str(value))]


def socket_folder() -> str:
    """A private folder for the sockets of kept logins."""
    if len(bytes(sockets := state_folder("ssh"))) <= _LONGEST_SOCKET_FOLDER:
        return str(sockets)
    folder = f"/tmp/bundle-ssh-{os.getuid()}"
    os.makedirs(folder, 0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.getuid():
        raise HostError(f"{folder} belongs to another user", "set BUNDLE_HOME to a short path")
    return folder
