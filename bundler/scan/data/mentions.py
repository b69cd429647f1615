"""Strings that may name files, in code, commands and configs, and the places that they mean."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Callable, Container, Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from bundle_runner.lazy import regex
from bundler.project.inventory import Inventory
from bundler.scan.entries.command_needs import ProgramArgument
from bundler.scan.entries.programs import ANCHOR
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.layout import Home, home_of, is_below
from bundler.scan.source.expressions import PATH_LIKE_NAME
from bundler.scan.source.facts import PathUse, Use
from bundler.scan.source.patterns import GAP, GAPS, PathPattern, before_gaps, from_glob, to_glob
from bundler.scan.units import Unit, locate

_SEPARATORS = regex(r"""[\s,:;=\[\](){}"'@]+""")
_WORD = regex(r"""[^\s\[\](){}"']*[^\s\[\](){}"',]""")
_INTERPOLATION = regex(r"\$\{[^}]*\}|%\(\w+\)s|\{\{[^}]*\}\}")
_PLAIN_WORD = regex(r"(?=.*\w)[^/~*?\[\x00-\x03]+")  # No folder, wildcard or gap.
_LONGEST = 1000


class Origin(IntEnum):
    """Where a string was found. The higher the value, the more it says about this very job."""

    WIDENED_CONFIG = 0  # Only widening sends it.
    UNCHOSEN = 1  # A config among others in a used folder, or a module that only a string names.
    CODE = 2
    CONFIG = 3  # The command chooses it.
    COMMAND = 4  # Also a function's arguments, and the values of variables.


class PathMention(NamedTuple):
    text: str  # With a GAP for each part that is computed.
    origin: Origin
    site: UseSite
    cwd: Path
    key: str = ""  # The variable, option or setting that it is the value of.
    use: Use = "text"
    node: str = ""  # In code, where its value starts in the file's flows.
    home: Home | None = None

    @property
    def is_path(self) -> bool:
        """Whether it is written as a path, where a bare word may be anything."""
        has_shape = "/" in self.text or "." in self.text.strip(".")
        return has_shape or self.use != "text" or bool(PATH_LIKE_NAME.search(self.key))


def mentions_in(argument: ProgramArgument, origin: Origin) -> Iterator[PathMention]:
    """The whole string first, and then each part of it that could be a path by itself."""
    key, text, site, cwd, use = argument
    if len(text) > _LONGEST or "\0" in text or "${now:" in text:  # Hydra's `now` is new each run.
        return
    plain = _INTERPOLATION.sub(GAP, text)
    for piece in dict.fromkeys([plain, *_SEPARATORS.split(plain), *_paths_with_equals(plain)]):
        if piece:
            yield PathMention(piece, origin, site, cwd, key, use if piece == plain else "text")


def patterns_of(mention: PathMention, root: Path) -> Iterator[Path]:
    """What a string of a command or a config may mean, the likeliest first."""
    text = mention.text.removeprefix(ANCHOR)
    if text.startswith(f"{GAP}/"):  # An example is `${paths.root}/data`.
        text = text[2:]
    for base in _bases_of(mention, root):
        yield Path(os.path.normpath(base / os.path.expanduser(text)))
        if glob.has_magic(text):
            yield Path(os.path.normpath(base / os.path.expanduser(from_glob(text))))


def places_of(pattern: Path, files: Inventory, with_stems: bool = False) -> list[Path]:
    """The place itself, what it matches, or the files that it is the stem of."""
    if os.path.exists(pattern):
        return [pattern]
    if not GAPS.search(str(pattern)):
        if not with_stems:
            return []
        pattern = Path(f"{pattern}.{GAP}")
    fixed = before_gaps(pattern)
    if not os.path.isdir(fixed):
        return []
    names = files.globbed(to_glob(str(pattern.relative_to(fixed))), fixed)
    return [fixed / name for name in sorted(names) if "__pycache__" not in name]


def names_anything(pattern: Path, cwd: Path) -> bool:
    """Whether the path could be any file of the project, as `f"{folder}/{name}"` could."""
    fixed = before_gaps(pattern)
    rest = "/".join(pattern.parts[len(fixed.parts) :])
    return is_below(cwd, fixed) and not GAPS.sub("", rest).strip("/.")


def is_unknown_word(
    mention: PathMention, root: Path, names_in: Callable[[Path], Container[str]]
) -> bool:
    """Whether the text is a plain word that names no file. This is quick, and most are."""
    word = mention.text.casefold()
    is_plain = _PLAIN_WORD.fullmatch(word) and word.isascii()
    return bool(is_plain) and not any(word in names_in(base) for base in _bases_of(mention, root))


def folded_names_in(folder: Path) -> set[str]:
    """The names in the folder, case-folded, since a Mac ignores case."""
    return set(map(str.casefold, os.listdir(folder))) if os.access(folder, os.R_OK) else set()


def _bases_of(mention: PathMention, root: Path) -> Iterable[Path]:
    """The folders that a relative path may start from."""
    if mention.site.file and mention.origin is not Origin.COMMAND:
        return _bases_for_file(mention.cwd, mention.site.file, root)
    return [mention.cwd]


@functools.lru_cache(64)
def _bases_for_file(cwd: Path, file: Path, root: Path) -> tuple[Path, ...]:
    return tuple(dict.fromkeys([cwd, file.parent, root]))


def _paths_with_equals(text: str) -> Iterator[str]:
    """Any `=` may end a key or belong to a name, as in `--from=seed=0/last.ckpt`."""
    for word in _WORD.findall(text.replace("\\=", "=")):  # Hydra's escape.
        while "=" in word:
            yield word
            word = word.partition("=")[2]


class CodeMentions:
    def __init__(self, walk: Walk) -> None:
        self._walk, self._cwd = walk, walk.workspace.project.cwd
        self._here = set(os.listdir(self._cwd))

    def of(self, unit: Unit) -> Iterator[tuple[PathMention, Path, PathUse]]:
        """Yields each mention in the unit, with the pattern that it stands for."""
        for path in (*unit.facts.paths, *self._imported_paths(unit)):
            is_plausible = path.use not in ("text", "path") or self._may_exist(path.pattern)
            if path.use in ("prepend", "append", "modules") or not is_plausible:
                continue
            place = locate(path.pattern, unit, self._walk.units, self._walk.workspace)
            home = (
                self._home_of(place, unit) if place and path.pattern.is_relative_to_code else None
            )
            if place and (home is None or place.is_relative_to(home.folder)):
                yield self.mention(unit, path)._replace(home=home), place, path

    def mention(self, unit: Unit, path: PathUse) -> PathMention:
        site = unit.site(path.line or None)
        return PathMention(
            path.pattern.rest, Origin.CODE, site, self._cwd, path.key, path.use, path.node
        )

    def _may_exist(self, pattern: PathPattern) -> bool:
        """Most strings are no paths, and their first part says so cheaply."""
        first = pattern.rest.partition("/")[0]
        if pattern.start != "cwd" or GAPS.match(first):
            return True
        if first in self._here or first in (".", ".."):
            return True
        start = GAPS.split(first)[0]
        return start != first and any(name.startswith(start) for name in self._here)

    def _home_of(self, place: Path, unit: Unit) -> Home | None:
        workspace, roots = self._walk.workspace, self._walk.relative_roots
        home = home_of(workspace, unit.file, roots)
        is_beside = home and place.is_relative_to(home.folder)
        return home if is_beside else home_of(workspace, place, roots) or home

    def _imported_paths(self, unit: Unit) -> Iterator[PathUse]:
        """Another module's path constants, where this one uses them whole."""
        for statement in unit.facts.imports:
            owner = self._walk.units.get(GraphNode.module(unit.absolute(statement.module) or ""))
            if owner is None or not statement.need:
                continue
            for name in filter(owner.facts.constants.__contains__, statement.names):
                constant = f"{statement.module}.{name}"
                used = (path.pattern for path in unit.facts.paths)
                if not any(p.start == "constant" and p.name.startswith(constant) for p in used):
                    pattern = PathPattern("constant", constant, "")
                    yield PathUse(pattern, statement.line, "text", key=name, node=name)
