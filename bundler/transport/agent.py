"""The laptop's end of the script `agent`: a Transport and a Store over one pipe."""

from __future__ import annotations

import errno
import io
import itertools
import json
import re
import shlex
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bundle_runner.errors import NO_SPACE, BundleError, HostError, quoted
from bundle_runner.scripts import agent as server
from bundler.config.machine import platform_name
from bundler.transport.base import (
    Command,
    ConnectionLost,
    DeadlineLock,
    DiskFull,
    FileInfo,
    HostFacts,
    Link,
    Piece,
    Pipe,
    Reply,
    Span,
    Stamp,
    Unreachable,
    Upload,
    in_background,
)

Message = dict[str, Any]
Request = tuple[Message, Iterable[bytes]]

# Bytes of requests sent ahead of their replies. They fit in a pipe, so sending them never waits
# on an agent that is itself waiting to be read.
_WINDOW = 48 << 10
_MOST_HELD = 64
_FRESH_SECONDS = 2  # How long an answer that was asked for ahead may be used.
_LOADER = "import sys; exec(sys.stdin.buffer.read({size}))"

# `module` and the scheduler may be known only to a login shell. The script comes on standard
# input, because the user's own shell, which may be tcsh, reads the command line.
_LOGIN_SHELL = "bash -l -s"
_FIND_PYTHON = (
    'for python in {choices}; do if command -v "$python" >/dev/null; '
    'then exec "$python" -I -S -c {loader}; fi; done; echo "python3: not found" >&2; exit 127\n'
)


class _ThreadState(threading.local):
    held: list[Request] | None = None  # A list inside `together`.


class Agent:
    """A host that is reached through a small script, which is started there over a link."""

    runs_on_host = True  # Otherwise the script runs here, on a mounted folder.

    def __init__(self, name: str, link: Link, python: str | None, is_local: bool) -> None:
        self._name, self._link, self._python = name, link, python
        # Here, the user's shell has set the environment up already.
        self._shell = "bash -s" if is_local else _LOGIN_SHELL
        self._lock = DeadlineLock()
        self._stream: _Stream | None = None
        self._hello: Message = {}
        self._thread = _ThreadState()
        self._ahead: dict[str, Message] = {}  # Replies fetched ahead of time, by request.
        self._ahead_until = 0.0
        self._has_tried_early = False
        weakref.finalize(self, link.close)

    @property
    def has_started(self) -> bool:
        return self._stream is not None

    def start_early(self, paths: Sequence[str], spans: Sequence[Span]) -> None:
        """Starts the agent and asks ahead, in the background, unless that would take a login."""
        open_pipe = getattr(self._link, "open_without_login", None)
        if open_pipe is None or self._stream or self._has_tried_early:
            return
        self._has_tried_early = True
        requests = [*_reads(spans), ({"do": "resolve", "paths": paths}, ())]

        def start() -> None:
            # The first request meets any failure again, and reports it.
            with self._lock, suppress(BundleError, OSError):
                if not self._stream and (pipe := open_pipe(self._shell)):
                    with self._talking(pipe, requests) as stream:
                        replies = [stream.receive() for _ in requests]
                    self._keep(requests, list(map(self._checked, replies)))

        in_background(start)

    def ask_ahead(self, spans: Sequence[Span], listed: tuple[str, str, str] | None = None) -> None:
        """Makes one round trip for the next calls of `read`, `files_and_links_in` and `matching`.

        `listed` has the argument of `files_and_links_in`, and then the two of `matching`.
        """
        requests = _reads(spans)
        if listed:
            requests.append(({"do": "list", "folder": listed[0], "is_awaited": True}, ()))
            requests.append(({"do": "match", "folder": listed[1], "pattern": listed[2]}, ()))
        try:
            with self._lock:
                if not self._has_ahead(requests):
                    self._keep(requests, self._ask_all(requests))
        except ConnectionLost:
            raise
        except HostError:
            pass  # The next call will get the same error, and report it.

    def _has_ahead(self, requests: list[Request]) -> bool:
        is_fresh = bool(requests and self._ahead) and time.monotonic() < self._ahead_until
        return is_fresh and self._ahead.keys() >= set(map(_key_of, requests))

    def _keep(self, requests: list[Request], replies: list[Message]) -> None:
        """Each reply serves one request, unless it has expired or another request came first."""
        self._ahead = dict(zip(map(_key_of, requests), replies, strict=True))
        self._ahead_until = time.monotonic() + _FRESH_SECONDS

    def facts(self) -> HostFacts:
        with self._talking():
            hello = self._hello
        platform = platform_name(hello["system"], hello["machine"])
        glibc = re.match(r"glibc 2\.(\d+)", hello["libc"])
        return HostFacts(platform, hello["python"], int(glibc[1]) if glibc else None)

    def run(self, command: Command, on_line: Callable[[str], None] | None = None) -> Reply:
        lines = []
        own: Request = ({"do": "run", **vars(command)}, ())
        with self._after_held([own]) as requests, self._talking() as stream:
            self._ahead = {}
            for request in requests:
                stream.send(*request)
            for _ in requests[1:]:
                stream.receive()  # If a held request failed, the command's reply says so.
            while (message := stream.receive()).get("more"):
                lines.append(message["data"].decode(errors="replace"))
                if on_line:
                    on_line(lines[-1])
        return Reply(self._checked(message)["status"], "".join(lines))

    def open(self, argv: Sequence[str]) -> Pipe:
        with self._talking():
            pipe = self._link.open(self._shell)
        pipe.write(f"exec {shlex.join(argv)}\n".encode())
        return pipe

    def resolve(self, paths: Sequence[str]) -> list[str]:
        return list(self._ask(do="resolve", paths=paths)["paths"])

    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        return list(self._ask(do="sizes", paths=paths)["sizes"])

    def put(self, uploads: Iterable[Upload]) -> None:
        def request(upload: Upload) -> Request:
            fields = {key: value for key, value in upload._asdict().items() if key != "chunks"}
            return {"do": "put", **fields}, upload.chunks

        if isinstance(uploads, Sequence):
            self._tell(list(map(request, uploads)))
        else:
            self._release_held()
            self._ahead = {}
            self.exchange(map(request, uploads))

    def append(self, path: str, offset: int, data: bytes) -> None:
        self._tell([({"do": "append", "path": path, "offset": offset, "size": len(data)}, [data])])

    def linger(self, span: Span, lines: int, seconds: float) -> None:
        self._tell([({"do": "linger", **span._asdict(), "lines": lines, "seconds": seconds}, ())])

    def read(self, spans: Sequence[Span]) -> list[bytes | None]:
        return [reply["data"] if reply["found"] else None for reply in self._ask_all(_reads(spans))]

    def link(self, folder: str, files: Mapping[str, str]) -> None:
        self._tell([({"do": "link", "folder": folder, "files": files}, ())])

    def files_in(self, folder: str) -> list[FileInfo]:
        listed = self._ask(do="list", folder=folder, is_awaited=False)["files"]
        return [file for file in itertools.starmap(FileInfo, listed) if not file.link]

    def files_and_links_in(self, folder: str) -> list[FileInfo]:
        """Lists a folder that another host writes, with the names that NFS hides."""
        reply = self._ask(do="list", folder=folder, is_awaited=True)
        hidden = [FileInfo(path, 0, 0, is_hidden=True) for path in reply["hidden"]]
        return [*itertools.starmap(FileInfo, reply["files"]), *hidden]

    def read_pieces(self, files: Sequence[tuple[str, int]], offset: int | None) -> list[Piece]:
        """Reads that many bytes of each path, in one reply.

        With an `offset`, the one file stays open for its next piece, even if it is replaced.
        """
        paths, lengths = zip(*files, strict=True)
        reply = self._ask(do="read_pieces", paths=paths, lengths=lengths, offset=offset)
        data = io.BytesIO(reply["data"])
        return [Piece(data.read(n), (size, at), error) for n, size, at, error in reply["pieces"]]

    def hash_texts(self, paths: Sequence[str]) -> list[tuple[Stamp, str] | None]:
        """Each file's stamp and SHA-256, or None if it is binary, empty or cannot be read."""
        hashes = self._ask(do="hash_texts", paths=paths)["hashes"]
        return [((found[0], found[1]), found[2]) if found else None for found in hashes]

    def matching(self, folder: str, pattern: str) -> list[FileInfo]:
        reply = self._ask(do="match", folder=folder, pattern=pattern)
        return [FileInfo(*row) for row in reply["files"]]

    def touch(self, paths: Sequence[str]) -> list[int | None]:
        return list(self._ask(do="touch", paths=paths)["sizes"])

    def keep_touching(self, path: str, until: str, pause: float) -> None:
        """Makes a file, and touches it while the agent runs.

        That ends when the file `until` is written, or its folder is removed.
        """
        self._tell([({"do": "keep_touching", "path": path, "until": until, "pause": pause}, ())])

    def remove(self, paths: Sequence[str]) -> None:
        self._ask_all([({"do": "remove", "path": path}, ()) for path in paths])

    def remove_unused(self, paths: Sequence[str], since: int) -> list[str]:
        removed = self._ask(do="remove_unused", paths=paths, since=since)["removed"]
        return list(itertools.compress(paths, removed))

    def call(
        self,
        function: Callable[..., Message],
        folder: str,
        payload: bytes = b"",
        **arguments: object,
    ) -> Message:
        """Calls a function of one of the runner's scripts there, on a folder."""
        script = Path(str(sys.modules[function.__module__].__file__)).read_text("utf-8")
        request: Message = {"do": "call", "script": script, "function": function.__name__}
        request |= {"folder": folder, "arguments": arguments, "size": len(payload)}
        return dict(self._ask_all([(request, [payload])])[0]["answer"])

    def call_detached(self, script: str, function: str, **arguments: object) -> None:
        """Starts a function of the script of that name, in a process that is not waited for."""
        text = Path(server.__file__).with_name(f"{script}.py").read_text("utf-8")
        request = {"script": text, "function": function, "arguments": arguments}
        self._tell([({"do": "call_detached", **request}, ())])

    @contextmanager
    def together(self) -> Iterator[None]:
        if self._thread.held is not None:  # The outer block sends the held requests.
            yield
            return
        self._thread.held = []
        try:
            yield
            self._release_held()
        finally:
            self._thread.held = None

    def _tell(self, requests: list[Request]) -> None:
        held, self._ahead = self._thread.held, {}
        # `run` sends what is held before it reads a reply, so their replies must fit in a pipe.
        if held is not None and len(held) + len(requests) <= _MOST_HELD:
            held += requests
        else:
            self._ask_all(requests)

    def _release_held(self) -> None:
        if self._thread.held:
            self._ask_all([])

    @contextmanager
    def _after_held(self, requests: list[Request]) -> Iterator[list[Request]]:
        """Puts the held requests first. After a lost connection, the next try sends them again."""
        held, is_lost = self._thread.held or [], False
        if held:
            first, *rest = held + requests
            requests = [first, *((request | {"follows": True}, chunks) for request, chunks in rest)]
        try:
            yield requests
        except ConnectionLost:
            is_lost = True
            raise
        finally:
            if not is_lost:
                held.clear()

    def _ask(self, **request: object) -> Message:
        return self._ask_all([(request, ())])[0]

    def _ask_all(self, requests: list[Request]) -> list[Message]:
        with self._lock:
            if self._has_ahead(requests):
                keys = list(map(_key_of, requests))
                known = {key: self._ahead.pop(key) for key in set(keys)}
                return [known[key] for key in keys]
            self._ahead = {}
        with self._after_held(requests) as sent:
            replies = self.exchange(sent)
        return replies[len(replies) - len(requests) :]

    def exchange(self, requests: Iterable[Request]) -> list[Message]:
        """Every request about files goes through here, so a subclass can redirect them all."""
        replies: list[Message] = []
        with self._talking() as stream:
            sent = 0
            for request, chunks in requests:
                stream.send(request, chunks)
                sent += 1
                while stream.unanswered > _WINDOW:
                    replies.append(stream.receive())
            while len(replies) < sent:
                replies.append(stream.receive())
        return [self._checked(reply) for reply in replies]

    def _checked(self, reply: Message) -> Message:
        if "error" not in reply:
            return reply
        is_full = reply["errno"] in (errno.ENOSPC, errno.EDQUOT)
        message = f"on {self._name}: {reply['error']}"
        if is_full:
            raise DiskFull(message, NO_SPACE)
        raise HostError(message, "check the cluster's `root` setting")

    @contextmanager
    def _talking(
        self, pipe: Pipe | None = None, first: Sequence[Request] = ()
    ) -> Iterator[_Stream]:
        with self._lock:
            try:
                yield self._stream or self._start(pipe or self._link.open(self._shell), first)
            except BaseException as error:
                # Half a message may be in the pipe. The next request starts a new agent, which
                # needs no new login.
                if self._stream:
                    self._stream.pipe.close()
                self._stream = None
                if isinstance(error, (EOFError, ConnectionError, TimeoutError)):
                    message = f"the connection to {self._name} was lost"
                    raise ConnectionLost(message, "check the network, and try again") from None
                if isinstance(error, Unreachable) and self._hello:
                    raise ConnectionLost(error.message, error.hint) from None
                raise

    def _start(self, pipe: Pipe, first: Sequence[Request]) -> _Stream:
        """The `first` requests are sent without waiting for the greeting."""
        source = Path(server.__file__).read_bytes()
        loader = shlex.quote(_LOADER.format(size=len(source)))
        choices = [shlex.quote(self._python)] if self._python else []
        choices += ["python3", "/usr/libexec/platform-python"]
        script = _FIND_PYTHON.format(choices=" ".join(choices), loader=loader)
        self._stream = stream = _Stream(pipe)
        try:
            stream.pipe.write(script.encode() + source)
            for request in first:
                stream.send(*request)
            while stream.line() != server.GREETING:  # A banner, or a chatty .bashrc.
                pass
        except (EOFError, ConnectionError):
            if self._hello:  # The agent has started before, so this is a lost connection.
                raise
            raise HostError(
                f"could not start Python on {self._name}{quoted(stream.pipe.complaints())}",
                "a login shell there must find python3; or give its path as the cluster's `python`",
            ) from None
        self._hello = json.loads(stream.line())
        return stream


def _reads(spans: Sequence[Span]) -> list[Request]:
    return [({"do": "read", **s._asdict(), "is_first": not n}, ()) for n, s in enumerate(spans)]


def _key_of(request: Request) -> str:
    return json.dumps(request[0] | {"is_first": None})


def moved(requests: Iterable[Request], place: Callable[[str], str]) -> Iterator[Request]:
    """For an agent that finds the files under other paths than those they are known by."""
    for request, chunks in requests:
        paths: Message = {
            k: place(request[k]) for k in ("path", "folder", "resume", "until") if request.get(k)
        }
        if "paths" in request:
            paths["paths"] = list(map(place, request["paths"]))
        if "files" in request:
            paths["files"] = {name: place(path) for name, path in request["files"].items()}
        yield request | paths, chunks


class _Stream:
    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self.unanswered = 0
        self._buffer, self._outgoing = bytearray(), bytearray()
        self._sizes: deque[int] = deque()

    def send(self, request: Message, chunks: Iterable[bytes] = ()) -> None:
        line = json.dumps({"size": 0, **request}).encode() + b"\n"
        self._sizes.append(len(line))
        self.unanswered += len(line)
        for chunk in itertools.chain([line], chunks):
            # Small requests go together, as one packet.
            if len(chunk) + len(self._outgoing) > _WINDOW:
                self._flush()
                self.pipe.write(chunk)
            else:
                self._outgoing += chunk

    def receive(self) -> Message:
        message: Message = json.loads(self.line())
        while len(self._buffer) < message["size"]:
            self._fill()
        if self._sizes and not message.get("more"):
            self.unanswered -= self._sizes.popleft()
        return message | {"data": self._take(message["size"])}

    def line(self) -> bytes:
        while (end := self._buffer.find(b"\n")) < 0:
            self._fill()
        return self._take(end + 1)

    def _flush(self) -> None:
        if self._outgoing:
            self.pipe.write(bytes(self._outgoing))
            self._outgoing.clear()

    def _fill(self) -> None:
        self._flush()
        data = self.pipe.read(1 << 20)
        if not data:
            raise EOFError
        self._buffer += data

    def _take(self, count: int) -> bytes:
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data
