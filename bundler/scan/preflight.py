"""The imports and programs that are sure to be needed, for the host to try before queueing."""

from __future__ import annotations

from bundle_runner.formats.manifest import HostProgram, SureImport
from bundler.scan.findings import Findings
from bundler.scan.imports import Walk
from bundler.scan.processes import Processes
from bundler.scan.source.facts import Necessity

_OURS = ("bundler", "bundle_runner", "__main__", "__future__")


def sure_imports(processes: Processes, findings: Findings) -> tuple[SureImport, ...]:
    found: dict[tuple[str, tuple[str, ...]], SureImport] = {}
    for walk in processes.walks:
        certainty = processes.certainty(walk)
        patched = {name for unit in walk.units.values() for name in unit.facts.patched}
        may_swap = "sys.modules" in patched or any(
            u.facts.dynamic_sys_paths for u in walk.units.values()
        )
        is_set_up = bool(patched or may_swap or processes.commands.sets_variables)
        for unit in walk.units.values():
            for each in (
                unit.facts.imports if certainty.of(unit.node, "") is Necessity.CERTAIN else ()
            ):
                is_sure = certainty.of(unit.node, each.owner, each.need) is Necessity.CERTAIN
                if is_sure and not each.is_prefix and _is_from_outside(each.module, walk):
                    # The project may add the very name that is then imported.
                    is_changed = may_swap or each.module in patched or "*" in each.names
                    module = each.module.partition(".")[0] if may_swap else each.module
                    names, where = (
                        () if is_changed else each.names,
                        findings.locate(unit.site(each.line)),
                    )
                    found.setdefault((module, names), SureImport(module, names, where, is_set_up))
    return tuple(found.values())


def host_programs(processes: Processes, findings: Findings) -> tuple[HostProgram, ...]:
    programs = processes.commands.host_programs.items()
    return tuple(
        HostProgram(name, findings.locate(site) or "the command") for name, site in programs
    )


def _is_from_outside(name: str, walk: Walk) -> bool:
    top, workspace = name.partition(".")[0], walk.workspace
    if not top or top in _OURS or workspace.selection.excludes_name(name):
        return False
    lineage = workspace.finder.lineage(name)
    owners = (module.distribution.key for module in lineage if module.distribution)
    if any(map(workspace.selection.excludes_name, owners)) or any(m.travels for m in lineage):
        return False
    # A namespace may be the project's. One that is not installed comes from a declared requirement.
    return not lineage or lineage[-1].kind != "namespace"
