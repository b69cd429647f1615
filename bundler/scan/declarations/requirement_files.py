"""Reads a `requirements.txt` as pip does."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement

from bundle_runner.lazy import regex
from bundle_runner.venvs.indexes import without_credentials
from bundler.config.files import read_text
from bundler.scan.package_sources import Declaration, Listed, as_address

_OPTION = regex(r"(-[a-z]|--[a-z-]+)[ =]*(.*)")
_OPTION_AT_END = regex(r"\s+(--(hash|config-settings|global-option|install-option)\b|-C ).*")
_PLACE = regex(r"[./~]|[\w+]+://|git\+|[^@;]*/|[^@;]*\.(whl|zip|tar\.gz)$")
_NAMES_AN_INDEX = regex(r"-[if]|--((extra-)?index-url|find-links)")
_LONG_NAMES = {"-r": "requirement", "-c": "constraint", "-e": "editable", "-i": "index-url"}
_LONG_NAMES |= {"-f": "find-links"}
# These change how pip fetches a version, and not which one or from where.
_HARMLESS = ("trusted-host", "require-hashes", "prefer-binary", "only-binary", "no-binary")


def read_requirements(file: Path, variables: Mapping[str, str]) -> Listed:
    return read_lines(read_text(file).splitlines(), file, variables)


def read_lines(lines: Iterable[str], file: Path, variables: Mapping[str, str]) -> Listed:
    reader = _Reader(file.parent, variables, [file.resolve()])
    reader.read(lines, file, reader.listed.requirements)
    return reader.listed


@dataclass
class _Reader:
    folder: Path  # pip takes paths from the folder that it is run in.
    variables: Mapping[str, str]
    files: list[Path]  # Those that are being read.
    listed: Listed = field(default_factory=Listed)

    def read(self, lines: Iterable[str], file: Path, into: list[Declaration]) -> None:
        for number, written in _logical_lines(lines):
            origin = f"{os.path.relpath(file, self.folder)}:{number}"
            line = re.sub(r"\$\{(\w+)\}", lambda m: self.variables.get(m[1], m[0]), written)
            if "${" in line or not self._read_line(line, file, origin, into):
                self.listed.has_unread_index |= bool(_NAMES_AN_INDEX.match(line))
                self.listed.unread.append(f"{origin}: {without_credentials(written)!r}")

    def _read_line(self, line: str, file: Path, origin: str, into: list[Declaration]) -> bool:
        """Returns False if the line cannot be followed."""
        listed, option = self.listed, _OPTION.fullmatch(line)
        if not option:
            return self._read_requirement(_OPTION_AT_END.sub("", line), origin, into)
        name, value = _LONG_NAMES.get(option[1], option[1][2:]), option[2].strip("\"'")
        if name == "editable":
            return self._read_requirement(value, origin, into)
        if name in ("requirement", "constraint"):
            into = listed.constraints if name == "constraint" else into
            return self._read_file(file.parent / value, into)
        if name in ("index-url", "extra-index-url", "find-links"):
            place, *rest = value.split(maxsplit=1) or [""]
            if name == "find-links":
                listed.links.append(as_address(place, file.parent))
            elif "://" not in place:
                return False
            elif name == "index-url":
                listed.default_index = place
            else:
                listed.extra_indexes.append(place)
            return all(self._read_line(more, file, origin, into) for more in rest)
        listed.has_no_index |= name == "no-index"
        listed.takes_prereleases |= name == "pre"
        return name in (*_HARMLESS, "no-index", "pre")

    def _read_file(self, file: Path, into: list[Declaration]) -> bool:
        if not file.is_file() or file.resolve() in self.files:
            return False
        self.files.append(file.resolve())
        self.read(read_text(file).splitlines(), file, into)
        self.files.pop()
        return True

    def _read_requirement(self, text: str, origin: str, into: list[Declaration]) -> bool:
        if _PLACE.match(text):
            place, semicolon, marker = text.partition("; ")
            url = as_address(place.strip(), self.folder)
            if url.partition("%5B")[0] == self.folder.as_uri():
                return True  # The project itself travels as source.
            if not (name := _name_in(url)):
                self.listed.unnamed.append((url, origin))
                return True
            bare = re.sub(r"(?<=[#&])egg=[^&]*&?", "", url).rstrip("#&")
            text = f"{name} @ {bare} {semicolon}{marker}"
        try:
            into.append(Declaration(Requirement(text.strip()), origin))
        except InvalidRequirement:
            return False
        return True


def _logical_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Joins continued lines and drops comments. Each comes with the number of its first line."""
    start, joined = 0, ""
    for number, line in enumerate([*lines, ""], 1):
        start, line = start or number, re.sub(r"(^|\s)#.*", "", line)
        joined += line.removesuffix("\\")
        if not line.endswith("\\"):
            if joined.strip():
                yield start, joined.strip()
            start, joined = 0, ""


def _name_in(url: str) -> str | None:
    parts = urlsplit(url)
    if parts.path.endswith(".whl"):
        return unquote(parts.path).rpartition("/")[2].partition("-")[0]
    eggs = parse_qs(parts.fragment).get("egg")
    return re.sub(r"(-|==)(\d|dev).*", "", eggs[0]) if eggs else None
