"""A digest of what a pickle would build, which is the same in every process.

Its bytes are not: they depend on the order of sets, and on which equal strings are one object.
The pickle is loaded with a stand-in for all that it names, so nothing is imported or run.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
from typing import IO, Any

_PLAIN = (int, float, complex, bool, type(None))
_CONTAINERS = (tuple, list, dict, set, frozenset)


def fingerprint(file: IO[bytes]) -> str:
    loader, walk = _Loader(file), _Walk()
    walk.add(value := loader.load())
    # A call's result may be dropped, as that of one which sets a state.
    walk.add([made for made in loader.made if not walk.has_seen(made)])
    del value  # It was held so that no other object would get the id of one of its parts.
    return walk.digest.hexdigest()


class _Placeholder:
    """Stands for any object, and records all that the pickle does to it."""

    def __init__(self, log: list[_Placeholder], *origin: object) -> None:
        self.steps: list[object] = [origin]
        self._log = log
        log.append(self)

    def __call__(self, *args: object) -> _Placeholder:
        return _Placeholder(self._log, "call", self, args)

    def __setstate__(self, state: object) -> None:
        self.steps.append(("state", state))

    def __setitem__(self, key: object, value: object) -> None:
        self.steps.append(("item", key, value))

    def append(self, item: object) -> None:
        self.extend([item])

    def extend(self, items: list[object]) -> None:
        self.steps += (("element", item) for item in items)


class _Loader(pickle._Unpickler):  # noqa: SLF001 (the one in C takes only a real class for NEWOBJ)
    stack: list[object]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.made: list[_Placeholder] = []
        self._names: dict[tuple[str, str], _Placeholder] = {}

    def find_class(self, module: str, name: str) -> _Placeholder:
        if (module, name) not in self._names:
            self._names[module, name] = _Placeholder(self.made, "name", module, name)
        return self._names[module, name]

    def persistent_load(self, pid: object) -> object:
        return pid

    def make_instance(self, parts: int) -> None:
        self.stack[-parts:] = [_Placeholder(self.made, "new", *self.stack[-parts:])]

    dispatch = pickle._Unpickler.dispatch | {  # noqa: SLF001
        pickle.NEWOBJ[0]: functools.partial(make_instance, parts=2),
        pickle.NEWOBJ_EX[0]: functools.partial(make_instance, parts=3),
    }


class _Walk:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self._numbers: dict[int, int] = {}  # So that shared mutable objects differ from copies.

    def add(self, top: object) -> None:
        stack = [top]
        while stack:
            value: Any = stack.pop()
            kind = type(value)
            if kind in _PLAIN:
                self._write(kind, pickle.dumps(value, 2))
            elif kind is str:
                self._write(kind, value.encode(errors="surrogatepass"))
            elif kind in (bytes, bytearray, memoryview):
                if kind is not bytearray or self._is_new(value):
                    self._write(kind, value)
            elif kind in (tuple, frozenset) or self._is_new(value):
                parts = self._parts(value)
                self._write(kind, str(len(parts)).encode())
                stack += reversed(parts)

    def has_seen(self, value: object) -> bool:
        return id(value) in self._numbers

    def _parts(self, value: Any) -> list[object]:
        if isinstance(value, _Placeholder):
            return value.steps
        if isinstance(value, dict):
            return [part for pair in value.items() for part in pair]
        return sorted(value, key=_rank) if isinstance(value, (set, frozenset)) else list(value)

    def _is_new(self, value: object) -> bool:
        if (number := self._numbers.get(id(value))) is not None:
            self._write(slice, str(number).encode())
            return False
        self._numbers[id(value)] = len(self._numbers)
        return True

    def _write(self, kind: type, data: bytes | memoryview) -> None:
        self.digest.update(f"{kind.__name__} {len(data)} ".encode())
        self.digest.update(data)


def _rank(element: object, depth: int = 8) -> str:
    """Orders a set's elements. A tie can cause a cache miss, but never a wrong result."""
    if not isinstance(element, (_Placeholder, *_CONTAINERS)):
        return repr(element)
    parts: Any = element.steps if isinstance(element, _Placeholder) else element
    parts = parts.items() if isinstance(parts, dict) else parts
    ranks = [_rank(part, depth - 1) for part in parts] if depth else []
    ranks = sorted(ranks) if isinstance(element, (set, frozenset)) else ranks
    return f"({','.join(ranks)})"
