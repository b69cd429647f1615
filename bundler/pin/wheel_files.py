"""Lists the files of a requirement's wheel. Only the zip's directory, at its end, is read."""

from __future__ import annotations

import base64
import email
import io
import json
import re
import ssl
import urllib.request
import zipfile
from collections.abc import Callable
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.files import cache_folder
from bundler.config.machine import Machine
from bundler.pin.resolvers import NoIndex, locate
from bundler.pin.supplies import fetch_wheel

_TIMEOUT_SECONDS, _TRIES = 60, 3
_LEAST_READ = 1 << 16


def files_in_wheel(line: str, target: Machine, indexes: Indexes) -> list[str]:
    """Raises BundleError if the requirement has no wheel for the target."""
    return _read(zipfile.ZipFile.namelist, line, target, indexes)


def requirements_in_wheel(line: str, target: Machine, indexes: Indexes) -> list[str]:
    """Returns its metadata's `Requires-Dist` lines, or raises as `files_in_wheel` does."""
    return _read(_requirement_lines, line, target, indexes)


def _requirement_lines(wheel: zipfile.ZipFile) -> list[str]:
    names = (name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
    headers = (email.message_from_bytes(wheel.read(name)) for name in names)
    return [str(line) for header in headers for line in header.get_all("Requires-Dist", ())]


def _read(
    reader: Callable[[zipfile.ZipFile], list[str]], line: str, target: Machine, indexes: Indexes
) -> list[str]:
    cached = cache_folder("wheel-files") / records.identify(
        [reader.__name__, line, target, indexes]
    )
    if not cached.exists():
        try:
            found = reader(zipfile.ZipFile(_open(line, target, indexes)))
        except NoIndex:
            raise
        except (BundleError, OSError, ValueError, HTTPException, zipfile.BadZipFile):
            # pip can use servers, logins and addresses that uv or a range request cannot.
            with zipfile.ZipFile(fetch_wheel(line, target, indexes, may_build=False)) as wheel:
                found = reader(wheel)
        records.publish(cached, records.encode(found))
    return list(json.loads(cached.read_bytes()))


def _open(line: str, target: Machine, indexes: Indexes) -> Any:
    url = Requirement(line).url or locate(line, target, indexes)
    if not urlsplit(url).path.endswith(".whl"):
        raise ValueError("the address is not that of a wheel")
    if url.startswith("file:"):
        return unquote(urlsplit(url).path)
    return io.BufferedReader(_RemoteFile(url, indexes), _LEAST_READ)


class _RemoteFile(io.RawIOBase):
    """A file on an HTTP server, read by range requests."""

    def __init__(self, url: str, indexes: Indexes) -> None:
        self._url, self._position = without_credentials(url), 0
        self._with_logins = (*indexes.extra_urls, indexes.url or "", url)
        context = ssl.create_default_context(cafile=indexes.certificate)
        proxies = dict.fromkeys(("http", "https"), indexes.proxy) if indexes.proxy else None
        self._opener = urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=context), urllib.request.ProxyHandler(proxies)
        )
        with self._get(0, 1) as reply:
            self._size = int(reply.headers.get("Content-Range", "").rpartition("/")[2])

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._position), 0)
        if count:
            with self._get(self._position, count) as reply:
                count = reply.readinto(memoryview(buffer)[:count])
        self._position += count
        return count

    def _get(self, start: int, count: int) -> Any:
        request = urllib.request.Request(self._url)
        request.add_header("Range", f"bytes={start}-{start + count - 1}")
        for index in map(urlsplit, self._with_logins):
            login, _, host = index.netloc.rpartition("@")
            # The credentials go to their own index alone, and not where that redirects.
            if login and self._url.startswith(f"{index.scheme}://{host}/"):
                pair = f"{unquote(index.username or '')}:{unquote(index.password or '')}"
                token = base64.b64encode(pair.encode()).decode()
                request.add_unredirected_header("Authorization", f"Basic {token}")
        for tries_left in reversed(range(_TRIES)):
            try:
                reply = self._opener.open(request, timeout=_TIMEOUT_SECONDS)
                break
            except URLError as error:
                if isinstance(error, HTTPError):
                    raise
                if not tries_left:  # Fetching the whole wheel would not go better.
                    raise NoIndex(
                        f"{self._url} does not answer", "connect, and try again"
                    ) from None
        if reply.status != 206:
            reply.close()
            raise OSError(f"{self._url} cannot be read in parts")
        return reply
