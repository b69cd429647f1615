"""What an expression may evaluate to.

Numbers, strings, None, tuples and paths stand for themselves. Whatever can change is a `Record`.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from pathlib import PurePosixPath
from typing import Any

from bundle_runner.frozen import frozen

Value = Any
CONSTANTS = (str, int, float, bool, bytes, type(None), PurePosixPath)
_MOST_OPTIONS = 8
_DEEPEST = 20
_MOST_WRAPPED = 5000
_SERIALS = itertools.count()


class Marker(Enum):
    UNKNOWN = "any value"
    ABSENT = "no value: the name or the key is not set"
    OPEN = "as a key: the record may have other keys, or lack some of these"
    ITEMS = "as a key: a list's items"


UNKNOWN, ABSENT, OPEN, ITEMS = Marker


class NotKnown(Exception):
    """A value was needed whole, and a part of it is unknown."""


@frozen
class OneOf:
    """The values that different branches give."""

    options: tuple[Value, ...]


@frozen
class External:
    """Something of a library's, by the names that lead to it, as `logging.getLogger().info`."""

    name: str


@frozen
class Call:
    """The arguments of a call."""

    args: tuple[Value, ...]
    keywords: dict[str, Value]
    is_whole: bool = True  # If not, `*` or `**` gives further ones.
    displays: tuple[Value, ...] = ()  # The lists and tuples that are written out in the call.

    def get(self, position: int | None, keyword: str = "", default: Value = None) -> Value:
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.keywords.get(keyword, default)

    def after(self, *first: Value) -> Call:
        return Call((*first, *self.args), self.keywords, self.is_whole)

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.args, *self.keywords.values())


@frozen
class Native:
    """A library's function whose behaviour we know."""

    call: Callable[[Call], Value]


class Modelled:
    """A library's object whose behaviour we know, such as a parser."""

    def attribute(self, name: str) -> Value:
        self.escape()
        return UNKNOWN

    def call(self, call: Call) -> Value:
        self.escape()
        return UNKNOWN

    def escape(self) -> None:
        """Code that we cannot follow has been given this object."""


class Record:
    """Names with values. Changes go through `Branches.write`, so that they can be undone."""

    def __init__(self, table: dict[Any, Value] | None = None) -> None:
        self.table = {} if table is None else table
        self.serial = next_serial()


class Scope(Record):
    def __init__(self, file: str, package: str, parent: Scope | None = None) -> None:
        super().__init__()
        self.file, self.package, self.parent = file, package, parent
        self.outer_names: dict[str, Scope] = {}  # From `global` and `nonlocal`.

    def inner(self) -> Scope:
        return Scope(self.file, self.package, self)

    def chain(self) -> Iterator[Scope]:
        yield self
        yield from self.parent.chain() if self.parent else ()


class Items(Record):
    """A list."""

    def __init__(self, items: Iterable[Value]) -> None:
        super().__init__({ITEMS: tuple(items)})


class Mapping(Record):
    """A dict, an `argparse.Namespace` or a config. The last two have their keys as attributes."""


class Function(Record):
    def __init__(
        self,
        node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda,
        scope: Scope,
        defaults: dict[str, Value],
    ) -> None:
        super().__init__({"__name__": getattr(node, "name", "<lambda>")})
        self.node, self.scope, self.defaults = node, scope, defaults
        self.owner: Class | None = None
        self.binding = ""  # "staticmethod", "classmethod" or "property".
        self.is_wrapped = False  # By a library's decorator, which may change its arguments.


class Class(Record):
    def __init__(self, table: dict[str, Value], bases: Iterable[Value], fields: list[str]) -> None:
        super().__init__(table)
        bases = [base for base in bases if base != External("builtins.object")]
        own = [base for base in bases if isinstance(base, Class)]
        # Python itself works out the order of the bases.
        self._twin: Any = type("twin", tuple(base._twin for base in own), {"of": self})  # noqa: SLF001
        self.order: list[Class] = [vars(twin)["of"] for twin in self._twin.__mro__[:-1]]
        others = [base for base in bases if not isinstance(base, Class)]
        inherited = (base.foreign_base for base in own if base.foreign_base)
        self.foreign_base: Value = next(itertools.chain(others, inherited), None)
        self.fields: list[str] = [*dict.fromkeys([*(f for b in own for f in b.fields), *fields])]
        self.is_dataclass: bool = any(base.is_dataclass for base in own)

    def find(self, name: str, after: Class | None = None) -> Value:
        order = self.order[self.order.index(after) + 1 :] if after in self.order else self.order
        return next((each.table[name] for each in order if name in each.table), ABSENT)


class Instance(Record):
    def __init__(self, kind: Class) -> None:
        super().__init__()
        self.kind = kind


@frozen
class Bound:
    """A method with its object, or a `functools.partial`."""

    function: Value
    given: Call


@frozen
class Imported:
    """A module of the project, or a name in one. It is evaluated only when it is used."""

    module: str
    name: str = ""


def next_serial() -> int:
    return next(_SERIALS)


def options_of(value: Value) -> tuple[Value, ...]:
    return value.options if type(value) is OneOf else (value,)


def join(values: Iterable[Value]) -> Value:
    options: list[Value] = []
    for each in (option for value in values for option in options_of(value)):
        if each is not ABSENT and not any(type(o) is type(each) and o == each for o in options):
            options.append(each)
    if len(options) > _MOST_OPTIONS:
        options = [o for o in options if isinstance(o, (Record, Modelled))] + [UNKNOWN]
    return OneOf(tuple(options)) if options[1:] else next(iter(options), ABSENT)


def plain(value: Value, depth: int = 0) -> Any:
    """The Python value. Raises `NotKnown`."""
    if type(value) in CONSTANTS:
        return value
    if depth < _DEEPEST:
        if type(value) is Mapping and OPEN not in value.table:
            return {key: plain(item, depth + 1) for key, item in value.table.items()}
        if type(value) in (tuple, Items) and (items := items_of(value)) is not None:
            return (tuple if type(value) is tuple else list)(plain(i, depth + 1) for i in items)
    raise NotKnown


def plain_or(value: Value, otherwise: Any = UNKNOWN) -> Any:
    try:
        return plain(value)
    except NotKnown:
        return otherwise


def wrapped(value: Any) -> Value:
    """The reverse of `plain`. Of large data, only the first parts are kept."""
    room = _MOST_WRAPPED

    def wrap(value: Any, depth: int) -> Value:
        nonlocal room
        if type(value) not in (dict, list, tuple):
            ours = (Record, Modelled, OneOf, External, Bound, Native, Imported)
            return value if isinstance(value, ours) or type(value) in CONSTANTS else UNKNOWN
        if depth > _DEEPEST or len(value) > room:
            return UNKNOWN
        room -= len(value)
        if type(value) is dict:
            return Mapping({key: wrap(item, depth + 1) for key, item in value.items()})
        items = tuple(wrap(item, depth + 1) for item in value)
        return Items(items) if type(value) is list else items

    return wrap(value, 0)


def items_of(value: Value) -> tuple[Value, ...] | None:
    """What iterating gives. Returns None if that is unknown."""
    if type(value) is Items:
        value = value.table[ITEMS]
    elif type(value) is Mapping and OPEN not in value.table:
        value = tuple(value.table)
    return value if type(value) is tuple else None


def truth(value: Value) -> bool | None:
    """Returns None if it is unknown."""
    if type(value) is OneOf:
        answers = set(map(truth, value.options))
        return answers.pop() if len(answers) == 1 else None
    if type(value) in CONSTANTS:
        return bool(value)
    if isinstance(value, (Function, Class, Modelled)):
        return True
    items = items_of(value)
    return None if items is None else bool(items)


def parts_of(values: Iterable[Value]) -> Iterator[Value]:
    """The values, and all that they hold."""
    pending, seen = list(values), set()
    for value in pending:
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            if type(value) in (Mapping, Items, Instance):
                pending += value.table.values()
            elif type(value) is Bound:
                pending += value.given.values
            elif type(value) in (tuple, OneOf):
                pending += value if type(value) is tuple else value.options
