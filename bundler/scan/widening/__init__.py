"""Widening from end to end. Nothing that it adds is reported as an error or a warning."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bundler.scan.data.collect import Collector
from bundler.scan.data.configs import is_config
from bundler.scan.data.mentions import Origin
from bundler.scan.declared import Declared
from bundler.scan.entries.command_needs import launcher_for
from bundler.scan.findings import Findings
from bundler.scan.graph import UseSite
from bundler.scan.imports import Walk
from bundler.scan.processes import Processes, Reach
from bundler.scan.roots import Extras, complete_walk
from bundler.scan.widening import distributions
from bundler.scan.widening.files import add_all_files, add_git_head, add_project_files
from bundler.scan.workspace import Workspace

_TOOL_CONFIGS = ("pyproject.toml", "setup.cfg", "tox.ini", "mkdocs.yml", "package.json")
_LOOKS_AT_GIT = {"git", "pygit2", "dulwich", "rootutils", "pyrootutils", "pyprojroot", "autoroot"}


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


class Widening(NamedTuple):
    """Why a bundle was widened, and what that added."""

    reason: str
    walk: Walk  # Through the environment, from the files that were added.
    signs: dict[str, UseSite]
    file_count: int


def widen(processes: Processes, collector: Collector, declared: Declared, reason: str) -> Widening:
    data = collector.data
    workspace, project = data.workspace, data.workspace.project
    before = _files(processes, collector)
    collector.match_names()

    code = {unit.file for unit in (*processes.units, *collector.optional.units.values())}
    is_all = workspace.scope == "all"
    added = add_all_files(data, code) if is_all else add_project_files(data, code)
    collector.skip_opening(added)
    for file in filter(is_config, added):
        is_hidden = any(part.startswith(".") for part in file.relative_to(project.root).parts)
        if not is_hidden and file.name not in _TOOL_CONFIGS:
            collector.follow_config(file, project.cwd, Origin.WIDENED_CONFIG)
    collector.run()
    for folder in workspace.files.empty_folders:
        if not workspace.selection.matches_exclude(folder, is_folder=True):
            data.keep_folder(folder)
    if (project.root / ".git").exists() and _looks_at_git(processes):
        add_git_head(data, _files(processes, collector))

    walk = _through_environment(processes)
    files = sorted(file for home, file in data.files if home is None)
    signs = distributions.add_imports_of(
        (f for f in files if f.suffix == ".py" and f not in code), walk
    )
    distributions.add_declared(walk, declared, files)
    if is_all:
        distributions.add_environment(walk)
    distributions.add_used_if_installed(walk, processes.walks)
    complete_walk(walk)
    for local in (
        each for each in walk.distributions.values() if each.local_source == project.root
    ):
        for name, target in local.scripts.items():
            processes.commands.launchers.setdefault(name, launcher_for(target))
    return Widening(reason, walk, signs, len(_files(processes, collector) - before))


def optional_libraries(processes: Processes) -> Walk:
    """For a bundle that is not widened: what its code and its libraries use if it is installed."""
    walk = _through_environment(processes)
    if processes.workspace.scope != "minimal":
        distributions.add_used_if_installed(walk, processes.walks)
        complete_walk(walk)
    return walk


def _through_environment(processes: Processes) -> Walk:
    workspace = processes.workspace
    in_project = workspace.for_process(workspace.project.cwd, workspace.environment.first)
    return Walk(in_project, processes.findings.quiet())


def _files(processes: Processes, collector: Collector) -> set[Path]:
    units = (*processes.units, *collector.optional.units.values())
    return {unit.file for unit in units} | {file for _, file in collector.data.files}


def _looks_at_git(processes: Processes) -> bool:
    for unit in processes.units:
        imported = {statement.module.partition(".")[0] for statement in unit.facts.imports}
        names_git = any(".git" in path.pattern.rest.split("/") for path in unit.facts.paths)
        if names_git or imported & _LOOKS_AT_GIT:
            return True
    return processes.commands.starts_git
