"""Notices that a share of a split loop has changed something from before the loop.

Each share works on a copy, so the others would miss the change.
"""

from __future__ import annotations

import dis
import enum
import gc
import io
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.revive import SENT_ENTRIES, code_objects
from bundle_runner.values.classes import functions_behind
from bundle_runner.values.names import is_users, users_modules
from bundle_runner.values.settings import changed_settings
from bundle_runner.wrappers.random_generators import parts_of
from bundle_runner.wrappers.state_hashes import (
    CONTAINERS,
    LibraryPickler,
    cannot_change,
    hash_of_array,
    hash_of_plain_data,
    is_array,
    is_cached,
)

Parts = list[tuple[str, Any]]  # What an object holds directly, each with a name for it.
ATOMS = (int, float, complex, bool, str, bytes, type(None))
_PYTHONS_OWN = ("__", "_abc_impl", "_value2member_map_")  # The last is an enum's cache.
_OUR_WRAPPERS = ("bundle_runner.decorated", "bundle_runner.wrappers", "bundler.api.remote")
_READ_EVERY_ATTRIBUTE = {"vars", "__dict__", "getattr", "attrgetter", "asdict", "astuple"}
_ITERATOR_MODULES = ("builtins", "itertools", "_csv")


class Global(NamedTuple):
    """A name in one of the user's modules, which a function may reach by an import of its own."""

    module: str
    name: str


def globals_named(names: set[str]) -> Iterator[Global]:
    """Each of the user's globals for which both its own name and its module's are among these."""
    for module in (each for each in users_modules() if each.rpartition(".")[2] in names):
        found = sorted(names & vars(sys.modules[module]).keys())
        yield from (Global(module, name) for name in found if not name.startswith("__"))


class Reach:
    """All that a loop's body and items can reach."""

    def __init__(self, body: object, items: list[Any]) -> None:
        self._watched: dict[int, tuple[str, Any, Parts]] = {}
        self._of_libraries: dict[int, tuple[str, object]] = {}
        self.names: set[str] = set()  # All that the user's functions in reach mention.
        self._globals: set[Global] = set()
        queue = deque([("", body), ("items", items)])
        while queue:
            while queue:
                queue.extend(self._visit(*queue.popleft()))
            queue.extend(self._new_globals())

    def values(self) -> list[Any]:
        """Returns every value in reach, except libraries' objects."""
        return [value for _, value, _ in self._watched.values()]

    def attributes_read(self) -> set[str] | None:
        """Those that the user's own code reads. None if it may read any."""
        if self.names & _READ_EVERY_ATTRIBUTE:
            return None
        functions = (each for each in self.values() if type(each) is types.FunctionType)
        # A dataclass's generated methods name every field.
        written = {f.__code__ for f in functions if f.__code__.co_filename != "<string>"}
        return {
            step.argval
            for outer in written
            for code in (outer, *code_objects(outer))
            for step in dis.get_instructions(code)
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        }

    def _visit(self, name: str, value: Any) -> Parts:
        """Returns what the value holds, unless that needs no look."""
        is_known = id(value) in self._watched or id(value) in self._of_libraries
        if is_known or type(value) in ATOMS or cannot_change(value):
            return []
        contents = _contents(name, value)
        if contents is None or _extends_compiled_class(value):
            self._of_libraries[id(value)] = name, value
        if contents is None:
            return []
        self._watched[id(value)] = name, value, contents
        if type(value) is types.FunctionType and is_users(value.__globals__.get("__name__", "")):
            for code in (value.__code__, *code_objects(value.__code__)):
                self.names.update(word for each in code.co_names for word in each.split("."))
        return contents

    def _new_globals(self) -> Iterator[tuple[str, Global]]:
        for each in globals_named(self.names):
            if each not in self._globals:
                self._globals.add(each)
                yield f"{each.module}.{each.name}", each


class Snapshot(Reach):
    """Notices a change to anything in reach. The `generators` are checked elsewhere."""

    def __init__(self, body: object, items: list[Any], generators: Iterable[object] = ()) -> None:
        super().__init__(body, items)
        self._generators = set(map(id, generators))
        self.unseen: str | None = None  # The name of an object that cannot be compared.
        self._arrays: dict[bytes, str] = {}  # Their hashes, each with the name of what holds it.
        self._hashes = self._hash_libraries()

    def arrays(self) -> dict[bytes, str]:
        """The hash of each array and tensor, with a name that leads to it."""
        own = (each for each in self._watched.values() if is_array(each[1]))
        return self._arrays | {parts[0][1]: name for name, _, parts in own if parts}

    def first_change(self) -> str | None:
        """The name of something that has changed since."""
        for name, value, before in self._watched.values():
            after = _contents(name, value) or []
            if len(after) != len(before) or not all(map(_is_same, before, after)):
                return _shown(name, value, before, after)
        hashes = zip(self._of_libraries.values(), self._hashes, self._hash_libraries())
        return next((f"`{name}`" for (name, _), before, after in hashes if before != after), None)

    def _hash_libraries(self) -> list[bytes]:
        pickler, hashes = LibraryPickler(self._generators), []
        for name, value in self._of_libraries.values():
            hashes.append(pickler.hash_with(value))
            self._arrays |= dict.fromkeys(pickler.arrays, name)
            pickler.arrays.clear()
            if pickler.is_incomplete and not self.unseen:
                self.unseen = f"`{name}` ({type(value).__name__})"
        return hashes


@contextmanager
def refusing_changes(
    body: object, items: list[Any], generators: Iterable[object]
) -> Iterator[None]:
    snapshot, before = Snapshot(body, items, generators), changed_settings()
    yield
    after = changed_settings()
    settings = (
        f"the {name}" for name in {**before, **after} if before.get(name) != after.get(name)
    )
    if changed := snapshot.first_change() or next(settings, None):
        raise BundleError(
            f"the loop changes {changed}, which is from before the loop, so its shares would not "
            "give the result of a serial run",
            "make it inside the loop, return what changes from each iteration, remember values "
            "with functools.cache, or use parallel=False",
        )


def _contents(name: str, value: Any) -> Parts | None:
    """Returns None for a library's object."""
    kind = type(value)
    if kind is Global:
        return [(name, getattr(sys.modules.get(value.module), "__dict__", {}).get(value.name))]
    if data := hash_of_array(value) or hash_of_plain_data(value):
        return [(name, data)]
    if issubclass(kind, (io.StringIO, io.BytesIO)) and not value.closed:
        return [(name, value.tell()), (name, value.getvalue())]
    if kind.__module__ in _ITERATOR_MODULES and hasattr(kind, "__next__"):
        # A loop may use up an iterator that is one of its own items, as those of `groupby` are.
        return [] if name == "items" else [(name, part) for part in _progress_of(value)]
    if issubclass(kind, enum.Flag):  # Its members remember their inverses.
        return []
    if kind is types.FunctionType:
        return _of_function(name, value)
    if issubclass(kind, type):
        return _of_class(value) if is_users(value.__module__) else []
    parts: Parts = []
    if issubclass(kind, dict):
        parts += ((name, part) for pair in dict.items(value) for part in pair)
    elif issubclass(kind, (*CONTAINERS, bytearray)):
        parts += ((name, part) for part in value)
    elif kind in (types.MethodType, types.SimpleNamespace) or kind.__module__ == "functools":
        with suppress(AttributeError):  # It has slots.
            # A cache may fill, and so may what the laptop has sent for it.
            parts += (part for part in parts_of(name, value) if not part[0].endswith(SENT_ENTRIES))
    elif not (kind.__module__.startswith(_OUR_WRAPPERS) or is_users(kind.__module__)):
        return None
    if kind.__module__.startswith(_OUR_WRAPPERS):  # They hold the user's function.
        parts += _attributes_of(name, value)
    elif kind not in CONTAINERS and is_users(kind.__module__):
        parts += (*_attributes_of(name, value), (kind.__name__, kind))
    return parts


def _extends_compiled_class(value: object) -> bool:
    """Whether it is of the user's class, and may hold more than its attributes and items show."""
    bases = type(value).__mro__ if is_users(type(value).__module__) else ()
    return any(
        base.__basicsize__ > Reach.__basicsize__  # That is the size of any ordinary class.
        and not (is_users(base.__module__) or base in (type, *CONTAINERS, *ATOMS))
        for base in bases
    )


def _progress_of(iterator: Any) -> list[object]:
    """The garbage collector shows what it reads from, and a generator's variables."""
    if type(iterator) is itertools.count:
        return [repr(iterator)]
    held = [part for part in gc.get_referents(iterator) if type(part) is not types.FrameType]
    if frame := getattr(iterator, "gi_frame", None):  # Before Python 3.11 that holds them.
        unrelated = (id(frame.f_globals), id(frame.f_builtins))
        held += [frame.f_lasti, *(p for p in gc.get_referents(frame) if id(p) not in unrelated)]
    return [operator.length_hint(iterator), *held]


def _attributes_of(name: str, value: object) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    for field, part in getattr(value, "__dict__", {}).items() if kind.__dictoffset__ else ():
        if not is_cached(kind, field):
            yield f"{name}.{field}", part
    yield from ((f"{name}.{slot}", getattr(value, slot, None)) for slot in slots_of(kind))


def _of_function(name: str, function: types.FunctionType) -> Parts:
    if name and not is_users(function.__globals__.get("__name__", "__main__")):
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


def slots_of(kind: type) -> Iterator[str]:
    bases = (base for base in kind.__mro__ if is_users(base.__module__))
    members = (each for base in bases for each in vars(base).values())
    return (each.__name__ for each in members if isinstance(each, types.MemberDescriptorType))


def _is_same(before: tuple[str, Any], after: tuple[str, Any]) -> bool:
    old, new = before[1], after[1]
    return old is new or (type(old) in ATOMS and type(old) is type(new) and bool(old == new))


def _shown(name: str, value: object, before: Parts, after: Parts) -> str:
    changed = (new[0] for old, new in zip(before, after) if not _is_same(old, new))
    return f"`{next(changed, name) or type(value).__name__}`"
