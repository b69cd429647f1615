"""Calls that start another program, and the words that they start it with."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from bundler.scan.source.choices import Choices
from bundler.scan.source.names import argument
from bundler.scan.source.patterns import GAP
from bundler.scan.source.texts import Texts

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
