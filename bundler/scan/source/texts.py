"""Works out, as far as the source shows, the text of a path or of a module's name."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence

from bundle_runner.lazy import regex
from bundler.scan.source.patterns import (
    FILE,
    GAP,
    IMPORTED,
    PACKAGE,
    SYMBOL,
    argument,
    dotted,
    from_glob,
)

# Stand for this module's name and its package's, which depend on where the file lies.
OWN_NAME = f"{SYMBOL}__name__"
OWN_PACKAGE = f"{SYMBOL}__package__"
_OWN = {
    "__file__": FILE,
    "__name__": OWN_NAME,
    "__spec__.name": OWN_NAME,
    "__package__": OWN_PACKAGE,
    "__spec__.parent": OWN_PACKAGE,
    "__path__": f"{FILE}/..",
}

_JOINS = {"os.path.join", "pathlib.Path", "pathlib.PurePath", "pathlib.PosixPath", "Path"}
_SAME = {"os.fspath", *(f"os.path.{n}" for n in ("abspath", "realpath", "normpath", "expanduser"))}
_SAME_METHODS = {"resolve", "absolute", "expanduser", "as_posix"}
_CWD = {"os.getcwd", "pathlib.Path.cwd"}
_GETENV = {"os.getenv", "os.environ.get"}
_CONSTANTS = {"os.curdir": ".", "os.pardir": "..", "os.path.pardir": "..", "os.sep": "/"}
_RESOURCE_CALLS = ("files", "path", "read_text", "read_binary", "open_text", "open_binary")
_RESOURCES = {
    *(f"importlib{dot}resources.{name}" for dot in "._" for name in _RESOURCE_CALLS),
    *(f"pkg_resources.resource_{name}" for name in ("filename", "string", "stream")),
    "pkgutil.get_data",
}
_FUNCTIONS = {*_JOINS, *_SAME, *_CWD, *_GETENV, *_RESOURCES}
_FUNCTIONS |= {"pathlib.Path.home", "str", "os.path.dirname"}
_METHODS = {*_SAME_METHODS, "joinpath", "format", "with_name", "with_suffix"}
_METHODS |= {"glob", "rglob", "iterdir"}
_OPERATIONS = {ast.FormattedValue, ast.JoinedStr, ast.BinOp, ast.Subscript, ast.List}
# A text that is made in more steps, or is longer, counts as computed.
_DEEPEST, _LONGEST = 50, 8192
_PLACEHOLDER = regex(r"\{[^{}]*\}|%[-0-9.]*[sdfr]")


def gives_text(name: str, method: str) -> bool:
    """Whether `Texts` may know what a library's function or method of that name returns."""
    return name in _FUNCTIONS or method in _METHODS


class Texts:
    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._aliases = aliases
        self.variables: dict[str, str] = {}
        self.functions: set[str] = set()  # The functions whose result `variables` has, as `f()`.
        self.extended: set[str] = set()  # Texts that a longer path was built on.
        self._in_command = False
        self._depth = 0

    def of(self, node: ast.expr | None) -> str | None:
        """Returns None where nothing of it is known."""
        if type(node) is ast.Name:
            return self._of_name(node)
        if type(node) is ast.Constant:
            return node.value if type(node.value) is str and SYMBOL not in node.value else None
        if self._depth > _DEEPEST:
            return None
        self._depth += 1
        if type(node) is ast.Attribute:
            text = self._of_name(node)
        elif type(node) is ast.Call:
            text = self._of_call(node)
        else:
            text = self._of_operation(node) if type(node) in _OPERATIONS else None
        self._depth -= 1
        return None if text and len(text) > _LONGEST else text

    def _of_operation(self, node: ast.expr | None) -> str | None:
        match node:
            case ast.FormattedValue(value):
                return self.of(value)
            case ast.JoinedStr(parts):
                return self._concatenate(parts)
            case ast.BinOp(left, ast.Add(), right):
                return self._concatenate([left, right])
            case ast.BinOp(left, ast.Div(), right):
                return self._join([left, right], needs_text=True)
            case ast.BinOp(ast.Constant(str(template)), ast.Mod(), values):
                return self._fill(
                    template, values.elts if isinstance(values, ast.Tuple) else [values]
                )
            case ast.Subscript(ast.Attribute(path, "parents"), ast.Constant(int(index))):
                return self._below(self.of(path), "/".join([".."] * (min(index, 20) + 1)))
            case ast.Subscript(table, key) if _is_home(key):
                return "~" if dotted(table, self._aliases) == "os.environ" else None
            case ast.Subscript(ast.Name("__path__") as path) | ast.List([path]):
                return self.of(path)
        return None

    def of_word(self, node: ast.expr | None) -> str:
        """As part of a command line, where `sys.executable` is the job's Python."""
        self._in_command = True
        text = self.of(node)
        self._in_command = False
        return GAP if text is None else text

    def _of_name(self, node: ast.Name | ast.Attribute) -> str | None:
        if type(node) is ast.Attribute and node.attr == "parent":
            return _OWN.get(dotted(node, {})) or self._below(self._of_base(node.value), "..")
        if self._in_command and dotted(node, self._aliases) == "sys.executable":
            return "python"
        name = node.id if type(node) is ast.Name else dotted(node, {})
        if name in self.variables or name in _OWN:
            return self.variables.get(name) or _OWN.get(name)
        if type(node) is ast.Attribute and name.partition(".")[0] in self._aliases:
            module = dotted(node.value, self._aliases)
            if constant := _CONSTANTS.get(f"{module}.{node.attr}"):
                return constant
            own = {"__path__": "", "__file__": "/__init__.py"}
            if node.attr in own:
                return f"{PACKAGE}{module}{own[node.attr]}"
            if node.attr == "__name__":
                return module
        return None

    def _of_base(self, node: ast.expr) -> str | None:
        """The start of a path, which may be another module's constant."""
        text = self.of(node)
        named, suffix = node, ""
        if isinstance(node, ast.Call) and not node.args:
            named, suffix = node.func, "()"
        if text is None and dotted(named, {}).partition(".")[0] in self._aliases:
            return IMPORTED + dotted(named, self._aliases) + suffix
        return text

    def _of_call(self, call: ast.Call) -> str | None:
        name = dotted(call.func, self._aliases)
        if name in self.functions and f"{name}()" in self.variables:
            return self.variables[f"{name}()"]
        if not gives_text(name, getattr(call.func, "attr", "")):
            return None
        if name in _JOINS:
            return self._join(call.args) if call.args else "."
        if name in _CWD:
            return "."
        if name == "pathlib.Path.home" or (name in _GETENV and _is_home(argument(call, 0))):
            return "~"
        if name in _RESOURCES:
            return self._of_resource(call, name.endswith(".files"))
        if call.args and (name in _SAME or name == "str"):
            return self.of(call.args[0])
        if call.args and name == "os.path.dirname":
            return self._below(self._of_base(call.args[0]), "..")
        if isinstance(call.func, ast.Attribute):
            return self._of_method(call.func.value, call.func.attr, call.args)
        return None

    def _of_method(self, owner: ast.expr, method: str, given: list[ast.expr]) -> str | None:
        if method in _SAME_METHODS:
            return self.of(owner)
        if method == "joinpath":
            return self._join([owner, *given])
        if method == "format":
            template = self.of(owner)
            return self._fill(template, given) if template else None
        if method == "with_name" and given:
            return self._below(self._of_base(owner), f"../{self.of(given[0]) or GAP}")
        if method == "with_suffix" and given and (path := self.of(owner)):
            stem = path if path == FILE else re.sub(r"\.\w+$", "", path)
            self.extended.add(path)
            return stem + (self.of(given[0]) or GAP)
        if method in ("glob", "rglob") and given and dotted(owner, self._aliases) != "glob":
            pattern = ("**/" if method == "rglob" else "") + (self.of(given[0]) or GAP)
            return self._below(self._of_base(owner), from_glob(pattern))
        if method == "iterdir":
            return self._below(self._of_base(owner), GAP)
        return None

    def _of_resource(self, call: ast.Call, is_folder: bool) -> str | None:
        anchor = argument(call, 0, "anchor") or argument(call, 0, "package")
        package = OWN_PACKAGE if anchor is None else self.of(anchor)
        if anchor is not None and package is None and dotted(anchor, {}) in self._aliases:
            package = dotted(anchor, self._aliases)
        if package is None:
            return None
        package = package.replace(OWN_NAME, OWN_PACKAGE)
        if package.startswith(OWN_PACKAGE):
            folder = f"{FILE}/..{package.removeprefix(OWN_PACKAGE).replace('.', '/')}"
        else:
            folder = PACKAGE + package
        return folder if is_folder else f"{folder}/{self.of(argument(call, 1, 'resource')) or GAP}"

    def _join(self, parts: Sequence[ast.expr], needs_text: bool = False) -> str | None:
        path = self._of_base(parts[0])
        for part in parts[1:]:
            text = self.of(part)
            if path is None or (needs_text and text is None and path.startswith(IMPORTED)):
                return None  # Most likely a division.
            path = (
                text if text and text.startswith(("/", SYMBOL)) else self._below(path, text or GAP)
            )
        return path

    def _below(self, path: str | None, rest: str) -> str | None:
        if path is None:
            return None
        self.extended.add(path)
        return f"{path}/{rest}"

    def _concatenate(self, parts: Sequence[ast.expr]) -> str | None:
        texts = [self.of(part) for part in parts]
        if not any(texts):
            return None
        self.extended.add(texts[0] or "")
        return "".join(GAP if text is None else text for text in texts)

    def _fill(self, template: str, values: Sequence[ast.expr]) -> str:
        texts = iter([self.of(value) for value in values])
        return _PLACEHOLDER.sub(lambda _: next(texts, None) or GAP, template)


def _is_home(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) and node.value == "HOME"
