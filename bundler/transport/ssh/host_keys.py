"""Checks a server against known_hosts.

paramiko's own reader knows no wildcards, and gives up on a file with a `@cert-authority` line.
"""

from __future__ import annotations

import base64
import fnmatch
import hmac
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import paramiko

from bundle_runner.errors import HostError
from bundler.transport.ssh.settings import Settings


class KnownKey(NamedTuple):
    kind: str
    text: str
    is_revoked: bool
    where: str


def known_keys(settings: Settings) -> list[KnownKey]:
    return [key for file in settings.known_hosts for key in _keys_in(file, settings.key_name)]


def check_host_key(key: paramiko.PKey, settings: Settings, login: str) -> None:
    known, name = known_keys(settings), settings.key_name
    same = [entry for entry in known if entry.text == key.get_base64()]
    if any(entry.is_revoked for entry in same):
        raise HostError(f"the host key of {name} is revoked", "tell the site's administrators")
    if same:
        return
    if others := [entry for entry in known if not entry.is_revoked]:
        raise HostError(
            f"the host key of {name} has changed to {key.fingerprint}: see {others[0].where}",
            "someone may be listening in. If the site confirms the new key, remove that line",
        )
    if not settings.accepts_new_keys and not _user_trusts(key, name):
        raise HostError(
            f"{name} is not in known_hosts; its key is {key.fingerprint}",
            f"run `ssh {login}` once, and check that fingerprint",
        )
    file = Path(settings.known_hosts[0])
    with suppress(OSError):  # As with ssh, a file that cannot be written only means asking again.
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_open_line = file.is_file() and file.read_bytes()[-1:] not in (b"", b"\n")
        with open(file, "a") as output:
            line_break = "\n" if is_open_line else ""
            output.write(f"{line_break}{name} {key.get_name()} {key.get_base64()}\n")


def _user_trusts(key: paramiko.PKey, name: str) -> bool:
    question = f"{name} is new, and its key is {key.fingerprint}. Trust it?"
    return bool(sys.stdin and sys.stdin.isatty()) and click.confirm(question, err=True)


def _keys_in(file: str, name: str) -> Iterator[KnownKey]:
    if not os.access(file, os.R_OK):
        return
    for number, line in enumerate(Path(file).read_text(errors="replace").splitlines(), 1):
        fields = line.split()
        marker = fields.pop(0) if line.startswith("@") else ""
        if len(fields) >= 3 and marker in ("", "@revoked") and _names(fields[0], name.lower()):
            yield KnownKey(fields[1], fields[2], bool(marker), f"{file}:{number}")


def _names(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        with suppress(ValueError):
            salt, digest = map(base64.b64decode, patterns.split("|")[2:])
            return hmac.digest(salt, name.encode(), "sha1") == digest
        return False
    matching = [
        pattern
        for pattern in patterns.lower().split(",")
        if fnmatch.fnmatchcase(name, pattern.lstrip("!").replace("[", "[[]"))
    ]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)
