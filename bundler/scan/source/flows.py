"""Where a file's values go: into which names and calls, and what is done with them as paths.

The graph ignores order and conditions. Its nodes are strings:

    @3:8:14      an expression, by its line and columns
    @f.path      a local variable of the function `f`
    out_dir      a global, an attribute, a dictionary's key or an option, in any file
    load#0       an argument of any function named `load`, by position or as `load#path`
    #path        a parameter of that name in any function
    load()       what such a function returns
"""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bundle_runner.lazy import regex
from bundler.scan.source import calls
from bundler.scan.source.facts import Use, Visitor
from bundler.scan.source.patterns import defaults_of, dotted, position_of
from bundler.scan.source.texts import Texts

# pass: given to a library, which may do anything with it. show: printed or logged.
Role = Literal["read", "write", "pass", "show"]

ARGV = "argv"  # The node of a command's words, as in `sys.argv`.
ROLES: dict[Use, Role] = {
    **dict.fromkeys(("read", "may read", "list", "test", "script"), "read"),
    **dict.fromkeys(("write", "mkdir"), "write"),
}

# What these return is made of what they are given.
_KEEPING_NAMES = """
    join joinpath Path PurePath PosixPath str fspath format abspath realpath normpath relpath
    expanduser expandvars resolve absolute as_posix with_name with_suffix dirname to_absolute_path
    replace strip rstrip lstrip split rsplit partition rpartition removeprefix removesuffix splitext
    lower upper sorted list tuple set dict next iter max min enumerate zip reversed items values
    copy deepcopy get getenv getattr pop setdefault field Field Option Argument cast tqdm glob rglob
    iglob iterdir
"""
_KEEPS_VALUE = set(_KEEPING_NAMES.split())
_IGNORES_VALUE = regex(
    r"len|int|float|bool|range|type|isinstance|hasattr|repr|basename|(starts|ends)with|isdir|is_dir"
    r"|add_argument|add_option|option|argument|parse_(known_)?args|DEFINE_\w+"
)
_SHOWS_VALUE = regex(
    r"p?print|echo|debug|info|warn(ing)?|error|critical|exception|exit|write|\w*(Error|Exception)"
)
_ADDS_TO_RECEIVER = ("append", "extend", "add", "insert", "update")
_GETS_BY_KEY = ("get", "getenv", "pop", "setdefault", "getattr")


@dataclass(repr=False)
class Flows:
    edges: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    roles: dict[str, set[Role]] = field(default_factory=lambda: defaultdict(set))
    # The role of an argument, if the project does not define the function.
    library_roles: dict[str, Role] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)


def read_flows(tree: ast.Module, aliases: Mapping[str, str]) -> Flows:
    reader = _Reader(aliases)
    reader.visit_all(tree.body)
    return reader.finish()


class _LocalNames(Visitor):
    def __init__(self, function: ast.AST) -> None:
        self.bound: set[str] = set()
        self.declared_global: set[str] = set()
        self.visit_children(function)

    def on_Name(self, node: ast.Name) -> None:
        if type(node.ctx) is ast.Store:
            self.bound.add(node.id)

    def on_arg(self, node: ast.arg) -> None:
        self.bound.add(node.arg)

    def on_Global(self, node: ast.Global) -> None:
        self.declared_global.update(node.names)


class _Reader(Visitor):
    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._flows, self._aliases, self._texts = Flows(), aliases, Texts(aliases)
        self._locals: dict[str, str] = {}
        self._function = self._class = ""
        self._tested: list[tuple[str, list[str]]] = []
        self._made: set[str] = set()

    def finish(self) -> Flows:
        # `if not exists(d): makedirs(d)` reads nothing.
        for expression, nodes in self._tested:
            self._give_role(nodes, "write" if expression in self._made else "read")
        return self._flows

    def on_Name(self, node: ast.AST) -> None:
        """Names and constants have no children to visit."""

    on_Constant = on_Name

    def on_ClassDef(self, node: ast.ClassDef) -> None:
        outer, self._class = self._class, node.name
        self.visit_children(node)
        self._class = outer

    def on_Assign(self, node: ast.Assign) -> None:
        for target in node.targets:
            self._assign(target, node.value)
        self.visit_children(node)

    def on_AugAssign(self, node: ast.AugAssign | ast.AnnAssign | ast.NamedExpr) -> None:
        self._assign(node.target, node.value)
        self.visit_children(node)

    on_AnnAssign = on_NamedExpr = on_AugAssign

    def on_For(self, node: ast.For | ast.comprehension) -> None:
        self._assign(node.target, node.iter)
        self.visit_children(node)

    on_comprehension = on_For

    def on_Return(self, node: ast.Return) -> None:
        self._connect(self._sources(node.value), f"{self._function}()")
        self.visit_children(node)

    def on_Dict(self, node: ast.Dict) -> None:
        for key, value in zip(node.keys, node.values, strict=True):
            self._connect(self._sources(value), *_texts_in([key]))
        self.visit_children(node)

    def on_FunctionDef(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        outer, given = (self._locals, self._function), function.args
        name = self._class if function.name == "__init__" else function.name
        positional = [*given.posonlyargs, *given.args]
        names = _LocalNames(function)
        own = names.bound - names.declared_global
        self._locals = self._locals | {each: f"@{name}.{each}" for each in own}
        self._function = name
        self._flows.defined.add(name)
        named = [each.arg for each in positional if each.arg not in ("self", "cls")]
        for index, parameter in enumerate(named):
            self._connect([f"{name}#{index}"], self._locals[parameter])
        for parameter in (*named, *(each.arg for each in given.kwonlyargs)):
            self._connect([f"{name}#{parameter}", f"#{parameter}"], self._locals[parameter])
        for each, default in defaults_of(given):
            self._connect(self._sources(default), self._locals[each.arg])
        self.visit_children(function)
        self._locals, self._function = outer

    on_AsyncFunctionDef = on_FunctionDef

    def _assign(self, target: ast.expr, value: ast.expr | None) -> None:
        self._connect(self._sources(value), *self._sources(target, with_positions=False))

    def on_Call(self, call: ast.Call) -> None:
        full_name, name = dotted(call.func, self._aliases), self._callee(call)
        method = name if type(call.func) is ast.Attribute else ""
        uses_paths = calls.has_rule(full_name, method) and self._read_known_call(call, full_name)
        if type(call.func) is ast.Attribute and name in _ADDS_TO_RECEIVER and call.args:
            self._assign(call.func.value, call.args[-1])
        slots = [(str(index), value) for index, value in enumerate(call.args)]
        for slot, value in slots + [(each.arg, each.value) for each in call.keywords if each.arg]:
            node = f"{name}#{slot}"
            self._connect(self._sources(value), node)
            role = _library_role(full_name, name, slot in ("0", "root", "path"))
            if role and (role == "show" or not uses_paths):
                self._flows.library_roles[node] = role
            if name == "dict" and not slot.isdigit():
                self._connect([node], slot)
        self.visit_children(call)

    def _read_known_call(self, call: ast.Call, full_name: str) -> bool:
        """Says whether the call is known to use a path."""
        used = calls.path_arguments(call, full_name, self._texts)
        for use, path in used:
            if use == "test":
                self._tested.append((ast.unparse(path), list(self._sources(path))))
            elif use in ROLES:
                self._give_role(self._sources(path), ROLES[use])
            if use == "mkdir":
                self._made.add(ast.unparse(path))
        if option := calls.option_of(call, full_name):
            defaults = (*call.args[1:], *(k.value for k in call.keywords if k.arg == "default"))
            starts = [node for value in defaults for node in self._sources(value)]
            starts += [ARGV] if option.is_positional else []
            self._connect(starts, option.name, f"#{option.name}")
        return bool(used)

    def _sources(self, node: ast.expr | None, with_positions: bool = True) -> list[str]:
        """The nodes that an expression's value is made of."""
        found, parts = [], [node]
        for part in parts:
            if part is not None and with_positions:
                found.append(position_of(part))
            if type(part) is ast.Name:
                name = part.id
                found.append(
                    self._locals.get(name) or self._aliases.get(name, name).rpartition(".")[2]
                )
            elif type(part) is not ast.Constant:
                parts += self._parts_of(part, found)
        return found

    def _parts_of(self, node: ast.expr | None, found: list[str]) -> Sequence[ast.expr | None]:
        """The expressions whose values this one keeps. Adds to `found` the names that it reads."""
        match node:
            case ast.Attribute():
                if node.attr == "parent":
                    return [node.value]
                found.append(node.attr)
            case ast.Call(function, given, keywords):
                if (name := self._callee(node)) not in _KEEPS_VALUE:
                    found.append(f"{name}()")
                    return ()
                keys = 2 if name == "getattr" else int(name in _GETS_BY_KEY)
                found += _texts_in(given[:keys])
                owner = function.value if isinstance(function, ast.Attribute) else None
                is_module = dotted(function, {}).partition(".")[0] in self._aliases
                parts = [*given[keys:], *(each.value for each in keywords)]
                return parts if is_module and given else [owner, *parts]
            case ast.Subscript(_, ast.Constant(str(key))):
                found.append(key)
            case ast.Subscript(part) | ast.Starred(part) | ast.FormattedValue(part):
                return [part]
            case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
                return [left, right]
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return items
            case ast.JoinedStr(items) | ast.BoolOp(_, items) | ast.Dict(_, items):
                return items
            case ast.ListComp(part) | ast.GeneratorExp(part) | ast.NamedExpr(_, part):
                return [part]
        return ()

    def _callee(self, call: ast.Call) -> str:
        if isinstance(call.func, ast.Attribute):
            return call.func.attr
        return dotted(call.func, self._aliases).rpartition(".")[2]

    def _connect(self, sources: Iterable[str], *targets: str) -> None:
        if targets:
            for source in sources:
                self._flows.edges[source].update(targets)

    def _give_role(self, nodes: Iterable[str], role: Role) -> None:
        for node in nodes:
            self._flows.roles[node].add(role)


@functools.cache
def _library_role(full_name: str, name: str, is_first: bool) -> Role | None:
    """What a library's function of that name is likely to do with an argument."""
    if _SHOWS_VALUE.fullmatch(name):
        return "show"
    if name in _KEEPS_VALUE or name in _ADDS_TO_RECEIVER or _IGNORES_VALUE.fullmatch(name):
        return None
    return "read" if is_first and calls.is_loader(full_name or name) else "pass"


def _texts_in(nodes: Iterable[ast.expr | None]) -> list[str]:
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
