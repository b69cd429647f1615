"""A file of code that travels, and what its names and paths mean where it lies."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bundler.scan.graph import Node, UseSite
from bundler.scan.modules.finder import Module
from bundler.scan.source.facts import FILE, GAP, IMPORTED, PACKAGE, Facts
from bundler.scan.source.names import absolute
from bundler.scan.workspace import Workspace

_MOST_HOPS = 8


@dataclass
class Unit:
    node: Node
    file: Path
    source: bytes
    facts: Facts
    module: Module | None = None
    error: SyntaxError | None = None
    # module: imported. main: run as a program. fragment: the part of a script that a function uses.
    # inline: run as a program, and in no Python file, as after `python -c` or in a notebook.
    kind: Literal["module", "main", "fragment", "inline"] = "module"

    def site(self, line: int | None) -> UseSite:
        return UseSite(self.node, self.file, line)

    def absolute(self, name: str) -> str | None:
        return absolute(name, self.module.package if self.module else "")


def locate(text: str, unit: Unit, units: Mapping[Node, Unit], workspace: Workspace) -> Path | None:
    """The place that a path's text means, gaps and all. None if it is not the project's."""
    for _ in range(_MOST_HOPS):
        if text.startswith(IMPORTED):
            text, unit = _borrowed(text, unit, units)
    if text.startswith(FILE):
        text = text.replace(f"{FILE}.", f"{unit.file.with_suffix('')}.")
        text = text.replace(FILE, str(unit.file))
    elif text.startswith(PACKAGE):
        name, _, rest = text.removeprefix(PACKAGE).partition("/")
        if folder := workspace.finder.folder_of(unit.absolute(name) or ""):
            text = f"{folder}/{rest}"
    if "\0" in text or text.startswith(f"{GAP}/"):
        return None
    return Path(os.path.normpath(os.path.join(workspace.project.cwd, text)))


def _borrowed(text: str, unit: Unit, units: Mapping[Node, Unit]) -> tuple[str, Unit]:
    """Puts another module's constant in the place of its name."""
    name, slash, rest = text.removeprefix(IMPORTED).partition("/")
    module, _, constant = (unit.absolute(name) or "").rpartition(".")
    home = units.get(Node.module(module))
    if home and constant in home.facts.constants:
        return home.facts.constants[constant] + slash + rest, home
    if home and constant in home.facts.aliases:
        return IMPORTED + home.facts.aliases[constant] + slash + rest, home
    return "\0", unit
