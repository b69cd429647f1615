"""Follows imports from file to file. `missing_imports` reports those that fail."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from bundle_runner.lazy import regex
from bundler.config.files import read_text
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.modules.finder import Module
from bundler.scan.modules.installed import Distribution
from bundler.scan.source.facts import Facts, Import, Necessity, PathUse
from bundler.scan.source.patterns import GAP, SYMBOL
from bundler.scan.units import Unit, locate
from bundler.scan.workspace import Workspace

_CYTHON_IMPORT = regex(
    r"^([ \t]*)(?:from[ \t]+([\w.]+)[ \t]+)?(c?import)[ \t]+(\([^)]*\)|[^#;\n]+)", re.MULTILINE
)
# The calls of Python's C API, pybind11, nanobind and PyO3.
_NATIVE_IMPORT = regex(
    r"(?:PyImport_ImportModule|module_?::import_?|[.:]import(?:_bound)?)"
    r'\s*\((?:\s*py\s*,)?\s*"([\w.]+)"'
)
_HANDWRITTEN = (".c", ".cc", ".cpp", ".cxx", ".rs")
_MOST_SOURCES = 200


class ImportLink(NamedTuple):
    """A statement, and one node that it leads to."""

    site: UseSite
    statement: Import
    target: GraphNode


class Miss(NamedTuple):
    site: UseSite
    statement: Import
    name: str
    kind: Literal["module", "attribute", "relative", "excluded"]
    excluded: GraphNode | None = None  # What `--exclude` left out.


@dataclass(repr=False, eq=False)
class Walk:
    """The imports of one Python process: what they reach, and which of them fail."""

    workspace: Workspace
    findings: Findings
    rewritten: dict[str, bytes] = field(default_factory=dict)  # Sources to use, by module.
    units: dict[GraphNode, Unit] = field(default_factory=dict)
    distributions: dict[str, Distribution] = field(default_factory=dict)
    links: list[ImportLink] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    relative_roots: set[Path] = field(default_factory=set)
    starts: dict[GraphNode, Necessity] = field(
        default_factory=dict
    )  # Nodes that run with no import.
    _queue: deque[Unit] = field(default_factory=deque)

    def require(
        self,
        name: str,
        site: UseSite,
        why: str,
        need: Necessity = Necessity.CERTAIN,
        names: tuple[str, ...] = (),
    ) -> None:
        """A module, or names in it, that is needed for another reason than an import statement."""
        self._follow_named(name, site, Import(name, names, site.line or 0, "", need), why)

    def require_tree(self, package: str, site: UseSite, need: Necessity) -> None:
        """A package with all its submodules, for a user whose imports cannot be read."""
        self._follow_prefix(f"{package}.", site, Import(package, (), 0, "", need))

    def add_unit(self, unit: Unit) -> None:
        self.units[unit.node] = unit
        self._queue.append(unit)

    def add_root(self, folder: Path) -> None:
        """Adds a folder to the end of the import path."""
        if self.workspace.finder.add_root(folder, in_front=False):
            self._retry_misses()

    def add_distribution(self, distribution: Distribution, site: UseSite, why: str) -> None:
        self.distributions[distribution.key] = distribution
        self.findings.link(site, GraphNode.dist(distribution.key), why)

    def run(self) -> None:
        while self._queue:
            unit = self._queue.popleft()
            if self._follow_sys_path(unit):
                self._retry_misses()
            self._follow_resources(unit)
            if unit.module and unit.module.kind == "extension" and unit.module.package:
                self.require_tree(unit.module.package, unit.site(None), Necessity.OPTIONAL)
            for statement in unit.facts.imports:
                self._follow(unit, statement)

    def _follow(self, unit: Unit, statement: Import) -> None:
        site, name = unit.site(statement.line), unit.absolute(statement.module)
        if statement.need is Necessity.NEVER:
            for skipped in (name, *(f"{name}.{part}" for part in statement.names)):
                module = self.workspace.finder.find(skipped) if name and skipped else None
                if module or skipped == name:
                    node = (
                        _node_of(module) if module else GraphNode.module(name or statement.module)
                    )
                    self.findings.leave_out(site, node, statement.why_never)
        elif not name:
            self.misses.append(Miss(site, statement, statement.module, "relative"))
        elif statement.is_prefix:
            is_all_dots = not statement.module.strip(".")
            self._follow_prefix(f"{name}." if is_all_dots else name, site, statement)
        else:
            self._follow_named(name, site, statement)

    def _follow_named(self, name: str, site: UseSite, statement: Import, why: str = "") -> None:
        module = self._reach(name, site, statement, why or f"imports {name}")
        if module is None:
            self.misses.append(Miss(site, statement, name, "module"))
            return
        unit = self.units.get(GraphNode.module(name))
        names = unit.facts.exported if unit and statement.names == ("*",) else statement.names
        if module.kind != "provided":
            for part in names:
                full = f"{name}.{part}"
                if module.folders and self.workspace.finder.find(full):
                    self._reach(full, site, statement, f"imports {full}")
                elif module.kind == "namespace" and part != "*":
                    if not self._reach(full, site, statement, f"imports {full}"):
                        self.misses.append(Miss(site, statement, full, "module"))
                elif unit and _surely_lacks(unit, part):
                    self.misses.append(Miss(site, statement, full, "attribute"))

    def _follow_prefix(self, prefix: str, site: UseSite, statement: Import) -> None:
        package, _, start = prefix.rpartition(".")
        finder = self.workspace.finder
        if package:
            parent = self._reach(package, site, statement, f"imports from {package}")
            if parent is None:
                self.misses.append(Miss(site, statement, package, "module"))
            elif parent.kind != "installed":
                self._take_submodules(package, parent.folders, start, site, statement)
        elif stems := [stem for stem in finder.local_names() if stem.startswith(start)]:
            for stem in stems:
                self._reach(stem, site, _unsure(statement), f"may import {start}*")
        else:
            self.misses.append(Miss(site, _unsure(statement), f"{start}*", "module"))

    def _take_submodules(
        self, package: str, folders: Iterable[Path], start: str, site: UseSite, statement: Import
    ) -> None:
        for stem in self.workspace.finder.submodules(folders):
            name = f"{package}.{stem}" if package else stem
            if stem.startswith(start):
                module = self._reach(name, site, _unsure(statement), f"may import {name}")
                if module and module.kind != "installed" and name.count(".") < 30:
                    self._take_submodules(name, module.folders, "", site, statement)

    def _reach(self, name: str, site: UseSite, statement: Import, why: str) -> Module | None:
        """Takes a module and its parents, and gives the module."""
        finder = self.workspace.finder
        found, last = finder.lineage(name), finder.find(name)
        # A library may make up submodules as it runs, as `six.moves` does.
        if last is None and found and self._may_invent_submodules(found[-1]):
            last = found[-1]
        if last:
            for module in found:
                if module is not last and (node := GraphNode.module(module.name)) in self.units:
                    # A parent needs one reason, and not one for each import of a submodule.
                    self.links.append(ImportLink(site, statement, node))
                elif module.travels or (
                    module.kind == "installed" and (module is last or last.travels)
                ):
                    self._take(module, site, statement, why)
        return last

    def _may_invent_submodules(self, module: Module) -> bool:
        if module.kind == "source" and module.file:
            return b"sys.modules" in module.file.read_bytes()
        if module.kind == "installed" and module.file and module.file.suffix == ".py":
            return b"extend_path(" not in module.file.read_bytes()[:2000]
        return module.kind in ("installed", "extension")

    def _take(self, module: Module, site: UseSite, statement: Import, why: str) -> None:
        node, selection = _node_of(module), self.workspace.selection
        assert module.file
        if module.distribution and module.kind == "installed":
            if selection.excludes_name(module.name) or selection.excludes_name(node.name):
                self.misses.append(Miss(site, statement, node.name, "excluded", node))
                return
            self.add_distribution(module.distribution, site, why)
        elif node not in self.units:
            if selection.excludes(module.file):
                self.misses.append(Miss(site, statement, node.name, "excluded", node))
                return
            self.add_unit(self._read(module, module.file))
        self.findings.link(site, node, why)
        self.links.append(ImportLink(site, statement, node))

    def _read(self, module: Module, file: Path) -> Unit:
        source = self.rewritten.get(module.name) or file.read_bytes()
        unit = Unit(_node_of(module), file, source, Facts(makes_names=True), module)
        try:
            if module.kind == "source":
                top = self.workspace.finder.find(module.name.partition(".")[0])
                folder = top.folders[0] if top and top.folders else file
                unit.facts = self.workspace.parser.module_facts(
                    source, bool(module.folders), folder
                )
            else:
                unit.facts.imports += imports_of(module, source, self.workspace.project.root)
        except SyntaxError as error:
            unit.error = error
        return unit

    def _follow_sys_path(self, unit: Unit) -> bool:
        is_new = False
        for path in unit.facts.paths:
            folder = self._locate(path, unit) if path.use in ("prepend", "append") else None
            if folder and self.workspace.finder.add_root(folder, path.use == "prepend"):
                is_new = True
                if path.pattern.start != "absolute":
                    self.relative_roots.add(folder)
        return is_new

    def _retry_misses(self) -> None:
        earlier, self.misses = self.misses, []
        for miss in earlier:
            if miss.kind == "module" and self.workspace.finder.find(miss.name):
                self._follow_named(miss.name, miss.site, miss.statement)
            else:
                self.misses.append(miss)

    def _follow_resources(self, unit: Unit) -> None:
        """`importlib.resources` imports the package that it reads, and `pkgutil` walks one."""
        for path in unit.facts.paths:
            site = unit.site(path.line)
            if path.pattern.start == "package":
                name = unit.absolute(path.pattern.name)
                if name and GAP not in name and SYMBOL not in name:
                    self.require(name, site, f"reads the files of {name}", Necessity.OPTIONAL)
            file = self._locate(path, unit) if path.use == "script" else None
            if file and os.path.isfile(file):
                self.take_script(file, site, "runs it by its path")
            if path.use == "modules" and (folder := self._locate(path, unit)):
                statement = Import("", (), path.line, "", Necessity.MAYBE)
                for package in self.workspace.finder.names_of(folder)[:1]:
                    self._take_submodules(package, [folder], "", site, statement)

    def take_script(self, file: Path, site: UseSite, why: str) -> None:
        """A Python file that this process may run by its path."""
        node = GraphNode.file(file)
        if names := self.workspace.finder.names_of(file):
            self.require(names[0], site, why, Necessity.MAYBE)
        elif node not in self.units:
            unit = self._read(Module("", "source", file), file)
            self.add_unit(replace(unit, node=node, module=None))
            self.starts[node] = Necessity.MAYBE
            self.findings.link(site, node, why)

    def _locate(self, path: PathUse, unit: Unit) -> Path | None:
        return locate(path.pattern, unit, self.units, self.workspace)


def _node_of(module: Module) -> GraphNode:
    if module.kind == "installed" and module.distribution:
        return GraphNode.dist(module.distribution.key)
    return GraphNode.module(module.name)


def _surely_lacks(unit: Unit, name: str) -> bool:
    is_special = name == "*" or name.startswith("__")
    return not (is_special or unit.facts.makes_names or name in unit.facts.bound)


def _unsure(statement: Import) -> Import:
    return statement._replace(need=min(statement.need, Necessity.MAYBE))


def imports_of(module: Module, binary: bytes, project: Path) -> Iterator[Import]:
    assert module.file
    if re.search(rb"numpy\._?core", binary):  # What `import_array()` loads.
        yield Import("numpy", (), 0, "", Necessity.OPTIONAL)
    owner = module.distribution and module.distribution.local_source
    root, stem = owner or project, module.file.name.partition(".")[0]
    inner = Path(*module.name.split(".")).parent
    folders = (module.file.parent, root / inner, root / "src" / inner)
    if cython := next(filter(Path.is_file, (folder / f"{stem}.pyx" for folder in folders)), None):
        yield from _cython_imports(read_text(cython, is_strict=False))
        return
    beside = (file for folder in {*folders, root / "src"} for file in sorted(folder.glob("*.*")))
    for file in sorted(f for f in beside if f.suffix in _HANDWRITTEN)[:_MOST_SOURCES]:
        for name in _NATIVE_IMPORT.findall(read_text(file, is_strict=False)):
            if name.encode() in binary:  # The file may be another module's.
                yield Import(name, (), 0, "", Necessity.OPTIONAL)


def _cython_imports(source: str) -> Iterator[Import]:
    for indent, module, verb, listed in _CYTHON_IMPORT.findall(source.replace("\\\n", " ")):
        # A `cimport` may name only declarations, and an indented line may be in a `try`.
        need = Necessity.OPTIONAL if indent or verb == "cimport" else Necessity.MAYBE
        names = tuple(re.findall(r"(?:^|[(,])\s*([\w.]+)", listed))
        if module:
            yield Import(module, names if verb == "import" else (), 0, "", need)
        else:
            yield from (Import(name, (), 0, "", need) for name in names)
