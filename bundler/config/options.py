"""How an option is declared. The command line, Python, profiles and sweeps all derive from it.

An option is a field of `Content` or `Resources`. Its type gives its merge rule: lists and tables
add up, and any other value that is set wins.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen

T = TypeVar("T")


@frozen
class Option:
    """What a field's annotation says of it, beside its type."""

    metavar: str | None
    help: str
    flag: str = ""  # By default, the field's name.
    least: int | None = None
    parse: Callable[[str, str], object] | None = None  # Of a size or a time, given the flag.
    is_negatable: bool = False  # The switch also has a --no- form.
    has_bare_keys: bool = False  # A key of the table may stand with no value.
    split: Callable[[str], dict[str, object]] | None = None  # Its text may set several fields.
    # `options_of` fills these in from the field.
    name: str = ""
    kind: type = str  # str, int, bool, tuple or dict.
    choices: tuple[str, ...] = ()


@functools.cache
def options_of(group: type) -> tuple[Option, ...]:
    """A field with no `Option` can be set only in a file, and is left out."""
    hints = get_type_hints(group, include_extras=True)
    return tuple(
        _completed(name, *get_args(hint))
        for name, hint in hints.items()
        if hasattr(hint, "__metadata__")
    )


def with_texts_split(group: type, given: Mapping[str, object]) -> dict[str, object]:
    fields = dict(given)
    for option in options_of(group):
        if option.split and isinstance(text := given.get(option.name), str):
            fields |= option.split(text)
    return fields


def layered(top: T, base: T) -> T:
    merged = dict(vars(base))
    for name, value in vars(top).items():
        if isinstance(value, tuple):
            merged[name] = (*merged[name], *value)
        elif isinstance(value, dict):
            merged[name] = merged[name] | value
        elif value is not None:
            merged[name] = value
    return type(top)(**merged)


def check_count(name: str, value: object, least: int = 1) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise BundleError(f"{name} cannot be {value!r}", f"give a whole number, {least} or more")


def _completed(name: str, hint: Any, option: Option) -> Option:
    option = replace(option, name=name, flag=option.flag or f"--{name.replace('_', '-')}")
    if type(None) in get_args(hint):
        hint = get_args(hint)[0]
    if get_origin(hint) is Literal:
        return replace(option, choices=get_args(hint))
    return replace(option, kind=get_origin(hint) or hint)
