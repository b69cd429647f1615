"""Finds NumPy arrays and tensors that share memory, which pickle would give a copy each.

Only the arrays that the user's own values hold count. A library may share memory until it writes.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CellType, SimpleNamespace
from typing import Any

from bundle_runner import revive
from bundle_runner.values.names import is_users
from bundle_runner.values.steps import Step

_ALIGNMENT, _SMALL_BYTES = 16, 1 << 16
_MOST_COMPARED, _MOST_WORK = 300, 1000  # Past these, arrays are taken to overlap.
_HOLDERS = (dict, list, tuple, deque, partial, CellType, SimpleNamespace)
_ATOMS = (int, float, str, bytes, bool, type(None))

Arrays = dict[int, Any]  # By the array's id, or by the handle of the storage that it lies over.


def views_of(arrays: Arrays) -> dict[int, Step]:
    """For each array that shares memory with another, what loads it as a view."""
    numpy, steps = sys.modules["numpy"], {}
    for keys in sharing_groups(arrays):
        group = [arrays[key] for key in keys]
        start = _bounds(group[0])[0] // _ALIGNMENT * _ALIGNMENT
        size = max(_bounds(array)[1] for array in group) - start
        row = kept = size
        if size > 2 * sum(array.nbytes for array in group) + _SMALL_BYTES:
            if not _any_overlap(group):
                continue
            start = _bounds(group[0])[0]
            row, kept = _used_part_of_rows(group, start) or (row, kept)
        # Bytes that belong to none of the arrays stay zero, so that no other data travels.
        memory = numpy.zeros(-(-size // row) * kept, numpy.uint8)
        for key, array in zip(keys, group, strict=True):
            rows, offset = divmod(array.ctypes.data - start, row)
            strides = tuple(each if each % row else each // row * kept for each in array.strides)
            place = rows * kept + offset, (array.shape, array.dtype, strides)
            revive.array_view(memory, *place, True)[...] = array
            steps[key] = Step.of(revive.array_view, memory, *place, array.flags.writeable)
    return steps


def _used_part_of_rows(group: list[Any], start: int) -> tuple[int, int] | None:
    """For a few columns of a table: the bytes in a row, and how many from its start they use."""
    row, used = math.gcd(*(max(map(abs, array.strides), default=0) for array in group)), 0
    if not row:
        return None
    for array in group:
        pairs = zip(array.shape, array.strides, strict=True)
        within = sum((count - 1) * abs(stride) for count, stride in pairs if stride % row)
        used = max(used, (_bounds(array)[0] - start) % row + within + array.itemsize)
    return (row, -(-used // _ALIGNMENT) * _ALIGNMENT) if used <= row else None


def sharing_groups(arrays: Arrays) -> Iterator[list[int]]:
    groups: list[list[int]] = []
    end = 0
    for key, array in sorted(arrays.items(), key=lambda pair: _bounds(pair[1])):
        if _bounds(array)[0] >= end:
            groups.append([])
        groups[-1].append(key)
        end = max(end, _bounds(array)[1])
    for group in groups:
        if group[1:] and any(arrays[key].flags.writeable for key in group):
            yield group


def arrays_in(values: Iterable[object]) -> Arrays:
    kind_of_array, pending, seen, found = sys.modules["numpy"].ndarray, list(values), set(), {}
    while pending:
        value: Any = pending.pop()
        kind = type(value)
        if kind in _ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if kind is kind_of_array and value.size and not value.dtype.hasobject:
            found[id(value)] = value
        elif issubclass(kind, _HOLDERS) or is_users(kind.__module__):
            pending += gc.get_referents(value)
    return found


def arrays_over(storages: Mapping[int, Any]) -> Arrays:
    """The bytes of each of torch's storages. `Tensor.numpy()` would forbid resizing them."""
    numpy, found = sys.modules["numpy"], {}
    for key, typed in storages.items():
        storage = typed._untyped_storage  # noqa: SLF001 (the public way warns)
        if storage.device.type == "cpu" and storage.nbytes():
            memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
            found[key] = numpy.frombuffer(memory, numpy.uint8)
    return found


def _any_overlap(group: list[Any]) -> bool:
    """Two columns of a table lie within each other's bounds, and yet share nothing."""
    may_share = partial(sys.modules["numpy"].may_share_memory, max_work=_MOST_WORK)
    return len(group) > _MOST_COMPARED or any(
        itertools.starmap(may_share, itertools.combinations(group, 2))
    )


def _bounds(array: Any) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    steps = [(count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True)]
    first = array.ctypes.data + sum(step for step in steps if step < 0)
    return first, first + sum(map(abs, steps)) + array.itemsize
