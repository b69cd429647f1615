"""Fills a command that the profile gives as a template. No shell reads it, so text stays text."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from bundle_runner.errors import BundleError, suggest

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_STANDING_ALONE = ("{name}", "{options}", "{command}")  # A flag before one of these is not its own.


def placeholders_in(key: str, template: str, known: Collection[str]) -> set[str]:
    try:
        words = shlex.split(template)
    except ValueError as error:
        raise BundleError(f"backend.{key} cannot be read: {error}", "check its quotes") from None
    names = {name for word in words for name in _PLACEHOLDER.findall(word)}
    if unknown := names.difference(known):
        name = min(unknown)
        hint = suggest(name, known, f"there are {', '.join(f'{{{each}}}' for each in known)}")
        raise BundleError(f"backend.{key} holds {{{name}}}, which is no placeholder", hint)
    if "name" not in names:
        raise BundleError(f"backend.{key} lacks {{name}}", "put it where the workload is named")
    return names


def fill(template: str, values: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """A word comes once for each value of its placeholder, and so does a flag just before it."""
    groups: list[list[str]] = []
    for word in shlex.split(template):
        follows_flag = groups and re.fullmatch(r"--?\w[\w-]*", groups[-1][-1])
        is_value = _PLACEHOLDER.search(word) and not word.startswith("-")
        if follows_flag and is_value and word not in _STANDING_ALONE:
            groups[-1].append(word)
        else:
            groups.append([word])
    return tuple(
        word for *flag, last in groups for value in _spread(last, values) for word in (*flag, value)
    )


def _spread(word: str, values: Mapping[str, Sequence[str]]) -> list[str]:
    filled = [""]
    for number, part in enumerate(_PLACEHOLDER.split(word)):
        choices = values[part] if number % 2 else [part]
        filled = [start + choice for start in filled for choice in choices]
    return filled
