"""An Executor's bundle, which is built again whenever a call needs more than it holds."""

from __future__ import annotations

import inspect
import itertools
import posixpath
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bundle_runner.formats.manifest import SOURCES
from bundle_runner.frozen import frozen
from bundler.api.executor.futures import Future, Need, PendingCall
from bundler.api.executor.watched_files import WatchedFiles
from bundler.config.resources import Resources
from bundler.contents.gathering import packer_for
from bundler.contents.listing import Contents
from bundler.jobs.job import Job, handle_of
from bundler.launch.request import Request, WrongPlatform
from bundler.launch.steps import build_ahead
from bundler.serialize import Arguments, Pieces
from bundler.serialize.bindings import Binding
from bundler.serialize.changed_globals import Reached
from bundler.serialize.packing import Gathered

Function = Callable[..., object]


@frozen
class CachedBundle:
    bundle: Contents
    covers: frozenset[object]


@frozen
class _CachedFunction:
    """A plain function's pickle, which serves until a global changes or arguments bring more."""

    packed: tuple[str, Pieces, Need]
    bindings: list[Binding]
    reached: Reached


class BundleCache:
    def __init__(
        self, request: Request, initializer: tuple[Function, tuple[object, ...]] | None
    ) -> None:
        self._request, self._packer = request, packer_for(request.code_for_site)
        self._lock = threading.Lock()
        self._functions: dict[Function, _CachedFunction] = {}
        self._bindings: dict[str, Binding] = {}
        self._numbers, self._epoch = itertools.count(), 0
        self._codes: list[object] = []
        self._proven = Need(Gathered(), frozenset())
        # Calls with GPUs have a bundle for each set of resources. The other calls share one.
        self._cached: dict[str, CachedBundle] = {}
        self._watched: WatchedFiles | None = None
        self._specs: dict[str, object] = {}  # The spec of each bundled module that is imported.
        self._sources: dict[str, bytes] = {}  # The source of each of those modules.
        self._mapping = threading.local()
        self._files_need = Need(Gathered(), frozenset())
        self.initializer: tuple[Pieces, Pieces] | None = None
        if initializer:
            self._packer.has_initializer = True
            start, given = initializer[0], dict(enumerate(initializer[1]))
            _, function, arguments, self._proven = self._pack_call(start, given)
            self.initializer = (function, arguments)

    def pack(
        self,
        future: Future[Any],
        aborted: threading.Event,
        function: Function,
        arguments: Arguments,
        resources: Resources,
    ) -> PendingCall:
        with self._lock:
            self._packer.jobs.clear()
            name, pickled, packed, need = self._pack_call(function, arguments)
            jobs = [handle_of(job) for job in self._packer.jobs.values() if isinstance(job, Job)]
            return PendingCall(
                future, aborted, resources, name, pickled, packed, need, jobs, self._epoch
            )

    @contextmanager
    def with_fixed_globals(self) -> Iterator[None]:
        """While this thread runs none of the user's code, globals are compared only once."""
        self._mapping.checked = set()
        try:
            yield
        finally:
            del self._mapping.checked

    def bundle_for(
        self, pending: Iterable[PendingCall], for_gpus: Resources | None
    ) -> tuple[CachedBundle | None, dict[PendingCall, Exception]]:
        """Also those that no bundle can serve: one's missing import must not spoil the rest."""
        pending = list(pending)
        needs = {item.need.marks: item.need for item in pending}
        failures = {}
        if self._add(needs.values(), for_gpus):
            failures = {
                marks: error
                for marks, need in needs.items()
                if (error := self._add([need], for_gpus))
            }
        return self._cached.get(repr(for_gpus)), {
            e: failures[e.need.marks] for e in pending if e.need.marks in failures
        }

    def need_for_files(self) -> Need:
        """Returns a new need after each change of a data file or reload, which forces a build."""
        if self._watched and (self._watched.have_changed() or self._reloaded()):
            self._watched = None
            self._files_need = Need(Gathered(), frozenset([("files", next(self._numbers))]))
        return self._files_need

    def build_for(self, error: WrongPlatform) -> None:
        self._request, self._cached = self._request.for_platform(error), {}

    def _add(self, needs: Iterable[Need], for_gpus: Resources | None) -> Exception | None:
        wanted = self._proven | self._files_need
        for need in needs:
            wanted |= need
        key = repr(for_gpus)
        if key in self._cached and wanted.marks <= self._cached[key].covers:
            return None
        request = replace(self._request, given=for_gpus or self._request.given)
        with self._lock:
            self._packer.start_from(wanted.gathered)
            reloaded = self._reloaded()
            self._packer.kept_sources = {
                k: v for k, v in self._sources.items() if k not in reloaded
            }
            started = time.time_ns()
            try:
                contents = build_ahead(request.with_code(packer=self._packer))
                bundle = contents.copied()  # Later workers get the files as they are now.
                self._watched = self._watching(contents, started)
                self._note_imported(contents)
            except Exception as error:
                return error
        self._proven, self._cached[key] = wanted, CachedBundle(bundle, wanted.marks)
        return None

    def _note_imported(self, contents: Contents) -> None:
        """Keeps the sources of imported modules, so that workers run what this process runs."""
        modules = {SOURCES + each.path: each.module or "" for each in contents.manifest.sources}
        self._specs = {name: _spec_of(name) for name in modules.values() if name in sys.modules}
        code = self._request.code
        if not code.content.over(code.project.content).slim:  # Slim sends parts of files.
            self._sources = {
                name: b"".join(chunks)
                for member, chunks in contents.files()
                if (name := modules.get(member.path, "")) in self._specs
            }

    def _reloaded(self) -> set[str]:
        return {name for name, spec in self._specs.items() if spec is not _spec_of(name)}

    def _watching(self, contents: Contents, started: int) -> WatchedFiles:
        manifest, project = contents.manifest, self._request.site.project
        base = project.folder_above(manifest.cwd)
        places = (posixpath.dirname(source.place) for source in manifest.sources)
        folders = {base / place for place in {*places, *manifest.folders, manifest.cwd}}
        above = (each for folder in folders for each in folder.parents)
        folders.update([each for each in above if project.root in each.parents])
        return WatchedFiles(contents.provenance.data_files, folders, started)

    def _pack_call(
        self, function: Function, arguments: Arguments
    ) -> tuple[str | None, Pieces, Pieces, Need]:
        """The arguments go first, since the function's pickle has the globals of their code."""
        packed, more = self._pack_arguments(arguments)
        name, pickled, need = self._pack_function(function)
        return name, pickled, packed, need | more

    def _pack_function(self, function: Function) -> tuple[str | None, Pieces, Need]:
        """A plain function is named and kept. Any other holds state."""
        inner = inspect.unwrap(function)
        is_plain = inspect.isfunction(inner) and not inner.__closure__
        checked: set[Function] = getattr(self._mapping, "checked", set())
        if is_plain and (known := self._functions.get(function)):
            has_globals = function in checked or all(map(Binding.holds, known.bindings))
            if has_globals and self._packer.reached.keys() <= known.reached.keys():
                checked.add(function)
                return known.packed
            self._packer.reached |= known.reached
        self._packer.start_from(Gathered())
        pickled = _copied(self._packer.function(function) or [])
        bindings = self._take_bindings()
        # A module that was edited and reloaded has the same name, but new code.
        code = getattr(inner, "__code__", None)
        if not any(code is known for known in self._codes):
            self._codes.append(code)
        need = Need(self._packer.gathered, self._packer.gathered.marks | {id(code)})
        if not is_plain:
            return None, pickled, need
        packed = (f"function-{next(self._numbers)}", pickled, need)
        self._functions[function] = _CachedFunction(packed, bindings, self._packer.reached)
        return packed

    def _pack_arguments(self, arguments: Arguments) -> tuple[Pieces, Need]:
        self._packer.start_from(Gathered())
        self._packer.reached = {}
        packed = _copied(self._packer.arguments(arguments, is_one_of_many=True))
        self._take_bindings()
        return packed, Need(self._packer.gathered, self._packer.gathered.marks)

    def _take_bindings(self) -> list[Binding]:
        """What the last pickle read. On a worker, its values replace those of every other."""
        read, self._packer.bindings = self._packer.bindings, {}
        for binding in read.values():
            binding.record_contents()
        self._epoch += any(self._bindings.get(k, new).differs_from(new) for k, new in read.items())
        self._bindings |= read
        return list(read.values())


def _spec_of(module: str) -> object:
    """A reload gives the module a new spec."""
    return getattr(sys.modules.get(module), "__spec__", None)


def _copied(pieces: Pieces) -> Pieces:
    """An array's memory may change before it is sent."""
    return [memoryview(b"".join(pieces))]
