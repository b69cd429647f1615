"""The scan from end to end: from the entry to every file and distribution that it needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bundle_runner.formats.manifest import Entry
from bundler.scan.data.collect import collect_data
from bundler.scan.findings import Findings, Site
from bundler.scan.hazards import report_hazards
from bundler.scan.imports import Walk
from bundler.scan.layout import BundledFile, Layout, home_of, lay_out
from bundler.scan.local_installs import files_of
from bundler.scan.missing_imports import Absent, judge
from bundler.scan.modules.installed import Distribution
from bundler.scan.roots import Extras, walk_from_roots
from bundler.scan.slim.slimming import apply_slim, unneeded_distributions
from bundler.scan.workspace import Workspace

_COMPILED = (".so", ".pyd", ".dylib")


@dataclass(frozen=True)
class Scan:
    layout: Layout
    distributions: dict[str, Distribution]
    absent: list[Absent]
    signs: dict[str, Site]  # Of dependencies that no import shows.
    unneeded: set[str]  # Distributions whose imports `--slim` would drop.
    is_portable: bool  # The files would be the same, and would run, on any platform.


def scan(workspace: Workspace, entry: Entry, extras: Extras, findings: Findings) -> Scan:
    found = workspace.finder.find(entry.module) if entry.kind != "pickled" else None
    module = found if found and found.kind == "source" else None
    walk = Walk(workspace, findings)
    if module and workspace.content.slim:
        apply_slim(walk, module, entry, extras)
    walk_from_roots(walk, entry, extras)
    data = collect_data(walk, extras)
    absent = judge(walk, (f"module:{entry.module}", entry.qualname))
    report_hazards(walk, entry)

    bundled = [*_code_files(walk), *data.files.values()]
    compiled = [c for c in bundled if c.file.suffix in _COMPILED and (c.module or c.home)]
    _check_compiled(compiled, workspace, findings)
    skipped = (i.why_never for unit in walk.units.values() for i in unit.facts.imports)
    is_hinted = not workspace.content.slim
    return Scan(
        layout=lay_out(workspace, bundled, data.folders),
        distributions=walk.distributions,
        absent=absent,
        signs=dict(reversed(list(_signs(walk)))),
        unneeded=unneeded_distributions(walk, module, entry, extras)
        if module and is_hinted
        else set(),
        is_portable=not compiled and not any("platform" in why for why in skipped),
    )


def _code_files(walk: Walk) -> Iterator[BundledFile]:
    for unit in walk.units.values():
        if unit.module:
            home = home_of(walk.workspace, unit.file, walk.relative_roots)
            yield BundledFile(unit.file, home, unit.source, unit.module.name)
        else:
            yield BundledFile(unit.file, None, unit.source)
    for distribution in walk.distributions.values():
        if distribution.local_source:
            yield from files_of(distribution)


def _signs(walk: Walk) -> Iterator[tuple[str, Site]]:
    for unit in walk.units.values():
        yield from ((sign, unit.site(line)) for sign, line in unit.facts.signs.items())
    for site, statement, target in walk.links:
        if target.startswith("dist:"):
            for name in ("", *statement.names):
                yield f"import {statement.module}.{name}".rstrip("."), site


def _check_compiled(compiled: list[BundledFile], workspace: Workspace, findings: Findings) -> None:
    here, target = workspace.environment.machine, workspace.target
    for item in compiled:
        fits_python = here.python == target.python or ".cpython-" not in item.file.name
        if here.platform != target.platform or not fits_python:
            message = (
                f"is compiled for {here.platform} and Python {here.python}, "
                f"and the bundle is for {target.platform} and Python {target.python}"
            )
            hint = "publish the package to an index or a git URL, and install it from there"
            site = Site(f"module:{item.module}", item.file)
            findings.report("error", "foreign-extension", site, message, hint)
