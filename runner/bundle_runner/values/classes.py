"""Takes a live class apart, into what `revive_classes` makes it from.

What `dataclass`, `namedtuple` and `Enum` generate is described and not copied, since it has no
source and differs between versions of Python.
"""

from __future__ import annotations

import abc
import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bundle_runner import revive, revive_classes
from bundle_runner.values.names import is_found_by_name
from bundle_runner.values.type_hints import annotations_of

# Gives an attribute's value in the form that the other side should get.
Convert = Callable[[str, Any], Any]

_AT_CREATION = ("__module__", "__slots__", "__orig_bases__")
_MADE_AGAIN = frozenset(
    (
        *("__dict__", "__weakref__", "__slotnames__", "__abstractmethods__", "_abc_impl"),
        *("__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__"),
        *("__dataclass_fields__", "__dataclass_params__", *_AT_CREATION),
    )
)
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare")
_OF_EVERY_MEMBER = ("_name_", "_value_", "__objclass__", "_sort_order_", "_inverted_")
_ATOMS = (bool, int, float, complex, str, bytes, type(None))


class Parts(NamedTuple):
    empty_class: tuple[Any, tuple[Any, ...]]  # A function and its arguments.
    first: dict[str, Any]  # Methods and plain data.
    annotations: dict[str, Any]
    functions: list[types.FunctionType]  # Those behind the methods.
    dataclass: dict[str, Any] | None
    rest: dict[str, Any]  # The arguments of `revive_classes.complete`.


def parts_of(kind: type, convert: Convert) -> Parts:
    members = members_of(kind)
    functions = {name: list(functions_behind(value)) for name, value in members.items()}
    early = {name for name, value in members.items() if functions[name] or is_plain(value)}
    members = {name: convert(name, value) for name, value in members.items()}
    first = {name: value for name, value in members.items() if name in early}
    if functions.get("__new__"):  # Loading an instance calls it, and a singleton's reads these.
        late = (name for name in members if name not in early and not name.endswith("__"))
        first |= {name: _empty_like(members[name]) for name in late}
    rest: dict[str, Any] = {"attributes": members}
    if isinstance(kind, abc.ABCMeta):
        registered = (each() for each in abc._get_dump(kind)[0])  # type: ignore[attr-defined]  # noqa: SLF001
        rest["abstract"] = sorted(kind.__abstractmethods__)
        rest["virtual"] = sorted(filter(None, registered), key=repr)
    if isinstance(kind, enum.EnumMeta):
        rest["of_members"] = {
            name: {k: v for k, v in vars(member).items() if k not in _OF_EVERY_MEMBER}
            for name, member in _enum_members(kind).items()
        }
    return Parts(
        _empty_class(kind, convert),
        first,
        annotations_of(kind),
        [function for behind in functions.values() for function in behind],
        _dataclass(kind, convert) if "__dataclass_params__" in vars(kind) else None,
        rest,
    )


def members_of(kind: type) -> dict[str, Any]:
    """Its own attributes, without those that making the class brings back."""
    return {
        name: value
        for name, value in vars(kind).items()
        if name not in _MADE_AGAIN and not _is_generated(kind, name, value)
    }


def functions_behind(member: object) -> Iterator[types.FunctionType]:
    parts: tuple[object, ...] = (member,)
    if isinstance(member, (classmethod, staticmethod)):
        parts = (member.__func__,)
    elif isinstance(member, property):
        parts = (member.fget, member.fset, member.fdel)
    elif isinstance(member, functools.cached_property):
        parts = (member.func,)
    return (part for part in parts if isinstance(part, types.FunctionType))


def is_plain(value: Any, depth: int = 4) -> bool:
    """Whether it is built of numbers, text and the built-in containers alone."""
    if type(value) in (list, tuple, set, frozenset, dict) and depth:
        parts = (*value, *value.values()) if isinstance(value, dict) else value
        return all(is_plain(part, depth - 1) for part in parts)
    return type(value) in _ATOMS


def is_missing(value: object) -> bool:
    """By its type, since joblib gives a dataclass's fields copies of it."""
    return type(value) is type(dataclasses.MISSING)


def reduce_member(member: enum.Enum) -> Any:
    """By its name, since a copy of its value may not equal the value."""
    if _enum_members(type(member)).get(member.name) is member:
        return revive.enum_member, (type(member), member.name)
    return NotImplemented


def _empty_like(value: object) -> object:
    return type(value)() if type(value) in (dict, list, set) else None


def _empty_class(kind: Any, convert: Convert) -> tuple[Any, tuple[Any, ...]]:
    names = {name: vars(kind)[name] for name in _AT_CREATION if name in vars(kind)}
    names["__qualname__"] = kind.__qualname__
    head = (revive_classes.id_of(kind), type(kind), kind.__name__, kind.__bases__, names)
    if isinstance(kind, enum.EnumMeta):
        members = [
            (name, convert(name, member._value_), _new_arguments(member))
            for name, member in _enum_members(kind).items()
        ]
        boundary = getattr(vars(kind).get("_boundary_"), "name", None)
        return revive_classes.make_enum, (*head, members, boundary)
    if _is_named_tuple(kind):
        defaults = kind.__new__.__defaults__ or ()
        defaults = [convert(*pair) for pair in zip(kind._fields[-len(defaults) :], defaults)]
        return revive_classes.make_named_tuple, (*head, kind._fields, defaults)
    return revive_classes.make_class, head


def _enum_members(kind: Any) -> dict[str, Any]:
    return dict(kind.__members__)


def _new_arguments(member: Any) -> tuple[Any, ...]:
    """What makes the number, text or tuple that the member also is."""
    data_type = vars(type(member))["_member_type_"]
    if hasattr(data_type, "__getnewargs__"):
        return tuple(data_type.__getnewargs__(member))
    return () if data_type.__new__ is object.__new__ else tuple(data_type.__reduce__(member)[1])


def _is_named_tuple(kind: type) -> bool:
    return tuple in kind.__bases__ and {"_fields", "_field_defaults"} <= vars(kind).keys()


def _is_generated(kind: type, name: str, value: Any) -> bool:
    if isinstance(value, (types.MemberDescriptorType, types.GetSetDescriptorType)):
        return value.__objclass__ is kind
    function = next(functions_behind(value), None)
    maker = function.__globals__.get("__name__", "") if function else ""
    if isinstance(kind, enum.EnumMeta):
        if name in _enum_members(kind) or name in ("__new__", "__new_member__"):
            return True
        is_reserved = name[0] == name[-1] == "_" and "_" not in (name[1:2], name[-2:-1])
        is_internal = maker == "enum" and not is_found_by_name(function)
        return is_internal or (is_reserved and maker in ("", "enum"))
    if _is_named_tuple(kind):
        is_field = type(value).__name__ == "_tuplegetter"
        return is_field or maker == "collections" or maker.startswith("namedtuple_")
    if "__dataclass_params__" in vars(kind) and function:
        return _is_from_dataclass(function) or (name, maker) == ("__replace__", "dataclasses")
    return (name, maker) == ("__subclasshook__", "typing")


def _is_from_dataclass(function: types.FunctionType) -> bool:
    # Its `__repr__` has a wrapper. One of the user's is not generated.
    is_wrapper = function.__globals__.get("__name__") in (
        "dataclasses",
        "reprlib",
    )
    code = (inspect.unwrap(function) if is_wrapper else function).__code__
    if hasattr(code, "co_qualname"):
        return bool(code.co_qualname.startswith("__create_fn__"))
    return (code.co_filename, code.co_firstlineno) == ("<string>", 2)


def _dataclass(kind: Any, convert: Convert) -> dict[str, Any]:
    """The arguments of `revive_classes.generate_methods`."""
    fields = []
    for name, field in kind.__dataclass_fields__.items():
        options = {option: getattr(field, option) for option in _FIELD_OPTIONS}
        options = {k: convert(name, v) for k, v in options.items() if not is_missing(v)}
        options["metadata"] = dict(field.metadata)
        if getattr(field, "kw_only", False) is True:
            options["kw_only"] = True
        fields.append((name, field._field_type.name, field.type, options))  # noqa: SLF001
    parameters = kind.__dataclass_params__
    return {
        "fields": fields,
        "options": {option: getattr(parameters, option) for option in _DATACLASS_OPTIONS},
        "methods": [
            name
            for name, value in vars(kind).items()
            if isinstance(value, types.FunctionType) and _is_from_dataclass(value)
        ],
    }
