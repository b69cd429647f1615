"""Parses a shell's text with tree-sitter, and works around what that misreads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from bundle_runner.lazy import regex

_MOST_PASSES = 10
_NAME = regex(rb"[A-Za-z_]\w*|[\d@*#?!]")
_PLAIN_BACKTICKS = regex(rb"`[^`\\#()\n]+`")  # Those characters may mean something else in `$()`.

Edit = tuple[int, int, str]  # A range of bytes, and what takes its place.


class ParsedShell(NamedTuple):
    source: bytes  # What the nodes' positions refer to. To bash it means the same as the original.
    root: Node


def parse_shell(source: bytes) -> ParsedShell:
    """The parser splits words such as $A/$B/c and $A/`b`/c, so they get `${}` and `$()`."""
    parser = Parser(Language(tree_sitter_bash.language()))
    root = parser.parse(source).root_node
    for _ in range(_MOST_PASSES):  # One such word can hide the next.
        if not (edits := list(_respellings(source, root))):
            break
        source = with_edits(source, edits)
        root = parser.parse(source).root_node
    return ParsedShell(source, root)


def levels_of(root: Node) -> Iterator[list[Node]]:
    level = [root]
    while level:
        yield level
        level = [child for node in level for child in node.named_children]


def with_edits(source: bytes, edits: Iterable[Edit]) -> bytes:
    parts: list[bytes] = []
    at = 0
    for start, end, new in sorted(edits):
        parts += source[at:start], os.fsencode(new)
        at = end
    return b"".join([*parts, source[at:]])


def _respellings(source: bytes, root: Node) -> Iterator[Edit]:
    for node in (each for level in levels_of(root) for each in level):
        if node.type == "concatenation":
            lone = (part.end_byte for part in node.children if part.type == "$")
            for name in filter(None, (_NAME.match(source, end) for end in lone)):
                yield name.start(), name.end(), f"{{{name[0].decode()}}}"
        elif node.type == "command_substitution" and _PLAIN_BACKTICKS.fullmatch(node.text or b""):
            yield node.start_byte, node.start_byte + 1, "$("
            yield node.end_byte - 1, node.end_byte, ")"
