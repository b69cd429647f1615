"""Evaluates `if` tests on the version and the platform as the target would."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

from bundler.config.machine import Machine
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


class _Unknown(Exception):
    pass


class BranchEvaluator:
    def __init__(self, target: Machine, aliases: Mapping[str, str], is_main: bool) -> None:
        markers = target.markers
        self._aliases = aliases
        self._version = target.version
        self._known: dict[str, object] = {
            "__name__": "__main__" if is_main else "",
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
        self._assigned: set[str] = set()

    def evaluate(self, test: ast.expr) -> bool | None:
        """None where only the running program knows."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self.evaluate(test.operand)
            return None if inner is None else not inner
        if isinstance(test, ast.BoolOp):
            deciding = isinstance(test.op, ast.Or)
            parts = [self.evaluate(value) for value in test.values]
            return deciding if deciding in parts else None if None in parts else not deciding
        try:
            # The host chooses the patch release, so the test must hold for any.
            first, last = (bool(self._value(test, micro)) for micro in (0, 99))
        except (_Unknown, TypeError, LookupError, AttributeError):
            return None
        return first if first == last else None

    def note_assignment(self, name: str, value: ast.expr) -> None:
        """Follows flags such as `WINDOWS = os.name == "nt"`, but not a switch that a user sets."""
        if name == "TYPE_CHECKING":
            return
        self._known.pop(name, None)
        if name not in self._assigned and isinstance(value, (ast.Compare, ast.BoolOp, ast.Call)):
            outcome = self.evaluate(value)
            is_flag = not isinstance(value, ast.Call) or "startswith" in dotted(value.func, {})
            if outcome is not None and is_flag:
                self._known[name] = outcome
        self._assigned.add(name)

    def _value(self, node: ast.expr | None, micro: int) -> Any:
        match node:
            case None:
                return None
            case ast.Name() | ast.Attribute():
                name = dotted(node, self._aliases)
                return (
                    (*self._version, micro) if name == "sys.version_info" else self._look_up(name)
                )
            case ast.Constant(value):
                return value
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return tuple(self._value(item, micro) for item in items)
            case ast.Slice(lower, upper, None):
                return slice(self._value(lower, micro), self._value(upper, micro))
            case ast.Subscript(container, index):
                return self._value(container, micro)[self._value(index, micro)]
            case ast.Compare(left, operators, rights):
                values = [self._value(side, micro) for side in (left, *rights)]
                if "" in values and "__main__" not in values:
                    raise _Unknown  # A module's own name is not known here.
                pairs = zip(operators, values, values[1:], strict=False)
                return all(_COMPARISONS[type(op)](a, b) for op, a, b in pairs)
            case ast.Call(ast.Attribute(ast.Name(id="__name__"))):
                raise _Unknown
            case ast.Call(ast.Attribute(text, "startswith" | "lower" as method), arguments):
                values = [self._value(item, micro) for item in arguments]
                return getattr(self._value(text, micro), method)(*values)
            case ast.Call(function, []):
                return self._look_up(f"{dotted(function, self._aliases)}()")
        raise _Unknown

    def _look_up(self, name: str) -> object:
        if name not in self._known:
            raise _Unknown
        return self._known[name]
