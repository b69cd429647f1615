"""Dotted names, and paths with gaps, as the source spells them."""

from __future__ import annotations

import ast
import glob
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from bundle_runner.lazy import regex

# Code joins paths, names and command lines as strings, so the reader does too. These characters,
# which no real path holds, stand in such a string for what is not known from the file alone.
GAP = "\1"  # A computed part.
ANY_DEPTH = "\2"  # A glob's `**`.
SYMBOL = "\0"  # Starts each of the three below, and `__name__` and `__package__`.
FILE = f"{SYMBOL}file"  # `__file__`.
PACKAGE = f"{SYMBOL}package:"  # Then the package's name.
IMPORTED = f"{SYMBOL}name:"  # Then the dotted name of another module's constant.

GAPS = regex(f"[{GAP}{ANY_DEPTH}]")

T = TypeVar("T")
Start = Literal["cwd", "absolute", "file", "package", "constant", "unknown"]
_PREFIXES: dict[Start, str] = {"file": FILE, "package": PACKAGE, "constant": IMPORTED}


class PathPattern(NamedTuple):
    start: Start
    name: str  # Of the package or the constant that it starts with.
    rest: str  # What follows that, with a GAP for each computed part.

    @classmethod
    def parse(cls, text: str) -> PathPattern:
        if not text.startswith(SYMBOL):
            return cls("absolute" if text.startswith(("/", "~")) else "cwd", "", text)
        if text.startswith(FILE):
            return cls("file", "", text.removeprefix(FILE))
        for start in ("package", "constant"):
            if text.startswith(_PREFIXES[start]):
                name, slash, rest = text.removeprefix(_PREFIXES[start]).partition("/")
                return cls(start, name, slash + rest)
        return cls("unknown", "", text)

    @property
    def text(self) -> str:
        return _PREFIXES.get(self.start, "") + self.name + self.rest

    @property
    def is_relative_to_code(self) -> bool:
        return self.start not in ("cwd", "absolute")


def from_glob(pattern: str) -> str:
    if pattern.startswith("*/"):  # A gap at the start would mean a folder that is not known.
        pattern = f"./{pattern}"
    return re.sub(r"\*|\?|\[[^\]]+\]", GAP, pattern.replace("**", ANY_DEPTH))


def to_glob(text: str) -> str:
    return re.sub(f"{GAP}+", "*", glob.escape(text)).replace(ANY_DEPTH, "**")


def show_pattern(text: str) -> str:
    return GAPS.sub("*", text)


def before_gaps(place: Path) -> Path:
    """The place itself, or the deepest folder above it whose path is known."""
    known, *rest = GAPS.split(str(place))
    return Path(known + "_").parent if rest else place


def dotted(node: ast.expr, aliases: Mapping[str, str]) -> str:
    """`np.linalg.norm` gives `numpy.linalg.norm`; anything but a chain of names gives ""."""
    tail = ""
    while type(node) is ast.Attribute:
        tail = f".{node.attr}{tail}"
        node = node.value
    return aliases.get(node.id, node.id) + tail if type(node) is ast.Name else ""


def position_of(node: ast.expr) -> str:
    """Names an expression within its file."""
    return f"@{node.lineno}:{node.col_offset}:{node.end_col_offset}"


def argument(call: ast.Call, position: int, keyword: str = "") -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return keyword_argument(call, keyword)


def keyword_argument(call: ast.Call, keyword: str) -> ast.expr | None:
    return next((given.value for given in call.keywords if given.arg == keyword), None)


def absolute(name: str, package: str) -> str | None:
    """Resolves leading dots as an import in `package` would, or returns None if it fails."""
    rest = name.lstrip(".")
    level = len(name) - len(rest)
    if not level:
        return name
    parts = package.split(".") if package else []
    if level > len(parts):
        return None
    return ".".join([*parts[: len(parts) - level + 1], *filter(None, [rest])])


def defaults_of(given: ast.arguments) -> list[tuple[ast.arg, ast.expr]]:
    """Each parameter that has a default, with its default."""
    if not (given.defaults or given.kw_defaults):
        return []
    positional = zip(
        reversed(given.posonlyargs + given.args), reversed(given.defaults), strict=False
    )
    pairs = (*positional, *zip(given.kwonlyargs, given.kw_defaults, strict=True))
    return [(parameter, default) for parameter, default in pairs if default]


def without(table: dict[str, T], names: Iterable[str]) -> dict[str, T]:
    rest = table.copy()
    for name in names:
        rest.pop(name, None)
    return rest
