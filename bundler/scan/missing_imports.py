"""Judges each failed import: an error if the call is sure to meet it, else a warning or nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from bundle_runner.errors import suggest
from bundler.scan.entries.function import syntax_hint, syntax_message
from bundler.scan.findings import Severity, Site, label
from bundler.scan.imports import Link, Miss, Walk
from bundler.scan.source.facts import Import, Need
from bundler.scan.units import Unit

Function = tuple[str, str]  # A unit's node, and a qualified name in it; "" is its top level.


class Absent(NamedTuple):
    """An import that nothing here supplies. A declared requirement may yet."""

    name: str
    site: Site
    need: Need
    near: str | None


def judge(walk: Walk, entry: Function) -> list[Absent]:
    broken = [unit for unit in walk.units.values() if unit.error]
    if not walk.misses and not broken:
        return []
    needs = _Needs(walk, entry)
    for unit in broken:
        assert unit.error
        severity = _severity(needs.of_unit.get(unit.node, Need.MAYBE))
        message, hint = syntax_message(unit.error), syntax_hint(walk.workspace)
        walk.findings.report(severity, "syntax-error", unit.site(unit.error.lineno), message, hint)
    failed = {(miss.site.node, miss.statement.module) for miss in walk.misses}
    absent: list[Absent] = []
    for miss in walk.misses:
        need = needs.of(miss.site.node, miss.statement)
        tried = miss.statement.instead_of
        if tried and not any((miss.site.node, module) in failed for module in tried):
            need = Need.OPTIONAL
        absent += _judge_miss(walk, miss, need)
    return absent


def _judge_miss(walk: Walk, miss: Miss, need: Need) -> Iterator[Absent]:
    findings, finder, site = walk.findings, walk.workspace.finder, miss.site
    parent_name, _, last = miss.name.rpartition(".")
    parent = (
        finder.find(parent_name) if miss.kind in ("module", "attribute") and parent_name else None
    )
    if miss.kind == "excluded":
        findings.leave_out(site, miss.name, "--exclude names it")
        if need is Need.CERTAIN:
            message = f"imports {label(miss.name)}, which --exclude leaves out"
            findings.report("warning", "excluded-import", site, message, "the host must supply it")
    elif walk.workspace.selection.excludes_name(miss.name):
        findings.leave_out(site, f"module:{miss.name}", "--exclude names it")
    elif need <= Need.OPTIONAL:
        findings.leave_out(site, f"module:{miss.name}", "it is optional, and is not installed")
        yield Absent(miss.name, site, need, None)
    elif miss.kind == "relative":
        message = f"imports from {miss.name!r}, which is above its top-level package"
        hint = "name the target by its package, as pkg.mod:func, from the folder above it"
        findings.report(_severity(need), "relative-import", site, message, hint)
    elif parent and parent.travels:
        unit = walk.units.get(f"module:{parent_name}")
        known = [*finder.submodules(parent.folders), *(unit.facts.bound if unit else ())]
        message = f"imports {last!r} from {parent_name}, which has no such name"
        hint = suggest(last, known, "fix the import")
        findings.report(_severity(need), "missing-name", site, message, hint)
    else:
        top = miss.name.partition(".")[0]
        name = miss.name if finder.find(top) else top
        yield Absent(name, site, need, suggest(name, finder.local_names(), "") or None)


def _severity(need: Need) -> Severity:
    return "error" if need is Need.CERTAIN else "warning"


class _Needs:
    """How sure each file is to be imported, and which functions are sure to be called."""

    def __init__(self, walk: Walk, entry: Function) -> None:
        self._units = walk.units
        self.of_unit = {walk.findings.root.node: Need.CERTAIN}
        self._called: set[Function] = set()
        self._call(entry)
        for unit in walk.units.values():
            if unit.module is None:  # Only the parts of a script that the function uses are here.
                self.of_unit[unit.node] = Need.CERTAIN
                for owner in {statement.owner for statement in unit.facts.imports}:
                    self._call((unit.node, owner))
        unsettled, before = walk.links, None
        while before != (before := dict(self.of_unit)):
            unsettled = list(filter(self._spread, unsettled))

    def _spread(self, link: Link) -> bool:
        """Whether it may yet make its target surer."""
        had = self.of_unit.get(link.target, Need.NEVER)
        if had >= link.statement.need:
            return False
        if (need := self.of(link.site.node, link.statement)) > had:
            self.of_unit[link.target] = need
            if need is Need.CERTAIN:
                self._call((link.target, ""))
        return True

    def of(self, node: str, statement: Import) -> Need:
        is_run = not statement.owner or (node, statement.owner) in self._called
        here = self.of_unit.get(node, Need.NEVER)
        return min(here, statement.need, Need.CERTAIN if is_run else Need.MAYBE)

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
            node = f"module:{'.'.join(parts[:end])}"
            if node in self._units:
                return node, ".".join(parts[end:])
        return unit.node, name
