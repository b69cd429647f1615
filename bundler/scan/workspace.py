"""All that the steps of one build share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bundler.config.files import read_text
from bundler.config.machine import Machine, parse_platform, parse_python
from bundler.config.project import Content, Project
from bundler.scan.modules.environment import Environment
from bundler.scan.modules.finder import Finder
from bundler.scan.modules.stdlib import standard_library
from bundler.scan.selection import Selection
from bundler.scan.source.parser import Parser


@dataclass(frozen=True)
class Workspace:
    project: Project
    environment: Environment
    content: Content
    target: Machine
    finder: Finder
    parser: Parser
    selection: Selection


def open_workspace(
    project: Project, environment: Environment, content: Content, roots: Sequence[Path] = ()
) -> Workspace:
    """`roots` are searched first, as a script's own folder is."""
    platform = parse_platform(content.platform) if content.platform else None
    target = Machine(
        _python_version(project, content) or parse_python(environment.machine.python, "your venv"),
        platform or environment.machine.platform,
    )
    first = [*roots, *environment.first, project.cwd, project.root]
    # `src/` comes last: a package that is installed from there is found by its own rules.
    path = [*environment.path, *filter(Path.is_dir, [project.cwd / "src", project.root / "src"])]
    stdlib = standard_library(environment.stdlib, target.version)
    return Workspace(
        project,
        environment,
        content,
        target,
        Finder(first, path, stdlib, project.root),
        Parser(project.root, target, environment.python),
        Selection(project, content.include, content.exclude),
    )


def _python_version(project: Project, content: Content) -> str | None:
    if content.python:
        return parse_python(content.python, "--python")
    for file in (project.cwd / ".python-version", project.root / ".python-version"):
        lines = read_text(file).splitlines() if file.is_file() else []
        for line in (line.partition("#")[0].strip() for line in lines):
            # pyenv also takes `system` and the name of a virtualenv, which are no versions.
            if line.startswith(("2.", "3.", "cpython", "python", "pypy")):
                return parse_python(line.split()[0].split("-linux")[0].split("/")[0], str(file))
    return None
