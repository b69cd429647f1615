"""Which environment variables a bundle's code, shell scripts and configs read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bundle_runner.formats.manifest import Variable
from bundler.config.files import read_dotenv, read_text
from bundler.project.secrets import looks_secret
from bundler.project.variables import describes_machine
from bundler.scan.entries.command_needs import CommandNeeds
from bundler.scan.imports import Walk
from bundler.scan.source.calls import variables_in_text
from bundler.scan.source.patterns import GAP, SYMBOL, PathPattern
from bundler.scan.units import Unit, locate
from bundler.scan.workspace import Workspace

_NAME = re.compile(r"[A-Za-z_][\w*]*", re.ASCII)
# Where code reads a variable by a computed name or from a copy, any of these may be that name.
_NAME_IN_CALL = re.compile(rb"""[(\[]\s*["']([A-Z][A-Z0-9_]+)["']""")
_READS_ALL = re.compile(rb"environ(\.copy|\.items|\)|\s*if\b|:)|\*\*os\.environ")
_LARGEST_TEXT = 1 << 20


class VariableUses:
    def __init__(self, workspace: Workspace, given: Mapping[str, str]) -> None:
        """`given` are the job's own `--setenv` values."""
        self._workspace, self._given = workspace, given
        self._places: dict[str, str] = {}  # Where each name is first read. It may hold a `*`.
        self._unsearched: list[Unit] = []
        self._has_computed_name = False
        self._texts: set[Path] = set()
        self.dotenv_files: dict[Path, str] = {}  # Each file with the line that loads it.

    def read_code(self, walk: Walk, units: Sequence[Unit]) -> None:
        self._unsearched += units
        for unit in units:
            facts = unit.facts
            for name, line in facts.variables:
                self._add(name, unit.file, line)
            for start in facts.program_starts:
                for name, _ in variables_in_text(" ".join(start.words)):
                    self._add(name, unit.file, start.line)
            if unit.kind == "fragment":  # The job must see what the rest of the script sets here.
                for name in sorted(facts.variables_set):
                    self._add(name, unit.file, None)
            for text, line in facts.dotenv_loads:
                self._add_dotenv(_dotenv_file(text, unit, walk), unit.file, line)
            is_computed = any(name == GAP for name, _ in facts.variables)
            self._has_computed_name |= is_computed or bool(_READS_ALL.search(unit.source))
        while self._has_computed_name and self._unsearched:
            unit = self._unsearched.pop(0)
            for name in map(bytes.decode, _NAME_IN_CALL.findall(unit.source)):
                self._add(f"{name}*" if name.endswith("_") else name, unit.file, None)

    def read_commands(self, resolved: CommandNeeds, commands: Iterable[Sequence[str]]) -> None:
        for name, _ in variables_in_text(" ".join(word for words in commands for word in words)):
            self._add(name, None, None)
        for file in resolved.files:
            self.read_text(file)
        for file, site in resolved.dotenv_files.items():
            self._add_dotenv(file, site.file, site.line)

    def read_text(self, file: Path) -> None:
        """Adds the variables that a shell script, a Makefile or a config expands."""
        if file not in self._texts and file.stat().st_size <= _LARGEST_TEXT:
            self._texts.add(file)
            text = read_text(file, is_strict=False)
            if "\0" not in text:
                for name, offset in variables_in_text(text):
                    self._add(name, file, text.count("\n", 0, offset) + 1)

    def values(self) -> dict[str, str]:
        """The variables that a job would get from here. Any of their values may name a file."""
        found = {k: v for file in self.dotenv_files for k, v in read_dotenv(file).items()}
        found |= {name: os.environ[name] for name in self._places if name in os.environ}
        excluded = self._workspace.content.exclude
        sent = {k: v for k, v in found.items() if k not in excluded and not looks_secret(k, v)}
        return sent | dict(self._given)

    def listed(self, base: Path) -> tuple[Variable, ...]:
        """`base` is the folder that the job's working folder stands for."""
        found = [Variable(name, where) for name, where in sorted(self._places.items())]
        for file, where in sorted(self.dotenv_files.items()):
            found.append(Variable("*", where, file.relative_to(base).as_posix()))
        return tuple(found)

    def _add(self, name: str, file: Path | None, line: int | None) -> None:
        name = name.replace(GAP, "*")
        if name not in self._places and _NAME.fullmatch(name) and not describes_machine(name):
            self._places[name] = self._where(file, line)

    def _add_dotenv(self, dotenv: Path | None, file: Path | None, line: int | None) -> None:
        selection, root = self._workspace.selection, self._workspace.project.root
        if dotenv is None or not (os.path.isfile(dotenv) and dotenv.is_relative_to(root)):
            return
        if not (selection.names_exactly(dotenv) or selection.matches_exclude(dotenv)):
            self.dotenv_files.setdefault(dotenv, self._where(file, line))

    def _where(self, file: Path | None, line: int | None) -> str:
        name = self._workspace.project.show(file) if file else "the command"
        return f"{name}:{line}" if file and line else name


def _dotenv_file(text: str, unit: Unit, walk: Walk) -> Path | None:
    if text and (SYMBOL not in text or text.startswith(SYMBOL)):
        return locate(PathPattern.parse(text), unit, walk.units, walk.workspace)
    folders = (*unit.file.parents, walk.workspace.project.cwd)
    return next(filter(os.path.isfile, (folder / ".env" for folder in folders)), None)
