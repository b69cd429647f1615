"""Chooses the way to a shell, and keeps trying one that has been cut."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from bundle_runner.lazy import regex
from bundler.config.clusters import LOCAL, Address, variable_prefix
from bundler.config.units import parse_time
from bundler.transport.base import ConnectionLost, Link, until
from bundler.transport.processes import LocalLink, OpenSshLink

T = TypeVar("T")

PATIENCE_VARIABLE = "BUNDLE_RECONNECT"
_KEEP_LOGIN_VARIABLE = "BUNDLE_KEEP_LOGIN"
_LONGEST_PAUSE = 30.0
# A password with one of these prefixes most likely belongs to that service, not to a login.
_SERVICES = regex(
    r"DB|DATABASE|SQL|MYSQL|MARIADB|POSTGRES(QL)?|PG|MONGO(DB)?|REDIS|NEO4J|ELASTIC|RABBITMQ|MINIO"
    r"|SMTP|E?MAIL|LDAP|PROXY|DOCKER|REGISTRY|GIT|PYPI|TWINE|JUPYTER|GRAFANA|API|APP|ADMIN|ROOT|USER"
)


def link_to(address: Address, variables: Mapping[str, str], password: str | None) -> Link:
    if address.host == LOCAL:
        return LocalLink()
    idle_seconds = _seconds_in(_KEEP_LOGIN_VARIABLE)
    if address.ssh == "openssh":
        return OpenSshLink(address, idle_seconds)
    password = password or stored_password(address, variables)
    # A notebook shows only its kernel's prompts, and that kernel keeps its own login.
    if idle_seconds and "ipykernel" not in sys.modules:
        from bundler.transport.ssh.shared_link import SharedSshLink

        return SharedSshLink(address, password, idle_seconds)
    from bundler.transport.ssh.link import SshLink

    return SshLink(address, password)


def _seconds_in(variable: str) -> int:
    text = os.environ.get(variable, "10m")
    return 0 if text == "0" else parse_time(text, variable)


def with_reconnect(
    action: Callable[[], T],
    on_loss: Callable[[str], None] | None = None,
    deadline: float | None = None,
) -> T:
    """Repeats `action` until the connection holds, so doing it twice must be harmless.

    A refused login is never repeated, since that gets accounts locked.
    """
    waited = 0.0  # Only the pauses count, so that a laptop's sleep does not.
    while True:
        try:
            with until(deadline):
                return action()
        except ConnectionLost as lost:
            if waited >= _seconds_in(PATIENCE_VARIABLE):
                raise
            pause = min(0.1 + waited / 3, _LONGEST_PAUSE)
            if deadline is not None and time.monotonic() + pause > deadline:
                raise TimeoutError(lost.message) from None
            if on_loss and not waited:
                on_loss(f"{lost.message}; reconnecting")
            time.sleep(pause)
            waited += pause


def stored_password(address: Address, variables: Mapping[str, str]) -> str | None:
    """Returns None if the password may be for another host, unless `NAME_HOST` names this one."""
    prefix = variable_prefix(address.name)
    is_exported = f"{prefix}_PASSWORD" in os.environ
    # For a password from the shell, `NAME_HOST` must come from the shell too, not from `.env`.
    meant_for = (os.environ if is_exported else variables).get(f"{prefix}_HOST")
    is_projects = address.project_route == "changed" or (address.project_route and is_exported)
    if (is_projects or _SERVICES.fullmatch(prefix)) and meant_for != address.host:
        return None
    return variables.get(f"{prefix}_PASSWORD")
