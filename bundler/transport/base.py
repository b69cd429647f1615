"""What the rest of the program may ask of a host, and the deadlines that its threads keep to."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from bundle_runner.errors import HostError
from bundle_runner.formats.manifest import is_inside
from bundle_runner.frozen import frozen

# With less time, a loop over short timeouts would never get an answer from the scheduler.
_LEAST_SECONDS = 1.0
T = TypeVar("T")
Stamp = tuple[int, int]  # A file's size, and the time of its last change in nanoseconds.
_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


class ConnectionLost(HostError):
    """The connection was cut. A job that is queued or running goes on."""


class DiskFull(HostError):
    """The host's disk is full, or the user's quota on it is used up."""


class Unreachable(HostError):
    """The network or the server has failed. A refused login is a plain `HostError`."""


class UnknownHost(Unreachable):
    """The host's name does not resolve. It may be a cluster's name, mistyped."""


@frozen
class Command:
    """A program to run on a host, with no shell."""

    argv: tuple[str, ...]
    cwd: str | None = None
    unset: str | None = None  # A pattern for the variables that it must not inherit.
    # A file on the host for its reply. If that is there, it is the answer, and nothing is run.
    receipt: str | None = None
    seconds: float | None = None  # After that long it is killed, and its status is `UNANSWERED`.


class Reply(NamedTuple):
    """A command's exit status, and its standard output and error together."""

    status: int
    output: str


class Upload(NamedTuple):
    """A file to write on a host."""

    path: str
    size: int
    chunks: Iterable[bytes]
    sha256: str | None = None
    mode: int = 0o600
    resume: str | None = None  # An earlier upload's part, of which `offset` bytes come first.
    offset: int = 0

    @classmethod
    def of(cls, path: str, data: bytes) -> Upload:
        return cls(path, len(data), [data])


class Span(NamedTuple):
    """A part of a file to read from a host."""

    path: str
    offset: int = 0  # Below 0, it counts from the end.
    limit: int = 8 << 20
    # Another host may be about to write it. NFS remembers a name that was looked up in vain, so
    # its folder is listed first. A file that is listed and cannot be opened yet reads as empty.
    is_awaited: bool = False


class Piece(NamedTuple):
    """A part of a file that was read, or the error number if it could not be."""

    data: bytes = b""
    stamp: Stamp = (0, 0)  # The file's, just after the read.
    errno: int | None = None


class FileInfo(NamedTuple):
    """A file on a host, by its path inside the folder that was listed."""

    path: str
    size: int
    modified: int
    is_executable: bool = False
    link: str | None = None  # Its target, if it is a symbolic link.
    is_hidden: bool = False  # NFS has cached this file as missing, so only its name is known.

    @property
    def may_be_folder(self) -> bool:
        """Whether it is a hidden name that the listing does not show to be a plain file."""
        return self.path.endswith("/")

    def below(self, folder: str | Path) -> str:
        """Where its copy goes. The host chose the name, so it is not trusted."""
        if not is_inside(self.path):
            raise HostError(f"the host names {self.path!r}, which is outside the job's folder")
        return f"{folder}/{self.path}"


@frozen
class HostFacts:
    """What a host says of itself on connecting."""

    platform: str
    python: str
    glibc: int | None = None  # Its minor version.


class Transport(Protocol):
    """Runs commands on a host."""

    def facts(self) -> HostFacts: ...

    def run(self, command: Command, on_line: Callable[[str], None] | None = None) -> Reply: ...


class Store(Protocol):
    """Each method takes many things at once, so that it costs one round trip."""

    def resolve(self, paths: Sequence[str]) -> list[str]: ...

    def sizes(self, paths: Sequence[str]) -> list[int | None]: ...

    def put(self, uploads: Iterable[Upload]) -> None:
        """Makes private folders as needed. A file appears whole and checked, or not at all."""

    def append(self, path: str, offset: int, data: bytes) -> None:
        """`offset` is the file's end as far as we know."""

    def linger(self, span: Span, lines: int, seconds: float) -> None:
        """Waits there, if it can, until the span has data with that many lines or time is up."""

    def read(self, spans: Sequence[Span]) -> list[bytes | None]: ...

    def link(self, folder: str, files: Mapping[str, str]) -> None: ...

    def files_in(self, folder: str) -> list[FileInfo]: ...

    def matching(self, folder: str, pattern: str) -> list[FileInfo]: ...

    def touch(self, paths: Sequence[str]) -> list[int | None]:
        """As `sizes`, and gives those that exist the current time."""

    def remove(self, paths: Sequence[str]) -> None: ...

    def remove_unused(self, paths: Sequence[str], since: int) -> list[str]:
        """Removes and returns those that no ship has touched since that time on the host."""

    def together(self) -> AbstractContextManager[None]:
        """Inside, `append`, `link`, `linger` and `put` of a list may wait, to share a round trip.

        They go with this thread's next request, which is dropped if one of them fails. If the
        block ends with an exception, those that still wait are dropped.
        """


class Host(Transport, Store, Protocol):
    """A cluster as jobs see it. It is used from several threads."""

    @property
    def has_started(self) -> bool: ...

    def open(self, argv: Sequence[str]) -> Pipe:
        """Starts a command there that keeps running, beside all else that goes on."""


class Pipe(Protocol):
    """The input and output of a command that keeps running."""

    def write(self, data: bytes) -> None: ...

    def read(self, most: int) -> bytes:
        """Returns whatever has come, and b"" at the end."""

    def complaints(self) -> str:
        """Its standard error, once it has ended."""

    def close(self) -> None: ...


class Link(Protocol):
    """A way to a host, such as one SSH login."""

    def open(self, command: str) -> Pipe: ...

    def close(self) -> None: ...


@contextmanager
def until(deadline: float | None) -> Iterator[None]:
    """`deadline` is a time of `time.monotonic`."""
    token = _DEADLINE.set(min(_DEADLINE.get(), math.inf if deadline is None else deadline))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def seconds_left() -> float:
    return max(_DEADLINE.get() - time.monotonic(), _LEAST_SECONDS)


class DeadlineLock:
    """A reentrant lock that raises `TimeoutError` rather than wait past the deadline."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(timeout=min(seconds_left(), threading.TIMEOUT_MAX)):
            raise TimeoutError("another thread is still waiting for the cluster")

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def in_background(action: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    return thread


def begin(action: Callable[[], T]) -> Callable[[], T]:
    """Starts `action` in the background. Calling the result waits, and returns or raises."""
    from concurrent.futures import Future

    outcome: Future[T] = Future()

    def act() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    in_background(act)
    return outcome.result
