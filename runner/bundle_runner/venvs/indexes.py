"""Where packages come from, configured once for both pip and uv.

uv ignores pip's configuration, in which many sites name their mirror, so it is read here.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bundle_runner.errors import HostError
from bundle_runner.formats.manifest import LINKS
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
# These settings of pip's and uv's would install outside a venv, or other things than the pins.
_NOT_FOR_A_VENV = (
    *("user", "target", "prefix", "root", "python", "system", "system-python", "dry-run"),
    *("require-virtualenv", "require-venv", "require-hashes", "no-deps"),
    *("requirement", "editable", "constraint", "override", "torch-backend"),
)
_MAC_FOLDER = "Library/Application Support/pip"
# The `git@` of an SSH address is no secret, and is needed.
_CREDENTIALS = regex(r"(?<=://)(?:(?<!ssh://)|(?=[^/\s@]*:[^/\s]*@))[^/\s]+@")


class Lacking(HostError):
    """The host lacks something that the laptop can send: "pip", "wheels", "private" or "conda"."""

    def __init__(
        self, message: str, hint: str | None = None, what: str = "", pins: Sequence[str] = ()
    ) -> None:
        super().__init__(message, hint)
        self.what = what
        self.pins = tuple(pins)  # With "private": the canonical names of those that it lacks.


@frozen
class InstallerOutput:
    """What a pip or uv command printed."""

    text: str
    has_failed: bool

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
    takes_first: bool = False  # The first index that has a name hides the others, as in uv.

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
        if not self.may_use(url):
            return self
        if url.startswith(LINKS):
            return replace(self, find_links=(url[len(LINKS) :],), offline=True, is_exclusive=True)
        known = filter(None, (self.url, *self.extra_urls))
        url = next((each for each in known if without_credentials(each).rstrip("/") == url), url)
        return replace(
            self, url=url, extra_urls=(), find_links=(), offline=False, is_exclusive=True
        )

    def preferring(self, url: str) -> Indexes:
        """For uv. The others are asked only for the names that this one lacks."""
        own = self.only(url)
        if own.offline:
            return replace(self, find_links=own.find_links)
        return replace(self, extra_urls=(own.url or url,), takes_first=True)

    def may_use(self, url: str) -> bool:
        """A machine that is set to use no index asks no package's own, and may have its wheels."""
        return not self.offline or url.startswith(LINKS)

    def flags(self) -> list[str]:
        return ["--no-index"] if self.offline else []

    def uv_flags(self) -> list[str]:
        """For the settings that pip reads by itself."""
        return [
            *(f"--allow-insecure-host={host}" for host in self.trusted_hosts),
            *(f"--only-binary={name}" for name in self.only_binary),
            *(f"--no-binary={name}" for name in self.no_binary),
        ]

    def run(
        self, command: Sequence[str], cwd: Path, variables: Mapping[str, str] | None = None
    ) -> InstallerOutput:
        reply = subprocess.run(
            command,
            cwd=cwd,
            env={**self.environment(), **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output = without_credentials(reply.stdout.decode(errors="replace"))
        return InstallerOutput(output, bool(reply.returncode))

    def environment(self) -> dict[str, str]:
        """Index addresses may hold passwords, so they never go on a command line."""
        # No variable can unset what pip's files say, so pip gets their settings as variables.
        of_pip = {_variable("PIP", name): value for name, value in _pip_settings().items()}
        dropped = {_variable(tool, name) for tool in ("PIP", "UV") for name in _NOT_FOR_A_VENV}
        dropped |= {"PIP_FIND_LINKS", *(_ADD_INDEXES if self.is_exclusive else ())}
        variables = {k: v for k, v in {**os.environ, **of_pip}.items() if k not in dropped}
        variables["PIP_CONFIG_FILE"] = os.devnull
        variables["GIT_TERMINAL_PROMPT"] = "0"
        if self.is_exclusive:
            variables["UV_NO_CONFIG"] = "1"
        places = map(os.path.expanduser, self.find_links)
        if links := [p if urlsplit(p).scheme else Path(p).absolute().as_uri() for p in places]:
            variables.update(PIP_FIND_LINKS=" ".join(links), UV_FIND_LINKS=",".join(links))
        if self.url:
            variables.update(PIP_INDEX_URL=self.url, UV_DEFAULT_INDEX=self.url)
        if self.extra_urls and not self.offline:
            urls = " ".join(self.extra_urls)
            variables.update(PIP_EXTRA_INDEX_URL=urls, UV_EXTRA_INDEX_URL=urls)
            # As pip does: one index having a name does not hide its versions in the others.
            if not self.takes_first:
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


def _variable(tool: str, setting: str) -> str:
    return f"{tool}_{setting.upper().replace('-', '_')}"


def _existing(places: list[str]) -> tuple[str, ...]:
    """pip skips a local folder that is not there, where uv would stop."""

    def exists(place: str) -> bool:
        parts = urlsplit(place)
        if parts.scheme == "file":
            return os.path.exists(unquote(parts.path))
        return bool(parts.scheme) or os.path.exists(os.path.expanduser(place))

    return tuple(filter(exists, places))


def _pip_settings() -> dict[str, str]:
    import configparser

    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    user_folder = os.environ.get("XDG_CONFIG_HOME", "~/.config")
    site_folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    folders = [*(f"{folder}/pip" for folder in site_folders), "/etc", f"/{_MAC_FOLDER}", "~/.pip"]
    folders += [f"{user_folder}/pip", f"~/{_MAC_FOLDER}", sys.prefix]
    files = [*(f"{folder}/pip.conf" for folder in folders), chosen]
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
