"""The scan from end to end: from the entry to every file and distribution that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats.manifest import (
    Entry,
    Extension,
    HostInput,
    HostProgram,
    SureImport,
    Variable,
)
from bundle_runner.frozen import frozen
from bundler.scan import host_needs
from bundler.scan.data.collect import Collector
from bundler.scan.data.policy import Evidence
from bundler.scan.data.reporting import host_inputs, note_outputs, report_data
from bundler.scan.declared import Declared, read_declared, requiring, with_required
from bundler.scan.entries.command import CommandResolver
from bundler.scan.entries.console_scripts import launcher_of
from bundler.scan.entries.programs import Invocation, Script
from bundler.scan.extensions import host_builds, is_compiled
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.hazards import lower_unlikely_warnings, report_hazards
from bundler.scan.imports import Walk
from bundler.scan.layout import BundledFile, Layout, SearchPath, home_of, launcher_file, lay_out
from bundler.scan.missing_imports import Absent, report_failed_imports
from bundler.scan.modules.installed import Distribution
from bundler.scan.processes import Processes
from bundler.scan.reach import Reach
from bundler.scan.roots import Extras, files_of, walk_from_roots
from bundler.scan.slim import apply_slim, unneeded_distributions
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import to_glob
from bundler.scan.widening.widen import reason_to_widen, widen, widening_triggers
from bundler.scan.workspace import Workspace


@frozen
class UsedDistributions:
    """Those that the code imports, and signs of others that they load."""

    distributions: dict[str, Distribution]
    signs: dict[str, UseSite]  # Of dependencies that no import shows.


@frozen
class Widening:
    reason: str
    file_count: int


@frozen
class Scan:
    """All that a scan found: the files, the distributions, and what the host must have."""

    layout: Layout
    declared: Declared
    needed: UsedDistributions
    optional: UsedDistributions  # What only strings and widening bring.
    absent: list[Absent]
    unneeded: set[str]  # Distributions whose imports `--slim` would drop.
    is_portable: bool  # The files would be the same, and would run, on any platform.
    widening: Widening | None
    sure_imports: tuple[SureImport, ...]
    host_programs: tuple[HostProgram, ...]
    venv_links: tuple[str, ...]
    other_programs: tuple[str, ...]  # All that it may start, and that nothing installed supplies.
    extensions: tuple[Extension, ...]
    variables: tuple[Variable, ...]
    host_inputs: tuple[HostInput, ...]
    globs: tuple[str, ...]
    used_data: frozenset[Path]  # The files that the code may list or compare.
    reads_stdin: bool
    reads_times: bool  # The project's code or scripts ask when a file was changed.


def scan(workspace: Workspace, entry: Entry, extras: Extras, findings: Findings) -> Scan:
    declared = read_declared(workspace)
    found = workspace.finder.find(entry.module) if entry.kind in ("function", "method") else None
    module = found if found and found.kind == "source" else None
    function = None if entry.command else Walk(workspace, findings)
    if function and module and workspace.content.slim:
        apply_slim(function, module, entry, extras)
    processes = _walk_processes(workspace, findings, entry, extras, function, declared)
    commands = processes.commands
    collector = Collector(workspace, findings, processes, extras)
    collector.collect()

    names = (*entry.qualname.split("."), *(n for name in extras.names for n in name.split(".")))
    reach = Reach(processes.walks, names)
    triggers = widening_triggers(workspace, processes, collector)
    reason = reason_to_widen(workspace, findings, extras, triggers, reach)
    widened = widen(processes, collector, declared) if reason else None
    report_data(collector, reach)
    if widened:
        note_outputs(collector)
    absent = [
        each
        for walk in processes.walks
        for each in report_failed_imports(walk, processes.certainty(walk))
    ]
    for walk in processes.walks:
        report_hazards(walk, entry)
    if workspace.scope != "minimal":
        lower_unlikely_warnings(findings, processes, reach)

    optional = [collector.optional, *([widened.walk] if widened else [])]
    files = [file for walk in processes.walks for file in _code_files(walk)]
    _refuse_tokens(processes, collector)
    compiled = [f for f in (*files, *collector.data.files.values()) if is_compiled(f)]
    needed = _needs(processes.walks, {})
    builds = host_builds(compiled, needed.distributions, workspace, findings)
    declared = requiring(declared, (r for each in builds for r in each.requirements), workspace)
    files += list(_optional_code_files(optional, files, collector))
    files += collector.data.files.values()
    files += [file for each in builds for file in (*each.inputs, *each.metadata)]
    files = [replace(f, is_program=True) if f.file in commands.executables else f for f in files]
    files += [launcher_file(name, source) for name, source in commands.launchers.items()]
    search = _search_path(workspace, processes, function, is_widened=bool(widened))
    links = commands.venv_links
    relative_data = (path for path, is_relative in workspace.selection.data.items() if is_relative)
    folders = collector.data.folders | {path.parent for path in (*links, *relative_data)}
    layout = lay_out(workspace, files, folders, search)
    if on_path := _launchers_for_path(layout, commands):
        layout = lay_out(workspace, files + on_path, folders, search)
    replaced = {item.file for each in builds for item in each.replaced}
    kept = {source: item for source, item in layout.sources.items() if item.file not in replaced}
    is_hinted = not workspace.content.slim and not widened
    return Scan(
        layout=replace(layout, sources=kept),
        declared=with_required(
            declared,
            workspace,
            _scripts(processes, module.file if module else None, extras),
            commands.requirements,
        ),
        needed=needed,
        optional=_needs(optional, widened.signs if widened else {}),
        absent=absent,
        unneeded=unneeded_distributions(function, module, entry, extras)
        if function and module and is_hinted
        else set(),
        is_portable=not (compiled or commands.has_binary)
        and not any(u.facts.depends_on_platform for u in processes.units),
        widening=Widening(reason, widened.file_count) if reason and widened else None,
        sure_imports=host_needs.sure_imports(processes, findings),
        host_programs=host_needs.host_programs(processes, findings),
        venv_links=tuple(sorted(link.relative_to(layout.base).as_posix() for link in links)),
        other_programs=tuple(commands.other_programs),
        extensions=tuple(each.as_stored(layout.base) for each in builds),
        variables=collector.variables.listed(layout.base),
        host_inputs=host_inputs(collector, reach),
        globs=_as_places(collector.path_notes.globs, layout.base, workspace),
        used_data=frozenset(collector.data.used),
        reads_times=host_needs.reads_times(processes, extras.commands),
        reads_stdin=host_needs.reads_stdin(processes, extras.commands),
    )


def _walk_processes(
    workspace: Workspace,
    findings: Findings,
    entry: Entry,
    extras: Extras,
    function: Walk | None,
    declared: Declared,
) -> Processes:
    offered = frozenset(each.key for each in declared.offered)
    commands = CommandResolver(workspace, findings, offered, extras.job.env, not extras.job.workdir)
    processes = Processes(workspace, findings, commands)
    if function:
        walk_from_roots(function, entry, extras)
        processes.add_function(function, (GraphNode.module(entry.module), entry.qualname))
    need, variables = (
        Necessity.MAYBE if extras.job.relies_on_host else Necessity.CERTAIN,
        extras.job.env,
    )
    for words in extras.commands:
        start = Invocation(
            words, findings.root, workspace.project.cwd, need, variables.get("PYTHONPATH", "")
        )
        commands.add(replace(start, settings=tuple(variables.items())))
    processes.run()
    if not function:
        walk_from_roots(processes.main_walk(), entry, extras)
        processes.run()
    return processes


def _refuse_tokens(processes: Processes, collector: Collector) -> None:
    installed, root = collector.data.workspace.finder.installed, collector.data.findings.root
    for unit in {unit.file: unit for unit in processes.units}.values():
        is_own = not installed.site_of(unit.file) and not is_compiled(BundledFile(unit.file))
        if is_own and unit.kind != "inline":
            collector.data.may_travel(unit.file, Evidence.INPUT, root, unit.source)


def _as_places(patterns: Iterable[Path], base: Path, workspace: Workspace) -> tuple[str, ...]:
    inside = (p for p in patterns if p.is_relative_to(base) and not workspace.selection.is_data(p))
    return tuple(sorted(to_glob(pattern.relative_to(base).as_posix()) for pattern in inside))


def _launchers_for_path(layout: Layout, commands: CommandResolver) -> list[BundledFile]:
    programs = set(commands.on_path.values())
    return [
        launcher_file(item.file.name, launcher_of(source.place))
        for source, item in (layout.sources.items() if programs else ())
        if item.file in programs
    ]


def _scripts(processes: Processes, module_file: Path | None, extras: Extras) -> list[Path]:
    """The entry's own files, which may declare requirements."""
    fragments = [part.file for part in extras.fragments if part.file.exists()]
    own = [module_file] if module_file else fragments[:1]
    sure = (p.code for p in processes.commands.programs if p.need is Necessity.CERTAIN)
    return list(dict.fromkeys([*own, *(code.file for code in sure if isinstance(code, Script))]))


def _search_path(
    workspace: Workspace, processes: Processes, function: Walk | None, is_widened: bool
) -> SearchPath:
    environment, project, finder = workspace.environment, workspace.project, workspace.finder
    editable = [folder for folder in environment.path if not finder.installed.site_of(folder / "_")]
    editable += [place.parent for name, (place, _) in finder.hooked.items() if place.stem == name]
    listed = {
        *environment.first,
        *editable,
        *processes.fallback_roots,
        *(finder.roots if function else ()),
    }
    implicit = {folder for walk in processes.walks for folder in walk.relative_roots} - listed
    if function is None:
        return SearchPath(environment.first, editable, implicit, is_for_command=True)
    if not is_widened:
        return SearchPath((), (), implicit, is_for_command=False)
    # A module whose name is computed may lie in any folder that is searched locally.
    front = [*environment.first, project.cwd, project.root]
    back = [folder for folder in finder.roots if not finder.installed.site_of(folder / "_")]
    return SearchPath(front, back, implicit, is_for_command=False)


def _code_files(walk: Walk) -> Iterator[BundledFile]:
    for unit in walk.units.values():
        if unit.module:
            home = home_of(walk.workspace, unit.file, walk.relative_roots)
            yield BundledFile(unit.file, home, unit.source, unit.module.name)
        elif unit.kind != "inline":
            yield BundledFile(unit.file, None, unit.source)
    for distribution in walk.distributions.values():
        if distribution.local_source:
            yield from files_of(distribution)


def _optional_code_files(
    walks: Sequence[Walk], needed: list[BundledFile], collector: Collector
) -> Iterator[BundledFile]:
    taken = {item.file for item in needed}
    for item in [item for walk in walks for item in _code_files(walk) if item.file not in taken]:
        is_metadata = item.file.parent.suffix == ".dist-info"
        data, is_excluded = collector.data, collector.data.workspace.selection.excludes(item.file)
        root = data.findings.root
        if is_metadata or (
            not is_excluded and data.may_travel(item.file, Evidence.PATH, root, item.content)
        ):
            yield item


def _needs(walks: Sequence[Walk], more_signs: dict[str, UseSite]) -> UsedDistributions:
    distributions = {key: each for walk in walks for key, each in walk.distributions.items()}
    signs = [sign for walk in walks for sign in _signs(walk)]
    return UsedDistributions(distributions, more_signs | dict(reversed(signs)))


def _signs(walk: Walk) -> Iterator[tuple[str, UseSite]]:
    for unit in walk.units.values():
        yield from ((sign, unit.site(line)) for sign, line in unit.facts.signs.items())
    for site, statement, target in walk.links:
        if target.kind == "dist":
            for name in ("", *statement.names):
                yield f"import {statement.module}.{name}".rstrip("."), site
