"""All that the steps of one build share, with the user's `--include`, `--exclude` and `--data`."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import MOST_MEMBERS
from bundle_runner.formats.rundir import Card
from bundle_runner.frozen import frozen
from bundler.config.files import read_text
from bundler.config.machine import Machine, names_free_threading, parse_platform, parse_python
from bundler.config.project import Content, Project, Scope, local_packages
from bundler.project.inventory import MOST_FILES, Inventory, TooManyFiles, ignore_spec
from bundler.scan.modules.environment import Environment, standard_library
from bundler.scan.modules.finder import Finder
from bundler.scan.modules.installed import Installed
from bundler.scan.source.parser import Parser

OWN_PYTHON = "your venv"  # As `python_origin`, where nothing names a version.


@frozen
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
    gpus: Callable[[], Sequence[Card]] | None = None  # For a GPU job, this gives the site's cards.

    @property
    def is_foreign(self) -> bool:
        """Whether the target's Python or platform differs from the environment's."""
        return self.target != self.environment.machine

    @property
    def wants_gpu_builds(self) -> bool:
        is_named = self.content.gpu_build not in (None, "auto", "same")
        return not self.target.is_mac and bool(self.gpus or is_named)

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
    here = environment.machine
    python, origin = _chosen_python(project, content, environment) or (here.python_name, OWN_PYTHON)
    target = Machine(parse_python(python, origin), platform or here.platform)
    target = replace(target, is_free_threaded=names_free_threading(python))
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


def _chosen_python(
    project: Project, content: Content, environment: Environment
) -> tuple[str, str] | None:
    """A version, and what names it. Returns None for that of the environment."""
    if content.python:
        return content.python, "--python"
    if environment.is_projects:
        return None
    for file in (project.cwd / ".python-version", project.root / ".python-version"):
        lines = read_text(file).splitlines() if file.is_file() else []
        for line in (line.partition("#")[0].strip() for line in lines):
            # pyenv also takes `system` and the name of a virtualenv, which are no versions.
            if line.startswith(("2.", "3.", "cpython", "python", "pypy")):
                return line.split()[0].split("-linux")[0].split("/")[0], project.show(file)
    return None


class Selection:
    def __init__(
        self, project: Project, content: Content, inventory: Inventory | None = None
    ) -> None:
        self._project, self._include, self._exclude = project, content.include, content.exclude
        self.data = data_paths(project, content.data)
        self.inventory = inventory or Inventory(project.root, list(self.data))
        patterns = [
            f"/{os.path.relpath(p, project.root)}" if _is_in_project(p, project) else p
            for p in content.exclude
        ]
        self.exclude_patterns = tuple(p.replace("./", "/", p.startswith("./")) for p in patterns)
        self._excluded = ignore_spec(self.exclude_patterns) if patterns else None

    @cached_property
    def included(self) -> dict[Path, str]:
        """Each file and empty folder, with the pattern that named it."""
        files: dict[Path, str] = {}
        for pattern in self._include:
            matches = self._expand(pattern)
            if not matches:
                raise BundleError(
                    f"--include {pattern!r} matches nothing in {self._project.cwd}",
                    "check the spelling; `**/` matches folders at any depth",
                )
            is_literal = not glob.has_magic(pattern)
            try:
                for match in (m for m in matches if is_literal or self.inventory.owns(m)):
                    for file in self.inventory.below(match):
                        if not self.excludes(file):
                            files[file] = pattern
                        if len(files) > MOST_MEMBERS:
                            raise too_large(f"--include {pattern} has over {MOST_MEMBERS:,} files")
            except TooManyFiles:
                message = f"--include {pattern} has a folder of over {MOST_FILES:,} files"
                raise BundleError(message, "keep it on the host with --data instead") from None
        return files

    def names_exactly(self, file: Path) -> bool:
        return any(file in self._expand(p) for p in self._include if Path(p).name == file.name)

    @property
    def has_patterns(self) -> bool:
        return self._excluded is not None

    def excludes(self, file: Path) -> bool:
        # A module among the data must still be scanned for its imports.
        return (self.is_data(file) and file.suffix != ".py") or self.matches_exclude(file)

    def why_excluded(self, file: Path) -> str:
        return "--data brings it" if self.is_data(file) else "--exclude names it"

    def is_data(self, file: Path) -> bool:
        return any(file.parts[: len(path.parts)] == path.parts for path in self.data)

    def matches_exclude(self, path: Path, is_folder: bool = False) -> bool:
        if self._excluded is None:
            return False
        names = {os.path.relpath(path, f) for f in (self._project.cwd, self._project.root)}
        if any(self._excluded.match_file(f"{name}/" if is_folder else name) for name in names):
            return True
        # Inside the project, `/data` means the project's own folder of that name.
        absolute = map(os.path.expanduser, self._exclude)
        return not path.is_relative_to(self._project.root) and any(
            map(path.is_relative_to, absolute)
        )

    def excludes_name(self, name: str) -> bool:
        """For an import or a distribution, unless a file of that name is what is meant."""
        return any(
            f"{name}.".lower().startswith(f"{word}.".lower())
            and not (self._project.cwd / word).exists()
            for word in self._exclude
        )

    def _expand(self, pattern: str) -> list[Path]:
        pattern = os.path.expanduser(pattern)
        for folder in (self._project.cwd, self._project.root):
            is_name = (folder / pattern).exists()
            names = [pattern] if is_name else list(self.inventory.globbed(pattern, folder))
            if names:
                return [
                    Path(os.path.normpath(os.path.join(folder, name))) for name in sorted(names)
                ]
        return []


def too_large(what: str) -> BundleError:
    hint = "keep data on the host with --data, or leave some out with --exclude"
    return BundleError(f"{what}, which is the limit of a bundle", hint)


def _is_in_project(pattern: str, project: Project) -> bool:
    return Path(pattern).is_relative_to(project.root) and bool(glob.glob(pattern))


def data_paths(project: Project, given: Sequence[str]) -> dict[Path, bool]:
    """Maps each `--data` path to whether it is relative. Nested paths count as the outer one."""
    paths = {}
    for text in given:
        options = (folder / os.path.expanduser(text) for folder in (project.cwd, project.root))
        path = next((Path(os.path.normpath(p)) for p in options if p.exists()), None)
        if path is None:
            raise BundleError(f"--data {text} is not in {project.cwd}", "give a file or a folder")
        if project.cwd.is_relative_to(path):
            hint = "name only the folders that hold data"
            raise BundleError(f"--data {text} would make the job's own folder read-only", hint)
        paths[path] = path.is_relative_to(project.root) or not text.startswith(("/", "~"))
    return {path: paths[path] for path in sorted(paths) if paths.keys().isdisjoint(path.parents)}
