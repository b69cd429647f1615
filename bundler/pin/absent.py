"""Imports that nothing installed supplies: a declared requirement may, but no name is guessed."""

from __future__ import annotations

from collections.abc import Sequence

from packaging.utils import canonicalize_name

from bundler.pin.declared import Declaration, Declared
from bundler.scan.findings import Findings, Severity, Site
from bundler.scan.installed import OUR_DISTRIBUTION
from bundler.scan.source.facts import Need
from bundler.scan.verdicts import Absent
from bundler.scan.workspace import Workspace


def cover_absent_imports(
    workspace: Workspace, absent: Sequence[Absent], declared: Declared, findings: Findings
) -> list[tuple[Declaration, Site]]:
    """Reports what stays uncovered, and gives the project's dependencies that must be pinned."""

    def uninstalled(declarations: Sequence[Declaration]) -> dict[str, Declaration]:
        found = workspace.finder.installed.get
        return {d.key: d for d in declarations if not found(d.key) and d.key != OUR_DISTRIBUTION}

    required, offered = uninstalled(declared.required), uninstalled(declared.offered)
    chosen, unmatched, matched = [], [], set()
    for missing in absent:
        key = canonicalize_name(
            missing.name.partition(".")[0] if missing.need < Need.MAYBE else missing.name
        )
        if declaration := required.get(key) or offered.get(key):
            matched.add(key)
            chosen.append((declaration, missing.site))
        elif missing.need >= Need.MAYBE:
            unmatched.append(missing)
    spare_required = [d for key, d in required.items() if key not in matched]
    spare = [d for key, d in (offered | required).items() if key not in matched]
    is_vouched_for = len({missing.name for missing in unmatched}) <= len(spare_required)
    # One report for each module, at the place where it is surest to be needed.
    surest: dict[str, Absent] = {}
    for missing in sorted(unmatched, key=lambda missing: -missing.need):
        surest.setdefault(missing.name, missing)
    for missing in surest.values():
        candidates = spare_required if is_vouched_for else spare
        if not candidates:
            _report_missing(missing, workspace, findings)
            continue
        chosen += [(declaration, missing.site) for declaration in candidates]
        names = " or ".join(declaration.requirement.name for declaration in candidates)
        message = f"imports {missing.name!r}, which is not installed; {names} is taken to supply it"
        hint = (
            None if is_vouched_for else "install the project's dependencies, or --require its own"
        )
        severity: Severity = "note" if is_vouched_for else "warning"
        findings.report(severity, "assumed-import", missing.site, message, hint)
    return chosen


def _report_missing(missing: Absent, workspace: Workspace, findings: Findings) -> None:
    subject = "imports" if missing.site.file else "the pickled arguments or globals need"
    message = f"{subject} {missing.name!r}, which is neither in this project nor installed"
    hint = "install it here, or name its distribution: --require NAME"
    if missing.near:
        hint = f"{missing.near} Otherwise {hint}"
    if missing.need is Need.CERTAIN:
        hint += f" (looked in {workspace.environment.python.removesuffix('/bin/python')})"
        findings.report("error", "missing-import", missing.site, message, hint)
    else:
        hint += f"; if the job never gets there, --exclude {missing.name}"
        findings.report("warning", "missing-import", missing.site, message, hint)
