"""Which branch of an `if` the job takes, where its Python and its platform decide that."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from bundler.config.machine import PLATFORMS, Machine
from bundler.scan.source.patterns import dotted

_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FIRST_PARTS = {
    ast.Compare: "left",
    ast.Attribute: "value",
    ast.Subscript: "value",
    ast.Call: "func",
}

Known = dict[str, object]  # By dotted name. Looking up any other raises KeyError.


class BranchEvaluator:
    def __init__(self, target: Machine, aliases: Mapping[str, str], is_main: bool) -> None:
        self._aliases, self._version = aliases, target.version
        own_name: Known = {"__name__": "__main__" if is_main else ""}
        self._known, *self._elsewhere = (known | own_name for known in _known_on(target))
        self._first_names = {name.partition(".")[0] for name in self._known}
        self._assigned: set[str] = set()

    def evaluate(self, test: ast.expr, known: Known | None = None) -> bool | None:
        """Returns None where only the running program knows."""
        if type(test) is ast.UnaryOp and type(test.op) is ast.Not:
            inner = self.evaluate(test.operand, known)
            return None if inner is None else not inner
        if type(test) is ast.BoolOp:
            deciding = type(test.op) is ast.Or
            parts = [self.evaluate(value, known) for value in test.values]
            return deciding if deciding in parts else None if None in parts else not deciding
        if self._starts_unknown(test):
            return None
        try:
            # The host chooses the patch release, so the test must hold for any.
            first, last = (bool(self._value(test, known or self._known, n)) for n in (0, 99))
        except (TypeError, LookupError, AttributeError):
            return None
        return first if first == last else None

    def depends_on_platform(self, test: ast.expr) -> bool:
        return any(self.evaluate(test, known) != self.evaluate(test) for known in self._elsewhere)

    def note_assignment(self, name: str, value: ast.expr) -> None:
        """Follows flags such as `WINDOWS = os.name == "nt"`, but not a switch that a user sets."""
        if name == "TYPE_CHECKING":
            return
        is_flag = name not in self._assigned and (
            type(value) in (ast.Compare, ast.BoolOp)
            or (type(value) is ast.Call and "startswith" in dotted(value.func, {}))
        )
        self._assigned.add(name)
        for known in (self._known, *self._elsewhere):
            known.pop(name, None)
            if is_flag and (outcome := self.evaluate(value, known)) is not None:
                known[name] = outcome
                self._first_names.add(name.partition(".")[0])

    def _starts_unknown(self, node: Any) -> bool:
        """Whether the test starts with a name of unknown value. Most tests do."""
        while part := _FIRST_PARTS.get(type(node)):
            node = getattr(node, part)
        name = self._aliases.get(node.id, node.id) if type(node) is ast.Name else None
        return name is not None and name.partition(".")[0] not in self._first_names

    def _value(self, node: ast.expr | None, known: Known, micro: int) -> Any:
        def value_of(part: ast.expr | None) -> Any:
            return self._value(part, known, micro)

        match node:
            case None:
                return None
            case ast.Name() | ast.Attribute():
                name = dotted(node, self._aliases)
                return (*self._version, micro) if name == "sys.version_info" else known[name]
            case ast.Constant(value):
                return value
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return tuple(map(value_of, items))
            case ast.Slice(lower, upper, None):
                return slice(value_of(lower), value_of(upper))
            case ast.Subscript(container, index):
                return value_of(container)[value_of(index)]
            case ast.Compare(left, operators, rights):
                values = list(map(value_of, (left, *rights)))
                if "" in values and "__main__" not in values:
                    raise LookupError  # A module's own name is not known here.
                pairs = zip(operators, values, values[1:], strict=False)
                return all(_COMPARISONS[type(op)](a, b) for op, a, b in pairs)
            case ast.Call(ast.Attribute(ast.Name(id="__name__"))):
                raise LookupError
            case ast.Call(ast.Attribute(text, "startswith" | "lower" as method), arguments):
                return getattr(value_of(text), method)(*map(value_of, arguments))
            case ast.Call(function, []):
                return known[f"{dotted(function, self._aliases)}()"]
        raise LookupError


@functools.cache
def _known_on(target: Machine) -> list[Known]:
    """The values that are known on the target, and then on each other platform."""
    platforms = dict.fromkeys([target.platform, *PLATFORMS])
    return [
        {
            "TYPE_CHECKING": False,
            "typing.TYPE_CHECKING": False,
            "typing_extensions.TYPE_CHECKING": False,
            "sys.platform": markers["sys_platform"],
            "sys.version_info.major": target.version[0],
            "sys.version_info.minor": target.version[1],
            "os.name": markers["os_name"],
            "platform.system()": markers["platform_system"],
            "platform.machine()": markers["platform_machine"],
        }
        for markers in (Machine(target.python, platform).markers for platform in platforms)
    ]
