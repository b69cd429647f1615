"""What the models of argparse, click and typer share: the words, and the values made of them."""

from __future__ import annotations

import glob
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from bundle_runner.errors import suggest
from bundler.scan.evaluation.libraries import Libraries
from bundler.scan.evaluation.values import (
    UNKNOWN,
    Call,
    External,
    Modelled,
    Value,
    items_of,
    plain_or,
)
from bundler.scan.source.patterns import GAP

_CONVERTERS: dict[str, Any] = {
    "builtins.int": int,
    "builtins.float": float,
    "builtins.str": str,
    "builtins.str.lower": str.lower,
    "builtins.str.upper": str.upper,
    "pathlib.Path": PurePosixPath,
}
_MOST_LISTED = 12


def words_for(evaluator: Libraries, given: Value) -> list[str] | None:
    """The words that a parser is given, or else the command's. Returns None if they are unknown."""
    evaluator.may_have_written |= evaluator.program.may_get_more  # Any path may yet be replaced.
    words = evaluator.words if given is None else plain_or(given, None)
    if isinstance(words, (list, tuple)) and all(type(word) is str for word in words):
        return list(words)
    return None


@dataclass(eq=False)
class ExistingFile(Modelled):
    """A `type` with which the parser refuses a file that is absent."""

    evaluator: Libraries

    def check(self, text: str) -> Value:
        if text != "-" and are_exact([text]):
            self.evaluator.note_read(text)
        return UNKNOWN


class Choices(list[Any]):
    """Code that we do not follow may add to a registry, so any name in the project may be one."""

    def __init__(self, known: Iterable[Any], mentions: Callable[[str], bool] | None = None) -> None:
        super().__init__(known)
        self._mentions = mentions

    def __contains__(self, value: object) -> bool:
        is_listed = value is UNKNOWN or super().__contains__(value)
        return is_listed or bool(self._mentions and self._mentions(str(value)))


def choices_of(evaluator: Libraries, call: Call, given: Value) -> Choices:
    """The list is empty if they are unknown."""
    is_written_out = any(each is given for each in call.displays)
    known = plain_or(items_of(given), None) or ()
    return Choices(known, None if is_written_out else evaluator.mentions)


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
