"""Warns of code whose needs the scan cannot work out."""

from __future__ import annotations

from bundle_runner.errors import suggest
from bundle_runner.formats.manifest import Entry
from bundler.scan.entries.function import outline_of
from bundler.scan.findings import Findings, Problem, Severity
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.processes import Processes, Reach
from bundler.scan.source.facts import Necessity
from bundler.scan.units import Unit


def report_hazards(walk: Walk, entry: Entry) -> None:
    workspace, findings = walk.workspace, walk.findings
    includes_code = any(file.suffix == ".py" for file in workspace.selection.included)
    is_answered = includes_code or (workspace.content.require and workspace.scope == "minimal")
    severity: Severity = "note" if is_answered else "warning"
    for unit in walk.units.values():
        for call in unit.facts.dynamic_imports:
            message = f"imports a module whose name is computed: {call.text:.80}"
            hint = "name what it may import: --include for files, --require for distributions"
            findings.report(severity, "dynamic-import", unit.site(call.line), message, hint)
        for edit in unit.facts.dynamic_sys_paths:
            message = f"adds a computed folder to sys.path: {edit.text:.80}"
            hint = "write the folder relative to __file__, or send its modules with --include"
            findings.report(severity, "dynamic-sys-path", unit.site(edit.line), message, hint)
        if _is_kept_from_git(walk, unit):
            hint = "if it holds no secret, say so with --include"
            findings.report(
                "warning", "git-ignored", unit.site(None), "travels, though git ignores it", hint
            )
        if unit.module and unit.module.name in workspace.finder.stdlib and not entry.command:
            message = f"hides the standard library's {unit.module.name}"
            hint = "rename it, since a library that imports that name gets this file"
            findings.report("warning", "shadows-stdlib", unit.site(None), message, hint)
    if entry.kind in ("function", "method") and (
        home := walk.units.get(GraphNode.module(entry.module))
    ):
        _report_undefined_names(walk, home, entry.qualname)


def lower_unlikely_warnings(findings: Findings, processes: Processes, reach: Reach) -> None:
    """A warning stays one only where the job is likely to differ from a local run."""

    def is_sure_read(site: UseSite) -> bool:
        # An earlier program may write the file, and after these two its path may be another.
        is_alone = sum(p.need is Necessity.CERTAIN for p in processes.commands.programs) < 2
        is_moved = any(u.facts.changes_folder or u.facts.dynamic_code for u in processes.units)
        return (
            is_alone
            and not is_moved
            and any(
                processes.certainty(walk).of(site.node, path.owner) is Necessity.CERTAIN
                for walk in processes.walks
                if site.node in walk.units
                for path in walk.units[site.node].facts.paths
                if path.line == site.line
            )
        )

    def is_minor(problem: Problem) -> bool:
        is_in_code = any(problem.site.node in walk.units for walk in processes.walks)
        if problem.code == "missing-file" and is_in_code:
            return not is_sure_read(problem.site)
        return is_in_code and not reach.covers(problem.site)

    findings.lower("warning", is_minor)


def _is_kept_from_git(walk: Walk, unit: Unit) -> bool:
    module, selection = unit.module, walk.workspace.selection
    # Build tools write _version.py and extensions; a venv's files are ignored as a whole.
    is_handwritten = module and module.kind == "source" and unit.file.name != "_version.py"
    if not is_handwritten or walk.workspace.finder.installed.site_of(unit.file):
        return False
    return unit.file not in selection.included and walk.workspace.files.is_kept_from_git(unit.file)


def _report_undefined_names(walk: Walk, unit: Unit, qualname: str) -> None:
    if unit.facts.makes_names or not unit.module or unit.module.kind != "source":
        return
    outline = outline_of(walk.workspace, unit.module)
    definition = outline.definitions.get(qualname)
    if definition is None:
        return
    on_import = {name for s in outline.statements if s.effect >= 0 for name in s.binds}
    in_main = {name for s in outline.statements for name in s.binds} - on_import
    for line, name in outline.undefined:
        if line in definition.lines:
            hint = suggest(name, on_import, "define or import it")
            message = f"reads {name!r}, which is not defined"
            walk.findings.report("warning", "undefined-name", unit.site(line), message, hint)
    for name in sorted(definition.reads & in_main):
        message = f'reads {name!r}, which is set only under `if __name__ == "__main__":`'
        hint = "pass it as an argument: that block does not run in the job"
        site = unit.site(definition.lines.start)
        walk.findings.report("warning", "undefined-name", site, message, hint)
