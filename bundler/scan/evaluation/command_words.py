"""What the models of argparse, click and typer share: the words, and the values made of them."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from bundle_runner.errors import suggest
from bundler.scan.evaluation.libraries import Libraries
from bundler.scan.evaluation.values import UNKNOWN, External, Value, plain_or
from bundler.scan.source.patterns import GAP

_CONVERTERS: dict[str, Any] = {
    "builtins.int": int,
    "builtins.float": float,
    "builtins.str": str,
    "pathlib.Path": PurePosixPath,
}
_MOST_LISTED = 12


def words_for(evaluator: Libraries, given: Value) -> list[str] | None:
    """The words that a parser is given, or else the command's. Returns None if they are unknown."""
    words = evaluator.program.words if given is None else plain_or(given, None)
    if isinstance(words, (list, tuple)) and all(type(word) is str for word in words):
        return list(words)
    return None


def are_exact(words: Iterable[str]) -> bool:
    """Whether no shell would fill in or expand any of them."""
    return not any(GAP in word or glob.has_magic(word) for word in words)


def converter_for(kind: Value) -> Any:
    """Returns None unless the `type` is one of Python's plain ones."""
    return _CONVERTERS.get(kind.name) if type(kind) is External else None


def converted(converter: Any, text: Any) -> Value:
    """Raises ValueError as the converter does."""
    if type(text) is not str:
        return text
    return converter(text) if converter and GAP not in text else UNKNOWN


def hint_for(word: str, known: Iterable[str], what: str) -> str:
    names = sorted(set(known))
    listed = ", ".join(names[:_MOST_LISTED]) + (", …" if names[_MOST_LISTED:] else "")
    # Dashes and underscores are the commonest slip, and must not count against a match.
    alike = (name for name in names if re.sub("[-_]", "", name) == re.sub("[-_]", "", word))
    otherwise = f"the {what} are: {listed}" if names else f"it takes no {what}"
    return suggest(word, list(alike) or names, otherwise, cutoff=0.7)
