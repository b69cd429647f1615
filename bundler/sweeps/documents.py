"""Reads YAML, TOML or JSON, and remembers where each value stood and how it was spelled."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from bundle_runner.errors import BundleError
from bundle_runner.lazy import regex
from bundler.config.files import parse_toml, read_text

KeyPath = tuple[str | int, ...]
COMMAND_LINE = 0  # In place of a line number, for a value that was given there.

_MOST_VALUES = 100_000  # Anchors that name each other can multiply a short file without bound.
_UNQUOTED = "!unquoted"
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = regex(r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)")
_FLOAT = regex(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_INFINITE = regex(r"[-+]?\.(inf|nan)")
_MAYBE_BOOLEAN = regex(r"yes|no|on|off|Yes|No|On|Off|YES|NO|ON|OFF")
_MAYBE_NUMBER = regex(r"[-+]?([1-9][0-9]*(:[0-5]?[0-9])+|0[0-7]+)")


@dataclass
class ConfigDocument:
    """A file's data, with the line and the spelling of each value."""

    name: str
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    # Unquoted words such as `no`, which are booleans in YAML 1.1 and text in YAML 1.2.
    ambiguous_booleans: list[KeyPath] = field(default_factory=list)

    def where(self, place: KeyPath) -> str:
        known = (place[:n] for n in range(len(place), 0, -1) if place[:n] in self.lines)
        line = self.lines.get(next(known, ()))
        if line == COMMAND_LINE:
            return "the command line"
        return f"{self.name}:{line}" if line else self.name

    def error(self, place: KeyPath, message: str, hint: str | None) -> BundleError:
        return BundleError(f"{self.where(place)}: {message}", hint)

    def refuse_doubts(self, place: KeyPath = ()) -> None:
        """Raises if there is an ambiguous boolean at `place` or below it."""
        if found := [each for each in self.ambiguous_booleans if each[: len(place)] == place]:
            word = self.spellings[found[0]]
            truth = str(word.lower() in ("yes", "on")).lower()
            message = f"YAML may read {word} as text or as {truth}"
            raise self.error(found[0], message, f'write {truth}, or "{word}" in quotes')

    def misread_numbers(self) -> list[KeyPath]:
        """Those that an older YAML, such as Hydra's, reads in base 60 or base 8."""
        return [place for place, text in self.spellings.items() if _MAYBE_NUMBER.fullmatch(text)]


def read_document(path: Path, name: str) -> ConfigDocument:
    text, document = read_text(path), ConfigDocument(name)
    if path.suffix.lower() not in (".toml", ".json"):
        document.data = parse_yaml(text, document, ())
        return document
    try:
        is_toml = path.suffix.lower() == ".toml"
        data = parse_toml(text, name) if is_toml else json.loads(text, object_pairs_hook=_distinct)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{name} is not valid JSON: {error}", "fix that line") from None
    document.data = json.loads(json.dumps(data, default=str))  # TOML's times become text.
    _find_lines(document.data, (), text, 0, document)
    return document


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key} is given twice")
    return dict(pairs)


class _YamlLoader(yaml.BaseLoader):
    """Marks the scalars that have neither quotes nor a tag, and leaves their type to us."""


_YamlLoader.add_implicit_resolver(_UNQUOTED, re.compile(""), None)


def parse_yaml(text: str, document: ConfigDocument, place: KeyPath) -> Any:
    """PyYAML parses, and the values are built here from its nodes.

    A library's own loader would drop the lines and spellings, and read `007` or a key `1.10` as
    a number.
    """
    try:
        node = yaml.compose(text, _YamlLoader)
        return None if node is None else _value(node, place, document)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{document.name}:{mark.line + 1}" if mark else document.name
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        hint = "indent with spaces, and put quotes around text that holds : # { [ or *"
        raise BundleError(f"{where} is not valid YAML: {problem}", hint) from None
    except RecursionError:
        raise BundleError(
            f"{document.name} has an anchor that contains itself", "remove that anchor"
        ) from None


def _value(node: yaml.Node, place: KeyPath, document: ConfigDocument) -> Any:
    document.lines.setdefault(place, node.start_mark.line + 1)
    if len(document.lines) > _MOST_VALUES:
        raise document.error(place, f"it has over {_MOST_VALUES:,} values", "use fewer anchors")
    if node.tag == _UNQUOTED:
        return _unquoted(node.value, place, document)
    if not re.fullmatch(r"tag:yaml.org,2002:(str|seq|map)", node.tag):
        raise document.error(place, f"the tag {node.tag} is not read", "write a plain value")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, (*place, n), document) for n, item in enumerate(node.value)]
    if isinstance(node, yaml.ScalarNode):
        return node.value
    table: dict[str, Any] = {}
    for key, value in _pairs(node, place, document):
        document.lines[(*place, key.value)] = key.start_mark.line + 1
        table[key.value] = _value(value, (*place, key.value), document)
    return table


def _pairs(node: yaml.Node, place: KeyPath, document: ConfigDocument) -> list[tuple[Any, Any]]:
    merged: dict[str, tuple[Any, Any]] = {}
    own: dict[str, tuple[Any, Any]] = {}
    for key, value in node.value:
        where = f"{document.name}:{key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise BundleError(f"{where}: a key is not text", "put quotes around text that holds {")
        if key.value in own:
            raise BundleError(f"{where}: {key.value} is given twice", "keep one of the two")
        if key.value != "<<":
            own[key.value] = (key, value)
            continue
        for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if not isinstance(other, yaml.MappingNode):
                raise BundleError(f"{where}: << needs a table", "write <<: *ANCHOR")
            merged = {k.value: (k, v) for k, v in _pairs(other, place, document)} | merged
    return list((merged | own).values())


def _unquoted(text: str, place: KeyPath, document: ConfigDocument) -> Any:
    """As YAML 1.2 reads it: 1e-3 is a number, and 12:00:00 and 007 are text."""
    document.spellings[place] = text
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if _MAYBE_BOOLEAN.fullmatch(text):
        document.ambiguous_booleans.append(place)
    if _INTEGER.fullmatch(text):
        return int(text)
    if _INFINITE.fullmatch(text.lower()):
        return float(text.replace(".", ""))
    # One that overflows, such as 12e3456, is a commit's name.
    return float(text) if _FLOAT.fullmatch(text) and math.isfinite(float(text)) else text


def _find_lines(value: Any, place: KeyPath, text: str, start: int, document: ConfigDocument) -> int:
    """TOML and JSON keep no places, but their keys come in the order of the text."""
    if not isinstance(value, (dict, list)):
        return start
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, inner in items:
        if isinstance(key, str) and (
            found := re.compile(rf"(?<!\w){re.escape(key)}\b").search(text, start)
        ):
            start = found.end()
            document.lines[(*place, key)] = text.count("\n", 0, start) + 1
        start = _find_lines(inner, (*place, key), text, start, document)
    return start
