"""Imports that nothing installed supplies: a declared requirement may, but no name is guessed."""

from __future__ import annotations

import difflib
import zipfile
from collections.abc import Iterable, Sequence

from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.venvs.indexes import Indexes
from bundler.pin.resolvers import NoIndex
from bundler.pin.wheels import fetch_wheel
from bundler.scan.declared import Declaration, Declared
from bundler.scan.findings import Findings, Site
from bundler.scan.missing_imports import Absent
from bundler.scan.modules.installed import OUR_DISTRIBUTION
from bundler.scan.source.facts import Need
from bundler.scan.workspace import Workspace

_MOST_WHEELS_OPENED = 8


def cover_absent_imports(
    workspace: Workspace, absent: Sequence[Absent], declared: Declared, findings: Findings
) -> list[tuple[Declaration, Site]]:
    """Reports what stays uncovered, and gives the declarations that supply the rest."""

    def uninstalled(declarations: Iterable[Declaration]) -> dict[str, Declaration]:
        found = workspace.finder.installed.get
        return {d.key: d for d in declarations if not found(d.key) and d.key != OUR_DISTRIBUTION}

    plain = uninstalled((*declared.offered, *declared.required))
    everything = uninstalled(declared.optional) | plain
    # Each module once, at the place where it is surest to be needed.
    surest = {missing.name: missing for missing in sorted(absent, key=lambda m: m.need)}
    chosen, unsupplied = [], []
    for name, missing in sorted(surest.items()):
        if missing.need < Need.MAYBE:
            supplier = plain.get(canonicalize_name(name.partition(".")[0]))
        else:
            supplier = everything.get(canonicalize_name(name))
            supplier = supplier or _by_files(name, everything, declared, workspace)
            unsupplied += [missing] * (supplier is None)
        chosen += [(supplier, missing.site)] if supplier else []
    suppliers = {declaration.key for declaration, _ in chosen}
    # One of these may bring it as a dependency of its own, or have no wheel to look into.
    spare = [d for key, d in plain.items() if key not in suppliers] or list(plain.values())
    for missing in unsupplied:
        if spare:
            chosen += [(declaration, missing.site) for declaration in spare]
            names = " or ".join(declaration.requirement.name for declaration in spare)
            message = f"imports {missing.name!r}, which is not installed; {names} may bring it"
            hint = "install the project's dependencies, or --require the one that holds it"
            findings.report("warning", "assumed-import", missing.site, message, hint)
        else:
            _report_missing(missing, workspace, findings)
    return chosen


def _by_files(
    module: str, candidates: dict[str, Declaration], declared: Declared, workspace: Workspace
) -> Declaration | None:
    """Looks into wheels. Likeness of names only decides which to open first."""
    path = module.replace(".", "/")
    for key in difflib.get_close_matches(module.lower(), candidates, _MOST_WHEELS_OPENED, cutoff=0):
        requirement = candidates[key].requirement
        is_open = key in declared.locked and not requirement.specifier and not requirement.url
        line = f"{key}=={declared.locked[key]}" if is_open else str(requirement).partition(";")[0]
        try:
            wheel = fetch_wheel(line, workspace.target, Indexes.of_this_machine(), may_build=False)
        except NoIndex:
            return None
        except BundleError:
            continue
        with zipfile.ZipFile(wheel) as archive:
            if any(name.startswith((f"{path}/", f"{path}.")) for name in archive.namelist()):
                return candidates[key]
    return None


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
