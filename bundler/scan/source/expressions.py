"""What a file's expressions say: the paths that they name, and the modules that they load."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable
from typing import Any

from bundle_runner.lazy import regex
from bundler.scan.source import calls
from bundler.scan.source.calls import Choices
from bundler.scan.source.facts import (
    CERTAIN,
    Facts,
    Import,
    Mention,
    Necessity,
    PathUse,
    Place,
    ProgramStart,
    Use,
    Visitor,
)
from bundler.scan.source.patterns import (
    FILE,
    GAP,
    SYMBOL,
    PathPattern,
    argument,
    dotted,
    from_glob,
    position_of,
)
from bundler.scan.source.texts import Texts, gives_text

PATH_LIKE_NAME = regex(r"(dir|path|root|folder|directory|file)s?$", re.IGNORECASE)
_FILE_LIKE = regex(r"[^\n]{0,200}(\.\w{1,10}|/[^\n]{0,200})")
_NAME = regex(r"\w[\w-]*( [\w-]+){0,2}")
_DOTTED_NAME = regex(r"([A-Za-z_]\w*(?:\.\w+)+)(?::[\w.]+)?")
_URL = regex(r"([a-z][a-z0-9+_]*)://")
# The first argument of these is a key or a message, and no folder.
_TAKE_A_KEY = (".get", ".pop", "print", "getattr", "hasattr", ".add_argument")
_SIGN_PREFIXES = ("read_", "to_", "Excel", "plot", "open_", "BeautifulSoup", "style", "interpolate")


class ExpressionReader(Visitor):
    def __init__(self, is_package: bool) -> None:
        self.at = Place()
        self.facts = Facts()
        self.texts = Texts(self.facts.aliases)
        self.choices = Choices()
        self.is_package = is_package
        self.inside_path = False
        self._lacks_start = False  # That path starts with a computed part.
        self.key = ""  # The name of the value that is being read.
        self.probes = 0  # Calls of `find_spec`, which make the imports under them optional.

    def visit_at(self, place: Place, nodes: Iterable[Any]) -> None:
        outer, self.at = self.at, place
        self.visit_all(nodes)
        self.at = outer

    def on_Expr(self, node: ast.Expr) -> None:
        if type(node.value) is not ast.Constant:  # A docstring names nothing.
            self.visit(node.value)

    def on_Name(self, node: ast.Name) -> None:
        if type(node.ctx) is ast.Store:
            if not self.at.owner:
                self.facts.bound.add(node.id)
            if self.at.need is CERTAIN:
                self.texts.variables.pop(node.id, None)
        elif node.id in self.texts.variables and not self.inside_path:
            text = self.texts.variables[node.id]
            use: Use = "path" if SYMBOL in text or "/" in text else "text"
            self._add_path(text, node, use, key=node.id)

    def on_Attribute(self, node: ast.Attribute) -> None:
        if node.attr.startswith(_SIGN_PREFIXES):
            self._add_sign(node.attr, node.lineno)
        if node.attr != "parent" or not self.read_path(node, "path"):
            self.visit(node.value)

    def on_Constant(self, node: ast.Constant) -> None:
        if type(node.value) is str:
            if "://" in node.value and (url := _URL.match(node.value)):
                self._add_url(url, node)
            elif "." in node.value or "/" in node.value:
                if self.at.need and (name := _DOTTED_NAME.fullmatch(node.value)):
                    self.facts.dotted_texts.append(Mention(name[1], node.lineno))
                if not self.inside_path:
                    self._add_path(node.value, node, "text")

    def on_BinOp(self, node: ast.BinOp | ast.JoinedStr) -> None:
        is_join = isinstance(node, ast.BinOp) and type(node.op) is ast.Div
        if not self.read_path(node, "path" if is_join else "text"):
            self.visit_children(node)

    on_JoinedStr = on_BinOp

    def on_Dict(self, node: ast.Dict) -> None:
        self.visit_all(node.keys)
        outer = self.key
        for key, value in zip(node.keys, node.values, strict=True):
            self.key = str(key.value) if isinstance(key, ast.Constant) else outer
            self._read_arguments([value])
        self.key = outer

    def on_List(self, node: ast.List | ast.Tuple) -> None:
        self._read_arguments(node.elts)

    on_Tuple = on_List

    def on_BoolOp(self, node: ast.BoolOp) -> None:
        self._read_arguments(node.values)

    def on_Return(self, node: ast.Return) -> None:
        self._read_arguments([node.value] if node.value else [])

    def on_Subscript(self, node: ast.Subscript) -> None:
        if dotted(node.value, self.facts.aliases) == calls.ENVIRON:
            name = self.texts.of(node.slice) or GAP
            if type(node.ctx) is ast.Load:
                self.add_variables([name], node.lineno)
            else:
                self.facts.variables_set.add(name)
        if not self.read_path(node, "path"):
            self.visit_all([node.value, node.slice])

    def on_Compare(self, node: ast.Compare) -> None:
        if dotted(node.comparators[0], self.facts.aliases) == calls.ENVIRON:
            self.add_variables([self.texts.of(node.left) or GAP], node.lineno)
        self.visit_all([node.left, *node.comparators])

    def on_keyword(self, node: ast.keyword) -> None:
        if node.arg in ("engine", "method") and (choice := self.texts.of(node.value)):
            self._add_sign(f"{node.arg}={choice}", node.value.lineno)
        self.read_value(node.value, node.arg or "", is_assigned=False)

    def on_Call(self, node: ast.Call) -> None:
        at, was_inside, function = self.at, self.inside_path, node.func
        # In `getenv("DATA", "data") + "/a"`, the call holds all that is known of the start.
        if was_inside and self._lacks_start and self.texts.of(node) is None:
            self.inside_path = False
        name = dotted(function, self.facts.aliases)
        if name and at.need is CERTAIN:
            own = name.replace("self.", f"{at.enclosing_class}.", 1)
            self.facts.calls.setdefault(at.owner, set()).add(own)
        method = function.attr if type(function) is ast.Attribute else ""
        if _is_known(name, method) or name in self.texts.functions:
            self._read_known_call(node, name)
        else:
            if node.keywords:
                self._read_variables(node, name)
            self._read_parts(node, name)
        self.inside_path = was_inside

    def _read_parts(self, call: ast.Call, name: str) -> None:
        self.handlers[type(call.func)](self, call.func)
        if call.keywords:
            self.visit_all(call.keywords)
        if call.args and name.endswith(_TAKE_A_KEY):
            self.visit(call.args[0])
            self._read_arguments(call.args[1:])
        elif call.args:
            self._read_arguments(call.args)

    def _read_known_call(self, node: ast.Call, name: str) -> None:
        if kind := calls.kind_of(name):
            self._read_special_call(node, name, kind)
        elif (last := name.rpartition(".")[2]).startswith(_SIGN_PREFIXES):
            self._add_sign(last, node.lineno)
        self._read_variables(node, name)
        outer, option = self.key, calls.option_of(node, name)
        self.key = option.name if option else outer
        used = calls.path_arguments(node, name, self.texts)
        known = [path for use, path in used if self.read_path(path, use, name.startswith("glob."))]
        if known:
            rest = (part for part in (*node.args, *node.keywords) if part not in known)
            self.visit_all(() if node in known else rest)
            if isinstance(node.func, ast.Attribute) and node.func.attr.startswith(_SIGN_PREFIXES):
                self._add_sign(node.func.attr, node.lineno)
        elif name in ("os.listdir", "os.scandir") and not (node.args or node.keywords):
            self._add_path(".", node, "list")
        elif not self.read_path(node, "text" if name.endswith(("str", "format")) else "path"):
            self._read_parts(node, name)
        self.key = outer

    def add_variables(self, names: Iterable[str], line: int) -> None:
        if self.at.need:
            self.facts.variables += (Mention(name, line) for name in names)

    def _read_variables(self, call: ast.Call, name: str) -> None:
        self.add_variables(calls.variables_of_call(call, name, self.texts), call.lineno)
        file = calls.dotenv_of_call(call, name, self.texts)
        if file is not None and self.at.need:
            self.facts.dotenv_loads.append(Mention(file, call.lineno))

    def note_patch(self, changed: ast.expr) -> None:
        if dotted(changed, {}).partition(".")[0] in self.facts.aliases:
            self.facts.patched.add(dotted(changed, self.facts.aliases))

    def _read_arguments(self, nodes: list[ast.expr]) -> None:
        """A bare word that is handed to something, as in `load("data")`, may name a folder."""
        for node in nodes:
            if type(node) is ast.Constant and not self.inside_path and _is_word(node.value):
                self._add_path(str(node.value), node, "text")
        for node in nodes:
            self.handlers[type(node)](self, node)

    def _read_special_call(self, node: ast.Call, name: str, kind: calls.Kind) -> None:
        facts, line = self.facts, node.lineno
        match kind:
            case "imports":
                self._add_dynamic_import(node)
            case "starts a program":
                self._add_program_start(node, name)
            case "sets variables":
                facts.patched.add("os.environ")
                facts.variables_set.update(strings_in(node), (k.arg or "" for k in node.keywords))
            case "changes folder":
                facts.changes_folder = True
            case "probes":
                self.probes += 1
                module = self.texts.of(argument(node, 0, "name")) or ""
                if all(map(str.isidentifier, module.split("."))):
                    self.add_import(module, (), line, Necessity.OPTIONAL)
                else:
                    facts.probes_by_name = True
            case "resolves names":
                facts.imports_by_name = True
            case "starts Hydra" if folder := self.texts.of(argument(node, 0, "config_path")):
                beside = "" if folder.startswith((SYMBOL, "/")) else f"{FILE}/../"
                # "." is the module's own folder, where only the configs are meant.
                pattern = f"/{GAP}.yaml" if not folder.strip("./") else ""
                self._add_path(beside + folder + pattern, node, "read")
            case "reads metadata" if self.at.need:
                if distribution := self.texts.of(argument(node, 0, "distribution_name")):
                    facts.metadata_lookups.append(Mention(distribution, line))
            case "loads plug-ins" if self.at.need:
                if group := self.texts.of(argument(node, 0, "group")):
                    facts.plugin_groups.append(Mention(group, line))
            case "makes names":
                facts.makes_names = True
                if name == "setattr" and node.args:
                    self.note_patch(node.args[0])
                if name == "exec" and self.at.need:
                    facts.dynamic_code.append(Mention(name, line))
            case "exports":
                facts.exported += strings_in(argument(node, 0))
            case "imports lazily":
                facts.makes_names = True
                self.add_import(".", (), line, is_prefix=True)
                self._add_path(f"{FILE}i", node, "may read")  # It may read `__init__.pyi`.

    def read_value(self, value: ast.expr, name: str, is_assigned: bool) -> str | None:
        """A value that is given a name. `data_dir="data"` is a path where `"data"` alone is not."""
        outer, self.key = self.key, self.key if name == "default" else name.rpartition(".")[2]
        text = None if self.inside_path else self.texts.of(value)
        if text is None:
            self.handlers[type(value)](self, value)
        else:
            is_plain = type(value) in (ast.Constant, ast.JoinedStr, ast.Name)
            use: Use = "text" if is_plain and not PATH_LIKE_NAME.search(name) else "path"
            self.read_path(value, use, is_assigned=is_assigned)
        self.key = outer
        return text

    def read_path(
        self, node: ast.expr, use: Use, is_pattern: bool = False, is_assigned: bool = False
    ) -> str | None:
        text = self.texts.of(node)
        if use == "read" and self.at.need is CERTAIN and (text is None or GAP in text):
            self.facts.reads_computed_path = True
        if use in ("prepend", "append") and self.at.need and (text is None or GAP in text):
            self.facts.dynamic_sys_paths.append(Mention(ast.unparse(node), node.lineno))
            return None
        if text is None or (self.inside_path and use in ("text", "path")):
            return None
        if url := _URL.match(text):
            self._add_url(url, node)
        else:
            self._add_path(from_glob(text) if is_pattern else text, node, use, is_assigned)
        before = self.inside_path, self._lacks_start
        self.inside_path, self._lacks_start = True, text.startswith(GAP)
        if isinstance(node, ast.Constant):
            self.on_Constant(node)
        else:
            self.visit_children(node)
        self.inside_path, self._lacks_start = before
        return text

    def _add_path(
        self, text: str, node: ast.expr, use: Use, is_assigned: bool = False, key: str = ""
    ) -> None:
        is_plausible = use != "text" or _is_word(text) or _FILE_LIKE.fullmatch(text)
        if self.at.need and text and is_plausible:
            if use == "read" and (self.at.need < Necessity.CERTAIN or self.at.is_guarded):
                use = "may read"
            pattern, key, owner = PathPattern.parse(text), key or self.key, self.at.owner
            self.facts.paths.append(
                PathUse(
                    pattern, node.lineno, use, is_assigned, False, key, owner, position_of(node)
                )
            )

    def _add_program_start(self, call: ast.Call, name: str) -> None:
        need = min(self.at.need, Necessity.MAYBE) if self.at.is_guarded else self.at.need
        if name == "shutil.which":
            self.probes += 1
            need = min(need, Necessity.OPTIONAL)
        if need:
            words = calls.words_of(call, name, self.texts, self.choices)
            options = {given.arg: given.value for given in call.keywords}
            cwd = self.texts.of_word(options["cwd"]) if "cwd" in options else "."
            is_checked = ".check_" in name or getattr(options.get("check"), "value", None) is True
            if "env" in options:  # It may have a PATH or a PYTHONPATH of its own.
                need = min(need, Necessity.MAYBE)
            start = ProgramStart(words, call.lineno, self.at.owner, need, cwd, is_checked)
            self.facts.program_starts.append(start)

    def _add_url(self, url: re.Match[str], node: ast.expr) -> None:
        self._add_sign(url[0], node.lineno)
        if url[1].startswith(("sqlite", "duckdb")):
            self._add_path(url.string[url.end() + 1 :], node, "may read")

    def _add_sign(self, sign: str, line: int) -> None:
        if self.at.need:
            self.facts.signs.setdefault(sign, line)

    def add_import(
        self,
        module: str,
        names: tuple[str, ...],
        line: int,
        most: Necessity = CERTAIN,
        is_prefix: bool = False,
    ) -> None:
        at = self.at.at_most(most)
        self.facts.imports.append(
            Import(module, names, line, at.owner, at.need, at.why_never, at.instead_of, is_prefix)
        )

    def _add_dynamic_import(self, call: ast.Call) -> None:
        known, gap, _ = calls.imported_name(call, self.texts, self.is_package).partition(GAP)
        if not gap:
            names = strings_in(argument(call, 3, "fromlist"))
            self.add_import(known, names, call.lineno)
        elif known:
            self.add_import(known, (), call.lineno, is_prefix=True)
        elif choices := self.choices.of(argument(call, 0, "name")):
            # A table of (module, attribute) pairs also holds names that are no modules.
            most = Necessity.MAYBE if choices.are_alike else Necessity.OPTIONAL
            for choice in choices.texts:
                self.add_import(choice, (), call.lineno, most)
        elif self.at.need:
            self.facts.dynamic_imports.append(Mention(ast.unparse(call), call.lineno))


@functools.cache
def _is_known(name: str, method: str) -> bool:
    """Whether any rule matches a call of that name. About 5% of calls match one."""
    is_sign = name.rpartition(".")[2].startswith(_SIGN_PREFIXES)
    return is_sign or calls.has_rule(name, method) or gives_text(name, method)


def _is_word(value: object) -> bool:
    return type(value) is str and 1 < len(value) < 40 and bool(_NAME.fullmatch(value))


def strings_in(node: ast.expr | None) -> tuple[str, ...]:
    nodes = ast.walk(node) if node else ()
    return tuple(n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
