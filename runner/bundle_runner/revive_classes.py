"""Remakes classes that have no importable name. Stored pickles call these functions.

Such a class has an id, so that each process makes it once, and an instance that comes back belongs
to the class that was sent.
"""

from __future__ import annotations

import abc
import collections
import dataclasses
import enum
import itertools
import os
import typing
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bundle_runner import revive
from bundle_runner.context import PROJECT_VARIABLE
from bundle_runner.values.names import is_found_by_name, is_users, name_in

Namespace = dict[str, Any]

_BY_ID: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_IDS: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
# Each class that a global has held. They are kept, since a result may name one that was redefined.
_GLOBALS: list[Any] = []
_NUMBERS: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))
_EMPTY: weakref.WeakSet[type] = weakref.WeakSet()  # Made, and still without its methods.
_INCOMPLETE: weakref.WeakSet[type] = weakref.WeakSet()
_FIELD_KINDS = {"_FIELD_CLASSVAR": typing.ClassVar, "_FIELD_INITVAR": dataclasses.InitVar}


def id_of(definition: Any) -> str:
    """A global's reads `module:name:number`. Only a job makes random ones."""
    if definition not in _IDS:
        module, name = definition.__module__, _global_name(definition)
        if name:
            stem = f"{module}:{name}:"
            _GLOBALS.append(definition)
        else:
            where = os.urandom(16).hex() if PROJECT_VARIABLE in os.environ else module
            stem = f"{where}/{definition.__name__.replace(':', '')}/"
        unused = (id for n in _NUMBERS[stem] if (id := f"{stem}{n}") not in _BY_ID)
        _register(next(unused), definition)
    return _IDS[definition]


def global_classes(ids: Iterable[str]) -> list[type]:
    """Those that this process has. A result names them, where it holds any other class itself."""
    return [_BY_ID[id] for id in ids if id in _BY_ID and is_global_at_home(_BY_ID[id])]


def has_id(definition: object) -> bool:
    return definition in _IDS


def is_global_at_home(kind: type) -> bool:
    return ":" in _IDS.get(kind, "")


def known_class(id: str) -> object:
    """A process that did not send the class finds it by its name."""
    if id in _BY_ID:
        return _BY_ID[id]
    module, name, _ = id.split(":")
    return revive.imported(module, name)


def make_class(id: str, meta: Any, name: str, bases: tuple[type, ...], names: Namespace) -> Any:
    if id not in _BY_ID:
        if meta.__name__ == "_TypedDictMeta":  # It adds `dict` itself, and refuses to be given it.
            bases = tuple(base for base in bases if base is not dict)
        return _register_empty(id, _create(meta, name, bases, names))
    return _BY_ID[id]


def make_enum(
    id: str,
    meta: Any,
    name: str,
    bases: tuple[type, ...],
    names: Namespace,
    members: list[tuple[str, object, tuple[object, ...]]],
    boundary: str | None,
) -> Any:
    """The user's `__new__` and `__init__` do not run: their arguments are not known any more."""
    pending = iter(members)

    def new(kind: Any, *_: object) -> object:
        _name, value, arguments = next(pending)
        member = vars(kind)["_member_type_"].__new__(kind, *arguments)
        object.__setattr__(member, "_value_", value)
        return member

    if id not in _BY_ID:
        body = {member: value if type(value) is int else 0 for member, value, _ in members}
        if members:
            body |= {"__new__": new, "__init__": lambda *_: None}  # type: ignore[dict-item]
        boundaries = getattr(enum, "FlagBoundary", None)
        options = {"boundary": boundaries[boundary]} if boundaries and boundary else {}
        kind = _register_empty(id, _create(meta, name, bases, names | body, **options))
        if members:
            for helper in ("__init__", "__new_member__", "_new_member_"):
                if helper in vars(kind):
                    type.__delattr__(kind, helper)
        return kind
    return _BY_ID[id]


def make_named_tuple(
    id: str,
    meta: type,
    name: str,
    bases: tuple[type, ...],
    names: Namespace,
    fields: tuple[str, ...],
    defaults: list[object],
) -> Any:
    if id not in _BY_ID:
        kind = collections.namedtuple(name, fields, rename=True, defaults=defaults or None)  # type: ignore[misc]
        for attribute, value in (names | {"__bases__": bases}).items():
            setattr(kind, attribute, value)
        return _register_empty(id, kind)
    return _BY_ID[id]


def make_type_hint(
    id: str, kind: Any, module: str, name: str, arguments: tuple[object, ...], options: Namespace
) -> object:
    if id in _BY_ID:
        return _BY_ID[id]
    hint = kind(name, *arguments, **options)
    with suppress(AttributeError):  # That of an alias cannot be set.
        hint.__module__ = module
    return _register(id, hint)


def make_alias(name: str, value: object, parameters: tuple[object, ...]) -> object:
    return vars(typing)["TypeAliasType"](name, value, type_params=parameters)


def run_class_statement(
    id: str, place: str, line: int, names: Namespace, needs: Namespace, name: str
) -> object:
    """For a class that a library must see being made."""
    if id in _BY_ID:
        return _BY_ID[id]
    before = {name: names.pop(name)} if name in names else {}
    kind = _register(id, revive.run_statement(place, line, names, needs, name))
    names.update(before)
    return kind


def set_methods(kind: type, first: Namespace, dataclass: Namespace | None) -> None:
    if kind in _EMPTY:
        _EMPTY.discard(kind)
        for name, value in first.items():
            set_attribute(kind, name, value)
        if dataclass:
            generate_methods(kind, **dataclass)


def set_annotations(kind: type, annotations: Namespace) -> None:
    if annotations and kind in _INCOMPLETE:
        set_attribute(kind, "__annotations__", annotations)


def complete(kind: type, steps: tuple[Any, ...]) -> None:
    *_, rest, update = steps
    if update or kind in _INCOMPLETE:
        _INCOMPLETE.discard(kind)
        _set_the_rest(kind, **rest)


def set_attribute(kind: type, name: str, value: object) -> None:
    """Past the metaclass, whose work is in the values already. Those written in C forbid that."""
    try:
        type.__setattr__(kind, name, value)
    except TypeError:
        setattr(kind, name, value)


def generate_methods(
    kind: Any,
    fields: list[tuple[str, str, object, Namespace]],
    options: Namespace,
    methods: list[str],
) -> None:
    """Has `dataclass` write them for a class of the same fields, and moves them over."""
    names: Namespace = {name: dataclasses.field(**given) for name, _, _, given in fields}
    names["__annotations__"] = {name: _FIELD_KINDS.get(how, object) for name, how, _, _ in fields}
    names |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": "-"}
    if hasattr(kind, "__post_init__"):
        names["__post_init__"] = None
    model: Any = dataclasses.dataclass(**options)(type(kind.__name__, (), names))
    hints = {name: hint for name, _, hint, _ in fields}
    for name, hint in hints.items():
        model.__dataclass_fields__[name].type = hint
    if "__init__" in methods:
        given = model.__init__.__annotations__
        model.__init__.__annotations__ = {name: hints.get(name) for name in given}
    for name in (*methods, "__dataclass_fields__", "__dataclass_params__", "__replace__"):
        if name in vars(model) and name not in vars(kind):
            set_attribute(kind, name, vars(model)[name])
            for cell in getattr(vars(model)[name], "__closure__", None) or ():
                if cell.cell_contents is model:  # A frozen class's methods name it.
                    cell.cell_contents = kind


def _set_the_rest(
    kind: Any,
    attributes: Namespace,
    abstract: list[str] | None = None,
    virtual: list[type] | None = None,
    of_members: dict[str, Namespace] | None = None,
    script: tuple[Namespace, Namespace] | None = None,
) -> None:
    if script:
        script[0].update(script[1])
    for name, value in attributes.items():
        if name in vars(kind) and not name.startswith("_"):
            with suppress(TypeError):
                type.__delattr__(kind, name)  # So that they end in the order of their definition.
        set_attribute(kind, name, value)
    if abstract is not None:
        set_attribute(kind, "__abstractmethods__", frozenset(abstract))
    for subclass in virtual or ():
        abc.ABCMeta.register(kind, subclass)
    for name, values in (of_members or {}).items():
        vars(kind.__members__[name]).update(values)


def _create(meta: Any, name: str, bases: tuple[type, ...], names: Namespace, **options: Any) -> Any:
    """A library's metaclass runs. The user's does not, since what it did has travelled."""
    maker = next(each for each in meta.__mro__ if not _is_users(each) and issubclass(each, type))
    body = maker.__prepare__(name, bases, **options)
    for attribute, value in names.items():
        body[attribute] = value
    with _without_users_hooks(bases):
        kind = maker.__new__(meta, name, bases, body, **options)
    maker.__init__(kind, name, bases, body)
    return kind


@contextmanager
def _without_users_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    name = "__init_subclass__"
    ancestors = (each for base in bases for each in base.__mro__)
    hooks = {each: vars(each)[name] for each in ancestors if name in vars(each) and _is_users(each)}
    for owner in hooks:
        type.__delattr__(owner, name)
    try:
        yield
    finally:
        for owner, hook in hooks.items():
            type.__setattr__(owner, name, hook)


def _is_users(kind: type) -> bool:
    return has_id(kind) or is_users(kind.__module__)


def _global_name(definition: Any) -> str | None:
    if is_found_by_name(definition):
        return str(getattr(definition, "__qualname__", definition.__name__))
    return name_in(definition.__module__, definition)


def _register(id: str, definition: Any) -> Any:
    _BY_ID[id], _IDS[definition] = definition, id
    return definition


def _register_empty(id: str, kind: type) -> Any:
    _EMPTY.add(kind)
    _INCOMPLETE.add(kind)
    return _register(id, kind)
