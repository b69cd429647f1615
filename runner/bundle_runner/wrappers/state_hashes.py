"""Hashes of arrays, plain data and libraries' objects, which only show whether those change."""

from __future__ import annotations

import array
import hashlib
import os
import pickle
import sys
from collections import deque
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast

from bundle_runner.wrappers.random_generators import global_generators, is_random_generator

CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LARGE = 50


class Hashes(frozenset[bytes]):
    """An object is unchanged as long as it still has each of these."""


def hash_of_array(value: Any, has_gradient: bool) -> bytes | None:
    kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
    if issubclass(kind, array.array):
        return hashlib.sha256(value).digest()
    if torch and issubclass(kind, torch.Tensor):
        gradient = value.grad if has_gradient and value.is_leaf else None
        sums = [_sum_of(each, torch) for each in (value, gradient) if each is not None]
        return repr(sums).encode()
    if numpy and issubclass(kind, numpy.ndarray):
        if not value.flags.writeable:
            return b"read-only"
        is_flat = value.flags.c_contiguous and value.dtype.kind in "biufc"
        return hashlib.sha256(value if is_flat else value.tobytes()).digest()
    return None


def _sum_of(tensor: Any, torch: Any) -> tuple[int | None, ...]:
    """Its count of changes in place misses those made through `.data`, so its bits are summed."""
    changes = None if tensor.is_inference() else tensor._version  # noqa: SLF001
    with suppress(RuntimeError, AttributeError):  # It is sparse, quantized or has no data.
        integer = getattr(torch, f"int{tensor.element_size() * 8}")
        return changes, int(tensor.detach().view(integer).sum(dtype=integer))
    return (changes,)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        raise pickle.PicklingError  # It is not called for the built-in kinds of data.


def hash_of_plain_data(value: Any) -> bytes | None:
    """Pickling a large container is many times as quick as looking at each of its parts."""
    if type(value) not in CONTAINERS or len(value) < _LARGE:
        return None
    digest = hashlib.sha256()
    with suppress(pickle.PicklingError, RecursionError):
        _PlainPickler(cast(Any, SimpleNamespace(write=digest.update))).dump(value)
        return digest.digest()
    return None


def hashes_inside(value: object, is_exact: bool) -> Hashes:
    """One for each array in a library's object and, if `is_exact`, one for all of its state.

    Its pickle is used, since that leaves out what it has only cached.
    """
    if _is_skipped(value) or is_random_generator(value):  # Generators have their own check.
        return Hashes()
    digest = hashlib.sha256()
    pickler = _LibraryPickler(cast(Any, SimpleNamespace(write=digest.update)), 4)
    pickler.arrays, pickler.is_exact = [], is_exact
    with suppress(Exception):  # What was hashed up to there still counts.
        pickler.dump(value)
    return Hashes([*pickler.arrays, digest.digest()] if is_exact else pickler.arrays)


def _is_skipped(value: object) -> bool:
    """Variables are restored after each call. Pickling a handle of Ray's keeps its object alive."""
    kind = type(value)
    is_definition = issubclass(kind, (FunctionType, type, ModuleType))
    return is_definition or value is os.environ or kind.__module__.startswith("ray.")


class _LibraryPickler(pickle.Pickler):
    """With `id` as the callable, pickle skips the checks that only loading needs."""

    arrays: list[bytes]
    is_exact: bool

    def reducer_override(self, obj: Any) -> Any:
        if obj is id:
            return NotImplemented
        # An array of objects may be made just for the pickle, and then has other addresses.
        is_array = type(obj) is getattr(sys.modules.get("numpy"), "ndarray", None)
        holds_objects = is_array and obj.dtype.hasobject
        if not holds_objects and (digest := hash_of_array(obj, self.is_exact)):
            self.arrays.append(digest)
            return id, (digest,)
        reduced: Any = ""
        if not (_is_skipped(obj) or self._is_ignored_generator(obj)):
            with suppress(Exception):  # A lock cannot be pickled, and what holds it is compared.
                reduced = obj.__reduce_ex__(4)
        if isinstance(reduced, str):
            return id, (type(obj).__name__,)
        return id, (reduced[1],), *reduced[2:5]

    def _is_ignored_generator(self, obj: object) -> bool:
        """Each call is given the state of a global one."""
        return is_random_generator(obj) and (
            not self.is_exact or any(obj is each for each in global_generators().values())
        )
