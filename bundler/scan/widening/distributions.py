"""The installed distributions that a widened bundle may need."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.lazy import regex
from bundler.scan.declared import Declared, requirements_in
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.source.facts import Necessity

_EXTRA = regex(r"""extra *== *["']([\w.-]+)""")
_FOR_DEVELOPERS = regex(
    r"test|dev|doc|lint|typ|bench|example|build|maint|check|qual|^(all|ci|complete|full)$"
)
# Their plug-ins are for people who build or read code.
_NEEDS_NO_PLUG_INS = {"setuptools", "pygments", "babel", "distutils"}


def add_imports_of(files: Iterable[Path], walk: Walk) -> dict[str, UseSite]:
    """`walk` searches the environment alone. Gives the files' signs of hidden dependencies."""
    workspace = walk.workspace
    signs: dict[str, UseSite] = {}
    finder, root = workspace.finder, workspace.project.root
    for file in files:
        try:
            facts = workspace.parser.module_facts(file.read_bytes(), file.stem == "__init__", root)
        except (SyntaxError, OSError, RecursionError):
            continue
        signs |= {
            sign: UseSite(GraphNode.file(file), file, line) for sign, line in facts.signs.items()
        }
        for statement in facts.imports:
            top = statement.module.partition(".")[0]
            module = finder.find(top) if top and statement.need else None
            place = module and (module.file or next(iter(module.folders), None))
            is_outside = place and (
                finder.installed.site_of(place) or not place.is_relative_to(root)
            )
            if is_outside and not finder.is_in(top, file.parent):
                site, name = (
                    UseSite(GraphNode.file(file), file, statement.line),
                    statement.module.rstrip("."),
                )
                walk.require(name, site, f"imports {name}", Necessity.OPTIONAL, statement.names)
    return signs


def add_declared(walk: Walk, declared: Declared, files: Iterable[Path]) -> None:
    workspace, root = walk.workspace, walk.findings.root
    installed, project = workspace.finder.installed, workspace.project
    declarations = [*declared.offered, *declared.optional]
    for file in files:
        if re.fullmatch(r"requirements.*\.txt", file.name) and file.parent in (
            project.root,
            project.cwd,
        ):
            with suppress(BundleError):
                declarations += requirements_in(file)
    for declaration in declarations:
        _add(walk, installed.get(declaration.key), root, f"{declaration.origin} names it")
    _add(walk, installed.get("setuptools"), root, "older libraries import it without saying so")
    for own in (each for each in installed if each.local_source == project.root):
        walk.add_distribution(own, root, "is this project")
        for requirement in own.requirements(with_extras=False):
            _add(
                walk,
                installed.get(requirement.name),
                UseSite(GraphNode.dist(own.key)),
                "requires it",
            )


def add_environment(walk: Walk) -> None:
    for distribution in walk.workspace.finder.installed:
        _add(walk, distribution, walk.findings.root, "--scope all pins the whole environment")


def add_plugins_and_extras(walk: Walk, used: Iterable[Distribution]) -> None:
    """What libraries load if it is there: their plug-ins, and their optional dependencies."""
    workspace, used = walk.workspace, list(used)
    installed = workspace.finder.installed
    for library in used:
        for name in _optional_dependencies(library):
            _add(
                walk,
                installed.get(name),
                UseSite(GraphNode.dist(library.key)),
                "may use it, as an extra",
            )
    libraries = installed.with_dependencies(
        [*used, *walk.distributions.values()], workspace.target.markers
    )
    hosts = {_first_word(each.key): each for each in sorted(libraries, key=lambda d: -len(d.key))}
    for word in sorted(hosts.keys() - _NEEDS_NO_PLUG_INS):
        # As Hydra's and JAX's do, they may lie in a namespace package.
        namespace = workspace.finder.find(f"{word}_plugins")
        if namespace:
            for stem in workspace.finder.submodules(namespace.folders):
                site = UseSite(GraphNode.dist(hosts[word].key))
                walk.require(
                    f"{word}_plugins.{stem}", site, "loads it as a plug-in", Necessity.OPTIONAL
                )
    for plugin in installed:
        for word in sorted(set(map(_first_word, plugin.entry_points)) - _NEEDS_NO_PLUG_INS):
            if word in hosts and word != "console":
                _add(
                    walk, plugin, UseSite(GraphNode.dist(hosts[word].key)), "loads it as a plug-in"
                )


def _add(walk: Walk, distribution: Distribution | None, site: UseSite, why: str) -> None:
    workspace = walk.workspace
    if distribution is None or distribution.key == OUR_DISTRIBUTION:
        return
    if workspace.selection.excludes_name(distribution.key):
        return
    walk.add_distribution(distribution, site, why)
    if distribution.is_editable and distribution.local_source != workspace.project.root:
        for package in workspace.finder.top_names(distribution):
            walk.require_tree(
                package, UseSite(GraphNode.dist(distribution.key)), Necessity.OPTIONAL
            )


def _optional_dependencies(library: Distribution) -> Iterator[str]:
    for line in library.requirement_lines:
        extra, name = _EXTRA.search(line), re.match(r"[\w.-]+", line)
        if extra and name and not _FOR_DEVELOPERS.search(extra[1]):
            yield name[0]


def _first_word(name: str) -> str:
    """`pytest11`, `fsspec.specs` and `hydra-core` each start with their library's name."""
    return re.split(r"[^a-z]", name.lower())[0]
