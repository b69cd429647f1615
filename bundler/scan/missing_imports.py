"""How surely each import is reached, and what is reported when it fails."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bundle_runner.errors import suggest
from bundler.scan.entries.function import syntax_hint, syntax_message
from bundler.scan.findings import Severity
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import ImportLink, Miss, Walk
from bundler.scan.modules.finder import Module
from bundler.scan.source.facts import Necessity
from bundler.scan.units import Unit

Function = tuple[GraphNode, str]  # A unit's node, and a qualified name in it; "" is its top level.


class Certainty:
    """For one process. A call counts only where it stands under no `if`."""

    def __init__(self, walk: Walk, entry: Function | None = None) -> None:
        self._units = walk.units
        self.of_unit = {walk.findings.root.node: Necessity.CERTAIN, **walk.starts}
        self._called: set[Function] = set()
        if entry:
            self._call(entry)
        for unit in walk.units.values():
            if unit.kind == "fragment":  # Only the parts that the function uses are here.
                self.of_unit[unit.node] = Necessity.CERTAIN
                owners = {each.owner for each in unit.facts.imports}
                owners.update(each.owner for each in unit.facts.paths)
                for owner in owners.union(each.owner for each in unit.facts.program_starts):
                    self._call((unit.node, owner))
            elif walk.starts.get(unit.node) is Necessity.CERTAIN:
                self._call((unit.node, ""))
        pending_links, before = walk.links, None
        while before != (before := dict(self.of_unit)):
            pending_links = list(filter(self._propagate, pending_links))

    def of(self, node: GraphNode, owner: str, need: Necessity = Necessity.CERTAIN) -> Necessity:
        """Of a statement in the function `owner`, which has `need` within that function."""
        is_run = not owner or (node, owner) in self._called
        here = self.of_unit.get(node, Necessity.NEVER)
        return min(here, need, Necessity.CERTAIN if is_run else Necessity.MAYBE)

    def of_link(self, link: ImportLink) -> Necessity:
        return self.of(link.site.node, link.statement.owner, link.statement.need)

    def _propagate(self, link: ImportLink) -> bool:
        """Raises the necessity of the link's target. Says whether it could rise further."""
        had = self.of_unit.get(link.target, Necessity.NEVER)
        if had >= link.statement.need:
            return False
        if (need := self.of_link(link)) > had:
            self.of_unit[link.target] = need
            if need is Necessity.CERTAIN:
                self._call((link.target, ""))
        return True

    def _call(self, first: Function) -> None:
        pending = [first]
        while pending:
            node, name = function = pending.pop()
            if function in self._called or node not in self._units or name.count(".") > 8:
                continue
            self._called.add(function)
            unit = self._units[node]
            head, dot, rest = name.partition(".")
            if head in unit.facts.aliases:
                pending.append(self._resolve(unit, unit.facts.aliases[head] + dot + rest))
            if name and not name.endswith("__init__"):
                pending.append((node, f"{name}.__init__"))
            for called in unit.facts.calls.get(name, ()):
                pending += [self._resolve(unit, called), (node, f"{name}.{called}")]

    def _resolve(self, unit: Unit, name: str) -> Function:
        parts = (unit.absolute(name) or name).split(".")
        if name in unit.facts.bound and name not in unit.facts.aliases:
            return unit.node, name
        for end in range(len(parts) - 1, 0, -1):
            node = GraphNode.module(".".join(parts[:end]))
            if node in self._units:
                return node, ".".join(parts[end:])
        return unit.node, name


class Absent(NamedTuple):
    """An import that nothing installed supplies, though a declared requirement may."""

    name: str
    site: UseSite
    need: Necessity
    near: str | None


def report_failed_imports(walk: Walk, certainty: Certainty) -> list[Absent]:
    for unit in walk.units.values():
        if error := unit.error:
            severity = _severity(certainty.of_unit.get(unit.node, Necessity.MAYBE))
            message, hint = syntax_message(error), syntax_hint(walk.workspace)
            walk.findings.report(severity, "syntax-error", unit.site(error.lineno), message, hint)
    failed = {(miss.site.node, miss.statement.module) for miss in walk.misses}
    absent: list[Absent] = []
    for miss in walk.misses:
        need = certainty.of(miss.site.node, miss.statement.owner, miss.statement.need)
        tried = miss.statement.instead_of
        if tried and not any((miss.site.node, module) in failed for module in tried):
            need = Necessity.OPTIONAL
        absent += _report_miss(walk, miss, need)
    return absent


def _report_miss(walk: Walk, miss: Miss, need: Necessity) -> Iterator[Absent]:
    findings, finder, site = walk.findings, walk.workspace.finder, miss.site
    parent_name, _, last = miss.name.rpartition(".")
    parent = (
        finder.find(parent_name) if miss.kind in ("module", "attribute") and parent_name else None
    )
    if miss.excluded:
        findings.leave_out(site, miss.excluded, "--exclude names it")
        if need is Necessity.CERTAIN:
            message = f"imports {miss.name}, which --exclude leaves out"
            findings.report("warning", "excluded-import", site, message, "the host must supply it")
    elif walk.workspace.selection.excludes_name(miss.name):
        findings.leave_out(site, GraphNode.module(miss.name), "--exclude names it")
    elif need <= Necessity.OPTIONAL:
        findings.leave_out(
            site, GraphNode.module(miss.name), "it is optional, and is not installed"
        )
        yield Absent(miss.name, site, need, None)
    elif miss.kind == "relative":
        message = f"imports from {miss.name!r}, which is above its top-level package"
        hint = "name the target by its package, as pkg.mod:func, from the folder above it"
        if site.node in walk.starts:
            hint = "start it as `python -m pkg.mod`, from the folder above its package"
        findings.report(_severity(need), "relative-import", site, message, hint)
    elif cython := _cython_source(walk, miss.name, parent):
        message = f"imports {miss.name}, and {findings.project.show(cython)} is not built here"
        hint = "build it, as with `pip install -e .` or `python setup.py build_ext --inplace`"
        findings.report(_severity(need), "missing-import", site, message, hint)
    elif parent and parent.travels:
        unit = walk.units.get(GraphNode.module(parent_name))
        known = [*finder.submodules(parent.folders), *(unit.facts.bound if unit else ())]
        message = f"imports {last!r} from {parent_name}, which has no such name"
        hint = suggest(last, known, "fix the import")
        findings.report(_severity(need), "missing-name", site, message, hint)
    else:
        top = miss.name.partition(".")[0]
        name = miss.name if finder.find(top) else top
        yield Absent(name, site, need, suggest(name, finder.local_names(), "") or None)


def _cython_source(walk: Walk, name: str, parent: Module | None) -> Path | None:
    roots = (root for root in walk.workspace.finder.roots if "." not in name)
    files = (f / f"{name.rpartition('.')[2]}.pyx" for f in (parent.folders if parent else roots))
    return next(filter(os.path.isfile, files), None)


def _severity(need: Necessity) -> Severity:
    return "error" if need is Necessity.CERTAIN else "warning"
