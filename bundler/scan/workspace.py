"""All that the steps of one build share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bundler.config.files import read_text
from bundler.config.machine import Machine, parse_platform, parse_python
from bundler.config.monorepo import local_packages
from bundler.config.project import Content, Project, Scope
from bundler.project.inventory import Inventory
from bundler.scan.modules.environment import Environment
from bundler.scan.modules.finder import Finder
from bundler.scan.modules.installed import Installed
from bundler.scan.modules.stdlib import standard_library
from bundler.scan.selection import Selection
from bundler.scan.source.parser import Parser

OWN_PYTHON = "your venv"  # As `python_origin`, where nothing names a version.


@dataclass(frozen=True)
class Workspace:
    """A project, its environment and the target, with the means to find and read its files."""

    project: Project
    environment: Environment
    content: Content
    target: Machine
    finder: Finder
    parser: Parser
    selection: Selection
    python_origin: str  # What chose the target's Python.
    uninstalled_packages: Mapping[str, Path]  # Members and path dependencies, by name.
    host_glibc: Callable[[], int | None] = lambda: None  # Its minor version. Asking may log in.

    @property
    def files(self) -> Inventory:
        return self.selection.inventory

    @property
    def scope(self) -> Scope:
        return self.content.scope or "auto"

    @property
    def target_on_host(self) -> Machine:
        """With the host's own glibc, where there is one to ask."""
        return replace(self.target, glibc=self.host_glibc() or self.target.glibc)

    def for_process(self, cwd: Path, first: Sequence[Path]) -> Workspace:
        """As a new Python would see it, started in `cwd` with `first` ahead in its `sys.path`."""
        finder = self.finder.searching(first, self.environment.path)
        return replace(self, project=replace(self.project, cwd=cwd), finder=finder)


def open_workspace(
    project: Project,
    environment: Environment,
    content: Content,
    roots: Sequence[Path] = (),
    inventory: Inventory | None = None,
) -> Workspace:
    """`roots` are searched first, as a script's own folder is."""
    platform = parse_platform(content.platform) if content.platform else None
    python, origin = _chosen_python(project, content) or (environment.machine.python, OWN_PYTHON)
    target = Machine(parse_python(python, origin), platform or environment.machine.platform)
    local = local_packages(project.root)
    installed = Installed(environment.path if local else ())
    local = {name: folder for name, folder in local.items() if not installed.get(name)}
    # As if each had been installed as editable.
    sources = (folder / "src" if (folder / "src").is_dir() else folder for folder in local.values())
    own = filter(Path.is_dir, [project.root / "src"] if local else [])
    environment = replace(environment, path=(*environment.path, *own, *sources))
    first = [*roots, *environment.first, project.cwd, project.root]
    # `src/` comes last: a package that is installed from there is found by its own rules.
    path = [*environment.path, *filter(Path.is_dir, [project.cwd / "src", project.root / "src"])]
    stdlib = standard_library(environment.stdlib, target.version)
    return Workspace(
        project,
        environment,
        content,
        target,
        # Wheels come only from an index, so conda's packages are then pinned as PyPI's.
        Finder(first, path, stdlib, project.root, with_conda=not content.wheels),
        Parser(project.root, target, environment.python),
        Selection(project, content, inventory),
        origin,
        local,
    )


def _chosen_python(project: Project, content: Content) -> tuple[str, str] | None:
    """A version, and what names it."""
    if content.python:
        return content.python, "--python"
    for file in (project.cwd / ".python-version", project.root / ".python-version"):
        lines = read_text(file).splitlines() if file.is_file() else []
        for line in (line.partition("#")[0].strip() for line in lines):
            # pyenv also takes `system` and the name of a virtualenv, which are no versions.
            if line.startswith(("2.", "3.", "cpython", "python", "pypy")):
                return line.split()[0].split("-linux")[0].split("/")[0], project.show(file)
    return None
