"""A module's outline as plain data, which can be cached and used without loading libcst."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from bundle_runner.formats.manifest import Parameter


class Effect(IntEnum):
    """What running a statement may do, beyond binding its names."""

    UNREACHED = -1  # It does not run on import.
    NONE = 0
    SUBCLASSES = 1  # A base class may keep a register of them.
    CALLS = 2  # It may change the things that it reads.
    ANY = 3


@dataclass(frozen=True)
class Statement:
    lines: range
    binds: frozenset[str]
    reads: frozenset[str]
    effect: Effect
    aliases: dict[str, str]  # Of an `import a, b`, by the name bound.
    is_marked: bool  # For the linter, as people do with an import made for its effect.


@dataclass(frozen=True)
class Definition:
    lines: range
    reads: frozenset[str]
    parameters: tuple[Parameter, ...] | None  # None for a class.
    signature: str
    decorators: tuple[str, ...]
    is_decorated: bool  # By something that may change its parameters.
    has_bases: bool
    options: tuple[tuple[str, str], ...]  # A decorator's dotted name, and one of its keywords.


@dataclass(frozen=True)
class Outline:
    statements: tuple[Statement, ...]
    definitions: dict[str, Definition]  # By qualified name.
    undefined: tuple[tuple[int, str], ...]  # Lines and names that nothing binds.
