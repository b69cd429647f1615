"""A sweep's `command`: its words, and the placeholders that each point fills in."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable
from typing import Any

from bundle_runner.errors import suggest
from bundle_runner.lazy import regex
from bundle_runner.wrappers.metrics import flat
from bundle_runner.wrappers.points import PLACEHOLDER
from bundler.sweeps.documents import ConfigDocument, KeyPath

_PLACE = ("command",)
# What only a shell would act on. `${...}` is left alone, since Hydra reads it.
_SHELL_SYNTAX = regex(r"^(&&?|\|\|?|;)$|^[12&]?>|^<|^~/|\$[A-Za-z_(]\w*")


def read_command(document: ConfigDocument) -> tuple[str, ...]:
    """Split into words before any value goes in, so that no value is ever read by a shell."""
    given = document.data["command"]
    if isinstance(given, list) and not any(isinstance(word, (dict, list)) for word in given):
        words = [document.spellings.get((*_PLACE, n), str(word)) for n, word in enumerate(given)]
    elif isinstance(given, str):
        try:
            words = shlex.split(given.replace("\\\n", " "))
        except ValueError as error:
            raise document.error(
                _PLACE, f"the command cannot be read: {error}", "pair its quotes"
            ) from None
        if operator := next(filter(_SHELL_SYNTAX.search, words), None):
            hint = "use a script, as in `bash steps.sh {KEY}`, or give the words as a list"
            raise document.error(
                _PLACE, f"the command holds {operator}, and no shell reads it", hint
            )
    else:
        hint = 'write it on one line; in a list, a placeholder needs quotes: "{lr}"'
        raise document.error(_PLACE, "command must be text, or a list of words", hint)
    if not words:
        raise document.error(
            _PLACE, "the command is empty", "write command: python train.py --lr {lr}"
        )
    return tuple(words)


def check_placeholders(
    command: tuple[str, ...], values: dict[str, Any], given: Iterable[str], document: ConfigDocument
) -> None:
    """`given` are the keys that the sweep sets. One that is not used would change nothing."""
    used = {match[1] for word in command for match in PLACEHOLDER.finditer(word) if match[1]}
    known = dict(flat(values, ""))
    if unknown := used - known.keys():
        key = min(unknown)
        hint = suggest(key, known, "make it an axis, or write {{ and }} for plain braces")
        raise document.error(_PLACE, f"the command has {{{key}}}, which is no key", hint)
    for key in given:
        if not any(f"{name}.".startswith(f"{key}.") for name in used):
            hint = f"add it, as in --{key} {{{key}}}"
            raise document.error(
                _PLACE, f"the sweep sets {key}, which the command does not use", hint
            )


def as_written(value: Any, place: KeyPath, document: ConfigDocument) -> Any:
    """As the user would type it after the command: `3.10`, `null`, and `false` or `False`."""
    if isinstance(value, list):
        return [as_written(item, (*place, n), document) for n, item in enumerate(value)]
    return (
        value
        if isinstance(value, (str, dict))
        else document.spellings.get(place) or json.dumps(value)
    )
