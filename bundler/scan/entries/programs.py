"""The Python processes of a job, and what each begins by running."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.source.facts import Facts, Necessity
from bundler.scan.units import Unit


@dataclass(frozen=True)
class Script:
    file: Path


@dataclass(frozen=True)
class MainModule:
    """After `python -m`."""

    name: str


@dataclass(frozen=True)
class InlineCode:
    """After `python -c`, behind a console script, or in a notebook's cells."""

    source: bytes
    file: Path  # Where its problems are said to be. Only a notebook's exists.


@dataclass(frozen=True)
class PythonProgram:
    code: Script | MainModule | InlineCode
    site: UseSite
    need: Necessity
    cwd: Path
    own_folder: Path | None  # What Python itself puts first in `sys.path`.
    python_path: tuple[Path, ...]


def start_program(walk: Walk, program: PythonProgram) -> None:
    match program.code:
        case Script(file):
            _add_main(walk, program, Unit(GraphNode.file(file), file, file.read_bytes(), Facts()))
        case InlineCode(source, file):
            # Two lines after `-c` have one name, and must not be taken for each other.
            twins = [u for u in walk.units.values() if u.file == file and u.source != source]
            count = f" ({len(twins) + 1})" if twins else ""
            node = GraphNode.file(file) if file.is_file() else GraphNode("code", file.name + count)
            _add_main(walk, program, Unit(node, file, source, Facts(), kind="inline"))
        case MainModule(name):
            _start_module(walk, program, name)


def _start_module(walk: Walk, program: PythonProgram, name: str) -> None:
    finder, node = walk.workspace.finder, GraphNode("code", f"python -m {name}")
    module = finder.find(name)
    if module and module.folders and module.kind != "installed":
        module = finder.find(name := f"{name}.__main__")
    walk.starts[node] = max(program.need, walk.starts.get(node, Necessity.NEVER))
    walk.findings.link(program.site, node, "runs it")
    site = program.site._replace(node=node)
    if not (module and module.file and module.kind == "source"):
        walk.require(name, site, f"imports {name}")
        return
    if module.package:
        walk.require(module.package, site, f"imports {module.package}")
    unit = Unit(GraphNode.file(module.file), module.file, module.file.read_bytes(), Facts(), module)
    _add_main(walk, program, unit)


def _add_main(walk: Walk, program: PythonProgram, unit: Unit) -> None:
    walk.starts[unit.node] = max(program.need, walk.starts.get(unit.node, Necessity.NEVER))
    walk.findings.link(program.site, unit.node, "runs it")
    if unit.node in walk.units:
        return
    unit.kind = "inline" if unit.kind == "inline" else "main"
    try:
        unit.facts = walk.workspace.parser.facts(unit.source, is_main=True)
    except SyntaxError as error:
        unit.error = error
    walk.add_unit(unit)
