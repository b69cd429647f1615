"""Logs in with whatever the server asks for, in turn: keys, a password, a second factor."""

from __future__ import annotations

import getpass
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial

import paramiko

from bundle_runner.errors import HostError
from bundler.transport.ssh.settings import Settings


class _Agent(paramiko.agent.AgentSSH):
    """paramiko's own knows only SSH_AUTH_SOCK, and `IdentityAgent` may name another."""

    def __init__(self, path: str | None) -> None:
        super().__init__()
        self._socket = socket.socket(socket.AF_UNIX)
        with suppress(OSError):  # As with ssh, the key files are then tried.
            if path:
                self._socket.connect(path)
                self._connect(self._socket)  # type: ignore[attr-defined]

    def close(self) -> None:
        self._socket.close()


class Login:
    def __init__(
        self, transport: paramiko.Transport, settings: Settings, password: str | None, prefix: str
    ) -> None:
        self._transport, self._settings, self._prefix = transport, settings, prefix
        self._password = password
        self._wanted: Sequence[str] = ()
        self._was_refused = False
        self._tried: list[str] = []
        self._unanswered: list[str] = []

    def run(self) -> None:
        transport, user = self._transport, self._settings.user
        self._attempt(lambda: transport.auth_none(user))
        with closing(_Agent(self._settings.agent_socket)) as agent:
            methods: dict[str, Iterator[Callable[[], list[str]]]] = {
                "publickey": self._with_keys(agent),
                "password": self._with_password(),
                "keyboard-interactive": iter(
                    [lambda: transport.auth_interactive(user, self._answer)]
                ),
            }
            while transport.is_active() and not transport.is_authenticated():
                attempts = (
                    a for name, each in methods.items() if name in self._wanted for a in each
                )
                attempt = next(attempts, None)
                if attempt is None:
                    break
                self._attempt(attempt)
        if not transport.is_active() and not self._was_refused:
            raise EOFError
        if not transport.is_authenticated():
            raise self._refusal()

    def _attempt(self, attempt: Callable[[], list[str]]) -> None:
        try:
            self._wanted = attempt()  # After a partial success, what must follow.
        except paramiko.BadAuthenticationType as error:
            self._wanted = error.allowed_types
        except paramiko.SSHException:
            self._was_refused |= self._transport.is_active()

    def _with_keys(self, agent: _Agent) -> Iterator[Callable[[], list[str]]]:
        files = [file for file in self._settings.key_files if os.path.isfile(file)]
        listed = "".join(map(_public_half, self._settings.key_files))
        held = [
            k
            for k in agent.get_keys()
            if not self._settings.only_listed_keys or k.get_base64() in listed
        ]
        # Those that ssh_config names go first, since a server allows only a few tries.
        for key in sorted(held, key=lambda key: key.get_base64() not in listed):
            self._tried.append("the agent's keys")
            yield partial(self._transport.auth_publickey, self._settings.user, key)
        for file in files:
            if not any(key.get_base64() in _public_half(file) for key in held):
                yield from self._with_key_file(file)

    def _with_key_file(self, file: str) -> Iterator[Callable[[], list[str]]]:
        key = self._read_key(file)
        if key is None:
            return
        self._tried.append(file)
        attempt = partial(self._transport.auth_publickey, self._settings.user, key)
        for certificate in (*self._settings.certificates, f"{file}-cert.pub"):
            with suppress(ValueError, OSError):
                key.load_certificate(certificate)
                yield attempt
        key.public_blob = None
        yield attempt

    def _read_key(self, file: str) -> paramiko.PKey | None:
        passphrase = None
        for _ in range(2):
            for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
                try:
                    return kind.from_private_key_file(file, passphrase)
                except paramiko.PasswordRequiredException:
                    passphrase = self._ask(f"Passphrase for {file}: ")
                    break
                except (paramiko.SSHException, ValueError, IndexError, OSError):
                    continue
            if not passphrase:
                break
        self._tried.append(f"{file} (unreadable)")
        return None

    def _with_password(self) -> Iterator[Callable[[], list[str]]]:
        user = self._settings.user
        self._password = self._password or self._ask(f"Password for {user}@{self._settings.host}: ")
        if self._password:
            self._tried.append("the password")
            # With the fallback on, paramiko would give the password to a prompt for a code.
            yield partial(self._transport.auth_password, user, self._password, fallback=False)

    def _answer(self, title: str, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
        if instructions.strip() and _has_terminal():
            print(instructions.strip(), file=sys.stderr)
        answers = []
        for prompt, _ in prompts:
            is_password = "password" in prompt.lower() and "time" not in prompt.lower()
            answers.append((is_password and self._password) or self._ask(prompt) or "")
        return answers

    def _ask(self, prompt: str) -> str | None:
        if _has_terminal():
            return getpass.getpass(prompt)
        self._unanswered.append(prompt.strip(": "))
        return None

    def _refusal(self) -> HostError:
        tried = ", ".join(dict.fromkeys(self._tried)) or "nothing, as there is no key"
        message = f"{self._settings.host} refused the login of {self._settings.user}; tried {tried}"
        if self._unanswered:
            message += f"\n  with no terminal, nobody could answer: {'; '.join(self._unanswered)}"
        return HostError(
            message,
            f"load a key with ssh-add, or set {self._prefix}_USERNAME and {self._prefix}_PASSWORD "
            f"in the environment or .env; if a project names the host, also {self._prefix}_HOST. "
            'For Kerberos or a hardware key, set ssh = "openssh"',
        )


def _has_terminal() -> bool:
    # A notebook's kernel has none, but shows getpass's prompt in the page.
    return bool(sys.stdin and sys.stdin.isatty()) or "ipykernel" in getpass.getpass.__module__


def _public_half(key_file: str) -> str:
    try:
        with open(key_file if key_file.endswith(".pub") else f"{key_file}.pub") as file:
            return file.read()
    except OSError:
        return ""
