"""Parses source once per content. Results are kept on disk, in one file for each project."""

from __future__ import annotations

import ast
import functools
import gc
import hashlib
import io
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from bundle_runner.formats import records
from bundler.config.files import cache_folder
from bundler.config.machine import Machine, this_machine
from bundler.project.inventory import python_files_in, stamp_of
from bundler.scan.source.facts import Facts, Outline
from bundler.scan.source.flows import Flows, read_flows
from bundler.scan.source.reader import read_facts

T = TypeVar("T")
Key = tuple[bytes, object]  # A source's hash, and what was asked of it.

_MOST_ENTRIES = 20_000
_WORTH_A_HELPER = 300_000  # Parsing this many bytes takes as long as starting a helper.
_WORTH_REMEMBERING = 16 << 10  # A smaller file is as quickly searched again.
_DEEPEST_EXPRESSION = 20_000
_DUMP_TREE = (
    "import ast, pickle, sys; pickle.dump(ast.parse(sys.stdin.buffer.read()), sys.stdout.buffer, 4)"
)
_MOST_HELPERS = 4
_DIGEST_BYTES = 32
_PROGRAM = """import pickle, sys
path, arguments = pickle.loads(bytes.fromhex(sys.argv[1]))
sys.path[:] = path
from bundler.scan.source.parser import Parser
settings, *share = pickle.loads(arguments)
Parser(*settings).read_share(*share, sys.stdout.buffer)"""


class Parser:
    def __init__(self, project_root: Path, target: Machine, project_python: str) -> None:
        self._target, self._project_python = target, project_python
        key = [str(project_root), target, sys.version, __file__]
        self._file = cache_folder("facts") / records.identify(key)
        self._entries: dict[Key, bytes] = {}
        self._changed = False
        self._ahead = ReadAhead((project_root, target, project_python), self._keep)
        self._parsed: Counter[Path] = Counter()
        # It is only a cache: whatever is wrong with it, it is made again.
        with suppress(Exception):
            written_by, entries = pickle.loads(self._file.read_bytes())
            self._entries = entries if written_by == _own_code() else {}

    def facts(self, source: bytes, is_package: bool = False, is_main: bool = False) -> Facts:
        """Raises SyntaxError."""
        return self.remembered(
            source,
            (is_package, is_main),
            lambda: read_facts(self.parse(source), self._target, is_package, is_main),
        )

    def module_facts(self, source: bytes, is_package: bool, top: Path) -> Facts:
        """As `facts`. Once much of the package `top` was new, the rest likely is too."""
        key = _key(source, (is_package, False))
        if stored := self._entries.get(key):
            return cast(Facts, pickle.loads(stored))
        self._parsed[top] += len(source)
        if 0 <= self._parsed[top] - _WORTH_A_HELPER < len(source):
            self._ahead.start(top)
        self._ahead.claim(key[0])
        return self.facts(source, is_package)

    def flows(self, source: bytes, aliases: Mapping[str, str]) -> Flows:
        """Raises SyntaxError."""
        return self.remembered(source, "flows", lambda: read_flows(self.parse(source), aliases))

    def outline(self, source: bytes) -> Outline:
        def read() -> Outline:
            from libcst import ParserSyntaxError

            from bundler.scan.source.outline import read_outline

            try:
                return read_outline(source)
            except ParserSyntaxError as error:
                raise SyntaxError(error.message, ("", error.editor_line, 0, "")) from None

        return self.remembered(source, "outline", read)

    def remembered(
        self,
        source: bytes,
        variant: object,
        make: Callable[[], T],
        holds: Callable[[T], bool] = lambda value: True,
    ) -> T:
        """Returns what `make` gives, cached by the hash of `source` and by `variant`."""
        key = _key(source, variant)
        if key in self._entries:
            cached: T = pickle.loads(self._entries[key])
            if holds(cached):
                return cached
        with room_for_trees():
            value = make()
        self._entries[key], self._changed = pickle.dumps(value), True
        return value

    def remembered_of_file(self, file: Path, variant: object, make: Callable[[], T]) -> T:
        """As `remembered`, by the file's hash: a write through `mmap` may change no time."""
        if os.path.getsize(file) < _WORTH_REMEMBERING:
            return make()
        digest = hashlib.sha256()
        with open(file, "rb", 0) as content:
            while chunk := content.read(1 << 20):
                digest.update(chunk)
        return self.remembered(digest.digest(), (variant, file.name), make)

    def read_share(self, package: Path, share: int, count: int, output: IO[bytes]) -> None:
        """In a read-ahead process: writes cache entries for one of `count` shares of a package."""
        claimed = ClaimedFiles()
        for file in sorted(package.rglob("*.py"), reverse=True)[share::count]:
            with suppress(OSError, SyntaxError):
                source, is_package = file.read_bytes(), file.name == "__init__.py"
                key = _key(source, (is_package, False))
                if key[0] not in claimed and key not in self._entries:
                    self.facts(source, is_package)
                    pickle.dump((key, self._entries[key]), output)
                    output.flush()

    def save(self) -> None:
        self._ahead.stop()
        if self._changed:
            newest = dict(list(self._entries.items())[-_MOST_ENTRIES:])
            with suppress(OSError):
                records.publish(self._file, pickle.dumps((_own_code(), newest)))

    def _keep(self, key: Key, value: bytes) -> None:
        self._entries[key] = value

    def parse(self, source: bytes) -> ast.Module:
        ours = this_machine().version
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(source, feature_version=min(ours, self._target.version))
        except ValueError as error:  # Null bytes, before Python 3.12.
            raise SyntaxError(str(error)) from None
        except SyntaxError:
            if self._target.version <= ours:
                raise
            # The project's Python may know syntax that the one running bundle does not.
            command = [self._project_python, "-I", "-S", "-c", _DUMP_TREE]
            reply = subprocess.run(command, input=source, capture_output=True)
            if reply.returncode:
                raise
            tree: ast.Module = _TreeUnpickler(io.BytesIO(reply.stdout)).load()
            return tree


def _key(source: bytes, variant: object) -> Key:
    return hashlib.sha256(source).digest(), variant


@contextmanager
def room_for_trees() -> Iterator[None]:
    """Generated code nests deeply, and garbage collection would scan the new nodes in vain."""
    limit, was_collecting = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, _DEEPEST_EXPRESSION))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.enable()


class _TreeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in ("ast", "_ast"):
            return super().find_class(module, name)
        known = getattr(ast, name, None)
        # A node of a newer Python keeps its children, under the names that such nodes use.
        kind: Any = known or type(
            name, (ast.AST,), {"_fields": ("name", "value", "values", "body")}
        )
        return lambda *_: kind.__new__(kind)


@functools.cache
def _own_code() -> list[tuple[int, ...]]:
    """A change to the readers must invalidate the cache."""
    folders = (Path(__file__).parents[2] / name for name in ("scan", "pin", "project"))
    files = (file for folder in folders for file in python_files_in(str(folder)))
    return sorted(stamp_of(file.stat()) for file in files)


class ClaimedFiles:
    """In a helper: the hashes of the files that the scan has come to first."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()
        os.set_blocking(0, False)

    def __contains__(self, digest: bytes) -> bool:
        with suppress(BlockingIOError):
            news = os.read(0, 2048 * _DIGEST_BYTES)
            starts = range(0, len(news), _DIGEST_BYTES)
            self._digests.update(news[start : start + _DIGEST_BYTES] for start in starts)
        return digest in self._digests


class ReadAhead:
    """Other processes that read a large package's files before the scan gets to them.

    They go through the files in reverse, and only fill the cache, so they cannot change the result.
    """

    def __init__(self, settings: object, deliver: Callable[[Any, bytes], None]) -> None:
        self._settings, self._deliver = settings, deliver
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._listeners: list[threading.Thread] = []

    def start(self, package: Path) -> None:
        self.stop()
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = min((cpus or 1) - 1, _MOST_HELPERS)
        path = [os.path.abspath(folder) for folder in sys.path if folder]
        with suppress(OSError):
            for share in range(count):
                arguments = pickle.dumps((self._settings, package, share, count))
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                command = [
                    sys.executable,
                    "-I",
                    "-S",
                    "-c",
                    _PROGRAM,
                    pickle.dumps((path, arguments)).hex(),
                ]
                helper = subprocess.Popen(command, stderr=subprocess.DEVNULL, **pipes)
                self._helpers.append(helper)
                os.set_blocking(_input_of(helper).fileno(), False)
                self._listeners.append(threading.Thread(target=self._listen, args=[helper.stdout]))
                self._listeners[-1].start()

    def claim(self, digest: bytes) -> None:
        """Spares the helpers a file that is being read here."""
        for helper in self._helpers:
            with suppress(OSError):  # It has finished, or is far behind.
                os.write(_input_of(helper).fileno(), digest)

    def stop(self) -> None:
        for helper in self._helpers:
            helper.kill()
            helper.wait()
            _input_of(helper).close()
        for listener in self._listeners:
            listener.join()
        self._helpers, self._listeners = [], []

    def _listen(self, answers: IO[bytes]) -> None:
        with answers, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._deliver(*pickle.load(answers))


def _input_of(helper: subprocess.Popen[bytes]) -> IO[bytes]:
    assert helper.stdin
    return helper.stdin
