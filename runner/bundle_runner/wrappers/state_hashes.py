"""Hashes of arrays, plain data and libraries' objects, which only show whether those change."""

from __future__ import annotations

import array
import copyreg
import decimal
import hashlib
import pickle
import sys
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from operator import attrgetter, methodcaller
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast

from bundle_runner.values.standard_types import holds_no_data, is_compiled_code, reducer_for

CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LARGE = 50
_SUMMED_AT_ONCE = 1 << 20
_CACHING_PROPERTIES = ("cached_property", "lazy_property")
# By module: what shows a change in an object that has no pickle.
_PROBES: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("_hashlib", "_blake2", "_sha3"), methodcaller("digest")),
    **dict.fromkeys(("_queue", "multiprocessing.queues"), methodcaller("qsize")),
    "_thread": vars,  # A thread's own variables.
    "sqlite3": attrgetter("total_changes"),
}
# By module: attributes that objects fill when they are only read. Any other change fails a loop.
_FILLED_ON_USE = {
    "difflib": ("matching_blocks", "opcodes", "fullbcount"),
    "matplotlib.colors": ("_lut", "_isinit"),
    "networkx": ("__networkx_cache__",),
    "numpy": ("_ufunc",),
    "pandas": ("_cache",),
    "scipy.sparse.linalg": ("_MatrixLinearOperator__adj",),
    "scipy.spatial": ("_transform", "_vertices", "_vertex_to_simplex", "_vertex_neighbor_vertices"),
}


def is_array(value: object) -> bool:
    kind, torch = type(value), sys.modules.get("torch")
    is_tensor = issubclass(kind, getattr(torch, "Tensor", ()))
    return is_tensor or kind is getattr(sys.modules.get("numpy"), "ndarray", None)


def hash_of_array(value: Any) -> bytes | None:
    kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
    if issubclass(kind, array.array):
        return hashlib.sha256(value).digest()
    if torch and issubclass(kind, torch.Tensor):
        gradient = value.grad if value.is_leaf else None
        sums = [_sums_of(each, torch) for each in (value, gradient) if each is not None]
        return repr(sums).encode()
    if numpy and kind in (numpy.ndarray, numpy.memmap) and not value.dtype.hasobject:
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
    """Looks into libraries' objects by their pickles, which leave out most of what is only cached.

    What several of them hold is visited once. `skipped` has the ids of objects that do not count.
    """

    def __init__(self, skipped: Container[int]) -> None:
        self._digest = hashlib.sha256()
        super().__init__(cast(Any, SimpleNamespace(write=self._digest.update)), 4)
        self._skipped = skipped
        self.arrays: list[bytes] = []  # The hash of each.
        self.is_incomplete = False  # Some object could not be hashed.

    def hash_with(self, value: object) -> bytes:
        """The hash of all the objects so far."""
        try:
            self.dump(value)
        except Exception:
            self.is_incomplete = True
        return self._digest.digest()

    def reducer_override(self, obj: Any) -> Any:
        """With `id` as the callable, pickle skips the checks that only loading needs."""
        if obj is id:
            return NotImplemented
        if digest := hash_of_array(obj):
            self.arrays.append(digest)
            return id, (digest,)
        reduced: Any = ""
        if not self._is_skipped(obj):
            try:
                reduced = _reduced(obj)
            except Exception:
                self.is_incomplete |= not holds_no_data(obj)
        if isinstance(reduced, str):
            return id, (type(obj).__name__,)
        return id, (reduced[1],), *reduced[2:5]

    def _is_skipped(self, obj: object) -> bool:
        kind = type(obj)
        if issubclass(kind, (FunctionType, type, ModuleType)) or id(obj) in self._skipped:
            return True
        # Pickling Ray's handles keeps their objects.
        return kind.__module__.startswith("ray.") or is_compiled_code(obj)


def _reduced(obj: Any) -> Any:
    """The object's pickle, without the parts that change when it is only read."""
    kind = type(obj)
    homes = tuple(base.__module__ for base in kind.__mro__)
    if any(home.startswith("keras.") for home in homes) and hasattr(kind, "variables"):
        return None, [variable.numpy() for variable in obj.variables]  # Its pickle has a time.
    if any(home.startswith("scipy.sparse.") for home in homes) and hasattr(kind, "tocoo"):
        entries = obj.tocoo(copy=True)
        entries.sum_duplicates()  # Solvers sort the entries in place.
        return None, [entries.shape, entries.data, *entries.nonzero()]
    if homes[0].startswith("sklearn.neighbors.") and hasattr(kind, "get_arrays"):
        return None, obj.get_arrays()  # A tree counts its queries.
    if homes[0].startswith("pandas.") and hasattr(kind, "_ndarray"):
        return None, [obj.dtype, obj._ndarray]  # noqa: SLF001 (its pickle has its cache too)
    if kind.__name__ == "MaskedArray":  # It stores its fill value once that is asked for.
        return None, [obj.data, obj.mask]
    if kind is decimal.Context:  # Its flags only record what has happened.
        return None, [obj.prec, obj.rounding, obj.Emin, obj.Emax]
    if probe := _PROBES.get(kind.__module__):
        return None, [probe(obj)]
    reducer = copyreg.dispatch_table.get(kind) or reducer_for(kind)
    reduced = reducer(obj) if reducer else NotImplemented
    if reduced is NotImplemented:
        reduced = obj.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    function, arguments, *rest = reduced
    if rest and type(rest[0]) is dict:
        lazy = (names for home, names in _FILLED_ON_USE.items() if homes[0].startswith(home))
        skipped = next(lazy, ())
        rest[0] = {k: v for k, v in rest[0].items() if k not in skipped and not is_cached(kind, k)}
    return function, arguments, *rest


def is_cached(kind: type, name: str) -> bool:
    """Whether it is a cached property, which every share would compute alike."""
    descriptor = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return any(base.__name__ in _CACHING_PROPERTIES for base in type(descriptor).__mro__)
