"""Expands a shell's words as far as the script shows, with a GAP for the rest."""

from __future__ import annotations

import glob
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tree_sitter import Node

from bundle_runner.lazy import regex
from bundler.scan.entries.programs import ANCHOR, place_of
from bundler.scan.source.patterns import GAP

_EXPANSIONS = ("simple_expansion", "expansion")
_LONGEST_VALUE = 8192  # A longer one counts as computed.
_MOST_ALTERNATIVES = 100  # Braces that give more words count as computed.
_ALTERNATIVES = regex(r"(?<!\$)\{([^{}]*,[^{}]*)\}")
_VARIABLE = regex(r"\$\{?(\w+|[@*])(\[[0@*]\])?(:?[-=+?])?")


def text_of(node: Node | None) -> str:
    return os.fsdecode(node.text or b"") if node else ""


class Words:
    """The state that expansion reads."""

    def __init__(
        self,
        argv: Sequence[str],
        cwd: Path,
        variables: Mapping[str, str],
        keeps_names: bool = False,
    ) -> None:
        """With `keeps_names`, a variable that nothing has set gives `${NAME}`, and not a GAP."""
        self._keeps_names = keeps_names
        self.script, self.arguments, self.cwd = argv[0], list(argv[1:]), cwd
        self.source = self.script  # The file that is being read, which may be a sourced one.
        self.variables = {name: [value] for name, value in variables.items()}  # As arrays.
        self.choices: dict[str, list[str]] = {}  # What a variable with a computed value may be.

    def of_all(self, nodes: Iterable[Node]) -> list[str]:
        words: list[str] = []
        for node in nodes:
            inner = node.named_children
            if node.type == "command_name":
                words += self.of_all(inner)
            elif node.type in _EXPANSIONS:
                words += " ".join(self._expanded(node)).split()
            elif node.type == "string" and len(inner) == 1 and inner[0].type in _EXPANSIONS:
                words += self._expanded(inner[0])
            elif any(child.text == b"{" for child in inner):
                words += _without_braces(self._joined(node))
            else:
                words.append(self._joined(node))
        return words

    def globs_in(self, nodes: Iterable[Node]) -> Iterator[str]:
        """The words that the shell replaces with the names of files."""
        for node in nodes:
            parts = node.named_children if node.type == "concatenation" else [node]
            unquoted = (n for n in parts if n.type == "word" or n.type in _EXPANSIONS)
            text = "".join(text_of(n) if n.type == "word" else self._joined(n) for n in unquoted)
            if glob.has_magic(re.sub(r"\\.", "", text)):
                yield from filter(self._may_match, self.of_all([node]))

    def choices_in(self, node: Node) -> list[str]:
        """The values that a computed word may be, such as the array's for `${names[$i]}`."""
        used = re.findall(r"\$\{?(\w+)(\[)?", text_of(node))
        tables = ((self.variables if is_indexed else self.choices, n) for n, is_indexed in used)
        return [value for table, name in tables for value in table.get(name, ())]

    def forget(self, names: Iterable[str]) -> None:
        self.variables |= {name: [GAP] for name in names}

    def matches_of(self, word: str) -> Iterator[Path]:
        """The places here that a pattern or a partly computed name may mean."""
        place = place_of(word.replace(GAP, "*"), Path(glob.escape(str(self.cwd))))
        return map(Path, glob.iglob(str(place)) if place else ())

    def _may_match(self, word: str) -> bool:
        """Most words with `?` or `[` are not meant as patterns, as `lr=[1,2]` is not."""
        return "*" in word or any(self.matches_of(word))

    def assigned(self, assignment: Node) -> tuple[str, list[str]]:
        name = text_of(assignment.child_by_field_name("name"))
        given = assignment.child_by_field_name("value")
        is_appended = assignment.children[1].type == "+="
        before = self.variables.get(name, []) if is_appended else []
        if given and given.type == "array":
            return name, before + self.of_all(
                n for n in given.named_children if n.type != "comment"
            )
        return name, ["".join(before) + (self._joined(given) if given else "")]

    def _joined(self, node: Node) -> str:
        text = text_of(node)
        match node.type:
            case "word" | "number":
                return re.sub(r"\\(.)", r"\1", text)
            case "raw_string":
                return text[1:-1]
            case "string":
                return self._quoted(node)
            case "concatenation":
                return "".join(map(self._joined, node.named_children))
            case "simple_expansion" | "expansion":
                return " ".join(self._expanded(node))
            case "command_substitution":
                return self._substituted(node.named_children[0]) if node.named_children else ""
        return GAP

    def _quoted(self, string: Node) -> str:
        """By position, since the parser gives the line breaks in a string no node."""
        raw, parts, at = string.text or b"", [], 1
        for child in (n for n in string.named_children if n.type != "string_content"):
            blank = len(child.text or b"") - len((child.text or b"").lstrip())
            parts.append(_unescaped(raw[at : child.start_byte - string.start_byte + blank]))
            parts.append(self._joined(child))
            at = child.end_byte - string.start_byte
        return "".join(parts) + _unescaped(raw[at:-1])

    def _expanded(self, node: Node) -> list[str]:
        text = text_of(node).strip()
        match = _VARIABLE.match(text)
        if match is None or not (match[3] or text[match.end() :] in ("", "}")):
            return [GAP]
        name, index, operator = match.groups("")
        value = self._value_of(name)
        is_set = bool(value) and value != [""]
        other = ["".join(map(self._joined, node.named_children[1:]))]
        if operator.endswith("+"):
            return other if is_set else []
        if operator.endswith(("-", "=")) and not is_set:
            self.variables |= {name: other} if operator.endswith("=") else {}
            return other
        if value is None and self._keeps_names and not index:
            return [f"${{{name}}}"]
        if value is None or len(value) + sum(map(len, value)) > _LONGEST_VALUE:
            return [GAP]
        return value if name in "@*" or index in ("[@]", "[*]") else value[:1]

    def _value_of(self, name: str) -> list[str] | None:
        if name in ("0", "BASH_SOURCE"):
            return [self.script if name == "0" else self.source]
        if name.isdecimal():
            return self.arguments[int(name) - 1 : int(name)]
        own = {"@": self.arguments, "*": self.arguments, "PWD": [ANCHOR + str(self.cwd)]}
        return own.get(name, self.variables.get(name))

    def _substituted(self, node: Node) -> str:
        """The usual ways in which a script finds its own folder, or numbers a name."""
        commands = node.named_children if node.type == "list" else [node]
        first = commands[0].child_by_field_name("body") or commands[0]
        name, *rest = self.of_all(first.named_children) or [GAP]
        path = next((word for word in rest if not word.startswith("-")), ".")
        if name == "dirname":
            return os.path.dirname(path) or "."
        if name == "printf" and node.type == "command":
            return formatted(path)
        place = place_of(path, self.cwd)
        return (
            ANCHOR + str(place) if place and name in ("cd", "pwd", "realpath", "readlink") else GAP
        )


def formatted(template: str) -> str:
    """What `printf` makes of it."""
    return re.sub(r"%[-+\d.]*[a-z]", GAP, template.removesuffix("\\n"))


def _without_braces(word: str) -> list[str]:
    """`a.{x,y}` gives `a.x` and `a.y`."""
    pieces = _ALTERNATIVES.split(word)
    options = [piece.split(",") if n % 2 else [piece] for n, piece in enumerate(pieces)]
    if math.prod(map(len, options)) > _MOST_ALTERNATIVES:
        return [_ALTERNATIVES.sub(GAP, word)]
    return ["".join(each) for each in itertools.product(*options)]


def _unescaped(raw: bytes) -> str:
    return re.sub(r'\\([$`"\\])|\\\n', r"\1", os.fsdecode(raw))
