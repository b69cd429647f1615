"""The scan from end to end: from the entry to every file and distribution that it needs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from bundle_runner.manifest import Entry
from bundler.scan import local_installs
from bundler.scan.data import Data
from bundler.scan.findings import Findings, Site
from bundler.scan.hazards import report_hazards
from bundler.scan.imports import Unit, Walk
from bundler.scan.installed import Distribution
from bundler.scan.layout import Cargo, Layout, home_of, lay_out
from bundler.scan.slim import slice_module
from bundler.scan.source.facts import Facts, Need, PathUse
from bundler.scan.source.names import absolute
from bundler.scan.verdicts import Absent, judge
from bundler.scan.workspace import Workspace


@dataclass(frozen=True)
class Fragment:
    """The parts of a script or of a notebook's cell that the function uses."""

    file: Path
    whole: bytes
    source: bytes  # With the other statements blanked.
    lines: frozenset[int]  # Those that can run in the job.


@dataclass(frozen=True)
class Extras:
    """What the pickled function and arguments need, beyond what the entry's source shows."""

    modules: Mapping[str, str] = field(default_factory=dict)  # With the reason for each.
    names: frozenset[str] = frozenset()  # As module.qualname.
    globals: frozenset[str] = frozenset()  # Likewise.
    fragments: tuple[Fragment, ...] = ()
    global_paths: Mapping[str, str] = field(default_factory=dict)  # Texts, by who holds them.
    argument_paths: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Scan:
    layout: Layout
    distributions: dict[str, Distribution]
    absent: list[Absent]
    signs: dict[str, Site]
    unneeded: frozenset[str]  # Distributions whose imports `--slim` would drop.
    has_extensions: bool
    has_platform_branches: bool


def scan(workspace: Workspace, entry: Entry, extras: Extras, findings: Findings) -> Scan:
    module = workspace.finder.find(entry.module) if entry.kind != "pickled" else None
    can_slice = module is not None and module.kind == "source"
    wanted = {entry.qualname.partition(".")[0]} | {
        name.removeprefix(f"{entry.module}.").partition(".")[0]
        for name in extras.names | extras.globals
        if name.startswith(f"{entry.module}.")
    }
    walk = Walk(workspace, findings)
    if workspace.content.slim and can_slice:
        _slim(walk, entry, extras, wanted)
    _walk(walk, entry, extras)
    absent = judge(walk, (f"module:{entry.module}", entry.qualname))
    report_hazards(walk, entry)
    data = _gather_data(walk, extras)
    cargoes = [*_code_cargoes(walk), *data.cargoes.values()]
    for distribution in walk.distributions.values():
        if distribution.local_source:
            cargoes += local_installs.cargoes_of(distribution)
    signs: dict[str, Site] = {}
    for unit in walk.units.values():
        for sign, line in unit.facts.signs.items():
            signs.setdefault(sign, unit.site(line))
    for link in walk.links:
        for name in (
            link.statement.module,
            *(f"{link.statement.module}.{n}" for n in link.statement.names),
        ):
            if link.target.startswith("dist:"):
                signs.setdefault(f"import {name}", link.site)
    is_hinted = can_slice and not workspace.content.slim and bool(walk.distributions)
    return Scan(
        lay_out(workspace, cargoes, data.folders),
        walk.distributions,
        absent,
        signs,
        _unneeded(walk, entry, wanted) if is_hinted else frozenset(),
        _check_extensions(workspace, cargoes, findings),
        any("platform" in i.why_never for u in walk.units.values() for i in u.facts.imports),
    )


def _walk(walk: Walk, entry: Entry, extras: Extras) -> None:
    workspace, root = walk.workspace, walk.findings.root
    if entry.kind != "pickled":
        walk.require(entry.module, root, "is defined there")
    for fragment in extras.fragments:
        unit = Unit(
            f"file:{fragment.file}", fragment.file, fragment.source, _facts(workspace, fragment)
        )
        walk.findings.link(root, unit.node, "uses code from it")
        walk.add_unit(unit)
    walk.run()  # First, as its edits of `sys.path` may be what finds the others.
    for name, why in extras.modules.items():
        walk.require(name, root, why)
    for file, pattern in workspace.selection.included.items():
        for name in workspace.finder.names_of(file)[:1] if file.suffix == ".py" else ():
            walk.require(name, root, f"--include {pattern}", Need.MAYBE)
    count = -1
    while count != len(walk.units):
        walk.run()
        count = len(walk.units)
        local_installs.follow_metadata(walk)
    _link_globals(walk, entry)


def _facts(workspace: Workspace, fragment: Fragment) -> Facts:
    """Read from the whole file, which binds the names, and cut down to the lines that run."""
    facts, lines = workspace.parser.facts(fragment.whole, is_main=True), fragment.lines
    listed = {
        name: [item for item in items if item.line in lines]
        for name, items in vars(facts).items()
        if isinstance(items, list)
    }
    signs = {sign: line for sign, line in facts.signs.items() if line in lines}
    return replace(facts, signs=signs, **listed)  # type: ignore[arg-type]


def _link_globals(walk: Walk, entry: Entry) -> None:
    """Ties the function itself to the imports behind the globals that it reads."""
    unit = walk.units.get(f"module:{entry.module}")
    if unit is None or unit.module is None:
        return
    for name in entry.reads:
        meaning = absolute(unit.facts.aliases.get(name, ""), unit.module.package)
        for link in walk.links if meaning else ():
            imported = absolute(link.statement.module, unit.module.package) or "?"
            is_behind = f"{meaning}.".startswith(f"{imported}.") or imported.startswith(
                f"{meaning}."
            )
            is_named = (
                not link.statement.names or str(meaning).rpartition(".")[2] in link.statement.names
            )
            if link.site.node == unit.node and is_behind and is_named:
                site = link.site._replace(node=walk.findings.root.node)
                walk.findings.link(site, link.target, f"reads {name}")


def _slim(walk: Walk, entry: Entry, extras: Extras, wanted: set[str]) -> None:
    workspace, node = walk.workspace, f"module:{entry.module}"
    module = workspace.finder.find(entry.module)
    assert module
    cut = slice_module(workspace, module, wanted, look_deeper=True)
    trial = Walk(workspace, Findings(entry.name, workspace.project), {entry.module: cut.source})
    _walk(trial, entry, extras)
    for link in trial.links:
        if link.target == node and link.site.file and link.site.node != node:
            message = f"imports {entry.module}, so --slim leaves that whole"
            walk.findings.report("note", "slim-whole", link.site, message)
            return
    walk.rewritten = trial.rewritten
    whole = Walk(workspace, Findings(entry.name, workspace.project))
    _walk(whole, entry, extras)
    for reason in whole.findings.reasons.values():
        walk.findings.leave_out(reason.site, reason.target, "--slim: the function cannot reach it")
    for statement in cut.unused_imports:
        found = workspace.finder.find(statement.module) if statement.module[0] != "." else None
        if found and found.kind == "installed":
            message = f"imports {statement.module} and never uses it, so --slim drops it"
            hint = "if it is there for a side effect, mark the line with # noqa"
            walk.findings.report(
                "note", "slim-unused", Site(node, module.file, statement.line), message, hint
            )


def _unneeded(walk: Walk, entry: Entry, wanted: set[str]) -> frozenset[str]:
    workspace, node = walk.workspace, f"module:{entry.module}"
    module = workspace.finder.find(entry.module)
    assert module
    if any(link.target == node != link.site.node and link.site.file for link in walk.links):
        return frozenset()
    cut = slice_module(workspace, module, wanted, look_deeper=False)
    kept = workspace.parser.facts(cut.source, bool(module.folders)).imports
    staying = {(statement.module, statement.line) for statement in kept}
    dropped, used = set[str](), set[str]()
    for link in walk.links:
        is_cut = link.site.node == node and (link.statement.module, link.site.line) not in staying
        (dropped if is_cut else used).add(link.target)
    return frozenset(target[5:] for target in dropped - used if target.startswith("dist:"))


def _gather_data(walk: Walk, extras: Extras) -> Data:
    workspace, findings = walk.workspace, walk.findings
    selection, project = workspace.selection, workspace.project
    data = Data(walk)
    code = {unit.file for unit in walk.units.values()}
    for file, pattern in selection.included.items():
        if selection.is_secret(file) and not selection.names_exactly(file):
            findings.leave_out(findings.root, f"file:{file}", "it may hold secrets")
            message = f"--include {pattern} passes by {project.show(file)}, which may hold secrets"
            findings.report("note", "secret-file", findings.root, message)
        elif file not in code:
            data.add(file, None, findings.root, f"--include {pattern}")
            if selection.is_secret(file):
                message = f"{project.show(file)} may hold secrets, and travels as --include asks"
                findings.report(
                    "warning", "secret-file", findings.root, message, "use --secret NAME"
                )
    data.gather()
    holder = Unit(findings.root.node, project.cwd / "_", b"", Facts())
    for text in extras.global_paths:
        data.follow(holder, PathUse(text, 0, "text"))
    data.check_size()
    carried = code | {file for _, file in data.cargoes}
    for text, holder_name in extras.argument_paths.items():
        file = Path(os.path.normpath(project.cwd / os.path.expanduser(text)))
        is_named = os.path.isfile(file) or (
            os.path.isdir(file) and not project.cwd.is_relative_to(file)
        )
        is_here = not os.path.isabs(text) and any(other.is_relative_to(file) for other in carried)
        if is_named and not is_here and not selection.excludes(file):
            message = f"{holder_name} names {text}, which exists here and does not travel"
            hint = "--include it and give a relative path; if the host has it, --exclude it"
            findings.report("warning", "argument-file", findings.root, message, hint)
    return data


def _code_cargoes(walk: Walk) -> list[Cargo]:
    return [
        Cargo(unit.file, None, unit.source)
        if unit.module is None
        else Cargo(
            unit.file,
            home_of(walk.workspace, unit.file, walk.relative_roots),
            unit.source,
            unit.module.name,
        )
        for unit in walk.units.values()
    ]


def _check_extensions(workspace: Workspace, cargoes: list[Cargo], findings: Findings) -> bool:
    compiled = [
        c for c in cargoes if c.file.suffix in (".so", ".pyd", ".dylib") and (c.module or c.home)
    ]
    here, target = workspace.environment.machine, workspace.target
    for cargo in compiled:
        fits_python = here.python == target.python or ".cpython-" not in cargo.file.name
        if here.platform != target.platform or not fits_python:
            message = (
                f"is compiled for {here.platform} and Python {here.python}, "
                f"and the bundle is for {target.platform} and Python {target.python}"
            )
            hint = "publish the package to an index or a git URL and install it from there"
            site = Site(f"module:{cargo.module}", cargo.file)
            findings.report("error", "foreign-extension", site, message, hint)
    return bool(compiled)
