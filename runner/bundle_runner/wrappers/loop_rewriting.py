"""Rewrites a function so that a strategy runs the iterations of its main loop.

The loop's body becomes a function that returns what an iteration would have added to each
accumulator. Wherever the iterations ran, their additions are then made here, in order.
"""

from __future__ import annotations

import ast
import copy
import linecache
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bundle_runner.frozen import frozen

ADDING = ("append", "add", "extend", "update")
EXTREMES = ("max", "min")

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

Body = Callable[[Any], list[Any]]
Strategy = Callable[[Body, Iterable[Any]], Iterable[Any]]

_STATEMENT = """
def _bundle_body(_bundle_item):
    _bundle_added = []
    for _ in (_bundle_item,):
        pass
    return _bundle_added
for _bundle_kind, _bundle_values in _bundle_split(_bundle_body, None):
    pass
"""
_EXPRESSION = "_bundle_split(lambda _bundle_item: None, None)"


@frozen
class Loop:
    """The loop to split, and what the laptop has found out about it."""

    statement: int  # Its place in the function's body.
    comprehension: int | None  # Its place among that statement's, in source order. None for `for`.
    accumulators: tuple[str, ...]


def rewritten(function: types.FunctionType, loop: Loop, strategy: Strategy) -> types.FunctionType:
    code = function.__code__
    tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    definition = next(
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and min([node.lineno, *(part.lineno for part in node.decorator_list)])
        == code.co_firstlineno
    )
    statement: Any = definition.body[loop.statement]
    if loop.comprehension is None:
        place = slice(loop.statement, loop.statement + 1)
        definition.body[place] = _split_statement(statement, loop.accumulators)
    else:
        found = [node for node in ast.walk(statement) if isinstance(node, _COMPREHENSIONS)]
        found.sort(key=lambda node: (node.lineno, node.col_offset))
        _split_comprehension(found[loop.comprehension])
    cells = dict(zip(code.co_freevars, function.__closure__ or ()))
    cells |= {"_bundle_split": types.CellType(strategy), "_bundle_copy": types.CellType(_snapshot)}
    # Only inside another function does it get cells. Under its own name it would shadow itself.
    outer: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    definition.name, definition.decorator_list = "_bundle_split_up", []
    outer.body[0].body = [definition]
    made = compile(ast.fix_missing_locations(outer), code.co_filename, "exec", dont_inherit=True)
    made = _code_named(_code_named(made, "outer"), definition.name).replace(co_name=code.co_name)
    closure = tuple(cells[name] for name in made.co_freevars)
    result = types.FunctionType(made, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _code_named(code: types.CodeType, name: str) -> types.CodeType:
    for inner in (constant for constant in code.co_consts if isinstance(constant, types.CodeType)):
        if inner.co_name == name:
            return inner
        if inner.co_name.startswith("<generic parameters"):
            return _code_named(inner, name)
    raise LookupError(name)


def _template(source: str, at: ast.AST) -> Any:
    statements = ast.parse(source).body
    for node in (node for statement in statements for node in ast.walk(statement)):
        ast.copy_location(node, at)
    return statements


def _split_statement(loop: ast.For, accumulators: tuple[str, ...]) -> list[ast.stmt]:
    body, replay = _template(_STATEMENT, loop)
    recorder = _Recorder(accumulators)
    body.body[1].target = loop.target
    body.body[1].body = [recorder.visit(statement) for statement in loop.body]
    replay.iter.args[1], replay.orelse = loop.iter, loop.orelse
    replay.body += recorder.replays
    return [body, replay]


def _split_comprehension(node: Any) -> None:
    is_dict = isinstance(node, ast.DictComp)
    element = ast.Tuple([node.key, node.value], ast.Load()) if is_dict else node.elt
    call, first = _template(_EXPRESSION, node)[0].value, node.generators[0]
    call.args[0].body, call.args[1] = ast.ListComp(element, node.generators), first.iter
    first.iter = _template("(_bundle_item,)", node)[0].value
    outer = _template("{k: v for k, v in _}" if is_dict else "[v for v in _]", node)[0].value
    outer.generators[0].iter = call
    vars(node).update({name: getattr(outer, name) for name in node._fields})


def _snapshot(value: object) -> object:
    """Copies an operand whose contents are added, since the iteration may still change it."""
    if isinstance(value, Iterator):
        return list(value)
    return value.copy() if hasattr(type(value), "copy") else value  # type: ignore[attr-defined]


class _Recorder(ast.NodeTransformer):
    """Makes each addition record its operands, and keeps the statement that replays it."""

    def __init__(self, accumulators: tuple[str, ...]) -> None:
        self._accumulators = accumulators
        self.replays: list[ast.stmt] = []

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, (ast.Expr, ast.Assign, ast.AugAssign)):
            return super().visit(node) if not isinstance(node, ast.expr) else node
        replay: Any = copy.deepcopy(node)
        slots = self._operands(replay)
        if slots is None:
            return node
        operands = []
        for index, (holder, field, needs_copy) in enumerate(slots):
            stand_in = _template(f"_bundle_values[{index}]", node)[0].value
            operand = holder[field] if isinstance(holder, list) else getattr(holder, field)
            copied = ast.Call(ast.Name("_bundle_copy", ast.Load()), [operand], [])
            operands.append(copied if needs_copy else operand)
            if isinstance(holder, list):
                holder[field] = stand_in
            else:
                setattr(holder, field, stand_in)
        [note] = _template(f"_bundle_added.append(({len(self.replays)}, ()))", node)
        note.value.args[0].elts[1].elts = operands
        self.replays += _template(f"if _bundle_kind == {len(self.replays)}: pass", node)
        self.replays[-1].body = [replay]  # type: ignore[attr-defined]
        return note

    def _operands(self, statement: Any) -> list[tuple[Any, Any, bool]] | None:
        """Each as its parent, its field and whether to copy it, in the order of evaluation."""
        value = statement.value
        last: tuple[Any, Any, bool]
        if isinstance(statement, ast.Expr):
            if not (isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute)):
                return None
            target, last = (
                value.func.value,
                (value.args, 0, value.func.attr in ("extend", "update")),
            )
        elif isinstance(statement, ast.AugAssign):
            target, last = statement.target, (statement, "value", True)
        elif isinstance(target := statement.targets[0], ast.Name):
            last = (
                (value, "right", False)
                if isinstance(value, ast.BinOp)
                else (getattr(value, "args", None), 1, False)
            )
        else:
            last = (statement, "value", False)
        keys: list[tuple[Any, Any, bool]] = []
        while isinstance(target, ast.Subscript):
            keys.insert(0, (target, "slice", False))
            target = target.value
        if not (isinstance(target, ast.Name) and target.id in self._accumulators):
            return None
        return [last, *keys] if isinstance(statement, ast.Assign) else [*keys, last]
