"""Whether a bundle is to be widened, and the reason to give."""

from __future__ import annotations

from collections.abc import Iterator

from bundler.scan.data.collect import Collector
from bundler.scan.findings import Findings
from bundler.scan.graph import UseSite
from bundler.scan.processes import Processes
from bundler.scan.reach import Reach
from bundler.scan.roots import Extras
from bundler.scan.workspace import Workspace


def reason_to_widen(
    workspace: Workspace,
    findings: Findings,
    extras: Extras,
    triggers: Iterator[tuple[UseSite, str]],
    reach: Reach,
) -> str | None:
    if workspace.scope != "auto":
        return "--scope all asks for it" if workspace.scope == "all" else None
    if extras.commands:
        return "the entry is a command"
    for site, what in triggers:
        if reach.covers(site):
            return f"{findings.locate(site) or 'an argument'} {what}"
    return None


def widening_triggers(
    workspace: Workspace, processes: Processes, collector: Collector
) -> Iterator[tuple[UseSite, str]]:
    """Each place where something is computed, in the order of the walk."""
    # With `--include`, the user has said which modules a computed name may mean.
    if any(file.suffix == ".py" for file in workspace.selection.included):
        return
    for unit in processes.units:
        kinds = {
            "imports a module whose name is computed": unit.facts.dynamic_imports,
            "adds a computed folder to sys.path": unit.facts.dynamic_sys_paths,
            "runs code that is computed": unit.facts.dynamic_code,
        }
        for what, mentions in kinds.items():
            yield from ((unit.site(mention.line), what) for mention in mentions)
        if unit.facts.changes_folder:
            yield unit.site(None), "changes the working folder"
    yield from ((site, "builds a path that is computed") for site in collector.path_notes.computed)
    yield from ((site, "starts a program that is computed") for site in processes.commands.computed)
    if site := collector.first_given:
        yield site, "names a file that the code does not"
