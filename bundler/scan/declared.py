"""The requirements, versions and sources that the user wrote down."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.manifest import LINKS
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundle_runner.venvs.indexes import without_credentials
from bundler.config.files import parse_toml, read_text, read_toml
from bundler.config.project import Table, table_at, workspace_root
from bundler.scan.listed import Declaration, Listed, LockedPackage
from bundler.scan.package_sources import (
    PackageSources,
    Settings,
    read_sources,
    requirements_of,
    settings_of,
)
from bundler.scan.workspace import Workspace

_SCRIPT_BLOCK = regex(r"(?m)^# /// script[ \t]*\n((?:^#(?: .*)?\n)+?)^# ///[ \t]*$")
_LOCK_FILES = ("pdm.lock", "poetry.lock", "pylock.toml", "uv.lock")  # A later one wins.
# uv is given these as the project has them, and reads them itself.
_UV_SETTINGS = (
    *("constraint-dependencies", "override-dependencies", "exclude-dependencies", "prerelease"),
    *("exclude-newer", "exclude-newer-package", "resolution", "index-strategy"),
    *("dependency-metadata", "build-constraint-dependencies", "extra-build-dependencies"),
)


@frozen
class Declared:
    """The requirements and versions that the project and the command line name."""

    required: tuple[Declaration, ...]  # Always pinned.
    offered: tuple[Declaration, ...]  # The project's dependencies: pinned if an import needs one.
    optional: tuple[Declaration, ...]  # Its extras: pinned if they are shown to supply one.
    limits: tuple[Declaration, ...]  # Constraints and locked versions. They add no package.
    versions: dict[str, str]  # To be kept wherever nothing else decides.
    sources: PackageSources
    listed: Listed
    uv_settings: Table
    built_in_venv: frozenset[str]  # Their builds are declared to need other packages.
    pythons: tuple[tuple[str, str], ...]  # Each with the file that asks for it.
    scripts: tuple[Path, ...]  # Those that have inline metadata.


def read_declared(
    workspace: Workspace, scripts: Sequence[Path] = (), listed: Listed | None = None
) -> Declared:
    """`listed` stands in place of the project's `requirements.txt`."""
    try:
        return _read(workspace, scripts, listed)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BundleError(
            f"pyproject.toml or a lock file in {workspace.project.root} is malformed: {error}",
            "fix it, or have its tool write it again",
        ) from None


def with_scripts(declared: Declared, workspace: Workspace, scripts: Iterable[Path]) -> Declared:
    """Adds what the scripts that run declare for themselves (PEP 723)."""
    found = [file for file in scripts if _SCRIPT_BLOCK.search(read_text(file, is_strict=False))]
    return read_declared(workspace, found) if found else declared


def requiring(declared: Declared, more: Iterable[Declaration], workspace: Workspace) -> Declared:
    return replace(declared, required=declared.required + _applying(more, workspace))


def asked_by_command(
    workspace: Workspace, texts: Iterable[str], groups: Iterable[tuple[str, str]]
) -> Iterator[Declaration]:
    """`groups` are options of `uv run` with their values, such as ("--extra", "gpu")."""
    yield from (_parse(text, "the command") for text in texts)
    project = workspace.project
    for option, name in groups:
        if option == "--with-requirements":
            from bundler.scan.declarations.requirement_files import read_requirements

            listed = read_requirements(project.cwd / name, project.variables)
            if replace(listed, requirements=[]) != Listed():
                message = f"--with-requirements {name} has more than plain requirements"
                hint = "move its options, variables and bare URLs to the project's requirements.txt"
                raise BundleError(message, hint)
            yield from listed.requirements
            continue
        is_extra = "extra" in option
        known = _extras(project.pyproject) if is_extra else _groups(project.pyproject)
        names = list(known) if option.startswith("--all-") else [canonicalize_name(name)]
        if not known.keys() >= set(names):
            message = f"the command has {option} {name}, which pyproject.toml does not define"
            raise BundleError(message, suggest(name, known, "add it there, or leave it out"))
        yield from (each for name in names for each in known[name])


def _applying(declarations: Iterable[Declaration], workspace: Workspace) -> tuple[Declaration, ...]:
    markers = {**workspace.target.markers, "extra": ""}
    return tuple(
        d
        for d in declarations
        if not d.requirement.marker or d.requirement.marker.evaluate(markers)
    )


def _read(workspace: Workspace, scripts: Sequence[Path], listed: Listed | None) -> Declared:
    project = workspace.project
    is_excluded = workspace.selection.matches_exclude(project.root / "requirements.txt")
    listed = listed or (Listed() if is_excluded else requirements_of(project))
    blocks = [_script_block(file, project.show(file)) for file in scripts]
    files, locked = [*settings_of(project), *blocks], _locked(workspace, scripts)

    required = [_parse(text, "--require") for text in workspace.content.require]
    required += [_parse(t, b.origin) for b in blocks for t in b.document.get("dependencies", [])]
    offered, optional, in_file = _requirements(workspace, listed)
    versions = {d.key: version for d in in_file if (version := exact_version(d))}
    versions |= {each.key: each.version for each in locked if each.version and not each.url}
    limits = _limits_of(locked, [*required, *offered]) if locked else in_file
    limits = (*_applying(listed.constraints, workspace), *limits)
    declarations = _applying([*optional, *limits, *offered, *required], workspace)
    sources = read_sources(workspace, files, locked, listed, declarations)

    uv = {key: value for f in files for key, value in table_at(f.document, "tool", "uv").items()}
    uv |= {"prerelease": "allow"} if listed.takes_prereleases else {}
    settings = {key: uv[key] for key in _UV_SETTINGS if key in uv}
    if flat := [url.removeprefix(LINKS) for url in sources.first if url.startswith(LINKS)]:
        settings["index"] = [{"url": url, "format": "flat"} for url in flat]
    built = (*uv.get("no-build-isolation-package", ()), *uv.get("extra-build-dependencies", ()))
    pythons = [(block.document.get("requires-python"), block.origin) for block in blocks]
    return Declared(
        _applying(required, workspace),
        offered,
        optional,
        limits,
        versions,
        sources,
        listed,
        settings,
        frozenset(map(canonicalize_name, built)),
        tuple(
            (text, origin) for text, origin in pythons or [_python_of(project.pyproject)] if text
        ),
        tuple(scripts),
    )


def _requirements(workspace: Workspace, listed: Listed) -> tuple[tuple[Declaration, ...], ...]:
    """The project's dependencies, its optional ones, and those of its `requirements.txt`."""
    pyproject, in_file = workspace.project.pyproject, _applying(listed.requirements, workspace)
    extras = _extras(pyproject)
    own = _dependencies(pyproject)
    own += (d for name in listed.own_extras or () for d in extras.get(canonicalize_name(name), ()))
    # Beside a list of dependencies, that file may be an old export, unless it names the project.
    is_used = not own or listed.own_extras is not None
    offered = _through_local([*_applying(own, workspace), *(in_file if is_used else ())], workspace)
    optional = [*(() if is_used else in_file), *(d for group in extras.values() for d in group)]
    for one, other in itertools.permutations((d for d in offered if d.requirement.extras), 2):
        one.requirement.extras |= other.requirement.extras if one.key == other.key else set()
    # The last one of a name is the one that is asked for.
    offered = tuple(sorted(offered, key=lambda each: bool(each.requirement.extras)))
    return offered, _through_local(_applying(optional, workspace), workspace), in_file


def _limits_of(
    locked: Sequence[LockedPackage], wanted: Sequence[Declaration]
) -> tuple[Declaration, ...]:
    """A lock that is older than a requirement limits nothing, since its own tool would renew it."""
    exact = {each.key: each for each in locked if each.version and not each.url}
    if not all(_allows(d, str(exact[d.key].version)) for d in wanted if d.key in exact):
        return ()
    return tuple(
        Declaration(Requirement(f"{key}=={p.version}"), p.origin) for key, p in exact.items()
    )


def _python_of(pyproject: Table) -> tuple[str | None, str]:
    text = table_at(pyproject, "project").get("requires-python")
    if not text and (
        of_poetry := table_at(pyproject, "tool", "poetry", "dependencies").get("python")
    ):
        text = (
            None
            if "|" in of_poetry
            else str(Requirement(_from_poetry("python", of_poetry)).specifier)
        )
    return text, "pyproject.toml"


def for_developers(workspace: Workspace) -> tuple[Declaration, ...]:
    """The groups that uv and Poetry install by default. They may limit other versions."""
    pyproject, found = workspace.project.pyproject, list[Declaration]()
    with suppress(Exception):  # The job gets none of them, so a fault there is not the build's.
        found += _groups(pyproject)["dev"]
        for group in table_at(pyproject, "tool", "poetry", "group").values():
            found += _dependencies({"tool": {"poetry": group}})
    return _applying(found, workspace)


def _allows(declaration: Declaration, version: str) -> bool:
    return declaration.requirement.specifier.contains(version, prereleases=True)


def _locked(workspace: Workspace, scripts: Sequence[Path]) -> list[LockedPackage]:
    top = workspace_root(workspace.project.root)
    files = [*(top / name for name in _LOCK_FILES), *(Path(f"{file}.lock") for file in scripts)]
    if not (files := list(filter(Path.is_file, files))):
        return []
    from bundler.scan.declarations.lock_files import read_locks

    return list(read_locks(files, workspace.target))


def _dependencies(pyproject: Table) -> list[Declaration]:
    texts = list(pyproject.get("project", {}).get("dependencies", []))
    poetry = pyproject.get("tool", {}).get("poetry", {}).get("dependencies", {})
    for name, given in poetry.items():
        for choice in given if isinstance(given, list) else [given]:
            if name != "python" and not table_at(choice).get("optional"):
                texts.append(_from_poetry(name, choice))
    return [_parse(text, "pyproject.toml") for text in texts]


def _from_poetry(name: str, given: str | Table) -> str:
    """Its version, extras and markers in the standard form. Its source is read with the others."""
    from poetry.core.factory import Factory

    table = {"version": given} if isinstance(given, str) else {"version": "*", **given}
    kept = {
        key: table[key]
        for key in ("version", "extras", "markers", "python", "platform")
        if key in table
    }
    # The standard has no `or`, and Poetry takes the highest range that it can.
    kept["version"] = re.split(r"\|+", kept["version"])[-1].strip()
    return Factory.create_dependency(name, kept).to_pep_508()


def _extras(pyproject: Table) -> dict[str, list[Declaration]]:
    tables = pyproject.get("project", {}).get("optional-dependencies", {})
    extras = {str(canonicalize_name(name)): list(texts) for name, texts in tables.items()}
    poetry = table_at(pyproject, "tool", "poetry")
    for extra, names in table_at(poetry, "extras").items():
        given = ((name, table_at(poetry, "dependencies").get(name, "*")) for name in names)
        texts = [_from_poetry(name, table) for name, table in given if not isinstance(table, list)]
        extras[canonicalize_name(extra)] = texts
    own = canonicalize_name(table_at(pyproject, "project").get("name", ""))

    def expanded(extra: str, above: tuple[str, ...]) -> Iterator[Declaration]:
        for each in (_parse(text, "pyproject.toml") for text in extras.get(extra, ())):
            if each.key != own:
                yield each
                continue
            for inner in map(canonicalize_name, each.requirement.extras):
                yield from () if inner in above else expanded(inner, (*above, inner))

    return {extra: list(expanded(extra, (extra,))) for extra in extras}


def _groups(pyproject: Table) -> dict[str, list[Declaration]]:
    from packaging.dependency_groups import resolve_dependency_groups

    groups = {"dev": [], **table_at(pyproject, "dependency-groups")}
    return {
        canonicalize_name(name): [
            _parse(text, "pyproject.toml") for text in resolve_dependency_groups(groups, name)
        ]
        for name in groups
    }


def _through_local(
    declarations: Iterable[Declaration], workspace: Workspace
) -> tuple[Declaration, ...]:
    """A local package that is not installed travels as source, and its own list stands for it."""
    found, followed = list(declarations), set()
    for key in (each.key for each in found):
        if (folder := workspace.uninstalled_packages.get(key)) and key not in followed:
            followed.add(key)
            found += _applying(_dependencies(read_toml(folder / "pyproject.toml")), workspace)
    return tuple(each for each in found if each.key not in followed)


def exact_version(declared: Declaration | Requirement) -> str | None:
    requirement = declared if isinstance(declared, Requirement) else declared.requirement
    exact = [s.version for s in requirement.specifier if s.operator in ("==", "===")]
    return exact[0] if exact and "*" not in exact[0] else None


def without_marker(requirement: Requirement) -> Requirement:
    bare = copy.copy(requirement)
    bare.marker = None
    return bare


def _parse(text: str, origin: str) -> Declaration:
    try:
        return Declaration(Requirement(text), origin)
    except InvalidRequirement:
        raise BundleError(
            f"{origin}: {without_credentials(text)!r} is not a requirement",
            "write it as NAME, NAME==VERSION or NAME @ URL",
        ) from None


def _script_block(file: Path, shown: str) -> Settings:
    block = _SCRIPT_BLOCK.search(read_text(file, is_strict=False))
    text = "\n".join(line[2:] for line in block[1].splitlines()) if block else ""
    return Settings(file.parent, parse_toml(text, f"{shown}'s script block"), shown)
