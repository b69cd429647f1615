"""Evaluates expressions. Attributes, calls and imports are left to `Evaluator`."""

from __future__ import annotations

import ast
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bundler.scan.evaluation.branches import ANY_ERROR, Branches
from bundler.scan.evaluation.program import Where
from bundler.scan.evaluation.values import (
    CONSTANTS,
    ITEMS,
    OPEN,
    UNKNOWN,
    Call,
    External,
    Function,
    Instance,
    Items,
    Mapping,
    Modelled,
    NotKnown,
    Record,
    Scope,
    Value,
    items_of,
    join,
    options_of,
    parts_of,
    plain,
    truth,
    wrapped,
)
from bundler.scan.source.patterns import defaults_of

_MOST_STEPS = 300_000
_MOST_COMBINATIONS = 32
_MOST_UNROLLED = 500
_MOST_ROUNDS = 4
_PARTS_PER_STEP = 20
_LONGEST = 10_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda a, b: a * b if {type(a), type(b)} <= {int, float} else UNKNOWN,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, whole: item in whole,
}
_NEGATED: dict[type, type] = {ast.NotEq: ast.Eq, ast.NotIn: ast.In, ast.IsNot: ast.Is}
_DISPLAYS = (ast.List, ast.Tuple, ast.Set)
_CONVERSIONS = {-1: "", ord("s"): "!s", ord("r"): "!r", ord("a"): "!a"}


class Stopped(Exception):
    """Nothing more is to be learnt, or the limit of steps is reached."""


def computed(function: Callable[..., Any], *given: Value) -> Value:
    """Applies a function with no side effects to each combination of the values' options."""
    options = [options_of(value) for value in given]
    combinations = list(itertools.islice(itertools.product(*options), _MOST_COMBINATIONS))
    results = [UNKNOWN] if len(combinations) == _MOST_COMBINATIONS else []
    for combination in combinations:
        try:
            arguments = [plain(each) for each in combination]
            # A format's width could ask for any amount of memory.
            is_wide = any(type(a) is str and re.search(r"[%:<>^]\d{5}", a) for a in arguments)
            result = UNKNOWN if is_wide else function(*arguments)
        except (NotKnown, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            result = UNKNOWN
        size = result.bit_length() if type(result) is int else operator.length_hint(result)
        results.append(UNKNOWN if size > _LONGEST else wrapped(result))
    return join(results)


def negated(value: Value) -> Value:
    return UNKNOWN if (answer := truth(value)) is None else not answer


class Expressions:
    def __init__(self) -> None:
        self.branches = Branches()
        self.where = Where("", 0)  # Of the call that is being made.
        self.functions: dict[ast.AST, Function] = {}  # Those that have been defined.
        self._steps = 0

    def attribute(self, owner: Value, name: str) -> Value:
        raise NotImplementedError

    def call(self, function: Value, call: Call) -> Value:
        raise NotImplementedError

    def look_up(self, name: str, scope: Scope) -> Value:
        raise NotImplementedError

    def escape(self, values: Sequence[Value]) -> None:
        """The values have gone where they cannot be followed."""
        raise NotImplementedError

    def step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > _MOST_STEPS:
            raise Stopped

    def parts(self, values: Sequence[Value]) -> list[Value]:
        found = list(parts_of(values))
        self.step(len(found) // _PARTS_PER_STEP)
        return found

    def value(self, node: ast.expr | None, scope: Scope) -> Value:
        self.step()
        if handler := getattr(self, f"of_{type(node).__name__}", None):
            return handler(node, scope)
        children = ast.iter_child_nodes(node) if node else ()
        self.escape([self.value(each, scope) for each in children if isinstance(each, ast.expr)])
        return UNKNOWN if node else None

    def assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                self.branches.write(scope.outer_names.get(name, scope), name, value)
            case ast.Attribute(owner, name):
                self.store(self.value(owner, scope), name, value)
            case ast.Subscript(owner, key):
                self.store(self.value(owner, scope), self.value(key, scope), value)
            case ast.Tuple(targets) | ast.List(targets):
                rows = [items_of(option) for option in options_of(value)]
                fits = not any(type(each) is ast.Starred for each in targets)
                if not (fits and all(row and len(row) == len(targets) for row in rows)):
                    self.escape([value])
                    rows = [(UNKNOWN,) * len(targets)]
                for number, each in enumerate(targets):
                    self.assign(each, join(row[number] for row in rows if row), scope)
            case ast.Starred(inner):
                self.assign(inner, UNKNOWN, scope)

    def store(self, owners: Value, key: Value, value: Value) -> None:
        """Sets an attribute or an item."""
        is_one = len(options_of(owners)) == 1
        key = UNKNOWN if key == "__dict__" else key
        for owner in options_of(owners):
            if isinstance(owner, Record) and type(owner) is not Items and type(key) in CONSTANTS:
                (self.branches.write if is_one else self.branches.write_perhaps)(owner, key, value)
            elif isinstance(owner, Record):
                self.forget(owner)
                self.escape([value])
            elif not (isinstance(owner, Modelled) and key in ("description", "usage", "epilog")):
                self.escape([owner, value])

    def forget(self, record: Record) -> None:
        """Any of its values may have been replaced."""
        for key, value in list(record.table.items()):
            self.branches.write(record, key, join([value, UNKNOWN]))
        self.branches.write(record, OPEN, True)

    def item(self, owner: Value, key: Value) -> Value:
        if type(owner) is Mapping and type(key) in CONSTANTS:
            return owner.table.get(key, UNKNOWN)
        if (items := items_of(owner)) is not None and type(owner) is not Mapping:
            is_inside = type(key) is int and -len(items) <= key < len(items)
            return items[key] if is_inside else UNKNOWN
        if type(owner) is External and owner.name.endswith(".__dict__") and type(key) is str:
            return External(owner.name.removesuffix("__dict__") + key)
        if type(owner) is Instance:
            return self.call(self.attribute(owner, "__getitem__"), Call((key,), {}))
        if owner == External("os.environ"):
            return self.call(External("os.getenv"), Call((key, UNKNOWN), {}))
        return owner if type(owner) is External else computed(operator.getitem, owner, key)

    def operate(self, kind: type, *given: Value) -> Value:
        if kind is ast.Add and type(given[0]) is type(given[1]) in (tuple, Items):
            left, right = map(items_of, given)
            if left is not None and right is not None and len(left + right) < _LONGEST:
                return type(given[0])(left + right)
        return computed(_OPERATORS[kind], *given) if kind in _OPERATORS else UNKNOWN

    def of_Constant(self, node: ast.Constant, scope: Scope) -> Value:
        return External("builtins.Ellipsis") if node.value is ... else wrapped(node.value)

    def of_Name(self, node: ast.Name, scope: Scope) -> Value:
        return self.look_up(node.id, scope)

    def of_Attribute(self, node: ast.Attribute, scope: Scope) -> Value:
        return self.attribute(self.value(node.value, scope), node.attr)

    def of_Await(self, node: ast.Await, scope: Scope) -> Value:
        return self.value(node.value, scope)

    def of_NamedExpr(self, node: ast.NamedExpr, scope: Scope) -> Value:
        self.assign(node.target, value := self.value(node.value, scope), scope)
        return value

    def of_Subscript(self, node: ast.Subscript, scope: Scope) -> Value:
        owners = self.value(node.value, scope)
        if isinstance(cut := node.slice, ast.Slice):
            limits = [self.value(each, scope) for each in (cut.lower, cut.upper, cut.step)]
            return computed(lambda whole, *ends: whole[slice(*ends)], owners, *limits)
        keys = options_of(self.value(node.slice, scope))
        return join(self.item(owner, key) for owner in options_of(owners) for key in keys)

    def of_Tuple(self, node: ast.Tuple | ast.List | ast.Set, scope: Scope) -> Value:
        items, is_whole = self._spread(node.elts, scope)
        if is_whole:
            return items if type(node) is ast.Tuple else Items(items)
        self.escape(items)
        return UNKNOWN

    of_List = of_Set = of_Tuple

    def of_Dict(self, node: ast.Dict, scope: Scope) -> Value:
        made = Mapping()
        for key, value in zip(node.keys, node.values, strict=True):
            if key:
                self.store(made, self.value(key, scope), self.value(value, scope))
            else:
                self.update(made, self.value(value, scope))
        return made

    def update(self, mapping: Mapping, other: Value) -> None:
        if type(other) is not Mapping or OPEN in other.table:
            self.forget(mapping)
        for key, value in list(other.table.items()) if type(other) is Mapping else ():
            self.branches.write(mapping, key, value)

    def of_JoinedStr(self, node: ast.JoinedStr, scope: Scope) -> Value:
        return computed(lambda *texts: "".join(texts), *(self.value(v, scope) for v in node.values))

    def of_FormattedValue(self, node: ast.FormattedValue, scope: Scope) -> Value:
        spec = self.value(node.format_spec, scope) if node.format_spec else ""
        template = computed(f"{{{{0{_CONVERSIONS[node.conversion]}:{{}}}}}}".format, spec)
        return computed(str.format, template, self.value(node.value, scope))

    def of_BinOp(self, node: ast.BinOp, scope: Scope) -> Value:
        left, right = self.value(node.left, scope), self.value(node.right, scope)
        return self.operate(type(node.op), left, right)

    def of_UnaryOp(self, node: ast.UnaryOp, scope: Scope) -> Value:
        value = self.value(node.operand, scope)
        return negated(value) if type(node.op) is ast.Not else self.operate(type(node.op), value)

    def of_BoolOp(self, node: ast.BoolOp, scope: Scope) -> Value:
        first, *rest = node.values
        value, decides = self.value(first, scope), type(node.op) is ast.Or
        if not rest or truth(value) is decides:
            return value
        others = partial(self.of_BoolOp, ast.BoolOp(node.op, rest), scope)
        if truth(value) is not None:
            return others()
        return join(
            [
                *(v for v in options_of(value) if truth(v) is not (not decides)),
                self.branches.perhaps(others),
            ]
        )

    def of_IfExp(self, node: ast.IfExp, scope: Scope) -> Value:
        ways = (partial(self.value, each, scope) for each in (node.body, node.orelse))
        return self.choose(self.value(node.test, scope), *ways)

    def choose(self, test: Value, *ways: Callable[[], Value]) -> Value:
        answer = truth(test)
        return self.branches.fork(*ways) if answer is None else ways[not answer]()

    def of_Compare(self, node: ast.Compare, scope: Scope) -> Value:
        values = [self.value(each, scope) for each in (node.left, *node.comparators)]
        answers = set()
        for kind, lefts, rights in zip(map(type, node.ops), values, values[1:], strict=False):
            pairs = itertools.product(options_of(lefts), options_of(rights))
            answer = join(self._compare(_NEGATED.get(kind, kind), *pair) for pair in pairs)
            answers.add(truth(negated(answer) if kind in _NEGATED else answer))
        return False if False in answers else UNKNOWN if None in answers else True

    def _compare(self, kind: type, left: Value, right: Value) -> Value:
        if kind is ast.Is:
            is_known = type(left) in (*CONSTANTS, tuple) or isinstance(left, (Record, Modelled))
            return left is right if is_known and type(right) in (bool, type(None)) else UNKNOWN
        if kind is ast.In and type(right) is Mapping:
            right = items_of(right) if OPEN not in right.table else UNKNOWN
        return self.operate(kind, left, right)

    def of_Lambda(
        self, node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef, scope: Scope
    ) -> Function:
        defaults = {name.arg: self.value(each, scope) for name, each in defaults_of(node.args)}
        self.functions[node] = Function(node, scope, defaults)
        return self.functions[node]

    def of_ListComp(self, node: ast.ListComp | ast.DictComp, scope: Scope) -> Value:
        made = Mapping() if type(node) is ast.DictComp else Items(())
        inner = scope.inner()

        def add() -> None:
            if isinstance(node, ast.DictComp):
                self.store(made, self.value(node.key, inner), self.value(node.value, inner))
            else:
                self.extend(made, (self.value(node.elt, inner),))

        def unless_filtered(tests: Sequence[ast.expr], rest: Callable[[], None]) -> None:
            if not tests:
                return rest()
            way = partial(unless_filtered, tests[1:], rest)
            self.choose(self.value(tests[0], inner), way, lambda: None)
            return None

        def nest(loops: Sequence[ast.comprehension]) -> None:
            rest = partial(nest, loops[1:]) if loops[1:] else add
            body = partial(unless_filtered, loops[0].ifs, rest)
            self.repeat(self.value(loops[0].iter, inner), loops[0].target, body, inner)

        nest(node.generators)
        return made

    of_DictComp = of_SetComp = of_ListComp

    def of_GeneratorExp(self, node: ast.ListComp, scope: Scope) -> Value:
        with self.branches.block("try", ANY_ERROR):  # It runs later, and perhaps only in part.
            return self.of_ListComp(node, scope)

    def extend(self, record: Record, more: tuple[Value, ...] | None) -> None:
        if (items := items_of(record)) is None or more is None or len(items) > _LONGEST:
            self.escape([record, *(more or ())])
            self.branches.write(record, ITEMS, UNKNOWN)
        else:
            self.branches.write(record, ITEMS, items + more)

    def repeat(
        self, source: Value, target: ast.expr | None, body: Callable[[], None], scope: Scope
    ) -> None:
        """A loop over known items is unrolled. Any other is repeated while values change."""

        def iterate(item: Value) -> None:
            with self.branches.block("iteration"):
                if target:
                    self.assign(target, item, scope)
                body()

        def perhaps_iterate() -> None:
            known = (item for each in options_of(source) for item in (items_of(each) or ())[:10])
            self.branches.perhaps(partial(iterate, join([*known, UNKNOWN])))

        if type(source) is Instance:
            self.call(self.attribute(source, "__iter__"), Call((), {}))
        if (items := items_of(source)) is not None and len(items) <= _MOST_UNROLLED:
            with self.branches.block("loop"):
                for item in items:
                    iterate(item)
            return
        for _ in range(_MOST_ROUNDS):
            mark = self.branches.mark()
            with self.branches.block("loop"):
                perhaps_iterate()
            if not self.branches.widen(mark):
                break

    def of_Call(self, node: ast.Call, scope: Scope) -> Value:
        function = self.value(node.func, scope)
        args, is_whole = self._spread(node.args, scope)
        keywords: dict[str, Value] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value, scope)
            if keyword.arg:
                keywords[keyword.arg] = value
            elif type(value) is Mapping:
                keywords |= {key: each for key, each in value.table.items() if type(key) is str}
                is_whole &= OPEN not in value.table
            else:
                self.escape([value])
                is_whole = False
        if function == External("builtins.super") and not args:
            args = (self.look_up("__class__", scope), self.look_up("__self__", scope))
        if function in (External("builtins.locals"), External("builtins.globals")):
            self._expose(scope)
        given = zip(node.args, args, strict=False)
        displays = [value for each, value in given if isinstance(each, _DISPLAYS)]
        displays += (keywords[k.arg] for k in node.keywords if k.arg and type(k.value) in _DISPLAYS)
        self.where = Where(scope.file, node.lineno)
        return self.call(function, Call(args, keywords, is_whole, tuple(displays)))

    def _expose(self, scope: Scope) -> None:
        """The code may read any of the variables, and set the module's."""
        for each in scope.chain():
            self.escape(list(each.table.values()))
        for name, value in list(each.table.items()):
            if type(value) in (*CONSTANTS, tuple, Items, Mapping) and str(name)[:2] != "__":
                self.branches.write_perhaps(each, name, UNKNOWN)

    def _spread(self, nodes: Sequence[ast.expr], scope: Scope) -> tuple[tuple[Value, ...], bool]:
        """The values as far as their positions are known, and whether that is all of them."""
        found: list[Value] = []
        is_whole = True
        for node in nodes:
            value = self.value(node.value if isinstance(node, ast.Starred) else node, scope)
            items = items_of(value) if isinstance(node, ast.Starred) else (value,)
            if is_whole and items is not None:
                found += items
            else:
                self.escape([value])
                is_whole = False
        return tuple(found), is_whole
