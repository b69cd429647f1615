"""Reads a `requirements.txt` as pip does."""

from __future__ import annotations

import argparse
import functools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.requirements import Requirement

from bundle_runner.lazy import regex
from bundle_runner.venvs.indexes import without_credentials
from bundler.config.files import read_text
from bundler.scan.listed import Declaration, Listed, as_address

_OPTION_AT_END = regex(r"\s+(--(hash|config-settings|global-option|install-option)\b|-C ).*")
_PLACE = regex(r"[./~]|[\w+]+://|git\+|file:|[^@;]*/|[^@;]*\.(whl|zip|tar\.gz)$")
_NAMES_AN_INDEX = regex(r"(^|\s)(-[if]|--(extra-|ind|find-))")
# `pip freeze` gives each of conda's packages the folder that it was built in.
_CONDAS_BUILD = regex(r" @ file:///\S+/work(/\S*)?(?=\s|$)")


def read_requirements(file: Path, variables: Mapping[str, str]) -> Listed:
    return read_lines(_lines_of(file), file, variables)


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
            try:
                line = self.listed.expanded(written, self.variables)
                if line.startswith("-"):
                    self._read_options(line, file, origin, into)
                else:
                    self._read_requirement(_OPTION_AT_END.sub("", line), origin, into)
            except (ValueError, argparse.ArgumentError):
                self.listed.has_unread_index |= bool(_NAMES_AN_INDEX.search(written))
                self.listed.unread.append(f"{origin}: {without_credentials(written)!a}")

    def _read_options(self, line: str, file: Path, origin: str, into: list[Declaration]) -> None:
        listed, (given, unknown) = self.listed, _parser().parse_known_args(shlex.split(line))
        indexes = [*given.extra_index_url, *filter(None, [given.index_url])]
        if unknown or not all(urlsplit(url).scheme for url in indexes):
            raise ValueError(line)
        listed.default_index = given.index_url or listed.default_index
        listed.extra_indexes += given.extra_index_url
        listed.links += (as_address(place, file.parent) for place in given.find_links)
        listed.has_no_index |= given.no_index
        listed.takes_prereleases |= given.pre
        for place in given.editable:
            self._read_requirement(place, origin, into)
        for names, kind in ((given.requirement, into), (given.constraint, listed.constraints)):
            for other in (file.parent / name for name in names):
                if not other.is_file() or other.resolve() in self.files:
                    raise ValueError(line)
                self.files.append(other.resolve())
                self.read(_lines_of(other), other, kind)
                self.files.pop()

    def _read_requirement(self, text: str, origin: str, into: list[Declaration]) -> None:
        if _PLACE.match(text):
            place, semicolon, marker = text.partition("; ")
            place, _, extras = (
                place.strip().partition("[") if "://" not in place else (place, "", "")
            )
            url = as_address(place.strip(), self.folder)
            if url == self.folder.as_uri():  # The project itself travels as source.
                self.listed.own_extras = [
                    *(self.listed.own_extras or ()),
                    *re.findall(r"[\w.-]+", extras),
                ]
                return
            if not (name := _name_in(url)):
                self.listed.unnamed.append((url, origin))
                return
            bare = re.sub(r"(?<=[#&])egg=[^&]*&?", "", url).rstrip("#&")
            text = f"{name}{'[' * bool(extras)}{extras} @ {bare} {semicolon}{marker}"
        requirement = Requirement(_CONDAS_BUILD.sub("", text.strip()))
        urlsplit(requirement.url or "")  # Each of these two raises ValueError if it is malformed.
        if requirement.marker:
            requirement.marker.evaluate()
        into.append(Declaration(requirement, origin))


@functools.cache
def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("-i", "--index-url", "--pypi-url")
    lists = ["--extra-index-url", "-f --find-links", "-e --editable", "-r --requirement"]
    # The last of each kind change how pip fetches a version, and not which one or from where.
    lists += ("-c --constraint", "--trusted-host --only-binary --no-binary --use-feature")
    for names in lists:
        parser.add_argument(*names.split(), action="append", default=[])
    for names in ("--no-index", "--pre", "--prefer-binary --require-hashes"):
        parser.add_argument(*names.split(), action="store_true")
    parser.error = _raise_value_error  # type: ignore[method-assign,assignment]
    return parser


def _raise_value_error(message: str) -> None:
    raise ValueError(message)


def _lines_of(file: Path) -> list[str]:
    return read_text(file, is_strict=False).splitlines()  # A comment may be in any encoding.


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
