"""Evaluates statements."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import partial

from bundler.scan.evaluation.branches import Leaving
from bundler.scan.evaluation.expressions import Expressions
from bundler.scan.evaluation.program import Where
from bundler.scan.evaluation.values import (
    ABSENT,
    OPEN,
    UNKNOWN,
    Call,
    Class,
    External,
    Function,
    Imported,
    Instance,
    Items,
    Mapping,
    Scope,
    Value,
    items_of,
    join,
    options_of,
    truth,
)
from bundler.scan.source.patterns import absolute, dotted

_SUPPRESSED = External("contextlib.suppress()")


class Statements(Expressions):
    def imported(self, module: str, name: str = "") -> Value:
        raise NotImplementedError

    def module_scope(self, name: str) -> Scope | None:
        raise NotImplementedError

    def decorate(self, decorator: Value, subject: Value) -> Value:
        raise NotImplementedError

    def run(self, statements: Sequence[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            self.step()
            if handler := getattr(self, f"on_{type(statement).__name__}", None):
                handler(statement, scope)

    def _bind(self, name: str, value: Value, scope: Scope) -> None:
        self.assign(ast.Name(name), value, scope)

    def on_Expr(self, node: ast.Expr, scope: Scope) -> None:
        self.value(node.value, scope)

    def on_Assert(self, node: ast.Assert, scope: Scope) -> None:
        self.value(node.test, scope)

    def on_Assign(self, node: ast.Assign, scope: Scope) -> None:
        value = self.value(node.value, scope)
        for target in node.targets:
            self.assign(target, value, scope)

    def on_AnnAssign(self, node: ast.AnnAssign, scope: Scope) -> None:
        if node.value:
            self.assign(node.target, self.value(node.value, scope), scope)

    def on_AugAssign(self, node: ast.AugAssign, scope: Scope) -> None:
        left, right = self.value(node.target, scope), self.value(node.value, scope)
        if type(left) is Items:
            self.extend(left, items_of(right) if type(node.op) is ast.Add else None)
        elif type(left) is Mapping:
            self.update(left, right)
        else:
            self.escape([left, right])
            self.assign(node.target, self.operate(type(node.op), left, right), scope)

    def on_Delete(self, node: ast.Delete, scope: Scope) -> None:
        for target in node.targets:
            self.assign(target, ABSENT, scope)

    def on_Global(self, node: ast.Global, scope: Scope) -> None:
        scope.outer_names |= dict.fromkeys(node.names, list(scope.chain())[-1])

    def on_Nonlocal(self, node: ast.Nonlocal, scope: Scope) -> None:
        for name in node.names:
            scope.outer_names[name] = next((s for s in scope.chain() if name in s.table), scope)

    def on_Import(self, node: ast.Import, scope: Scope) -> None:
        for alias in node.names:
            module, top = self.imported(alias.name), alias.name.partition(".")[0]
            self._bind(alias.asname or top, module if alias.asname else self.imported(top), scope)

    def on_ImportFrom(self, node: ast.ImportFrom, scope: Scope) -> None:
        module = absolute("." * node.level + (node.module or ""), scope.package) or "?"
        for alias in node.names:
            if alias.name != "*":
                self._bind(alias.asname or alias.name, self.imported(module, alias.name), scope)
            elif type(self.imported(module)) is Imported and (inner := self.module_scope(module)):
                listed = items_of(inner.table.get("__all__"))
                for name, value in list(inner.table.items()):
                    if name in listed if listed else not str(name).startswith("_"):
                        self.branches.write(scope, name, value)
            else:
                self.branches.write(scope, OPEN, module)

    def on_Return(self, node: ast.Return, scope: Scope) -> None:
        value = self.value(node.value, scope)
        if function := self.branches.innermost("function"):
            function.returned.append(value)
        raise Leaving("return")

    def on_Break(self, node: ast.Break, scope: Scope) -> None:
        raise Leaving("break")

    def on_Continue(self, node: ast.Continue, scope: Scope) -> None:
        raise Leaving("continue")

    def on_Raise(self, node: ast.Raise, scope: Scope) -> None:
        error = self.value(node.exc, scope)
        is_exit = type(error) is External and "Exit" in error.name
        raise Leaving("exit" if is_exit else "raise")

    def on_If(self, node: ast.If, scope: Scope) -> None:
        ways = (partial(self.run, block, scope) for block in (node.body, node.orelse))
        self.choose(self.value(node.test, scope), *ways)

    def on_Match(self, node: ast.Match, scope: Scope) -> None:
        subject = self.value(node.subject, scope)

        def try_cases(cases: Sequence[ast.match_case]) -> None:
            if cases:
                fits = self._fits(subject, cases[0].pattern, scope)
                fits = UNKNOWN if cases[0].guard and truth(fits) else fits
                self.choose(
                    fits, partial(self.run, cases[0].body, scope), partial(try_cases, cases[1:])
                )

        try_cases(node.cases)

    def _fits(self, subject: Value, pattern: ast.pattern, scope: Scope) -> Value:
        if isinstance(pattern, ast.MatchValue):
            return self.operate(ast.Eq, subject, self.value(pattern.value, scope))
        for part in ast.walk(pattern):
            if name := getattr(part, "name", None) or getattr(part, "rest", None):
                self.escape([subject])
                self._bind(name, UNKNOWN, scope)
        return True if isinstance(pattern, ast.MatchAs) and not pattern.pattern else UNKNOWN

    def on_For(self, node: ast.For, scope: Scope) -> None:
        body = partial(self.run, node.body, scope)
        self.repeat(self.value(node.iter, scope), node.target, body, scope)
        self.branches.perhaps(partial(self.run, node.orelse, scope))

    on_AsyncFor = on_For

    def on_While(self, node: ast.While, scope: Scope) -> None:
        if truth(self.value(node.test, scope)) is not False:
            self.repeat(UNKNOWN, None, partial(self.run, node.body, scope), scope)
        self.branches.perhaps(partial(self.run, node.orelse, scope))

    def on_With(self, node: ast.With, scope: Scope) -> None:
        caught = None
        for item in node.items:
            context = self.value(item.context_expr, scope)
            entered = self.attribute(context, "__enter__")
            if type(context) is Instance:
                entered = self.call(entered, Call((), {}))
            if item.optional_vars:
                self.assign(item.optional_vars, entered, scope)
            if context == _SUPPRESSED:
                caught = "BaseException"
            elif any(each is UNKNOWN or type(each) is Instance for each in options_of(context)):
                caught = caught or "Exception"  # The project's own may swallow an error.
        if caught:
            handler = ast.ExceptHandler(ast.Name(caught), body=[ast.Pass()])
            self.on_Try(ast.Try(node.body, [handler], [], []), scope)
        else:
            self.run(node.body, scope)

    on_AsyncWith = on_With

    def on_Try(self, node: ast.Try, scope: Scope) -> None:
        handlers = [each for each in node.handlers if not _only_fails(each)]
        if any(map(_may_leave, node.finalbody)):  # That drops any error.
            handlers.append(ast.ExceptHandler(None, body=[ast.Pass()]))
        caught = frozenset(name for each in handlers for name in _caught_by(each))
        try:
            if caught - {"KeyboardInterrupt"}:
                self._try_with_handlers(node, handlers, caught, scope)
            else:
                self.run([*node.body, *node.orelse], scope)
        finally:
            self.run(node.finalbody, scope)

    on_TryStar = on_Try

    def _try_with_handlers(
        self, node: ast.Try, handlers: list[ast.ExceptHandler], caught: frozenset[str], scope: Scope
    ) -> None:
        mark, left = self.branches.mark(), None
        try:
            with self.branches.block("try", caught):
                self.run(node.body, scope)
        except Leaving as leaving:
            left = leaving

        def go_on() -> None:
            if left:
                raise left
            self.run(node.orelse, scope)

        def handle(handler: ast.ExceptHandler) -> None:
            self.branches.make_optional(mark)
            if handler.name:
                self._bind(handler.name, UNKNOWN, scope)
            self.run(handler.body, scope)

        self.branches.fork(go_on, *(partial(handle, each) for each in handlers))

    def on_FunctionDef(self, node: ast.FunctionDef, scope: Scope) -> None:
        decorators = [self.value(each, scope) for each in node.decorator_list]
        self._define(node, self.of_Lambda(node, scope), decorators, scope)

    on_AsyncFunctionDef = on_FunctionDef

    def on_ClassDef(self, node: ast.ClassDef, scope: Scope) -> None:
        decorators = [self.value(each, scope) for each in node.decorator_list]
        bases = [
            self.value(each, scope) for each in (*node.bases, *(k.value for k in node.keywords))
        ]
        self.run(node.body, inner := scope.inner())
        annotated = (each.target for each in node.body if isinstance(each, ast.AnnAssign))
        made: Value
        try:
            made = Class(inner.table, bases, [dotted(each, {}) for each in annotated])
        except TypeError:  # Python could not order its bases either.
            made = UNKNOWN
        for method in inner.table.values():
            if type(method) is Function and method.scope is inner and made is not UNKNOWN:
                method.scope, method.owner = scope, made
        self._define(node, made, decorators, scope)

    def _define(
        self,
        node: ast.FunctionDef | ast.ClassDef,
        made: Value,
        decorators: list[Value],
        scope: Scope,
    ) -> None:
        for decorator in reversed(decorators):
            self.where = Where(scope.file, node.lineno)
            made = self.decorate(decorator, made)
        self._bind(node.name, made, scope)

    def bind_arguments(self, function: Function, call: Call, scope: Scope) -> None:
        """Gives the function's parameters their values in `scope`."""
        declared, keywords = function.node.args, dict(call.keywords)
        positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
        values = dict(zip(positional, call.args, strict=False))
        for name in (*positional[len(call.args) :], *(each.arg for each in declared.kwonlyargs)):
            default = function.defaults.get(name, UNKNOWN)
            is_sure = call.is_whole and not function.is_wrapped
            values[name] = keywords.pop(name, default if is_sure else join([default, UNKNOWN]))
        rest = call.args[len(positional) :]
        if declared.vararg:
            values[declared.vararg.arg] = rest if call.is_whole else UNKNOWN
            self.escape(() if call.is_whole else rest)
        if declared.kwarg:
            values[declared.kwarg.arg] = Mapping(
                keywords if call.is_whole else {**keywords, OPEN: True}
            )
        if function.owner:  # `super()` reads these.
            values |= {"__class__": function.owner, "__self__": call.get(0, default=UNKNOWN)}
        scope.table.update(values)


def _may_leave(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, (ast.Return, ast.Break, ast.Continue))
        or (isinstance(node, ast.Call) and dotted(node.func, {}).endswith("exit"))
        for node in ast.walk(statement)
    )


def _only_fails(handler: ast.ExceptHandler) -> bool:
    *first, last = handler.body
    return isinstance(last, ast.Raise) and not any(hasattr(each, "body") for each in first)


def _caught_by(handler: ast.ExceptHandler) -> list[str]:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return [dotted(kind, {}).rpartition(".")[2] if kind else "BaseException" for kind in kinds]
