"""Strings in a command and its configs, which may name modules, files and folders."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from pathlib import Path

from bundler.scan.data.configs import follow_target, is_config, strings_in_config
from bundler.scan.data.data_files import (
    DATA_HINT,
    MOST_INFERRED_BYTES,
    MOST_UNCERTAIN_BYTES,
    DataFiles,
)
from bundler.scan.data.outputs import Outputs, says_input
from bundler.scan.entries.command import ProgramArgument
from bundler.scan.entries.invocation import ANCHOR, place_of
from bundler.scan.findings import Severity
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.selection import files_below, is_environment
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import GAP, show_pattern

_SEPARATORS = re.compile(r"""[\s,:;=\[\](){}"'@]+""")
_WORD = re.compile(r"""[^\s\[\](){}"']*[^\s\[\](){}"',]""")
_INTERPOLATION = re.compile(r"\$\{[^}]*\}|%\(\w+\)s|\{\{[^}]*\}\}")
_DOTTED = re.compile(r"[A-Za-z_]\w*(\.\w+)*")
_NUMBERS = re.compile(r"[-+\d.e,\s\[\]()]*")
_LONGEST = 1000
_MAY_BE_SETTINGS = (".py", ".txt", ".args", ".in", ".inp", ".lst", "")


class FoundIn(IntEnum):
    """Where a string was found. The higher the value, the more likely it is to name a file."""

    OTHER_CONFIG = 0  # One that only widening sends. It may name exact paths and dotted modules.
    CODE = 1
    CONFIG = 2
    COMMAND = 3


class Strings:
    def __init__(self, walk: Walk, data: DataFiles, outputs: Outputs) -> None:
        """What strings name is walked in `walk`, whose problems are not reported."""
        self._walk, self._data, self._outputs = walk, data, outputs
        self._workspace, self._project = data.workspace, data.workspace.project
        self._opened: dict[Path, FoundIn] = {}
        self._listings: dict[Path, set[str]] = {}
        self._seen: set[tuple[str, str, Path, FoundIn]] = set()
        self.is_loose = False  # Then a name also matches the end of any path in the project.
        self.first_find: UseSite | None = None
        self.keys: set[str] = set()  # Of the command and its configs, which override the code's.

    def restart_loosely(self) -> None:
        self.is_loose = True
        self._opened.clear()
        self._seen.clear()

    def follow(self, argument: ProgramArgument, source: FoundIn) -> None:
        key, text, site, cwd = argument
        if source >= FoundIn.CONFIG:
            self.keys.add(key.rpartition(".")[2])
        folder = site.file.parent if site.file else cwd
        is_number = (
            source is not FoundIn.COMMAND and _NUMBERS.fullmatch(text) and not says_input(key)
        )
        if len(text) > _LONGEST or is_number or (key, text, folder, source) in self._seen:
            return
        self._seen.add((key, text, folder, source))
        plain = _INTERPOLATION.sub(GAP, text)
        for piece in dict.fromkeys(filter(None, [plain, *_SEPARATORS.split(plain)])):
            found = self._follow_path(argument._replace(text=piece), source)
            if not found and self.is_loose:
                self._follow_name(argument._replace(text=piece), source)
            if found and piece == plain:
                return
        for piece in _paths_with_equals(plain):
            self._follow_path(argument._replace(text=piece), source)

    def has_read(self, config: Path) -> bool:
        return config in self._opened

    def follow_config(self, file: Path, cwd: Path, source: FoundIn) -> None:
        if self._opened.get(file, -1) < source:
            self._opened[file] = source
            for key, text, line in strings_in_config(file):
                self.follow(
                    ProgramArgument(key, text, UseSite(GraphNode.file(file), file, line), cwd),
                    source,
                )

    def _follow_path(self, argument: ProgramArgument, source: FoundIn) -> bool:
        text = argument.text
        is_path_like = "/" in text or "." in text.strip(".")
        if source is FoundIn.CODE:  # Its exact paths have been followed.
            return False
        takes_any_word = source is FoundIn.COMMAND or (source is FoundIn.CONFIG and self.is_loose)
        if not (is_path_like or takes_any_word or says_input(argument.key)):
            return False
        places = list(self._places(argument, source))
        for place in places:
            self._take(place, argument, source)
        is_in_folder = "/" in text and source >= FoundIn.CONFIG
        if not places and is_in_folder and (missing := place_of(text, argument.cwd)):
            self._data.keep_folder(missing.parent)  # It may be a file that the job is to write.
        return bool(places)

    def _places(self, argument: ProgramArgument, source: FoundIn) -> Iterator[Path]:
        text, root = argument.text, self._project.root
        if text.startswith(f"{GAP}/"):  # As `${paths.root}/data`.
            text = text[2:]
        bases = [argument.cwd]
        if argument.site.file and source is not FoundIn.COMMAND:
            bases += [argument.site.file.parent, root]
        for base in (base for base in dict.fromkeys(bases) if self._may_lie_in(base, text)):
            place = place_of(text.replace(GAP, "*"), base)
            if place is None or (source is FoundIn.OTHER_CONFIG and not place.is_relative_to(root)):
                continue
            if found := _matches(place, text.removeprefix(ANCHOR)):
                yield from (each for each in found if not self._project.cwd.is_relative_to(each))
                return

    def _may_lie_in(self, folder: Path, text: str) -> bool:
        """Most strings are no paths, and their first part says so cheaply."""
        if folder not in self._listings:
            self._listings[folder] = {".", "..", *(os.listdir(folder) if folder.is_dir() else ())}
        first = text.partition("/")[0]
        return first in self._listings[folder] or bool(re.search(f"[*?{GAP}{ANCHOR}]", first))

    def _follow_name(self, argument: ProgramArgument, source: FoundIn) -> None:
        text = argument.text.rpartition(GAP)[2].strip("/").removeprefix("./")
        is_dotted = _DOTTED.fullmatch(text) and ("." in text or source >= FoundIn.CONFIG)
        if is_dotted and self._walk.workspace.finder.find(text.partition(".")[0]):
            follow_target(
                self._walk, text, argument.site, "names it in a string", Necessity.OPTIONAL
            )
        if source is not FoundIn.OTHER_CONFIG and re.search("[A-Za-z].", text):
            for place in self._workspace.files.named(text):
                self._take(place, argument, source, is_guess=True)

    def _take(
        self, place: Path, argument: ProgramArgument, source: FoundIn, is_guess: bool = False
    ) -> None:
        outputs, site = self._outputs, argument.site
        if argument.cwd.is_relative_to(place) or is_environment(place) or ".git" in place.parts:
            return
        if not is_guess and outputs.claim(argument.key, place, site):
            self._data.keep_folder(place if os.path.isdir(place) else place.parent)
            return
        files: Iterable[Path] = files_below(place)
        is_named = source is FoundIn.COMMAND and not is_guess
        if is_guess or source is FoundIn.OTHER_CONFIG:
            files = (file for file in files if not outputs.may_hold(file))
        elif not (is_named or says_input(argument.key) or os.path.isfile(place)):
            files = (file for file in files if not outputs.holds(file))
        limit = MOST_INFERRED_BYTES if source >= FoundIn.CONFIG else MOST_UNCERTAIN_BYTES
        # A file that the command itself names travels whatever its size.
        is_unlimited = is_named and not site.file and os.path.isfile(place)
        found = [place] if is_unlimited else self._data.within_limit(files, limit)
        if found is None:
            self._report_too_large(place, site, source, is_guess)
            return
        if not is_guess:
            self._data.keep_folder(place)
        if is_named and found == [place]:
            added = [] if (None, place) in self._data.files else [place]
            self._data.add_named(place, site)
        else:
            why = f"may mean it by {show_pattern(argument.text)!r:.60}" if is_guess else "names it"
            added = self._data.add_quietly(found, site, why)
        self.first_find = self.first_find or (site if added else None)
        # A guess from a config is too weak to make more guesses from.
        is_chosen = source is FoundIn.COMMAND or (source is FoundIn.CONFIG and not is_guess)
        self._look_into(place, found, argument, is_chosen)

    def _look_into(
        self, place: Path, files: list[Path], argument: ProgramArgument, is_chosen: bool
    ) -> None:
        for file in (file for file in files if (None, file) in self._data.files):
            if file.suffix == ".py" and is_chosen:
                self._walk.take_script(file, argument.site, "names it")
            is_named = is_chosen and file == place
            is_settings = is_config(file) or (is_named and file.suffix in _MAY_BE_SETTINGS)
            if is_settings and self._workspace.scope != "minimal":
                self.follow_config(
                    file, argument.cwd, FoundIn.CONFIG if is_named else FoundIn.OTHER_CONFIG
                )

    def _report_too_large(
        self, place: Path, site: UseSite, source: FoundIn, is_guess: bool
    ) -> None:
        findings, shown = self._data.findings, self._project.show(place)
        findings.leave_out(site, GraphNode.file(place), "it is too large to send unasked")
        if source >= FoundIn.CONFIG and not self._workspace.selection.excludes(place):
            subject = "" if site.file else "the command "
            verb = "may mean" if is_guess else "names"
            message = f"{subject}{verb} {shown}, which has over 100 MB and does not travel"
            severity: Severity = "warning" if source is FoundIn.COMMAND and not is_guess else "note"
            findings.report(severity, "argument-file", site, message, DATA_HINT)


def _paths_with_equals(text: str) -> Iterator[str]:
    """Any `=` may end a key or belong to a name, as in `--from=seed=0/last.ckpt`."""
    for word in _WORD.findall(text.replace("\\=", "=")):  # Hydra's escape.
        while "=" in word:
            yield word
            word = word.partition("=")[2]


def _matches(place: Path, text: str) -> list[Path]:
    """The place itself, what it matches as a pattern, or the files that it is the stem of."""
    if os.path.exists(place):
        return [place]
    if re.search(f"[*?{GAP}]", text):
        has_name = re.search(r"\w", re.split(f"[*?{GAP}]", text)[0]) or text.startswith("*.")
        return sorted(map(Path, glob.glob(str(place)))) if has_name else []
    return sorted(map(Path, glob.glob(f"{glob.escape(str(place))}.*"))) if "/" in text else []
