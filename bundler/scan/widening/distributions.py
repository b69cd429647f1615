"""The installed distributions that a widened bundle may need."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.lazy import regex
from bundler.scan.declared import Declared
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.source.facts import Necessity
from bundler.scan.units import Unit

_EXTRA = regex(r"""extra *== *["']([\w.-]+)""")
_NAME_AND_EXTRAS = regex(r"([\w.-]+) *(?:\[(.*?)\])?")
_QUOTED_NAME = regex(rb'"([A-Za-z]\w*)[\w.]*"')  # A search for one first byte is far quicker.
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
            from bundler.scan.declarations.requirement_files import read_requirements

            with suppress(BundleError):
                declarations += read_requirements(file, project.variables).requirements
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


def add_used_if_installed(walk: Walk, exact: Sequence[Walk]) -> None:
    """What the code and the libraries of the `exact` walks load if it is there."""
    installed, markers = walk.workspace.finder.installed, walk.workspace.target.markers
    _add_named_in_strings(walk, [unit for each in exact for unit in each.units.values()])
    used = [each for other in exact for each in other.distributions.values()]
    for library in used:
        _add_extras(walk, library, None, set())
    if used:
        from bundler.scan.modules.optional_imports import tried_by_libraries

        links = (link for each in exact for link in each.links if link.target.kind == "dist")
        modules = {f"{s.module}.{name}".strip(".") for _, s, _ in links for name in ("", *s.names)}
        needed = installed.with_dependencies(used, markers)
        for key, user in tried_by_libraries(walk.workspace, modules, needed).items():
            _add(walk, installed.get(key), UseSite(GraphNode.dist(user)), "uses it if it is there")
    _add_plugins(walk, installed.with_dependencies([*used, *walk.distributions.values()], markers))


def _add_named_in_strings(walk: Walk, units: Sequence[Unit]) -> None:
    """Where code looks for a module by a computed name, any string may be that name."""
    if any(unit.facts.dynamic_imports or unit.facts.probes_by_name for unit in units):
        known = set(map(os.fsencode, walk.workspace.finder.stems_in_roots()))
        for unit in units:
            names = known.intersection(_QUOTED_NAME.findall(unit.source.replace(b"'", b'"')))
            for name in sorted(map(bytes.decode, names)):
                module = walk.workspace.finder.find(name)
                if module and module.kind == "installed":
                    _add(walk, module.distribution, unit.site(None), "names it in a string")


def extra_requirements(
    lines: Iterable[str], extras: Collection[str] | None = None
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields the name and the extras of each requirement that one of `extras` adds.

    With None, every extra counts that is not for the library's developers.
    """
    for line in lines:
        extra, named = _EXTRA.search(line), _NAME_AND_EXTRAS.match(line)
        if not (extra and named):
            continue
        if extras is None:
            is_wanted = not _FOR_DEVELOPERS.search(extra[1])
        else:
            is_wanted = canonicalize_name(extra[1]) in extras
        if is_wanted:
            inner = map(canonicalize_name, re.findall(r"[\w.-]+", named[2] or ""))
            yield canonicalize_name(named[1]), tuple(inner)


def _add_extras(
    walk: Walk, library: Distribution, extras: Collection[str] | None, seen: set[tuple[str, ...]]
) -> None:
    for key, inner in extra_requirements(library.requirement_lines, extras):
        needed = walk.workspace.finder.installed.get(key)
        if needed and (library.key, key, *inner) not in seen:
            seen.add((library.key, key, *inner))
            _add(walk, needed, UseSite(GraphNode.dist(library.key)), "may use it, as an extra")
            _add_extras(walk, needed, inner, seen)


def _add_plugins(walk: Walk, libraries: Sequence[Distribution]) -> None:
    workspace, installed = walk.workspace, walk.workspace.finder.installed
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


def _first_word(name: str) -> str:
    """`pytest11`, `fsspec.specs` and `hydra-core` each start with their library's name."""
    return re.split(r"[^a-z]", name.lower())[0]
