"""Takes both branches of an unknown test, and knows whether the job is sure to come this far."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from bundler.scan.evaluation.values import (
    ABSENT,
    OPEN,
    UNKNOWN,
    External,
    Record,
    Scope,
    Value,
    join,
    next_serial,
    options_of,
)

# "exit" ends the program, perhaps with success. "raise" is any failure.
Exit = Literal["continue", "break", "return", "exit", "raise"]
Kind = Literal["iteration", "loop", "function", "program", "try", "branch"]
_ENDS: dict[Exit, Kind] = {
    "continue": "iteration",
    "break": "loop",
    "return": "function",
    "exit": "program",
    "raise": "try",
}
ANY_ERROR = frozenset({"Exception"})
Changes = dict[tuple[Record, Any], Value]


class Leaving(Exception):
    """The program leaves the block that it is in."""

    def __init__(self, how: Exit) -> None:
        self.how = how


class Mark(NamedTuple):
    position: int  # In the log of changes.
    serial: int  # Records with a higher one did not exist yet.


@dataclass(eq=False)
class Block:
    kind: Kind
    unsure_from: Mark | None = None  # From here on, the job may not be in this block.
    catches: frozenset[str] = frozenset()  # The exceptions that a `try` goes on after.
    returned: list[Value] = field(default_factory=list)


class Branches:
    def __init__(self) -> None:
        self._log: list[tuple[Record, Any, Value]] = []  # Each with the value that it had.
        self._blocks = [Block("program")]

    @property
    def doubts(self) -> set[Block]:
        """Empty where the job is sure to come here, unless it has failed before."""
        return {block for block in self._blocks if block.unsure_from}

    @property
    def caught(self) -> set[str]:
        return {name for block in self._blocks for name in block.catches}

    def write(self, record: Record, key: Any, value: Value) -> None:
        self._log.append((record, key, record.table.get(key, ABSENT)))
        _store(record, key, value)

    def write_perhaps(self, record: Record, key: Any, value: Value) -> None:
        self._merge(record, key, [record.table.get(key, ABSENT), value])

    def mark(self) -> Mark:
        return Mark(len(self._log), next_serial())

    def innermost(self, kind: Kind) -> Block | None:
        return next((block for block in reversed(self._blocks) if block.kind == kind), None)

    def doubt_rest_of(self, kind: Kind) -> None:
        if block := self.innermost(kind):
            block.unsure_from = block.unsure_from or self.mark()

    @contextmanager
    def block(self, kind: Kind, catches: frozenset[str] = frozenset()) -> Iterator[Block]:
        """Catches the `break`, `continue` or `return` that ends a block of this kind."""
        self._blocks.append(block := Block(kind, catches=catches))
        try:
            yield block
        except Leaving as leaving:
            if leaving.how == "raise" or _ENDS[leaving.how] != kind:
                if not block.unsure_from or kind == "try":
                    raise
                self._blocks.pop()  # Another branch has left this block in the usual way.
                self.doubt_rest_of(_ENDS[leaving.how])
                self._blocks.append(block)
        finally:
            self._blocks.pop()
            if block.unsure_from:
                self.make_optional(block.unsure_from)

    def fork(self, *ways: Callable[[], Value]) -> Value:
        """Takes each way from the same state, and merges what they change and what they return."""
        mark, results, exits, changes = self.mark(), [], set[Exit](), []
        for way in ways:
            self._blocks.append(Block("branch", mark))
            how = None
            try:
                results.append(way())
            except Leaving as leaving:
                exits.add(how := leaving.how)
            finally:
                self._blocks.pop()
            changed = self._undo(mark)
            if how not in ("raise", "exit") or self.caught:
                changes.append(changed)
        for record, key in {place: None for changed in changes for place in changed}:
            before = record.table.get(key, ABSENT)
            self._merge(record, key, [changed.get((record, key), before) for changed in changes])
        ordered = [how for how in _ENDS if how in exits]
        for how in ordered if results else ordered[1:]:
            self.doubt_rest_of(_ENDS[how])
        if not results:
            raise Leaving(ordered[0])
        return join(results)

    def perhaps(self, way: Callable[[], Value]) -> Value:
        return self.fork(way, lambda: ABSENT)

    def make_optional(self, mark: Mark) -> None:
        """What has changed since the mark may not have changed."""
        for (record, key), before in self._earlier_values(mark).items():
            self._merge(record, key, [before, record.table.get(key, ABSENT)])

    def widen(self, mark: Mark) -> bool:
        """What has changed since the mark may change again. Says whether any of it was known."""
        earlier = self._earlier_values(mark)
        for (record, key), before in earlier.items():
            self._merge(record, key, [before, record.table.get(key, ABSENT), UNKNOWN])
        known = (v for (_, key), v in earlier.items() if v is not ABSENT or key is OPEN)
        return any(type(v) is not External and UNKNOWN not in options_of(v) for v in known)

    def _merge(self, record: Record, key: Any, values: list[Value]) -> None:
        self.write(record, key, join(values))
        # A name that is unbound cannot be used, but a key that is absent can be tested for.
        if any(value is ABSENT for value in values) and not isinstance(record, Scope):
            self.write(record, OPEN, True)

    def _earlier_values(self, mark: Mark) -> Changes:
        entries = reversed(self._log[mark.position :])
        return {(record, key): old for record, key, old in entries if record.serial < mark.serial}

    def _undo(self, mark: Mark) -> Changes:
        changes = {}
        for (record, key), before in self._earlier_values(mark).items():
            changes[record, key] = record.table.get(key, ABSENT)
            _store(record, key, before)
        del self._log[mark.position :]
        for block in self._blocks:
            block.unsure_from = block.unsure_from and min(block.unsure_from, mark)
        return changes


def _store(record: Record, key: Any, value: Value) -> None:
    if value is ABSENT:
        record.table.pop(key, None)
    else:
        record.table[key] = value
