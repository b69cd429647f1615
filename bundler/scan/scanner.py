"""The scan from end to end: from the entry to every file and distribution that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_runner.formats.manifest import (
    Entry,
    Extension,
    JobScript,
)
from bundle_runner.frozen import frozen
from bundler.scan.data.collect import Collector
from bundler.scan.data.policy import Evidence
from bundler.scan.data.reporting import note_outputs, report_data
from bundler.scan.declared import Declared, asked_by_command, read_declared, requiring, with_scripts
from bundler.scan.entries.command import CommandResolver
from bundler.scan.entries.command_needs import CommandNeeds, ProgramArgument, launcher_of
from bundler.scan.entries.programs import Invocation, Script
from bundler.scan.extensions import HostBuild, host_builds, is_compiled
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.hazards import lower_unlikely_warnings, report_hazards
from bundler.scan.host_needs import HostNeeds, host_needs
from bundler.scan.imports import Walk
from bundler.scan.layout import BundledFile, Layout, SearchPath, home_of, launcher_file, lay_out
from bundler.scan.missing_imports import Absent, report_failed_imports
from bundler.scan.modules.finder import Module
from bundler.scan.modules.installed import Distribution
from bundler.scan.processes import Processes, Reach
from bundler.scan.roots import Extras, files_of, walk_from_roots
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import to_glob
from bundler.scan.units import MODEL_LIBRARIES, PARSERS, imported_by
from bundler.scan.widening import (
    Widening,
    optional_libraries,
    reason_to_widen,
    widen,
    widening_triggers,
)
from bundler.scan.workspace import Workspace

if TYPE_CHECKING:
    from bundler.scan.evaluation.program import LibraryCall
    from bundler.scan.job_scripts.description import ScriptNeeds

_SIGNS_OF_MODELS = (b".from_pretrained(", b"torch.hub.", b"model_zoo")


@frozen
class UsedDistributions:
    """Those that the code imports, and signs of others that they load."""

    distributions: dict[str, Distribution]
    signs: dict[str, UseSite]  # Of dependencies that no import shows.


@frozen
class Scan:
    """All that a scan found: the files, the distributions, and what the host must have."""

    layout: Layout
    script: JobScript | None
    declared: Declared
    needed: UsedDistributions
    optional: UsedDistributions  # What only strings and widening bring.
    absent: list[Absent]
    unneeded: set[str]  # Distributions whose imports `--slim` would drop.
    widening: Widening | None
    extensions: tuple[Extension, ...]
    host: HostNeeds
    globs: tuple[str, ...]
    used_data: frozenset[Path]  # The files that the code may list or compare.
    listings: dict[Path, frozenset[Path]]  # Those of them that each folder or glob brings.
    downloads: list[tuple[LibraryCall, UseSite]]
    settings: list[ProgramArgument]  # The strings of the command and of its configs.
    defaults: list[ProgramArgument]  # The code's own, for the keys that those leave alone.


def scan(workspace: Workspace, entry: Entry, extras: Extras, findings: Findings) -> Scan:
    declared, module = read_declared(workspace), _entry_module(workspace, entry)
    function = None if entry.command else Walk(workspace, findings, dict(extras.sources))
    if function and module and workspace.content.slim:
        from bundler.scan.slim import apply_slim

        apply_slim(function, module, entry, extras)
    processes = _walk_processes(workspace, findings, entry, extras, function, declared)
    collector = Collector(workspace, findings, processes, extras)
    collector.collect()
    downloads = _evaluate(entry, extras, processes, collector)

    names = (*entry.qualname.split("."), *(n for name in extras.names for n in name.split(".")))
    reach = Reach(processes.walks, names)
    triggers = widening_triggers(workspace, processes, collector)
    reason = reason_to_widen(workspace, findings, extras, triggers, reach)
    widening = widen(processes, collector, declared, reason) if reason else None
    if workspace.files.ignores_case:
        from bundler.scan.data.spellings import settle_spellings

        settle_spellings(collector)
    absent = _report(entry, processes, collector, reach, bool(widening))

    optional = [collector.optional, widening.walk if widening else optional_libraries(processes)]
    needed = _needs(processes.walks, {})
    files, builds, has_compiled = _files(processes, collector, optional, needed)
    search = _search_path(workspace, processes, function, is_widened=bool(widening))
    script_needs = _script_needs(extras, processes, collector)
    layout = _layout(workspace, files, builds, search, processes.commands, collector)

    commands = processes.commands
    asked = [*asked_by_command(workspace, commands.requirements, commands.requirement_groups)]
    asked += (requirement for each in builds for requirement in each.requirements)
    declared = with_scripts(declared, workspace, _scripts(processes, module, extras))
    unneeded: set[str] = set()
    if function and module and not (workspace.content.slim or widening):
        from bundler.scan.slim import unneeded_distributions

        unneeded = unneeded_distributions(function, module, entry, extras)
    host = host_needs(processes, collector, reach, extras.commands, layout.base, has_compiled)
    script = None
    if script_needs:
        script = script_needs.described(layout.base)
        known = {each.pattern for each in host.inputs}
        more = (each for each in script_needs.sure_inputs() if each.pattern not in known)
        host = replace(host, inputs=(*host.inputs, *more))
    return Scan(
        script=script,
        layout=layout,
        declared=requiring(declared, asked, workspace),
        needed=needed,
        optional=_needs(optional, widening.signs if widening else {}),
        absent=absent,
        unneeded=unneeded,
        widening=widening,
        extensions=tuple(each.as_stored(layout.base) for each in builds),
        host=host,
        globs=_as_places(collector.path_notes.globs, layout.base, workspace),
        used_data=frozenset(collector.data.used),
        listings=collector.listings,
        downloads=downloads,
        settings=collector.settings(),
        defaults=collector.defaults() if downloads else [],
    )


def _evaluate(
    entry: Entry, extras: Extras, processes: Processes, collector: Collector
) -> list[tuple[LibraryCall, UseSite]]:
    """Checks the commands against their parsers, and returns the calls that download."""
    units = list(processes.units)
    may_read = any(unit.facts.reads_computed_path for unit in units)
    may_read |= bool(collector.path_notes.absent)
    imported = imported_by(units)
    loads_models = bool(MODEL_LIBRARIES & (imported | {n.split(".")[0] for n in extras.modules}))
    loads_models |= any(sign in unit.source for unit in units for sign in _SIGNS_OF_MODELS)
    if not (may_read or loads_models or imported & PARSERS):
        return []
    from bundler.scan.evaluation.checks import Checker

    checker = Checker(processes, extras, loads_models, may_read)
    checker.check(entry)
    collector.run()  # A model may be a package, and a `_target_` a module.
    return checker.downloads


def check_command(workspace: Workspace, entry: Entry, extras: Extras, findings: Findings) -> None:
    """Reports only what a command's own parser or configs would refuse."""
    from bundler.scan.evaluation.checks import Checker

    processes = _walk_processes(workspace, findings, entry, extras, None, read_declared(workspace))
    Checker(processes, extras, loads_models=False, may_read=False).check(entry)
    findings.problems = {
        problem: None for problem in findings.problems if problem.code == "command"
    }


def _script_needs(extras: Extras, processes: Processes, collector: Collector) -> ScriptNeeds | None:
    if not (extras.script and processes.resolver.portable):
        return None
    from bundler.scan.job_scripts.description import ScriptNeeds

    needs = ScriptNeeds(extras.script, processes.resolver.portable, processes, collector)
    # A link beside the project needs the folder above it in the job's layout.
    root = collector.data.workspace.project.root
    if any(not path.is_relative_to(root) for path in needs.paths.linked):
        collector.data.folders.add(root.parent)
    return needs


def _entry_module(workspace: Workspace, entry: Entry) -> Module | None:
    """Returns None unless the entry is a function in a source file that travels."""
    found = workspace.finder.find(entry.module) if entry.kind in ("function", "method") else None
    return found if found and found.kind == "source" else None


def _walk_processes(
    workspace: Workspace,
    findings: Findings,
    entry: Entry,
    extras: Extras,
    function: Walk | None,
    declared: Declared,
) -> Processes:
    commands = CommandResolver(workspace, findings, declared, extras.job)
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
        start = replace(start, settings=tuple(variables.items()))
        if extras.script and words[:2] == extras.commands[0][:2]:
            commands.add_job_script(start, extras.script)
        else:
            commands.add(start)
    processes.run()
    if not function:
        walk_from_roots(processes.main_walk(), entry, extras)
        processes.run()
    return processes


def _report(
    entry: Entry, processes: Processes, collector: Collector, reach: Reach, is_widened: bool
) -> list[Absent]:
    """Reports all that is wrong, and returns the imports that a requirement may still supply."""
    report_data(collector, reach)
    if is_widened:
        note_outputs(collector)
    absent = []
    for walk in processes.walks:
        absent += report_failed_imports(walk, processes.certainty(walk))
    for walk in processes.walks:
        report_hazards(walk, entry)
    if collector.data.workspace.scope != "minimal":
        lower_unlikely_warnings(collector.data.findings, processes, reach)
    _refuse_tokens(processes, collector)
    return absent


def _refuse_tokens(processes: Processes, collector: Collector) -> None:
    installed, root = collector.data.workspace.finder.installed, collector.data.findings.root
    for unit in {unit.file: unit for unit in processes.units}.values():
        is_own = not installed.site_of(unit.file) and not is_compiled(BundledFile(unit.file))
        if is_own and unit.kind != "inline":
            collector.data.may_travel(unit.file, Evidence.INPUT, root, unit.source)


def _files(
    processes: Processes, collector: Collector, optional: list[Walk], needed: UsedDistributions
) -> tuple[list[BundledFile], list[HostBuild], bool]:
    """The files that travel, what the host is to compile, and whether any file is compiled."""
    data, commands = collector.data, processes.commands
    files = [file for walk in processes.walks for file in _code_files(walk)]
    compiled = [f for f in (*files, *data.files.values()) if is_compiled(f)]
    builds = host_builds(compiled, needed.distributions, data.workspace, data.findings)
    files += list(_optional_code_files(optional, files, collector))
    files += data.files.values()
    files += [file for each in builds for file in (*each.inputs, *each.metadata)]
    files = [replace(f, is_program=True) if f.file in commands.executables else f for f in files]
    portable = processes.resolver.portable
    changed = dict(portable.changed_files()) if portable else {}
    files = [replace(f, content=changed[f.file]) if f.file in changed else f for f in files]
    files += [launcher_file(name, source) for name, source in commands.launchers.items()]
    return files, builds, bool(compiled)


def _layout(
    workspace: Workspace,
    files: list[BundledFile],
    builds: list[HostBuild],
    search: SearchPath,
    commands: CommandNeeds,
    collector: Collector,
) -> Layout:
    relative_data = (path for path, is_relative in workspace.selection.data.items() if is_relative)
    folders = collector.data.folders | {p.parent for p in (*commands.venv_links, *relative_data)}
    layout = lay_out(workspace, files, folders, search)
    if on_path := _launchers_for_path(layout, commands):
        layout = lay_out(workspace, files + on_path, folders, search)
    replaced = {item.file for each in builds for item in each.replaced}
    kept = {source: item for source, item in layout.sources.items() if item.file not in replaced}
    return replace(layout, sources=kept)


def _as_places(patterns: Iterable[Path], base: Path, workspace: Workspace) -> tuple[str, ...]:
    inside = (p for p in patterns if p.is_relative_to(base) and not workspace.selection.is_data(p))
    return tuple(sorted(to_glob(pattern.relative_to(base).as_posix()) for pattern in inside))


def _launchers_for_path(layout: Layout, commands: CommandNeeds) -> list[BundledFile]:
    programs = set(commands.on_path.values())
    return [
        launcher_file(item.file.name, launcher_of(source.place))
        for source, item in (layout.sources.items() if programs else ())
        if item.file in programs
    ]


def _scripts(processes: Processes, module: Module | None, extras: Extras) -> list[Path]:
    """The entry's own files, which may declare requirements."""
    fragments = [part.file for part in extras.fragments if part.file.exists()]
    own = [module.file] if module and module.file else fragments[:1]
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
    imports = [(link.site, link.statement) for link in walk.links if link.target.kind == "dist"]
    imports += [(miss.site, miss.statement) for miss in walk.misses]  # These may be declared.
    for site, statement in imports:
        for name in ("", *statement.names):
            yield f"import {statement.module}.{name}".rstrip("."), site
