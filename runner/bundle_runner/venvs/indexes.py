"""Where packages come from, configured once for both pip and uv.

uv ignores pip's configuration, in which many sites name their mirror, so it is read here.
"""

from __future__ import annotations

import configparser
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bundle_runner.errors import HostError
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex

_NO_NETWORK = (
    "Failed to fetch",
    "Failed to establish",
    "Request failed",
    "ConnectTimeout",
    "NameResolutionError",
    "ProxyError",
)
_ADD_INDEXES = (
    *("PIP_EXTRA_INDEX_URL", "PIP_NO_INDEX", "UV_CONFIG_FILE", "UV_EXTRA_INDEX_URL"),
    *("UV_FIND_LINKS", "UV_INDEX", "UV_INDEX_URL"),
)
_CREDENTIALS = regex(r"(?<=://)[^/\s]+@")


class Lacking(HostError):
    """The host lacks something that the laptop can send: "pip", "wheels", "private" or "conda"."""

    def __init__(self, message: str, hint: str | None = None, what: str = "") -> None:
        super().__init__(message, hint)
        self.what = what


@frozen
class InstallerFailure:
    """The output of a pip or uv command that failed."""

    text: str

    @property
    def is_of_no_network(self) -> bool:
        return any(sign in self.text for sign in _NO_NETWORK)


@frozen
class Indexes:
    """The package indexes and wheel folders that pip and uv are given."""

    url: str | None = None
    extra_urls: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    offline: bool = False
    certificate: str | None = None
    client_certificate: str | None = None
    proxy: str | None = None
    trusted_hosts: tuple[str, ...] = ()
    only_binary: tuple[str, ...] = ()
    no_binary: tuple[str, ...] = ()
    is_exclusive: bool = False  # No setting of pip's or uv's own may add another.

    @classmethod
    def of_this_machine(cls) -> Indexes:
        settings = _pip_settings()
        return cls(
            url=settings.get("index-url"),
            extra_urls=_existing(settings.get("extra-index-url", "").split()),
            find_links=_existing(settings.get("find-links", "").split()),
            offline=settings.get("no-index", "").lower() in ("1", "true", "yes", "on"),
            certificate=settings.get("cert"),
            client_certificate=settings.get("client-cert"),
            proxy=settings.get("proxy"),
            trusted_hosts=tuple(settings.get("trusted-host", "").split()),
            only_binary=tuple(settings.get("only-binary", "").replace(",", " ").split()),
            no_binary=tuple(settings.get("no-binary", "").replace(",", " ").split()),
        )

    def adding(self, urls: Sequence[str]) -> Indexes:
        return replace(self, extra_urls=(*self.extra_urls, *urls))

    def only(self, url: str) -> Indexes:
        """If it is among the present ones, it keeps the credentials that it has there."""
        known = filter(None, (self.url, *self.extra_urls))
        url = next((each for each in known if without_credentials(each).rstrip("/") == url), url)
        return replace(
            self, url=url, extra_urls=(), find_links=(), offline=False, is_exclusive=True
        )

    def flags(self) -> list[str]:
        links = [f"--find-links={os.path.expanduser(link)}" for link in self.find_links]
        return [*links, "--no-index"] if self.offline else links

    def uv_flags(self) -> list[str]:
        """For the settings that pip reads by itself."""
        return [
            *(f"--allow-insecure-host={host}" for host in self.trusted_hosts),
            *(f"--only-binary={name}" for name in self.only_binary),
            *(f"--no-binary={name}" for name in self.no_binary),
        ]

    def run(
        self, command: Sequence[str], cwd: Path, variables: Mapping[str, str] | None = None
    ) -> InstallerFailure | None:
        """Runs pip or uv, and returns its output if it failed."""
        reply = subprocess.run(
            command,
            cwd=cwd,
            env={**self.environment(), **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output = without_credentials(reply.stdout.decode(errors="replace"))
        return InstallerFailure(output) if reply.returncode else None

    def environment(self) -> dict[str, str]:
        """Index addresses may hold passwords, so they never go on a command line."""
        variables = {k: v for k, v in os.environ.items() if k != "PIP_FIND_LINKS"}
        if self.is_exclusive:
            variables = {k: v for k, v in variables.items() if k not in _ADD_INDEXES}
            variables.update(PIP_CONFIG_FILE=os.devnull, UV_NO_CONFIG="1")
            of_pip = (self.certificate, self.client_certificate, " ".join(self.trusted_hosts))
            names = ("PIP_CERT", "PIP_CLIENT_CERT", "PIP_TRUSTED_HOST")
            variables.update((name, value) for name, value in zip(names, of_pip) if value)
        if self.url:
            variables.update(PIP_INDEX_URL=self.url, UV_DEFAULT_INDEX=self.url)
        if self.extra_urls and not self.offline:
            urls = " ".join(self.extra_urls)
            variables.update(PIP_EXTRA_INDEX_URL=urls, UV_EXTRA_INDEX_URL=urls)
            # As pip does: one index having a name does not hide its versions in the others.
            variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        if self.certificate:
            variables.setdefault("SSL_CERT_FILE", self.certificate)
        if self.client_certificate:
            variables.setdefault("SSL_CLIENT_CERT", self.client_certificate)
        if self.proxy:
            variables.update(HTTP_PROXY=self.proxy, HTTPS_PROXY=self.proxy)
        # A host with no network should fail in seconds.
        variables.setdefault("PIP_RETRIES", "1")
        variables.setdefault("UV_HTTP_RETRIES", "1")
        return variables | {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "NO_COLOR": "1"}


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def _existing(places: list[str]) -> tuple[str, ...]:
    """pip skips a local folder that is not there, where uv would stop."""

    def exists(place: str) -> bool:
        parts = urlsplit(place)
        if parts.scheme == "file":
            return os.path.exists(unquote(parts.path))
        return bool(parts.scheme) or os.path.exists(os.path.expanduser(place))

    return tuple(filter(exists, places))


def _pip_settings() -> dict[str, str]:
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    user_folder = os.environ.get("XDG_CONFIG_HOME", "~/.config")
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf"]
    files += [f"{user_folder}/pip/pip.conf", "~/Library/Application Support/pip/pip.conf", chosen]
    settings: dict[str, str] = {}
    if chosen != os.devnull:
        for file in files:
            parser = configparser.RawConfigParser()
            try:
                parser.read(os.path.expanduser(file), encoding="utf-8")
            except (configparser.Error, UnicodeError):
                continue  # pip itself says what is wrong with it.
            for section in filter(parser.has_section, ("global", "install")):
                settings.update((k.replace("_", "-"), v) for k, v in parser.items(section))
    for name, value in os.environ.items():
        if name.startswith("PIP_") and value:
            settings[name[4:].lower().replace("_", "-")] = value
    return settings
