"""One pass over a file's `ast` that gathers its facts. Statements are read here."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from bundler.config.machine import PLATFORMS, Machine
from bundler.scan.source.calls import variables_of_settings
from bundler.scan.source.expressions import ExpressionReader, strings_in
from bundler.scan.source.facts import Facts, Mention, Necessity, Place
from bundler.scan.source.patterns import FILE, GAP, SYMBOL, PathPattern, dotted

_CATCHES_IMPORT_ERROR = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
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


def read_facts(tree: ast.Module, target: Machine, is_package: bool, is_main: bool) -> Facts:
    reader = _Reader(target, is_package, is_main)
    reader.visit_all(tree.body)
    return reader.finish()


class _Reader(ExpressionReader):
    def __init__(self, target: Machine, is_package: bool, is_main: bool) -> None:
        super().__init__(is_package)
        self.branches = BranchEvaluator(target, self.facts.aliases, is_main)
        others = (Machine(target.python, name) for name in PLATFORMS if name != target.platform)
        self.on_other_platforms = [
            BranchEvaluator(other, self.facts.aliases, is_main) for other in others
        ]
        self.postponed: list[tuple[ast.FunctionDef, Place]] = []

    def finish(self) -> Facts:
        self.facts.constants = dict(self.texts.variables)
        # Bodies are read last, as they run last: they may use names that are bound below them.
        for function, place in self.postponed:
            self._read_body(function, place)
        extended = set(map(PathPattern.parse, self.texts.extended))
        self.facts.paths = [
            path._replace(is_base=True) if path.is_assigned and path.pattern in extended else path
            for path in self.facts.paths
        ]
        return self.facts

    # Imports

    def on_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._bind_import(alias.asname or top, alias.name if alias.asname else top)
            self.add_import(alias.name, (), node.lineno)

    def on_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            full = f"{module}.{alias.name}" if node.module else module + alias.name
            self._bind_import(alias.asname or alias.name, full)
            self.facts.makes_names |= alias.name == "*"
        self.add_import(module, tuple(alias.name for alias in node.names), node.lineno)

    def _bind_import(self, name: str, meaning: str) -> None:
        self.facts.aliases[name] = meaning
        self.facts.bound.add(name)

    # Control flow

    def on_If(self, node: ast.If) -> None:
        probes = self.probes
        self.visit_all([node.test])
        outcome = self.branches.evaluate(node.test)
        if outcome is not None and any(
            e.evaluate(node.test) != outcome for e in self.on_other_platforms
        ):
            self.facts.depends_on_platform = True
        for branch, taken_if in ((node.body, True), (node.orelse, False)):
            if outcome is taken_if:
                self.visit_all(branch)
            elif branch and outcome is None:
                with self.within(Necessity.OPTIONAL if self.probes > probes else Necessity.MAYBE):
                    self.visit_all(branch)
            elif branch:
                why = f"`{ast.unparse(node.test)}` is {outcome} in the job"
                with self.within(Necessity.NEVER, why_never=self.at.why_never or why):
                    self.visit_all(branch)
        leaves = isinstance(node.body[-1], (ast.Return, ast.Continue, ast.Break))
        if leaves and outcome:
            why = f"`{ast.unparse(node.test)}` is True in the job"
            self.at = self.at._replace(need=Necessity.NEVER, why_never=self.at.why_never or why)
        elif outcome is None and (leaves or _exits_with_success(node.body[-1])):
            self.at = self.at._replace(need=min(self.at.need, Necessity.MAYBE))

    def on_Try(self, node: ast.Try) -> None:
        tolerant = [
            handler
            for handler in node.handlers
            if _catches_import_error([handler.type]) and not isinstance(handler.body[-1], ast.Raise)
        ]
        first = len(self.facts.imports)
        is_guarded = self.at.is_guarded or bool(node.handlers)
        with self.within(
            Necessity.OPTIONAL if tolerant else Necessity.CERTAIN, is_guarded=is_guarded
        ):
            self.visit_all(node.body)
            tried = tuple(found.module for found in self.facts.imports[first:])
            self.visit_all(node.orelse)
        for handler in node.handlers:
            with self.within(Necessity.MAYBE, instead_of=tried if handler in tolerant else ()):
                self.visit_all(handler.body)
        self.visit_all(node.finalbody)

    on_TryStar = on_Try

    def on_With(self, node: ast.With) -> None:
        self.visit_all(node.items)
        suppresses = any(
            isinstance(call := item.context_expr, ast.Call)
            and dotted(call.func, self.facts.aliases) == "contextlib.suppress"
            and _catches_import_error(call.args)
            for item in node.items
        )
        with self.within(Necessity.OPTIONAL if suppresses else Necessity.CERTAIN):
            self.visit_all(node.body)

    def on_For(self, node: ast.For | ast.comprehension) -> None:
        self.choices.note_assignment(node.target, node.iter)
        with self.within():  # A `break` or `continue` affects only the loop.
            self.visit_children(node)

    on_comprehension = on_For

    def on_While(self, node: ast.While) -> None:
        with self.within():
            self.visit_children(node)

    def on_ListComp(self, node: ast.ListComp) -> None:
        self.visit_all([*node.generators, node.elt])

    def on_match_case(self, node: ast.AST) -> None:
        with self.within(Necessity.MAYBE):
            self.visit_children(node)

    on_Lambda = on_match_case

    def on_IfExp(self, node: ast.IfExp) -> None:
        with self.within(Necessity.MAYBE):
            self.visit_all([node.test])
            self._read_arguments([node.body, node.orelse])

    # Definitions

    def on_ClassDef(self, node: ast.ClassDef) -> None:
        self.facts.bound.add(node.name)
        self.add_variables(variables_of_settings(node, self.facts.aliases), node.lineno)
        self.visit_all([*node.decorator_list, *node.bases, *node.keywords])
        with self.within(enclosing_class=node.name):
            self.visit_all(node.body)

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.facts.bound.add(node.name)
        self.visit_all(node.decorator_list)
        if node.name == "__getattr__" and not (self.at.owner or self.at.enclosing_class):
            self.facts.makes_names = True
        last = node.body[-1]
        text = self.texts.of(last.value) if isinstance(last, ast.Return) else None
        if text and text.startswith(FILE) and GAP not in text:  # As `def project_root()`.
            self.texts.variables[f"{node.name}()"] = text
        owner = ".".join(filter(None, (self.at.enclosing_class or self.at.owner, node.name)))
        self.postponed.append((node, self.at._replace(owner=owner)))

    on_AsyncFunctionDef = on_FunctionDef

    def _read_body(self, function: ast.FunctionDef, place: Place) -> None:
        self.at = place
        given = function.args
        positional = given.posonlyargs + given.args
        hidden = {parameter.arg for parameter in positional + given.kwonlyargs}
        outer = self.texts.variables
        self.texts.variables = {k: v for k, v in outer.items() if k not in hidden}
        self.choices.enter_function(hidden)
        defaults = zip(reversed(positional), reversed(given.defaults), strict=False)
        keyword_defaults = zip(given.kwonlyargs, given.kw_defaults, strict=True)
        for parameter, default in (*defaults, *keyword_defaults):
            if default:
                self.read_value(default, parameter.arg, is_assigned=False)
        self.visit_all(function.body)
        # A path that one method stores on `self` is often used by the next.
        on_self = {k: v for k, v in self.texts.variables.items() if k.startswith("self.")}
        self.texts.variables = outer | on_self

    def on_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        self.visit_all(targets)
        if node.value is None:
            return
        self.choices.note_assignment(targets[0], node.value)
        if isinstance(targets[0], (ast.Attribute, ast.Subscript)):
            self.note_patch(targets[0].value)
        changed = targets[0].value if isinstance(targets[0], ast.Subscript) else targets[0]
        if dotted(changed, self.facts.aliases) == "sys.path":
            self._read_new_sys_path(node.value)
            return
        name = dotted(targets[0], {})
        if name == "__all__":
            self.facts.exported += strings_in(node.value)
        elif name and not self.at.owner:
            for evaluator in (self.branches, *self.on_other_platforms):
                evaluator.note_assignment(name, node.value)
        elif isinstance(targets[0], ast.Subscript) and not self.at.owner:
            self.facts.makes_names |= dotted(targets[0].value, self.facts.aliases) == "sys.modules"
        text = self.read_value(node.value, name, is_assigned=True)
        if text and name == "env_file":  # In the `Config` of pydantic's settings.
            self.facts.dotenv_loads.append(Mention(text, node.lineno))
        if name and self.at.need:
            before = self.texts.variables.pop(name, text)
            # After `if gpu: name = "b"`, either value may hold.
            if text and (before == text or self.at.need is Necessity.CERTAIN or SYMBOL in text):
                self.texts.variables[name] = text

    on_AnnAssign = on_Assign

    def _read_new_sys_path(self, value: ast.expr) -> None:
        """As in `sys.path = ["lib"] + sys.path`, or `sys.path[:0] = [HERE]`."""
        lists = [node for node in ast.walk(value) if isinstance(node, ast.List)]
        for folder in (
            item for node in lists for item in node.elts if type(item) is not ast.Starred
        ):
            self.read_path(folder, "prepend")

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        name = dotted(node.target, self.facts.aliases)
        if name == "__all__":
            self.facts.exported += strings_in(node.value)
        self.texts.variables.pop(name, None)
        if name == "sys.path":
            self.read_path(node.value, "append")
        else:
            self.visit_all([node.value])

    def on_Global(self, node: ast.Global) -> None:
        self.facts.bound.update(node.names)


def _catches_import_error(kinds: Iterable[ast.expr | None]) -> bool:
    return any(
        kind is None
        or dotted(kind, {}) in _CATCHES_IMPORT_ERROR
        or (isinstance(kind, ast.Tuple) and _catches_import_error(kind.elts))
        for kind in kinds
    )


def _exits_with_success(statement: ast.stmt) -> bool:
    """Whether it ends the program with a success, after which nothing more is needed."""
    match statement:
        case ast.Expr(ast.Call(function, [] | [ast.Constant(0)])):
            return dotted(function, {}) in ("sys.exit", "exit", "quit")
    return False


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
        """Returns None where only the running program knows."""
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
