"""Whether this node reaches a server, and what a job does when it does not."""

from __future__ import annotations

import functools
import os
import socket
import ssl
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from bundle_runner import guard
from bundle_runner.downloads.libraries import LIBRARIES
from bundle_runner.guard.callers import Caller

_SECONDS = 5  # A firewall that drops packets never answers.
# torch.hub asks GitHub for a repository's branches, and then looks in its folder.
_GOES_ON_WITHOUT = ("_parse_repo_info",)


@functools.cache
def reaches(url: str) -> bool:
    """Through the node's proxy, if it has one. Any answer of the server's counts."""

    def ask() -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=_SECONDS)
        except urllib.error.HTTPError:
            pass
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ssl.SSLCertVerificationError):
                raise

    return _succeeds(ask)


@functools.cache
def _connects(host: str, port: int) -> bool:
    return _succeeds(lambda: socket.create_connection((host, port), _SECONDS).close())


def _succeeds(attempt: Callable[[], None]) -> bool:
    """In a thread, since looking up a name has no time limit."""
    has_succeeded = threading.Event()

    def run() -> None:
        try:
            attempt()
        except Exception:
            return
        has_succeeded.set()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_SECONDS)
    return has_succeeded.is_set()


def stop_for(what: str, hint: str, error: Callable[[str], Exception]) -> NoReturn:
    """With the guard, the job ends here: code that caught an error could give another answer."""
    message = f"needs {what}, which did not travel, and this node has no network"
    if guard.VARIABLE in os.environ:
        from bundle_runner.guard.checks import Checks, Settings

        settings = Settings(os.environ[guard.VARIABLE])
        Checks(settings).stop(f"{Caller(settings.work).line} {message}", hint)
    raise error(f"the job {message}: {hint}")


def is_excluded(name: str, excluded: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in excluded)


def fail_at_once(name: str, folder: str | None, excluded: Callable[[], tuple[str, ...]]) -> None:
    """Has a library's downloader try each server briefly, before it waits for that for minutes."""
    library, look_up = LIBRARIES[name], socket.getaddrinfo
    variable = library.variables[0]

    @functools.wraps(look_up)
    def checked(host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
        functions = _functions_of(library.downloader)
        if functions and not _connects(host, port):
            hint = "`bundle trace --write` adds what a run downloads, as --model does"
            if os.environ.get(variable) != folder:
                hint = f"the code sets {variable}, so send that folder with --include or --data"
            is_optional = library.tries_anyway or functions.intersection(_GOES_ON_WITHOUT)
            if not (is_optional or is_excluded(name, excluded())):
                stop_for(f"a download from {host}", hint, OSError)
            raise socket.gaierror(socket.EAI_NONAME, f"this node cannot reach {host}")
        return look_up(host, port, *args, **kwargs)

    socket.getaddrinfo = checked


def _functions_of(module: str) -> set[str]:
    """Those of a module or package that are waiting for the current call."""
    found, frame = set(), sys._getframe(1)  # noqa: SLF001
    while frame.f_back:
        frame = frame.f_back
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{module}."):
            found.add(frame.f_code.co_name)
    return found
