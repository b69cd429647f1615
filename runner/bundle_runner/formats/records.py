"""Frozen dataclasses to and from JSON, checked against their annotations."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import (
    Any,
    BinaryIO,
    Literal,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from bundle_runner.errors import BundleError, suggest
from bundle_runner.frozen import from_all_fields

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_ENCODER = json.JSONEncoder(default=vars, sort_keys=True, separators=(",", ":"))


class ShapeError(BundleError):
    """A value does not have the shape that its record declares."""


def encode(record: object) -> bytes:
    """One record always gives the same bytes, so they can be hashed."""
    return _ENCODER.encode(record).encode()


def identify(record: object) -> str:
    return digest(encode(record))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def decode(kind: type[T], data: bytes, what: str, newest: int) -> T:
    """Reads a stored record, whose `format` may not be above `newest`."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ShapeError(f"{what} is not valid JSON: {error}") from None
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise ShapeError(f"{what} names no format version")
    if version > newest:
        raise BundleError(
            f"{what} has format {version}, and this version of bundle reads up to {newest}",
            "upgrade function-bundler",
        )
    try:
        return from_plain(kind, fields)
    except ShapeError as error:
        raise ShapeError(f"in {what}, {error.message}") from None


def from_plain(kind: type[T], value: object, where: str = "", strict: bool = False) -> T:
    """Builds `kind` from parsed JSON or TOML. Unknown keys are skipped, unless `strict`."""
    return cast(T, _convert(kind, value, where, strict))


def _convert(kind: Any, value: Any, where: str, strict: bool) -> Any:
    if kind in _KINDS:
        if type(value) is kind or (kind is float and type(value) is int):
            return value
        raise _mismatch(where, _KINDS[kind], value)
    origin, parts = _parts_of(kind)
    if origin is Union or type(None) in parts:
        return None if value is None else _convert(parts[0], value, where, strict)
    if origin is Literal:
        if value not in parts:
            raise _mismatch(where, " or ".join(map(repr, parts)), value)
        return value
    if origin is tuple:
        if not isinstance(value, (list, tuple)):
            raise _mismatch(where, "a list", value)
        if parts[0] in _KINDS and set(map(type, value)) <= {parts[0]}:
            return tuple(value)
        if _need_no_converting(parts[0], value):
            return from_all_fields(parts[0], value)
        return tuple(_convert(parts[0], v, f"{where}[{i}]", strict) for i, v in enumerate(value))
    if not isinstance(value, Mapping):
        raise _mismatch(where, "a table", value)
    if origin is dict:
        return {k: _convert(parts[1], v, _inside(where, k), strict) for k, v in value.items()}
    return _convert_record(kind, value, where, strict)


def _need_no_converting(kind: Any, tables: Sequence[Any]) -> bool:
    """Whether every table has just the fields and types of `kind`. A manifest has thousands."""
    if not hasattr(kind, "__dataclass_fields__"):
        return False
    exact = _fields(kind)[1]
    return all(type(each) is dict and each.keys() == exact.keys() for each in tables) and all(
        types.issuperset(map(type, map(itemgetter(key), tables))) for key, types in exact.items()
    )


def _convert_record(kind: Any, table: Mapping[str, Any], where: str, strict: bool) -> Any:
    types, _, required = _fields(kind)
    fields = {}
    for key, value in table.items():
        if key in types:
            fields[key] = _convert(types[key], value, _inside(where, key), strict)
        elif strict:
            hint = suggest(key, types, f"the keys are: {', '.join(types)}")
            raise ShapeError(f"{_inside(where, key)} is not a known key", hint)
    for key in required:
        if key not in fields:
            raise ShapeError(f"{_inside(where, key)} is missing")
    return kind(**fields)


@functools.cache
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


@functools.cache
def _fields(kind: Any) -> tuple[dict[str, Any], dict[str, set[Any]], list[str]]:
    fields = dataclasses.fields(kind)
    unset = dataclasses.MISSING
    required = [f.name for f in fields if f.default is unset and f.default_factory is unset]
    types = get_type_hints(kind)
    choices = {k: get_args(t) if type(None) in get_args(t) else [t] for k, t in types.items()}
    exact = {key: {t for t in ts if t in (*_KINDS, type(None))} for key, ts in choices.items()}
    return types, exact, required


def _inside(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


def _mismatch(where: str, wanted: str, value: object) -> ShapeError:
    return ShapeError(f"{where} must be {wanted}, not {value!r:.60}", f"write it as {wanted}")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes beside `path` and renames, so that no reader ever sees half a file."""
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb", buffering=1 << 20) as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def publish(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)
