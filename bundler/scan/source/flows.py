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
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from bundler.scan.source import calls
from bundler.scan.source.facts import Use
from bundler.scan.source.patterns import dotted, position_of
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
_IGNORES_VALUE = re.compile(
    r"len|int|float|bool|range|type|isinstance|hasattr|repr|basename|(starts|ends)with|isdir|is_dir"
    r"|add_argument|add_option|option|argument|parse_(known_)?args|DEFINE_\w+"
)
_SHOWS_VALUE = re.compile(
    r"p?print|echo|debug|info|warn(ing)?|error|critical|exception|exit|write|\w*(Error|Exception)"
)
_ADDS_TO_RECEIVER = ("append", "extend", "add", "insert", "update")
_GETS_BY_KEY = ("get", "getenv", "pop", "setdefault", "getattr")


@dataclass
class Flows:
    edges: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    roles: dict[str, set[Role]] = field(default_factory=lambda: defaultdict(set))
    # The role of an argument, if the project does not define the function.
    library_roles: dict[str, Role] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)


def read_flows(tree: ast.Module, aliases: Mapping[str, str]) -> Flows:
    reader = _Reader(aliases)
    reader.read(tree)
    return reader.finish()


class _Reader:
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

    def read(self, node: ast.AST) -> None:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._read_function(node)
                return
            case ast.ClassDef(name):
                outer, self._class = self._class, name
                self._read_children(node)
                self._class = outer
                return
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case (
                ast.AnnAssign(target, _, ast.expr() as value)
                | ast.AugAssign(target, _, value)
                | ast.NamedExpr(target, value)
                | ast.For(target, value)
                | ast.comprehension(target, value)
            ):
                self._assign([target], value)
            case ast.Return(ast.expr() as value):
                self._connect(self._sources(value), f"{self._function}()")
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    self._connect(self._sources(value), *_texts_in([key]))
            case ast.Call():
                self._read_call(node)
        self._read_children(node)

    def _read_children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            self.read(child)

    def _read_function(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        outer, given = (self._locals, self._function), function.args
        name = self._class if function.name == "__init__" else function.name
        positional = [*given.posonlyargs, *given.args]
        inner = list(ast.walk(function))
        own = {each.arg for each in inner if isinstance(each, ast.arg)}
        own |= {n.id for n in inner if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        own -= {each for n in inner if isinstance(n, ast.Global) for each in n.names}
        self._locals = self._locals | {each: f"@{name}.{each}" for each in own}
        self._function = name
        self._flows.defined.add(name)
        named = [each.arg for each in positional if each.arg not in ("self", "cls")]
        for index, parameter in enumerate(named):
            self._connect([f"{name}#{index}"], self._locals[parameter])
        for parameter in (*named, *(each.arg for each in given.kwonlyargs)):
            self._connect([f"{name}#{parameter}", f"#{parameter}"], self._locals[parameter])
        defaults = zip(reversed(positional), reversed(given.defaults), strict=False)
        for each, default in (*defaults, *zip(given.kwonlyargs, given.kw_defaults, strict=True)):
            self._connect(self._sources(default), self._locals[each.arg])
        self._read_children(function)
        self._locals, self._function = outer

    def _assign(self, targets: Iterable[ast.expr], value: ast.expr) -> None:
        for target in targets:
            self._connect(self._sources(value), *self._sources(target))

    def _read_call(self, call: ast.Call) -> None:
        full_name, name = dotted(call.func, self._aliases), self._callee(call)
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
        if isinstance(call.func, ast.Attribute) and name in _ADDS_TO_RECEIVER and call.args:
            self._assign([call.func.value], call.args[-1])
        slots = {
            **{str(index): value for index, value in enumerate(call.args)},
            **{each.arg: each.value for each in call.keywords if each.arg},
        }
        is_known = bool(used) or name in _KEEPS_VALUE or name in _ADDS_TO_RECEIVER
        for slot, value in slots.items():
            node = f"{name}#{slot}"
            self._connect(self._sources(value), node)
            if _SHOWS_VALUE.fullmatch(name):
                self._flows.library_roles[node] = "show"
            elif not (is_known or _IGNORES_VALUE.fullmatch(name)):
                is_loaded = calls.is_loader(full_name or name) and slot in ("0", "root", "path")
                self._flows.library_roles[node] = "read" if is_loaded else "pass"
            if name == "dict" and not slot.isdigit():
                self._connect([node], slot)

    def _sources(self, node: ast.expr | None) -> Iterator[str]:
        """The nodes that an expression's value is made of."""
        if node is None:
            return
        yield position_of(node)
        parts: Iterable[ast.expr | None] = ()
        match node:
            case ast.Name(name):
                yield self._locals.get(name) or self._aliases.get(name, name).rpartition(".")[2]
            case ast.Attribute(owner, "parent"):
                parts = [owner]
            case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
                yield name
            case ast.Subscript(part) | ast.Starred(part) | ast.FormattedValue(part):
                parts = [part]
            case ast.ListComp(part) | ast.GeneratorExp(part) | ast.NamedExpr(_, part):
                parts = [part]
            case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
                parts = [left, right]
            case ast.JoinedStr(items) | ast.BoolOp(_, items) | ast.Dict(_, items):
                parts = items
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                parts = items
            case ast.Call(function, given, keywords) if self._callee(node) in _KEEPS_VALUE:
                keys = 0
                if self._callee(node) in _GETS_BY_KEY:
                    keys = 2 if self._callee(node) == "getattr" else 1
                    yield from _texts_in(given[:keys])
                owner_part = function.value if isinstance(function, ast.Attribute) else None
                is_module = dotted(function, {}).partition(".")[0] in self._aliases
                parts = [*given[keys:], *(each.value for each in keywords)]
                parts = parts if is_module and given else [owner_part, *parts]
            case ast.Call():
                yield f"{self._callee(node)}()"
        for each in parts:
            yield from self._sources(each)

    def _callee(self, call: ast.Call) -> str:
        if isinstance(call.func, ast.Attribute):
            return call.func.attr
        return dotted(call.func, self._aliases).rpartition(".")[2]

    def _connect(self, sources: Iterable[str], *targets: str) -> None:
        if named := [target for target in targets if not re.match(r"@\d", target)]:
            for source in sources:
                self._flows.edges[source].update(named)

    def _give_role(self, nodes: Iterable[str], role: Role) -> None:
        for node in nodes:
            self._flows.roles[node].add(role)


def _texts_in(nodes: Iterable[ast.expr | None]) -> list[str]:
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
