"""Where a walk starts: the entry, what its pickles need, and what the user includes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import field, replace
from pathlib import Path

from bundle_runner.formats.manifest import LIBRARIES, Entry, JobScript
from bundle_runner.frozen import frozen
from bundler.config.resources import Resources
from bundler.scan.data.configs import follow_target
from bundler.scan.findings import Site
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.layout import BundledFile, Home
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.source.facts import Facts, Import, Necessity
from bundler.scan.source.patterns import absolute
from bundler.scan.units import Unit
from bundler.scan.workspace import Workspace


@frozen
class Fragment:
    """The parts of a script or of a notebook's cell that the function uses."""

    file: Path
    whole: bytes
    source: bytes  # With the other statements blanked.
    lines: frozenset[int]  # Those that can run in the job.


@frozen
class Extras:
    """What the job needs, beyond what the entry's source shows."""

    modules: Mapping[str, str] = field(default_factory=dict)  # With the reason for each.
    sources: Mapping[str, bytes] = field(default_factory=dict)  # By module, in place of its file.
    targets: Mapping[str, str] = field(default_factory=dict)  # Dotted names, with reasons.
    names: frozenset[str] = frozenset()  # As module.qualname.
    globals: frozenset[str] = frozenset()  # Likewise.
    fragments: tuple[Fragment, ...] = ()
    cautions: tuple[tuple[Site, str, str], ...] = ()  # Of script state: where, what, and a hint.
    global_texts: Mapping[str, str] = field(
        default_factory=dict
    )  # Each text with its global's name.
    argument_texts: Mapping[str, str] = field(default_factory=dict)  # With who holds each.
    commands: tuple[tuple[str, ...], ...] = ()  # To be run among the bundle's files.
    script: JobScript | None = None  # If the first command is the entry, and is one.
    job: Resources = field(default_factory=Resources)  # For its variables, folder and environment.
    is_for_job: bool = False  # The bundle is shipped at once, and its file is not kept.
    has_inputs: bool = False  # The job gets an earlier job's files.
    arguments: dict[int | str, object] = field(default_factory=dict)  # The entry function's.
    planned_calls: tuple[dict[int | str, object], ...] = ()  # As in `Code`.
    is_called: bool = True  # False if the job runs something else among the function's files.
    is_whole_call: bool = True  # The function gets those arguments, and no others.
    has_own_state: bool = False  # It is a bound method, a partial or a callable object.
    is_live: bool = False  # The job gets the globals that this process has now.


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
        if file.suffix == ".py":
            for name in workspace.finder.names_of(file)[:1]:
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


def follow_metadata(walk: Walk) -> None:
    """Adds the distributions that are behind travelling modules, or are looked up by name."""
    installed = walk.workspace.finder.installed
    for unit in list(walk.units.values()):
        if unit.module and unit.module.distribution:
            walk.add_distribution(unit.module.distribution, unit.site(None), "belongs to it")
        for lookup in unit.facts.metadata_lookups:
            if (found := installed.get(lookup.text)) and found.key != OUR_DISTRIBUTION:
                walk.add_distribution(found, unit.site(lookup.line), "reads its metadata")
        for group in unit.facts.plugin_groups:
            for plugin in installed:
                for value in plugin.entry_points.get(group.text, {}).values():
                    site, why = unit.site(group.line), f"loads the plug-ins of {group.text}"
                    walk.add_distribution(plugin, site, why)
                    walk.require(value.partition(":")[0].strip(), site, why, Necessity.MAYBE)
    seen: set[str] = set()
    for distribution in list(walk.distributions.values()):
        if distribution.key not in seen:
            _follow_local_requirements(walk, distribution, seen)


def files_of(distribution: Distribution) -> Iterator[BundledFile]:
    """Enough metadata for `importlib.metadata`; and all the files of a copy that is installed."""
    site = distribution.info.parent
    name = f"{distribution.key.replace('-', '_')}-{distribution.version}.dist-info"
    home = Home(site, f"{LIBRARIES}/installed")
    fields = ["Metadata-Version: 2.1", f"Name: {distribution.name}"]
    fields += [f"Version: {distribution.version}"]
    # A requirement's URL may be a path on this machine.
    fields += [
        f"Requires-Dist: {r}" for r in distribution.requirements(with_extras=True) if not r.url
    ]
    yield BundledFile(site / name / "METADATA", home, "".join(f"{f}\n" for f in fields).encode())
    if entry_points := distribution.read("entry_points.txt"):
        yield BundledFile(site / name / "entry_points.txt", home, entry_points.encode())
    if not distribution.is_editable:
        yield from (BundledFile(file, home) for file in distribution.files if file.is_file())


def _follow_local_requirements(walk: Walk, distribution: Distribution, seen: set[str]) -> None:
    """A pinned library may need one that is installed from a checkout, whose use we cannot see."""
    finder = walk.workspace.finder
    seen.add(distribution.key)
    markers = {**walk.workspace.target.markers, "extra": ""}
    for requirement in distribution.requirements(with_extras=False):
        needed = finder.installed.get(requirement.name)
        if not needed or needed.key == OUR_DISTRIBUTION:
            continue
        if requirement.marker and not requirement.marker.evaluate(markers):
            continue
        if needed.local_source and not distribution.local_source:
            site = UseSite(GraphNode.dist(distribution.key))
            walk.add_distribution(needed, site, "requires it")
            for package in finder.top_names(needed):
                walk.require_tree(package, site, Necessity.OPTIONAL)
        if needed.key not in seen:
            _follow_local_requirements(walk, needed, seen)
