"""Applies `--slim` to a walk, or says what it would save."""

from __future__ import annotations

from bundle_runner.formats.manifest import Entry
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.modules.finder import Module
from bundler.scan.roots import Extras, walk_from_roots
from bundler.scan.slim.slicing import slice_module


def apply_slim(walk: Walk, module: Module, entry: Entry, extras: Extras) -> None:
    workspace, findings = walk.workspace, walk.findings

    def trial_walk(rewritten: dict[str, bytes]) -> Walk:
        trial = Walk(workspace, Findings(entry.name, workspace.project), rewritten)
        walk_from_roots(trial, entry, extras)
        return trial

    cut = slice_module(workspace, module, _wanted(entry, extras), look_deeper=True)
    if site := _importer(trial_walk({module.name: cut.source}), module):
        findings.report("note", "slim-whole", site, f"imports {module.name}, so it stays whole")
        return
    walk.rewritten = {module.name: cut.source}
    for reason in trial_walk({}).findings.reasons.values():
        findings.leave_out(reason.site, reason.target, "--slim: the function cannot reach it")
    for statement in cut.unused_imports:
        found = workspace.finder.find(statement.module) if statement.module[0] != "." else None
        if found and found.kind == "installed":
            site = UseSite(GraphNode.module(module.name), module.file, statement.line)
            message = f"imports {statement.module} and never uses it, so --slim drops it"
            hint = "if it is there for a side effect, mark the line with # noqa"
            findings.report("note", "slim-unused", site, message, hint)


def unneeded_distributions(walk: Walk, module: Module, entry: Entry, extras: Extras) -> set[str]:
    """Those that only statements which `--slim` would drop import."""
    if not walk.distributions or _importer(walk, module):
        return set()
    cut = slice_module(walk.workspace, module, _wanted(entry, extras), look_deeper=False)
    kept = walk.workspace.parser.facts(cut.source, bool(module.folders)).imports
    staying = {(statement.module, statement.line) for statement in kept}
    used = {
        link.target
        for link in walk.links
        if link.site.node != GraphNode.module(module.name)
        or (link.statement.module, link.site.line) in staying
    }
    imported = {link.target for link in walk.links}
    return {key for key in walk.distributions if GraphNode.dist(key) in imported - used}


def _wanted(entry: Entry, extras: Extras) -> set[str]:
    prefix = f"{entry.module}."
    pickled = [
        n.removeprefix(prefix) for n in extras.names | extras.globals if n.startswith(prefix)
    ]
    return {name.partition(".")[0] for name in (entry.qualname, *pickled)}


def _importer(walk: Walk, module: Module) -> UseSite | None:
    """Another file that imports the module, and so may want anything in it."""
    node = GraphNode.module(module.name)
    sites = (link.site for link in walk.links if link.target == node)
    return next((site for site in sites if site.file and site.node != node), None)
