"""The `backend` table of a profile with `scheduler = "slurm-rest"`."""

from __future__ import annotations

import re
from dataclasses import field
from typing import Literal
from urllib.parse import urlsplit

from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen
from bundler.backends.slurm_rest.payloads import OLDEST, Description, Dialect, payload
from bundler.config.clusters import Address
from bundler.config.units import parse_time

Files = Literal["ssh", "shared", "callback"]

_ONLY_FOR: dict[Files, tuple[str, ...]] = {
    "shared": ("shared_folder", "mounted_at"),
    "callback": ("callback_host", "callback_port", "helper", "helper_wait"),
}


@frozen
class SlurmRestSettings:
    url: str | None = None
    user: str | None = None
    token_file: str | None = None
    api_version: str | None = None
    ca_file: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None
    verify: bool = True
    max_array_size: int = 1001  # Slurm's default.
    files: Files | None = None
    shared_folder: str | None = None  # As the cluster names it.
    mounted_at: str | None = None  # As this machine does, if that differs.
    callback_host: str | None = None
    callback_port: int | None = None
    helper: dict[str, str] = field(default_factory=dict)  # By sbatch's long names.
    helper_wait: str | None = None

    def __post_init__(self) -> None:
        if self.url is not None:
            check_url(self.url, "url")
        if self.api_version is not None and (self.version or 0) < OLDEST:
            message = f"api_version is {self.api_version!r}, and not v0.0.{OLDEST} or later"
            raise BundleError(message, "write it as v0.0.42, or leave it out to have it found")
        if self.client_key and not self.client_certificate:
            raise BundleError("client_key is set without client_certificate", "set both")
        if self.ca_file and not self.verify:
            raise BundleError("ca_file is set, and verify is false", "remove verify")
        if self.max_array_size < 1:
            raise BundleError("max_array_size is below 1", "give the site's MaxArraySize")
        if self.callback_port is not None and not 0 < self.callback_port < 65536:
            raise BundleError("callback_port is no port", "leave it out to take a free one")
        if self.shared_folder is not None and not self.shared_folder.startswith("/"):
            raise BundleError("shared_folder is not a full path", "write it as the cluster does")
        _ = self.helper_seconds
        try:
            payload(Description(self.helper, "", ""), Dialect())
        except BundleError as error:
            raise BundleError(error.message.replace("--option ", "helper."), error.hint) from None

    @property
    def version(self) -> int | None:
        found = re.fullmatch(r"v?0\.0\.([0-9]+)", self.api_version or "")
        return int(found[1]) if found else None

    @property
    def helper_seconds(self) -> int:
        return parse_time(self.helper_wait or "10m", "helper_wait")

    def way_for(self, address: Address) -> Files:
        """How files move."""
        unshared: Files = "ssh" if address.names_host or address.is_host_written else "callback"
        way = self.files or ("shared" if self.shared_folder else unshared)
        where = f"clusters.{address.name}.backend"
        if way == "shared" and not self.shared_folder:
            raise BundleError(f'{where}.files is "shared"', "name the folder in shared_folder")
        for other, keys in _ONLY_FOR.items():
            if other != way and (key := next((k for k in keys if getattr(self, k)), None)):
                message = f'{where}.{key} is for files = "{other}", and here they go by "{way}"'
                raise BundleError(message, "remove it, or set `files`")
        return way


def check_url(url: str, origin: str) -> None:
    hint = "write it as https://slurm.example.org:6820"
    if "@" in url:
        raise BundleError(f"{origin} holds credentials", hint)
    try:
        parts = urlsplit(url)
        is_good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_good = False
    if not is_good or not re.fullmatch(r"[!-~]+", url) or re.search(r"[?#]", url):
        raise BundleError(f"{origin} is not the address of a slurmrestd", hint)
