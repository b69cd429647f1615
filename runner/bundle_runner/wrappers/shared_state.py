"""Notices that a call has changed something which its function can reach.

The shares of a split loop each work on a copy, so the others would miss the change. The calls that
one job makes in turn share a process, so the next would see it.
"""

from __future__ import annotations

import enum
import functools
import gc
import io
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from bundle_runner.calls.import_hook import after_import
from bundle_runner.errors import BundleError
from bundle_runner.revive import SENT_ENTRIES, code_objects
from bundle_runner.values.classes import functions_behind
from bundle_runner.values.names import is_users, users_modules
from bundle_runner.wrappers.random_generators import is_random_generator, parts_of
from bundle_runner.wrappers.state_hashes import (
    CONTAINERS,
    LibraryPickler,
    cannot_change,
    hash_of_array,
    hash_of_plain_data,
)

Parts = list[tuple[str, Any]]  # What an object holds directly, each with a name for it.
_ATOMS = (int, float, complex, bool, str, bytes, type(None))
_PYTHONS_OWN = ("__", "_abc_impl", "_value2member_map_")  # The last is an enum's cache.
_OUR_WRAPPERS = ("bundle_runner.decorated", "bundle_runner.wrappers", "bundler.api.remote")
_ITERATOR_MODULES = ("builtins", "itertools", "_csv")
_CACHED_FUNCTION = type(functools.cache(int))  # Importing the pickler for it would be slow.


class _Global(NamedTuple):
    """A name in one of the user's modules, which a function may reach by an import of its own."""

    module: str
    name: str


class Snapshot:
    """An exact one also notices what may be harmless, such as a value that an object has cached.

    That suits packed calls, where a change costs only a new process, and a loop would fail.
    `modules` are the user's. Each that the code names is looked at as soon as it is imported.
    """

    def __init__(
        self, function: object, items: list[Any], modules: Iterable[str], is_exact: bool
    ) -> None:
        self._modules, self._is_exact = list(modules), is_exact
        self._watched: dict[int, tuple[str, Any, Parts]] = {}
        self._of_libraries: dict[int, tuple[str, object, bytes]] = {}  # Each with its hash.
        self._pickler = LibraryPickler(is_exact)
        self._empty_caches: list[Any] = []
        self._names: set[str] = set()  # All that the user's functions in reach mention.
        self._globals: set[_Global] = set()
        self._import_hooks: dict[str, object] = {}  # By module.
        self._imported = 0
        self._add([("", function), ("items", items)])

    def clear_new_caches(self) -> None:
        """A call may have changed a value right after it was cached, which nothing would show.

        What an import has put there must stay, since the module is not imported again.
        """
        if self._empty_caches and self._imported == self._count_imported():
            for cache in self._empty_caches:
                cache.cache_clear()

    def first_change(self) -> str | None:
        """The name of something that has changed since."""
        for name, value, before in self._watched.values():
            if not self._is_exact and "seek" in self._names and issubclass(type(value), io.IOBase):
                continue
            after = _contents(name, value, self._is_exact) or []
            if len(after) != len(before) or not all(map(_is_same, before, after)):
                return _shown(name, value, before, after)
        pickler = LibraryPickler(self._is_exact)
        for name, value, digest in self._of_libraries.values():
            if pickler.hash_with(value) != digest:
                return f"`{name}`"
        return None

    def close(self) -> None:
        """Stops waiting for imports."""
        hooks = list(self._import_hooks.values())
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in hooks]

    def _add(self, roots: Parts) -> None:
        self._empty_caches = [each for each in self._empty_caches if not each.cache_info().currsize]
        queue = deque(roots)
        while queue:
            while queue:
                queue.extend(self._visit(*queue.popleft()))
            queue.extend(self._new_globals())
        self._imported = self._count_imported()

    def _visit(self, name: str, value: Any) -> Parts:
        """Returns what the value holds, unless that needs no look."""
        is_known = id(value) in self._watched or id(value) in self._of_libraries
        if is_known or type(value) in _ATOMS or cannot_change(value):
            return []
        contents = _contents(name, value, self._is_exact)
        if contents is None and is_random_generator(value):  # A map refuses those that it copies.
            return []
        if contents is None and not self._is_exact:
            return [(name, each) for each in self._pickler.arrays_in(value)]
        if contents is None:
            self._of_libraries[id(value)] = name, value, self._pickler.hash_with(value)
            return []
        self._watched[id(value)] = name, value, contents
        if _is_users_cache(value) and not value.cache_info().currsize:
            self._empty_caches.append(value)
        if type(value) is types.FunctionType and _is_users(value.__globals__.get("__name__", "")):
            for code in (value.__code__, *code_objects(value.__code__)):
                self._names.update(word for each in code.co_names for word in each.split("."))
        return contents

    def _new_globals(self) -> Iterator[tuple[str, _Global]]:
        for module in (each for each in self._modules if each.rpartition(".")[2] in self._names):
            if module in sys.modules:
                names = sorted(self._names & vars(sys.modules[module]).keys())
                for each in (_Global(module, name) for name in names if not name.startswith("__")):
                    if each not in self._globals:
                        self._globals.add(each)
                        yield f"{module}.{each.name}", each
            elif module not in self._import_hooks:
                hook = after_import(module, lambda: self._add(list(self._new_globals())))
                self._import_hooks[module] = hook

    def _count_imported(self) -> int:
        return sum(map(sys.modules.__contains__, self._modules))


@contextmanager
def refusing_changes(body: Callable[..., object], items: list[Any]) -> Iterator[None]:
    snapshot = Snapshot(body, items, users_modules(), is_exact=False)
    yield
    if changed := snapshot.first_change():
        raise BundleError(
            f"the loop changes {changed}, which is from before the loop, so its shares would not "
            "give the result of a serial run",
            "return what changes from each iteration, remember values with functools.cache, "
            "or use parallel=False",
        )


def _contents(name: str, value: Any, is_exact: bool) -> Parts | None:
    """Returns None for a library's object."""
    kind = type(value)
    if kind is _Global:
        return [(name, getattr(sys.modules.get(value.module), "__dict__", {}).get(value.name))]
    if data := hash_of_array(value, is_exact) or hash_of_plain_data(value):
        return [(name, data)]
    if issubclass(kind, io.IOBase):
        return [(name, _position_in(value, is_exact))]
    if kind.__module__ in _ITERATOR_MODULES and hasattr(kind, "__next__"):
        # A loop may use up an iterator that is one of its own items, as those of `groupby` are.
        return [] if name == "items" else [(name, part) for part in _progress_of(value)]
    if issubclass(kind, enum.Flag):  # Its members remember their inverses.
        return []
    if kind is types.FunctionType:
        return _of_function(name, value)
    if issubclass(kind, type):
        return _of_class(value) if _is_users(value.__module__) else []
    if is_exact and _is_users_cache(value):
        return _of_cache(name, value)
    parts: Parts = []
    if issubclass(kind, dict):
        parts += ((name, part) for pair in dict.items(value) for part in pair)
    elif issubclass(kind, (*CONTAINERS, bytearray)):
        parts += ((name, part) for part in value)
    elif kind in (types.MethodType, types.SimpleNamespace) or kind.__module__ == "functools":
        with suppress(AttributeError):  # It has slots.
            parts += parts_of(name, value)
    elif not (kind.__module__.startswith(_OUR_WRAPPERS) or _is_users(kind.__module__)):
        return None
    if kind.__module__.startswith(_OUR_WRAPPERS):  # They hold the user's function.
        parts += _attributes_of(name, value, is_exact)
    elif kind not in CONTAINERS and _is_users(kind.__module__):
        parts += (*_attributes_of(name, value, is_exact), (kind.__name__, kind))
    return parts


def _position_in(file: Any, is_exact: bool) -> int | None:
    """A loop may write to a log that could also be read."""
    with suppress(OSError, ValueError):  # A text file stops telling once a loop reads it.
        if file.readable() and (is_exact or not file.writable()):
            return int(file.tell())
    return None


def _progress_of(iterator: Any) -> list[object]:
    """The garbage collector shows what it reads from, and a generator's variables."""
    if type(iterator) is itertools.count:
        return [repr(iterator)]
    held = [part for part in gc.get_referents(iterator) if type(part) is not types.FrameType]
    if frame := getattr(iterator, "gi_frame", None):  # Before Python 3.11 that holds them.
        unrelated = (id(frame.f_globals), id(frame.f_builtins))
        held += [frame.f_lasti, *(p for p in gc.get_referents(frame) if id(p) not in unrelated)]
    return [operator.length_hint(iterator), *held]


def _is_users_cache(value: Any) -> bool:
    return type(value) is _CACHED_FUNCTION and _is_users(value.__module__)


def _of_cache(name: str, cache: Any) -> Parts:
    """Sorted, since a cache with a size keeps its values in the order of their use."""
    for args, kwargs, _ in vars(cache).get(SENT_ENTRIES, ()):  # The function is not run.
        cache(*args, **kwargs)
    return [(name, part) for part in sorted(gc.get_referents(cache), key=id)]


def _is_users(module: str) -> bool:
    """In a job, the runner lies outside site-packages too."""
    return is_users(module) and module.partition(".")[0] not in ("bundle_runner", "bundler")


def _attributes_of(name: str, value: object, is_exact: bool) -> Iterator[tuple[str, Any]]:
    """For a loop, cached properties are left out, since every share computes the same values."""
    kind = type(value)
    for field, part in getattr(value, "__dict__", {}).items() if kind.__dictoffset__ else ():
        if is_exact or not isinstance(getattr(kind, field, None), functools.cached_property):
            yield f"{name}.{field}", part
    yield from ((f"{name}.{slot}", getattr(value, slot, None)) for slot in _slots_of(kind))


def _of_function(name: str, function: types.FunctionType) -> Parts:
    if name and not _is_users(function.__globals__.get("__name__", "__main__")):
        return [(name, getattr(function, "__wrapped__", None))]
    # The pair of its defaults is made anew at each look, so each stands by itself.
    *named, (label, defaults) = parts_of(name, function)
    own = ((f"{function.__name__}.{field}", part) for field, part in vars(function).items())
    return [*named, *((label, each) for each in defaults), *own]


def _of_class(kind: type) -> Parts:
    own = [(f"{kind.__name__}.{k}", v) for k, v in vars(kind).items() if k != "__slotnames__"]
    methods = [(name, each) for name, member in own for each in functions_behind(member)]
    data = [(name, member) for name, member in own if not name.endswith(_PYTHONS_OWN)]
    return [*methods, *data, *((base.__name__, base) for base in kind.__bases__)]


def _slots_of(kind: type) -> Iterator[str]:
    bases = (base for base in kind.__mro__ if _is_users(base.__module__))
    members = (each for base in bases for each in vars(base).values())
    return (each.__name__ for each in members if isinstance(each, types.MemberDescriptorType))


def _is_same(before: tuple[str, Any], after: tuple[str, Any]) -> bool:
    old, new = before[1], after[1]
    return old is new or (type(old) in _ATOMS and type(old) is type(new) and bool(old == new))


def _shown(name: str, value: object, before: Parts, after: Parts) -> str:
    changed = (new[0] for old, new in zip(before, after) if not _is_same(old, new))
    return f"`{next(changed, name) or type(value).__name__}`"
