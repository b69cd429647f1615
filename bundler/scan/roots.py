"""Where a walk starts: the entry, what its pickles need, and what the user includes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from bundle_runner.formats.manifest import Entry
from bundler.config.resources import Resources
from bundler.scan.data.configs import follow_target
from bundler.scan.findings import Site
from bundler.scan.graph import GraphNode
from bundler.scan.imports import Walk
from bundler.scan.local_installs import follow_metadata
from bundler.scan.source.facts import Facts, Import, Necessity
from bundler.scan.source.names import absolute
from bundler.scan.units import Unit
from bundler.scan.workspace import Workspace


@dataclass(frozen=True)
class Fragment:
    """The parts of a script or of a notebook's cell that the function uses."""

    file: Path
    whole: bytes
    source: bytes  # With the other statements blanked.
    lines: frozenset[int]  # Those that can run in the job.


@dataclass(frozen=True)
class Extras:
    """What the job needs, beyond what the entry's source shows."""

    modules: Mapping[str, str] = field(default_factory=dict)  # With the reason for each.
    targets: Mapping[str, str] = field(default_factory=dict)  # Dotted names, likewise.
    names: frozenset[str] = frozenset()  # As module.qualname.
    globals: frozenset[str] = frozenset()  # Likewise.
    fragments: tuple[Fragment, ...] = ()
    cautions: tuple[tuple[Site, str, str], ...] = ()  # Of script state: where, what, and a hint.
    global_texts: Mapping[str, str] = field(
        default_factory=dict
    )  # Each text with its global's name.
    argument_texts: Mapping[str, str] = field(default_factory=dict)  # With who holds each.
    commands: tuple[tuple[str, ...], ...] = ()  # To be run among the bundle's files.
    job: Resources = field(default_factory=Resources)  # For its variables, folder and environment.
    is_for_job: bool = False  # The bundle is shipped at once, and its file is not kept.


def walk_from_roots(walk: Walk, entry: Entry, extras: Extras) -> None:
    workspace, root = walk.workspace, walk.findings.root
    if entry.kind in ("function", "method"):
        walk.require(entry.module, root, "is defined there")
    for fragment in extras.fragments:
        node = GraphNode.file(fragment.file)
        walk.findings.link(root, node, "uses code from it")
        facts = _facts(workspace, fragment)
        walk.add_unit(Unit(node, fragment.file, fragment.source, facts, kind="fragment"))
    walk.run()  # First, as its edits of `sys.path` may be what finds the others.
    for site, message, hint in extras.cautions:
        where = root._replace(file=site.file, line=site.line)
        walk.findings.report("warning", "script-state", where, message, hint)
    for name, why in extras.modules.items():
        walk.require(name, root, why)
    for name, why in extras.targets.items():
        follow_target(walk, name, root, why, Necessity.CERTAIN)
    for file, pattern in workspace.selection.included.items():
        for name in workspace.finder.names_of(file)[:1] if file.suffix == ".py" else ():
            walk.require(name, root, f"--include {pattern}", Necessity.MAYBE)
    complete_walk(walk)
    _link_globals(walk, entry)


def complete_walk(walk: Walk) -> None:
    """Metadata and strings can name modules, whose own can name more."""
    count = -1
    while count != len(walk.units):
        walk.run()
        count = len(walk.units)
        follow_metadata(walk)
        _follow_module_names(walk)


def _follow_module_names(walk: Walk) -> None:
    """Where some code imports by a computed name, a string such as "pkg.mod.Class" may be that."""
    units = list(walk.units.values())
    if not any(unit.facts.dynamic_imports or unit.facts.imports_by_name for unit in units):
        return
    for unit in units:
        for text, line in unit.facts.dotted_texts:
            for name in (text, text.rpartition(".")[0]):
                if "." in name and GraphNode.module(name) not in walk.units:
                    module = walk.workspace.finder.find(name)
                    if module and module.travels:
                        walk.require(
                            name, unit.site(line), "names it in a string", Necessity.OPTIONAL
                        )


def _facts(workspace: Workspace, fragment: Fragment) -> Facts:
    """Read from the whole file, which binds the names, and cut down to the lines that run."""
    facts, lines = workspace.parser.facts(fragment.whole, is_main=True), fragment.lines
    listed = {
        name: [item for item in items if item.line in lines]
        for name, items in vars(facts).items()
        if isinstance(items, list)
    }
    signs = {sign: line for sign, line in facts.signs.items() if line in lines}
    return replace(facts, signs=signs, **listed)  # type: ignore[arg-type]


def _link_globals(walk: Walk, entry: Entry) -> None:
    """Ties the function itself to the imports behind the globals that it reads."""
    unit = walk.units.get(GraphNode.module(entry.module))
    if unit is None or unit.module is None:
        return
    links = [link for link in walk.links if link.site.node == unit.node]
    for name in filter(unit.facts.aliases.__contains__, entry.reads):
        meaning = absolute(unit.facts.aliases[name], unit.module.package) or ""
        for link in links:
            if _binds(link.statement, meaning, unit.module.package):
                site = link.site._replace(node=walk.findings.root.node)
                walk.findings.link(site, link.target, f"gives the global {name}")


def _binds(statement: Import, meaning: str, package: str) -> bool:
    module = absolute(statement.module, package)
    if statement.names:
        return any(meaning == f"{module}.{name}" for name in statement.names)
    return f"{module}.".startswith(f"{meaning}.")
