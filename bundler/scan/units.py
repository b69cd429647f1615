"""A file of code that travels, and what its names and paths mean where it lies."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.modules.finder import Module
from bundler.scan.source.facts import Facts
from bundler.scan.source.patterns import GAP, SYMBOL, PathPattern, absolute
from bundler.scan.workspace import Workspace

_MOST_HOPS = 8
PARSERS = frozenset(("argparse", "click", "rich_click", "typer", "hydra"))
# Those that `model_libraries.py` has calls of. A build that needs neither does not load that.
MODEL_LIBRARIES = {
    *("transformers", "diffusers", "sentence_transformers", "vllm", "timm", "huggingface_hub"),
    *("datasets", "torchvision", "torch.hub", "nltk", "tiktoken", "sklearn.datasets", "keras"),
    *("tensorflow", "spacy", "hydra"),
}


@dataclass(repr=False)
class Unit:
    node: GraphNode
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


def imported_by(units: Iterable[Unit]) -> set[str]:
    """The first part, and the first two parts, of each name that the units import."""
    statements = {(each.module, each.names) for unit in units for each in unit.facts.imports}
    found: set[str] = set()
    for module, names in statements:
        top, *rest = module.split(".", 2)
        found.update([top], (f"{top}.{name}" for name in rest[:1] or names))
    return found


def locate(
    path: PathPattern, unit: Unit, units: Mapping[GraphNode, Unit], workspace: Workspace
) -> Path | None:
    """The place that a path means, with its gaps. Returns None if its start is not known."""
    for _ in range(_MOST_HOPS):
        if path.start == "constant":
            path, unit = _resolve_constant(path, unit, units)
    if path.start == "file":
        has_own_suffix = path.rest.startswith(".")
        text = f"{unit.file.with_suffix('') if has_own_suffix else unit.file}{path.rest}"
    elif path.start == "package":
        folder = workspace.finder.folder_of(unit.absolute(path.name) or "")
        if folder is None:
            return None
        text = f"{folder}{path.rest}"
    else:
        text = path.text
    if SYMBOL in text or text.startswith(f"{GAP}/"):
        return None
    return Path(os.path.normpath(os.path.join(workspace.project.cwd, os.path.expanduser(text))))


def _resolve_constant(
    path: PathPattern, unit: Unit, units: Mapping[GraphNode, Unit]
) -> tuple[PathPattern, Unit]:
    """Replaces another module's constant by its value, and gives the module that defines it."""
    module, _, constant = (unit.absolute(path.name) or "").rpartition(".")
    owner = units.get(GraphNode.module(module))
    if owner and constant in owner.facts.constants:
        return PathPattern.parse(owner.facts.constants[constant] + path.rest), owner
    if owner and constant in owner.facts.aliases:
        return path._replace(name=owner.facts.aliases[constant]), owner
    return path, unit
