"""Reports each failed import: an error if the call is sure to reach it, else a warning or none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from bundle_runner.errors import suggest
from bundler.scan.certainty import Certainty
from bundler.scan.entries.function import syntax_hint, syntax_message
from bundler.scan.findings import Severity
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Miss, Walk
from bundler.scan.source.facts import Necessity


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


def _severity(need: Necessity) -> Severity:
    return "error" if need is Necessity.CERTAIN else "warning"
