"""Follows a value that is picked from a literal table, as in `import_module(BACKENDS[name])`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from bundler.scan.source.patterns import GAP, argument
from bundler.scan.source.texts import Texts

_MODULE_NAME = re.compile(r"\.*[A-Za-z_][\w.]*")
_SUBPROCESS = ("run", "call", "check_call", "check_output", "Popen")
_TAKE_A_LINE = {
    *("os.system", "os.popen", "asyncio.create_subprocess_shell"),
    *("subprocess.getoutput", "subprocess.getstatusoutput"),
}
STARTERS = {
    *(f"subprocess.{name}" for name in _SUBPROCESS),
    *_TAKE_A_LINE,
    *("asyncio.create_subprocess_exec", "os.execv", "os.execvp", "shutil.which"),
}
_DEEPEST = 6


class Choice(NamedTuple):
    texts: tuple[str, ...]
    are_alike: bool  # The table is flat, so that each text plays the same part.


class Choices:
    def __init__(self) -> None:
        self._values: dict[str, ast.expr] = {}
        self._top_level: dict[str, ast.expr] | None = None

    def note_assignment(self, target: ast.expr, value: ast.expr) -> None:
        for name in target.elts if isinstance(target, ast.Tuple) else [target]:
            if isinstance(name, ast.Name):
                self._values[name.id] = value

    def enter_function(self, parameters: set[str]) -> None:
        if self._top_level is None:
            self._top_level = self._values
        self._values = self._top_level.copy()
        for name in parameters:
            self._values.pop(name, None)

    def value_of(self, node: ast.expr | None) -> ast.expr | None:
        """For a variable, what was last assigned to it."""
        return self._values.get(node.id, node) if isinstance(node, ast.Name) else node

    def of(self, node: ast.expr | None) -> Choice | None:
        for _ in range(8):  # `x = x[0]` would go round for ever.
            match node:
                case ast.Name(name):
                    node = self._values.get(name)
                case ast.Subscript(table):
                    node = table
                case ast.Call(ast.Attribute(table, "get" | "values"), [] | [_]):
                    node = table
                case ast.Dict(_, items) | ast.List(items) | ast.Tuple(items) | ast.Set(items):
                    return _literal_choice(items)
        return None


def _literal_choice(items: list[ast.expr]) -> Choice | None:
    leaves = [leaf for item in items for leaf in getattr(item, "elts", [item])]
    if not leaves or not all(isinstance(leaf, ast.Constant) for leaf in leaves):
        return None
    texts = [str(leaf.value) for leaf in leaves if _MODULE_NAME.fullmatch(str(leaf.value))]
    return Choice(tuple(texts), len(leaves) == len(items)) if texts else None


def words_of(call: ast.Call, name: str, texts: Texts, choices: Choices) -> tuple[str, ...]:
    """With a GAP for whatever is computed. A single word is a line for the shell."""
    given = argument(call, int(name.startswith("os.exec")), "args")
    if name == "asyncio.create_subprocess_exec":
        given = ast.List(call.args)
    return tuple(_words(given, texts, choices, _DEEPEST)) or (GAP,)


def _words(node: ast.expr | None, texts: Texts, choices: Choices, depth: int) -> Iterator[str]:
    match value := choices.value_of(node) if depth else None:
        case ast.List(items) | ast.Tuple(items):
            for item in items:
                if isinstance(item, ast.Starred):
                    yield from _words(item.value, texts, choices, depth - 1)
                else:
                    yield texts.of_word(item)
        case ast.BinOp(left, ast.Add(), right) if _is_list(left, choices, depth):
            yield from _words(left, texts, choices, depth - 1)
            yield from _words(right, texts, choices, depth - 1)
        case ast.Call(ast.Attribute(ast.Name("shlex"), "split"), [line]):
            yield texts.of_word(line)
        case ast.Call(ast.Attribute(line, "split")):
            yield texts.of_word(line)
        case ast.Call(ast.Attribute(ast.Constant(" "), "join"), [parts]):
            yield " ".join(_words(parts, texts, choices, depth - 1))
        case _:
            yield texts.of_word(value)


def _is_list(node: ast.expr, choices: Choices, depth: int) -> bool:
    value = choices.value_of(node)
    if isinstance(value, ast.BinOp) and depth:
        return _is_list(value.left, choices, depth - 1)
    return isinstance(value, (ast.List, ast.Tuple))
