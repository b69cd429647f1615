"""One pass over a file's `ast` that gathers its facts."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from bundler.config.machine import Machine
from bundler.scan.source import calls
from bundler.scan.source.branches import Judge
from bundler.scan.source.choices import Choices
from bundler.scan.source.facts import FILE, GAP, Facts, Import, Mention, Need, PathUse, Use
from bundler.scan.source.names import argument, dotted
from bundler.scan.source.texts import Texts, with_gaps

_CATCHES_IMPORT_ERROR = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_MAKES_NAMES = {"globals", "vars", "locals", "exec", "setattr", "pkgutil.extend_path"}
_PATH_LIKE_NAME = re.compile(r"(dir|path|root|folder|directory|file)s?$", re.IGNORECASE)
_FILE_LIKE = re.compile(r"[^\n]{0,200}(\.\w{1,10}|/[^\n]{0,200})")
_DOTTED_NAME = re.compile(r"([A-Za-z_]\w*(?:\.\w+)+)(?::[\w.]+)?")
_URL = re.compile(r"([a-z][a-z0-9+_]*)://")
_SIGN_PREFIXES = ("read_", "to_", "Excel", "plot", "open_", "BeautifulSoup", "style", "interpolate")


class _Place(NamedTuple):
    owner: str = ""
    enclosing_class: str = ""
    need: Need = Need.CERTAIN
    why_never: str = ""
    instead_of: tuple[str, ...] = ()


def read_facts(tree: ast.Module, target: Machine, is_package: bool, is_main: bool) -> Facts:
    reader = _Reader(target, is_package, is_main)
    reader.visit_all(tree.body)
    return reader.finish()


class _Reader:
    def __init__(self, target: Machine, is_package: bool, is_main: bool) -> None:
        self.facts = Facts()
        self.texts = Texts(self.facts.aliases)
        self.judge = Judge(target, self.facts.aliases, is_main)
        self.choices = Choices()
        self.is_package = is_package
        self.at = _Place()
        self.inside_path = False
        self.probes = 0  # Calls of `find_spec`, which make the imports under them optional.
        self.postponed: list[tuple[ast.FunctionDef, _Place]] = []

    def finish(self) -> Facts:
        self.facts.constants = dict(self.texts.variables)
        # Bodies are read last, as they run last: they may use names that are bound below them.
        for function, place in self.postponed:
            self._read_body(function, place)
        extended = self.texts.extended
        self.facts.paths = [
            path._replace(is_base=True) if path.is_assigned and path.text in extended else path
            for path in self.facts.paths
        ]
        return self.facts

    def visit_all(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            handler = _HANDLERS.get(type(node))
            if handler:
                handler(self, node)
            elif isinstance(node, ast.AST) and node._fields:
                self.visit_children(node)

    def visit_children(self, node: ast.AST) -> None:
        children: list[Any] = []
        for name in node._fields:
            child = getattr(node, name, None)
            if type(child) is list:
                children += child
            elif child is not None:
                children.append(child)
        self.visit_all(children)

    @contextmanager
    def within(self, need: Need = Need.CERTAIN, **changes: Any) -> Iterator[None]:
        before = self.at
        self.at = before._replace(need=min(before.need, need), **changes)
        yield
        self.at = before

    # Imports

    def on_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._bind_import(alias.asname or top, alias.name if alias.asname else top)
            self._add_import(alias.name, (), node.lineno)

    def on_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            full = f"{module}.{alias.name}" if node.module else module + alias.name
            self._bind_import(alias.asname or alias.name, full)
            self.facts.makes_names |= alias.name == "*"
        self._add_import(module, tuple(alias.name for alias in node.names), node.lineno)

    def _bind_import(self, name: str, meaning: str) -> None:
        self.facts.aliases[name] = meaning
        self.facts.bound.add(name)

    def _add_import(
        self, module: str, names: tuple[str, ...], line: int, is_prefix: bool = False
    ) -> None:
        at = self.at
        self.facts.imports.append(
            Import(module, names, line, at.owner, at.need, at.why_never, at.instead_of, is_prefix)
        )

    def _add_dynamic_import(self, call: ast.Call) -> None:
        known, gap, _ = calls.imported_name(call, self.texts, self.is_package).partition(GAP)
        if not gap:
            names = _strings(argument(call, 3, "fromlist"))
            self._add_import(known, names, call.lineno)
        elif known:
            self._add_import(known, (), call.lineno, is_prefix=True)
        elif choices := self.choices.of(argument(call, 0, "name")):
            # A table of (module, attribute) pairs also holds names that are no modules.
            with self.within(Need.MAYBE if choices.are_alike else Need.OPTIONAL):
                for choice in choices.texts:
                    self._add_import(choice, (), call.lineno)
        elif self.at.need:
            self.facts.dynamic_imports.append(Mention(ast.unparse(call), call.lineno))

    # Control flow

    def on_If(self, node: ast.If) -> None:
        probes = self.probes
        self.visit_all([node.test])
        verdict = self.judge.verdict(node.test)
        for branch, taken_if in ((node.body, True), (node.orelse, False)):
            if verdict is taken_if:
                self.visit_all(branch)
            elif branch and verdict is None:
                with self.within(Need.OPTIONAL if self.probes > probes else Need.MAYBE):
                    self.visit_all(branch)
            elif branch:
                why = f"`{ast.unparse(node.test)}` is {verdict} in the job"
                with self.within(Need.NEVER, why_never=self.at.why_never or why):
                    self.visit_all(branch)
        leaves = isinstance(node.body[-1], (ast.Return, ast.Continue, ast.Break))
        if leaves and verdict:
            why = f"`{ast.unparse(node.test)}` is True in the job"
            self.at = self.at._replace(need=Need.NEVER, why_never=self.at.why_never or why)
        elif leaves and verdict is None:
            self.at = self.at._replace(need=min(self.at.need, Need.MAYBE))

    def on_Try(self, node: ast.Try) -> None:
        forgiving = [
            handler
            for handler in node.handlers
            if _catches_import_error([handler.type]) and not isinstance(handler.body[-1], ast.Raise)
        ]
        first = len(self.facts.imports)
        with self.within(Need.OPTIONAL if forgiving else Need.CERTAIN):
            self.visit_all(node.body)
            tried = tuple(found.module for found in self.facts.imports[first:])
            self.visit_all(node.orelse)
        for handler in node.handlers:
            with self.within(Need.MAYBE, instead_of=tried if handler in forgiving else ()):
                self.visit_all(handler.body)
        self.visit_all(node.finalbody)

    on_TryStar = on_Try

    def on_With(self, node: ast.With) -> None:
        self.visit_all(node.items)
        forgives = any(
            isinstance(call := item.context_expr, ast.Call)
            and dotted(call.func, self.facts.aliases) == "contextlib.suppress"
            and _catches_import_error(call.args)
            for item in node.items
        )
        with self.within(Need.OPTIONAL if forgives else Need.CERTAIN):
            self.visit_all(node.body)

    def on_For(self, node: ast.For | ast.comprehension) -> None:
        self.choices.note_assignment(node.target, node.iter)
        with self.within():  # A `break` or `continue` affects only the loop.
            self.visit_children(node)

    def on_While(self, node: ast.While) -> None:
        with self.within():
            self.visit_children(node)

    def on_Dict(self, node: ast.Dict) -> None:
        self.visit_all(node.keys)
        self._read_arguments(node.values)

    on_comprehension = on_For

    def on_ListComp(self, node: ast.ListComp) -> None:
        self.visit_all([*node.generators, node.elt])

    def on_match_case(self, node: ast.AST) -> None:
        with self.within(Need.MAYBE):
            self.visit_children(node)

    on_IfExp = on_Lambda = on_match_case

    # Definitions

    def on_ClassDef(self, node: ast.ClassDef) -> None:
        self.facts.bound.add(node.name)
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

    def _read_body(self, function: ast.FunctionDef, place: _Place) -> None:
        self.at = place
        given = function.args
        positional = given.posonlyargs + given.args
        hidden = {parameter.arg for parameter in positional + given.kwonlyargs}
        outer = self.texts.variables
        self.texts.variables = {k: v for k, v in outer.items() if k not in hidden}
        self.choices.enter_function(hidden)
        defaults = zip(reversed(positional), reversed(given.defaults), strict=False)
        for parameter, default in [
            *defaults,
            *zip(given.kwonlyargs, given.kw_defaults, strict=True),
        ]:
            if default:
                self._read_value(default, parameter.arg, is_assigned=False)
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
        name = dotted(targets[0], {})
        if name == "__all__":
            self.facts.exported += _strings(node.value)
        elif name and not self.at.owner:
            self.judge.note_assignment(name, node.value)
        elif isinstance(targets[0], ast.Subscript) and not self.at.owner:
            self.facts.makes_names |= dotted(targets[0].value, self.facts.aliases) == "sys.modules"
        text = self._read_value(node.value, name, is_assigned=True)
        if name and self.at.need:
            before = self.texts.variables.pop(name, text)
            # After `if gpu: name = "b"`, either value may hold.
            if text and (before == text or self.at.need is Need.CERTAIN or "\0" in text):
                self.texts.variables[name] = text

    on_AnnAssign = on_Assign

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        name = dotted(node.target, self.facts.aliases)
        if name == "__all__":
            self.facts.exported += _strings(node.value)
        self.texts.variables.pop(name, None)
        if name == "sys.path":
            self._read_path(node.value, "append")
        else:
            self.visit_all([node.value])

    def on_Global(self, node: ast.Global) -> None:
        self.facts.bound.update(node.names)

    # Expressions

    def on_Expr(self, node: ast.Expr) -> None:
        if type(node.value) is not ast.Constant:  # A docstring names nothing.
            self.visit_all([node.value])

    def on_Name(self, node: ast.Name) -> None:
        if type(node.ctx) is ast.Store:
            if not self.at.owner:
                self.facts.bound.add(node.id)
            if self.at.need is Need.CERTAIN:
                self.texts.variables.pop(node.id, None)
        elif node.id in self.texts.variables and not self.inside_path:
            text = self.texts.variables[node.id]
            self._add_path(text, node.lineno, "path" if "\0" in text or "/" in text else "text")

    def on_Attribute(self, node: ast.Attribute) -> None:
        if node.attr.startswith(_SIGN_PREFIXES):
            self._add_sign(node.attr, node.lineno)
        if node.attr != "parent" or not self._read_path(node, "path"):
            self.visit_all([node.value])

    def on_Constant(self, node: ast.Constant) -> None:
        if type(node.value) is str:
            if "://" in node.value and (url := _URL.match(node.value)):
                self._add_url(url, node.lineno)
            elif "." in node.value or "/" in node.value:
                if self.at.need and (name := _DOTTED_NAME.fullmatch(node.value)):
                    self.facts.dotted_texts.append(Mention(name[1], node.lineno))
                if not self.inside_path:
                    self._add_path(node.value, node.lineno, "text")

    def on_BinOp(self, node: ast.BinOp | ast.JoinedStr) -> None:
        is_join = isinstance(node, ast.BinOp) and type(node.op) is ast.Div
        if not self._read_path(node, "path" if is_join else "text"):
            self.visit_children(node)

    on_JoinedStr = on_BinOp

    def on_keyword(self, node: ast.keyword) -> None:
        if node.arg in ("engine", "method") and (choice := self.texts.of(node.value)):
            self._add_sign(f"{node.arg}={choice}", node.value.lineno)
        self._read_value(node.value, node.arg or "", is_assigned=False)

    def on_Call(self, node: ast.Call) -> None:
        name = dotted(node.func, self.facts.aliases)
        if name and self.at.need is Need.CERTAIN:
            own = name.replace("self.", f"{self.at.enclosing_class}.", 1)
            self.facts.calls.setdefault(self.at.owner, set()).add(own)
        self._read_special_call(node, name)
        used = calls.path_argument(node, name, self.texts)
        if used and self._read_path(used[1], used[0], is_pattern=name.startswith("glob.")):
            self.visit_all(part for part in (*node.args, *node.keywords) if part is not used[1])
            if isinstance(node.func, ast.Attribute) and node.func.attr.startswith(_SIGN_PREFIXES):
                self._add_sign(node.func.attr, node.lineno)
        elif not self._read_path(node, "text" if name.endswith(("str", "format")) else "path"):
            self.visit_all([node.func, *node.keywords])
            # The first argument of these is a key or a message.
            keys = int(
                name.endswith((".get", ".pop", "print", "getattr", "hasattr", ".add_argument"))
            )
            self.visit_all(node.args[:keys])
            self._read_arguments(node.args[keys:])

    def _read_arguments(self, nodes: list[ast.expr]) -> None:
        """A bare word that is handed to something, as in `load("data")`, may name a folder."""
        for node in nodes:
            if type(node) is ast.Constant and not self.inside_path and _is_word(node.value):
                self._add_path(str(node.value), node.lineno, "text")
        self.visit_all(nodes)

    def _read_special_call(self, node: ast.Call, name: str) -> None:
        last = name.rpartition(".")[2]
        if name in calls.IMPORTERS:
            self._add_dynamic_import(node)
        elif name == "importlib.util.find_spec":
            self.probes += 1
            if (module := self.texts.of(argument(node, 0, "name"))) and module.replace(
                ".", "_"
            ).isidentifier():
                with self.within(Need.OPTIONAL):
                    self._add_import(module, (), node.lineno)
        elif name in calls.NAME_RESOLVERS:
            self.facts.imports_by_name = True
        elif name in calls.METADATA_LOOKUPS and self.at.need:
            if distribution := self.texts.of(argument(node, 0, "distribution_name")):
                self.facts.metadata_lookups.append(Mention(distribution, node.lineno))
        elif name.endswith("metadata.entry_points") and self.at.need:
            if group := self.texts.of(argument(node, 0, "group")):
                self.facts.plugin_groups.append(Mention(group, node.lineno))
        elif name in _MAKES_NAMES or last in ("_convert_", "global_enum"):
            self.facts.makes_names = True
        elif name in ("__all__.append", "__all__.extend"):
            self.facts.exported += _strings(argument(node, 0))
        elif name.startswith("lazy_loader.attach"):
            self.facts.makes_names = True
            self._add_import(".", (), node.lineno, is_prefix=True)
            self._add_path(f"{FILE}i", node.lineno, "path")  # It may read `__init__.pyi`.
        elif last.startswith(_SIGN_PREFIXES):
            self._add_sign(last, node.lineno)

    def _read_value(self, value: ast.expr, name: str, is_assigned: bool) -> str | None:
        """A value that is given a name. `data_dir="data"` is a path where `"data"` alone is not."""
        is_plain = type(value) in (ast.Constant, ast.JoinedStr, ast.Name)
        is_path = not is_plain or bool(_PATH_LIKE_NAME.search(name))
        text = self._read_path(value, "path" if is_path else "text", is_assigned=is_assigned)
        if text is None:
            self.visit_all([value])
        return text

    def _read_path(
        self, node: ast.expr, use: Use, is_pattern: bool = False, is_assigned: bool = False
    ) -> str | None:
        text = self.texts.of(node)
        if use in ("prepend", "append") and self.at.need and (text is None or GAP in text):
            self.facts.dynamic_sys_paths.append(Mention(ast.unparse(node), node.lineno))
            return None
        if text is None or (self.inside_path and use in ("text", "path")):
            return None
        if url := _URL.match(text):
            self._add_url(url, node.lineno)
        else:
            self._add_path(with_gaps(text) if is_pattern else text, node.lineno, use, is_assigned)
        was_inside, self.inside_path = self.inside_path, True
        if isinstance(node, ast.Constant):
            self.on_Constant(node)
        else:
            self.visit_children(node)
        self.inside_path = was_inside
        return text

    def _add_path(self, text: str, line: int, use: Use, is_assigned: bool = False) -> None:
        if (
            self.at.need
            and text
            and (use != "text" or _is_word(text) or _FILE_LIKE.fullmatch(text))
        ):
            is_unsure = use == "read" and self.at.need < Need.CERTAIN
            self.facts.paths.append(PathUse(text, line, "path" if is_unsure else use, is_assigned))

    def _add_url(self, url: re.Match[str], line: int) -> None:
        self._add_sign(url[0], line)
        if url[1].startswith(("sqlite", "duckdb")):
            self._add_path(url.string[url.end() + 1 :], line, "text")

    def _add_sign(self, sign: str, line: int) -> None:
        if self.at.need:
            self.facts.signs.setdefault(sign, line)


# By exact type: `ast.NodeVisitor` looks each method up by name, which doubles the time.
_HANDLERS: dict[type, Callable[[_Reader, Any], None]] = {
    getattr(ast, name[3:]): method
    for name, method in vars(_Reader).items()
    if name.startswith("on_") and hasattr(ast, name[3:])
}


def _is_word(value: object) -> bool:
    return type(value) is str and 1 < len(value) < 40 and value.replace("-", "_").isidentifier()


def _catches_import_error(kinds: Iterable[ast.expr | None]) -> bool:
    return any(
        kind is None
        or dotted(kind, {}) in _CATCHES_IMPORT_ERROR
        or (isinstance(kind, ast.Tuple) and _catches_import_error(kind.elts))
        for kind in kinds
    )


def _strings(node: ast.expr | None) -> tuple[str, ...]:
    nodes = ast.walk(node) if node else ()
    return tuple(n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
