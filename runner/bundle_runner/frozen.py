"""`@frozen`: a frozen dataclass that is quick to define.

`dataclass(frozen=True)` compiles six methods for each class. That took a third of the time to
start `bundle`, and half of the time to start the runner, which a job does three times.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from typing import dataclass_transform
else:  # `dataclass_transform` only informs type checkers, and is new in Python 3.11.

    def dataclass_transform(**options):
        return lambda decorator: decorator


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` would work out a signature for it.
    declared: Any = dataclass(cls, init=False, repr=False, eq=False)
    own = fields(declared)
    defaults = {each.name: each.default for each in own}
    factories = {f.name: f.default_factory for f in own if f.default_factory is not MISSING}
    required = {name for name in defaults if defaults[name] is MISSING} - factories.keys()
    positional = [each.name for each in own if getattr(each, "kw_only", False) is not True]
    compared = attrgetter("__class__", *(each.name for each in own if each.compare))
    has_check = hasattr(cls, "__post_init__")

    def __init__(self: Any, /, *arguments: object, **given: object) -> None:
        if len(arguments) == len(positional) == len(defaults) and not (given or has_check):
            # Every field is given. Skipping the checks below speeds up a large manifest.
            self.__dict__.update(zip(positional, arguments))
            return
        count = len(arguments) + len(given)
        given.update(zip(positional, arguments))
        if len(given) != count or not required <= given.keys() <= defaults.keys():
            raise TypeError(f"{cls.__name__} takes {', '.join(defaults)}, each at most once")
        self.__dict__.update(defaults, **given)
        for name in factories:
            if name not in given:
                self.__dict__[name] = factories[name]()
        if has_check:
            self.__post_init__()

    def __eq__(self: object, other: object) -> bool:
        return compared(self) == compared(other) if type(other) is type(self) else NotImplemented

    def __hash__(self: object) -> int:
        return hash(compared(self))

    def __repr__(self: object) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in own if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    for method in (__init__, __eq__, __hash__, __repr__):
        if method.__name__ not in vars(cls):
            setattr(cls, method.__name__, method)
    declared.__setattr__ = declared.__delattr__ = _refuse_change
    return cls


def from_all_fields(cls: type[T], tables: Sequence[dict[str, Any]]) -> tuple[T, ...]:
    """As `cls(**table)` for each table, but quicker. Each must have exactly the class's fields."""
    if hasattr(cls, "__post_init__"):
        return tuple(cls(**table) for table in tables)
    made = tuple(object.__new__(cls) for _ in tables)
    # `--json` prints a record's fields in the order of its `__dict__`.
    in_order = dict.fromkeys(each.name for each in fields(cast(Any, cls)))
    for record, table in zip(made, tables):
        record.__dict__.update(in_order, **table)
    return made


def _refuse_change(self: object, name: str, *value: object) -> None:
    raise FrozenInstanceError(f"cannot change the field {name!r}")
