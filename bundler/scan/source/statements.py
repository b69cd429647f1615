"""A module's outline as plain data, which can be cached and used without loading libcst."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import Any

from bundle_runner.formats.manifest import Parameter
from bundle_runner.frozen import frozen

_PLAIN_TYPES = ("str", "bool", "int", "float", "Path")


class Effect(IntEnum):
    """What running a statement may do, beyond binding its names."""

    UNREACHED = -1  # It does not run on import.
    NONE = 0
    SUBCLASSES = 1  # A base class may keep a register of them.
    CALLS = 2  # It may change the things that it reads.
    ANY = 3


@frozen
class Statement:
    lines: range
    binds: frozenset[str]
    reads: frozenset[str]
    effect: Effect
    aliases: dict[str, str]  # Of an `import a, b`, by the name bound.
    is_marked: bool  # For the linter, as people do with an import made for its effect.


@frozen
class Definition:
    lines: range
    reads: frozenset[str]
    parameters: tuple[Parameter, ...] | None  # None for a class.
    signature: str
    decorators: tuple[str, ...]
    is_decorated: bool  # By something that may change its parameters.
    has_bases: bool
    options: tuple[tuple[str, str], ...]  # A decorator's dotted name, and one of its keywords.


@frozen
class Outline:
    statements: tuple[Statement, ...]
    definitions: dict[str, Definition]  # By qualified name.
    undefined: tuple[tuple[int, str], ...]  # Lines and names that nothing binds.


def annotated(
    name: str, kind: Any, required: bool, annotation: str, defaults_to_none: bool
) -> Parameter:
    """With the annotation's type, if it is a single plain one, with or without None."""
    bare = re.sub(r"""['"\s]|\b(typing|t|pathlib(\._local)?)\.""", "", annotation)
    bare = re.sub(r"^Annotated\[(\w+(?:\[.*?\])?(?:\|\w+)*),.*\]$", r"\1", bare)
    bare = re.sub(r"^Optional\[(.*)\]$", r"\1|None", bare)
    members = set(re.split(r"[|,]", re.sub(r"^Union\[(.*)\]$", r"\1", bare)))
    plain: Any = next((each for each in _PLAIN_TYPES if members - {"None"} == {each}), None)
    takes_none = bool(plain) and (defaults_to_none or "None" in members)
    return Parameter(name, kind, required, plain, takes_none)
