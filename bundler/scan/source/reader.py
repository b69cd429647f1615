"""One pass over a file's `ast` that gathers its facts. Statements are read here."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from bundler.config.machine import Machine
from bundler.scan.source.branches import BranchEvaluator
from bundler.scan.source.calls import variables_of_settings
from bundler.scan.source.expressions import ExpressionReader, strings_in
from bundler.scan.source.facts import CERTAIN, MAYBE, Facts, Mention, Necessity, Place
from bundler.scan.source.patterns import (
    FILE,
    GAP,
    SYMBOL,
    PathPattern,
    defaults_of,
    dotted,
    without,
)

_CATCHES_IMPORT_ERROR = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def read_facts(tree: ast.Module, target: Machine, is_package: bool, is_main: bool) -> Facts:
    reader = _Reader(target, is_package, is_main)
    reader.visit_all(tree.body)
    return reader.finish()


class _Reader(ExpressionReader):
    def __init__(self, target: Machine, is_package: bool, is_main: bool) -> None:
        super().__init__(is_package)
        self.branches = BranchEvaluator(target, self.facts.aliases, is_main)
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
        self.visit(node.test)
        outcome = self.branches.evaluate(node.test)
        leaves = type(node.body[-1]) in (ast.Return, ast.Continue, ast.Break)
        if outcome is None:
            for branch in filter(None, (node.body, node.orelse)):
                need = Necessity.OPTIONAL if self.probes > probes else MAYBE
                self.visit_at(self.at.at_most(need), branch)
            if self.at.need > MAYBE and (leaves or _exits_with_success(node.body[-1])):
                self.at = self.at.at_most(MAYBE)
            return
        self.facts.depends_on_platform |= self.branches.depends_on_platform(node.test)

        def never() -> Place:
            why = self.at.why_never or f"`{ast.unparse(node.test)}` is {outcome} in the job"
            return self.at._replace(need=Necessity.NEVER, why_never=why)

        for branch, taken_if in ((node.body, True), (node.orelse, False)):
            if outcome is taken_if:
                self.visit_all(branch)
            elif branch:
                self.visit_at(never(), branch)
        if leaves and outcome:
            self.at = never()

    def on_Try(self, node: ast.Try) -> None:
        tolerant = [
            handler
            for handler in node.handlers
            if _catches_import_error([handler.type]) and not isinstance(handler.body[-1], ast.Raise)
        ]
        first = len(self.facts.imports)
        outer, inner = self.at, self.at.at_most(Necessity.OPTIONAL if tolerant else CERTAIN)
        self.at = inner._replace(is_guarded=outer.is_guarded or bool(node.handlers))
        self.visit_all(node.body)
        tried = tuple(found.module for found in self.facts.imports[first:])
        self.visit_all(node.orelse)
        self.at = outer
        for handler in node.handlers:
            instead_of = tried if handler in tolerant else ()
            self.visit_at(outer.at_most(MAYBE)._replace(instead_of=instead_of), handler.body)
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
        self.visit_at(self.at.at_most(Necessity.OPTIONAL if suppresses else CERTAIN), node.body)

    def on_For(self, node: ast.For | ast.comprehension) -> None:
        self.choices.note_assignment(node.target, node.iter)
        self._visit_block(node)

    on_comprehension = on_For

    def _visit_block(self, node: ast.AST, most: Necessity = CERTAIN) -> None:
        outer, self.at = self.at, self.at.at_most(most)
        self.visit_children(node)
        self.at = outer  # A `break` or `continue` affects only the loop.

    on_While = _visit_block

    def on_ListComp(self, node: ast.ListComp) -> None:
        self.visit_all([*node.generators, node.elt])

    def on_match_case(self, node: ast.AST) -> None:
        self._visit_block(node, MAYBE)

    on_Lambda = on_match_case

    def on_IfExp(self, node: ast.IfExp) -> None:
        outer, self.at = self.at, self.at.at_most(MAYBE)
        self.visit(node.test)
        self._read_arguments([node.body, node.orelse])
        self.at = outer

    # Definitions

    def on_ClassDef(self, node: ast.ClassDef) -> None:
        self.facts.bound.add(node.name)
        self.add_variables(variables_of_settings(node, self.facts.aliases), node.lineno)
        self.visit_all([*node.decorator_list, *node.bases, *node.keywords])
        self.visit_at(self.at._replace(enclosing_class=node.name), node.body)

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.facts.bound.add(node.name)
        self.visit_all(node.decorator_list)
        if node.name == "__getattr__" and not (self.at.owner or self.at.enclosing_class):
            self.facts.makes_names = True
        last = node.body[-1]
        text = self.texts.of(last.value) if type(last) is ast.Return else None
        if text and text.startswith(FILE) and GAP not in text:  # As `def project_root()`.
            self.texts.variables[f"{node.name}()"] = text
            self.texts.functions.add(node.name)
        outer = self.at.enclosing_class or self.at.owner
        self.postponed.append((node, Place(f"{outer}.{node.name}".lstrip("."), *self.at[1:])))

    on_AsyncFunctionDef = on_FunctionDef

    def _read_body(self, function: ast.FunctionDef, place: Place) -> None:
        self.at = place
        given, outer = function.args, self.texts.variables
        hidden = [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
        self.texts.variables = without(outer, hidden)
        self.choices.enter_function(hidden)
        for parameter, default in defaults_of(given):
            self.read_value(default, parameter.arg, is_assigned=False)
        self.visit_all(function.body)
        # A path that one method stores on `self` is often used by the next.
        for name, text in self.texts.variables.items() - outer.items():
            if name.startswith("self."):
                outer[name] = text
        self.texts.variables = outer

    def on_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        self.visit_all(targets)
        target, aliases = targets[0], self.facts.aliases
        if node.value is None:
            return
        self.choices.note_assignment(target, node.value)
        if type(target) is ast.Attribute or type(target) is ast.Subscript:
            self.note_patch(target.value)
        if dotted(target.value if type(target) is ast.Subscript else target, aliases) == "sys.path":
            self._read_new_sys_path(node.value)
            return
        name = target.id if type(target) is ast.Name else dotted(target, {})
        if name == "__all__":
            self.facts.exported += strings_in(node.value)
        elif name and not self.at.owner:
            self.branches.note_assignment(name, node.value)
        elif not self.at.owner and type(target) is ast.Subscript:
            self.facts.makes_names |= dotted(target.value, aliases) == "sys.modules"
        text = self.read_value(node.value, name, is_assigned=True)
        if text and name == "env_file":  # In the `Config` of pydantic's settings.
            self.facts.dotenv_loads.append(Mention(text, node.lineno))
        if name and self.at.need:
            before = self.texts.variables.pop(name, text)
            # After `if gpu: name = "b"`, either value may hold.
            if text and (before == text or self.at.need is CERTAIN or SYMBOL in text):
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
            self.visit(node.value)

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
