"""The environment variables that a piece of Python uses, and the `.env` files that it loads."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping

from bundler.scan.source.names import argument, dotted
from bundler.scan.source.patterns import GAP
from bundler.scan.source.texts import Texts

ENVIRON = "os.environ"
_IN_TEXT = re.compile(r"\$[{(]?([A-Za-z_]\w*)|\benv:([A-Za-z_]\w*)")
_READERS = {"os.getenv", *(f"{ENVIRON}.{name}" for name in ("get", "setdefault", "pop"))}
_DOTENV_LOADERS = ("load_dotenv", "dotenv_values")


def variables_in_text(text: str) -> Iterator[tuple[str, int]]:
    """Each `$NAME`, `${NAME}`, `$(NAME)` and `${oc.env:NAME}`, with its offset."""
    return ((match[1] or match[2], match.start()) for match in _IN_TEXT.finditer(text))


def variables_of_call(call: ast.Call, name: str, texts: Texts) -> Iterator[str]:
    """A name has a GAP for each part that is computed."""
    if name in _READERS:
        yield texts.of(argument(call, 0, "key")) or GAP
    elif name.endswith("dotenv_values"):  # The guard cannot watch its dictionary.
        yield GAP
    elif name == "os.path.expandvars":
        yield from (each for each, _ in variables_in_text(texts.of(argument(call, 0)) or ""))
    for given in call.keywords:
        if given.arg == "envvar":  # click and typer take this keyword.
            yield texts.of(given.value) or GAP


def dotenv_of_call(call: ast.Call, name: str, texts: Texts) -> str | None:
    """The path that it loads. "" stands for the nearest `.env` at or above the calling file."""
    if name.startswith("dotenv.") and name.endswith(_DOTENV_LOADERS):
        return texts.of(argument(call, 0, "dotenv_path")) or ""
    if name.endswith("rootutils.setup_root"):
        return ""
    given = (each.value for each in call.keywords if each.arg in ("env_file", "_env_file"))
    return texts.of(next(given, None))


def variables_of_settings(node: ast.ClassDef, aliases: Mapping[str, str]) -> Iterator[str]:
    """pydantic's settings read one for each field, from a copy of the whole environment."""
    if not any(dotted(base, aliases).endswith("BaseSettings") for base in node.bases):
        return
    prefix = re.search(r"env_prefix'?\s*[=:]\s*'(\w+)'", ast.unparse(node))
    for statement in node.body:
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            name = (prefix[1] if prefix else "") + statement.target.id
            yield from (name.upper(), name.lower())
