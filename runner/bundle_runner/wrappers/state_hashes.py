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
_SUMMED_AT_ONCE = 1 << 20
# Objects of these libraries rearrange their arrays when they are only read or drawn.
_SELF_CHANGING = ("scipy.sparse", "matplotlib")


def hash_of_array(value: Any, counts_gradient: bool) -> bytes | None:
    kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
    if issubclass(kind, array.array):
        return hashlib.sha256(value).digest()
    if torch and issubclass(kind, torch.Tensor):
        gradient = value.grad if counts_gradient and value.is_leaf else None
        sums = [_sums_of(each, torch) for each in (value, gradient) if each is not None]
        return repr((sums, counts_gradient and value.requires_grad)).encode()
    if numpy and issubclass(kind, numpy.ndarray):
        if not value.flags.writeable:
            return b"read-only"
        is_flat = value.flags.c_contiguous and value.dtype.kind in "biufc"
        return hashlib.sha256(value if is_flat else value.tobytes()).digest()
    return None


def _sums_of(tensor: Any, torch: Any) -> list[int]:
    """A tensor's version counter misses changes through `.data`, so its bits are summed too.

    That works on any device. Each part is widened by itself, so the sums neither wrap nor copy all.
    """
    changes = [] if tensor.is_inference() else [tensor._version]  # noqa: SLF001
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_quantized:  # Viewing a quantized one as integers crashes torch.
        return changes
    with suppress(RuntimeError):  # It is nested, or has no data.
        integer = torch.uint8 if tensor.element_size() < 4 else torch.int32
        parts = tensor.detach().contiguous().view(-1).view(integer).split(_SUMMED_AT_ONCE)
        changes += torch.stack([part.sum() for part in parts]).tolist()
    return changes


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


def cannot_change(value: object) -> bool:
    """Whether the value is a NumPy number, a date or a path, which need no check."""
    kind, numpy = type(value), sys.modules.get("numpy")
    is_number = numpy is not None and issubclass(kind, numpy.number)
    return is_number or kind.__module__.startswith(("datetime", "pathlib"))


class LibraryPickler(pickle.Pickler):
    """Looks into libraries' objects by their pickles, which leave out what is only cached.

    What several of them hold is visited once. Unless `is_exact`, only their arrays count.
    """

    def __init__(self, is_exact: bool) -> None:
        self._digest = hashlib.sha256()
        super().__init__(cast(Any, SimpleNamespace(write=self._digest.update)), 4)
        self._is_exact = is_exact
        self._arrays: list[object] = []

    def hash_with(self, value: object) -> bytes:
        """The hash of all the objects so far."""
        with suppress(Exception):  # What was hashed up to there still counts.
            self.dump(value)
        return self._digest.digest()

    def arrays_in(self, value: object) -> list[object]:
        self._arrays = []
        self.hash_with(value)
        return self._arrays

    def reducer_override(self, obj: Any) -> Any:
        """With `id` as the callable, pickle skips the checks that only loading needs."""
        if obj is id:
            return NotImplemented
        if digest := hash_of_array(obj, self._is_exact):
            self._arrays.append(obj)
            return id, (digest,)
        reduced: Any = ""
        if not self._is_skipped(obj):
            with suppress(Exception):  # A lock cannot be pickled, and what holds it is compared.
                reduced = _reduced(obj)
        if isinstance(reduced, str):
            return id, (type(obj).__name__,)
        return id, (reduced[1],), *reduced[2:5]

    def _is_skipped(self, obj: object) -> bool:
        kind = type(obj)
        if issubclass(kind, (FunctionType, type, ModuleType)):
            return True
        if is_random_generator(obj):  # A loop checks these itself, and a call is given global ones.
            return not self._is_exact or any(obj is each for each in global_generators().values())
        # Environment variables are restored anyway. Pickling Ray's handles keeps their objects.
        if obj is os.environ or kind.__module__.startswith("ray."):
            return True
        return not self._is_exact and kind.__module__.startswith(_SELF_CHANGING)


def _reduced(obj: Any) -> Any:
    is_keras = any(kind.__module__.startswith("keras.") for kind in type(obj).__mro__)
    if is_keras and hasattr(type(obj), "variables"):  # Its pickle is an archive, with a time.
        return None, [variable.numpy() for variable in obj.variables]
    return obj.__reduce_ex__(4)
