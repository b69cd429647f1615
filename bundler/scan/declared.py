"""Requirements that the user wrote down, and the versions in the project's lock file."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundle_runner.venvs.indexes import without_credentials
from bundler.config.files import parse_toml, read_text, read_toml
from bundler.config.project import Table, workspace_root
from bundler.scan.package_sources import PackageSources, read_sources
from bundler.scan.workspace import Workspace

_SCRIPT_BLOCK = regex(r"(?m)^# /// script[ \t]*\n((?:^#(?: .*)?\n)+?)^# ///[ \t]*$")
# With the table that lists the packages. A later file wins.
_LOCK_FILES = {
    "pdm.lock": "package",
    "poetry.lock": "package",
    "pylock.toml": "packages",
    "uv.lock": "package",
}
_OPTION_AT_END = regex(r"\s+--(hash|config-settings)\b.*")


class Declaration(NamedTuple):
    """A requirement, and the file or flag that it comes from."""

    requirement: Requirement
    origin: str

    @property
    def key(self) -> str:
        return canonicalize_name(self.requirement.name)


@frozen
class Declared:
    """The requirements and versions that the project and the command line name."""

    required: tuple[Declaration, ...]  # Always pinned.
    offered: tuple[Declaration, ...]  # The project's dependencies: pinned if an import needs one.
    optional: tuple[Declaration, ...]  # Its extras: pinned if they are shown to supply one.
    locked: dict[str, str]  # Versions.
    indexes: dict[str, str]  # For the locked packages that name one.
    sources: PackageSources
    extra_indexes: tuple[str, ...] = ()  # Asked for any package, beside the default one.


def read_declared(workspace: Workspace) -> Declared:
    try:
        return _read(workspace)
    except (AttributeError, TypeError, ValueError) as error:
        raise BundleError(
            f"pyproject.toml or a lock file in {workspace.project.root} is malformed: {error}",
            "fix it, or have its tool write it again",
        ) from None


def with_required(
    declared: Declared, workspace: Workspace, scripts: Iterable[Path], texts: Iterable[str]
) -> Declared:
    """Adds what the scripts that run declare for themselves, and what the command needs."""
    more = [d for file in scripts for d in _script_block(file, workspace.project.show(file))]
    more += [_parse(text, "the command") for text in texts]
    return requiring(declared, more, workspace)


def requiring(declared: Declared, more: Iterable[Declaration], workspace: Workspace) -> Declared:
    return replace(declared, required=declared.required + _applying(more, workspace))


def _applying(declarations: Iterable[Declaration], workspace: Workspace) -> tuple[Declaration, ...]:
    markers = {**workspace.target.markers, "extra": ""}
    return tuple(
        d
        for d in declarations
        if not d.requirement.marker or d.requirement.marker.evaluate(markers)
    )


def _read(workspace: Workspace) -> Declared:
    project, markers = workspace.project, {**workspace.target.markers, "extra": ""}
    applying = functools.partial(_applying, workspace=workspace)
    required = [_parse(text, "--require") for text in workspace.content.require]
    listed = applying(requirements_in(project.root / "requirements.txt"))
    offered = applying(_dependencies(project.pyproject)) or listed
    extras = project.pyproject.get("project", {}).get("optional-dependencies", {}).values()
    optional = applying([_parse(text, "pyproject.toml") for texts in extras for text in texts])
    locked = {d.key: version for d in listed if (version := exact_version(d.requirement))}
    indexes: dict[str, str] = {}
    packages = list(_locked_packages(workspace_root(project.root), markers))
    for package in packages:
        key = canonicalize_name(package["name"])
        locked[key] = package["version"]
        source = package.get("source", {})
        if index := package.get("index") or source.get("registry") or source.get("url"):
            indexes[key] = without_credentials(index)
    offered, optional = (_through_local(each, workspace) for each in (offered, optional))
    sources = read_sources(workspace, packages)
    return Declared(applying(required), offered, optional, locked, indexes, sources)


def _dependencies(pyproject: Table) -> list[Declaration]:
    own = pyproject.get("project", {}).get("dependencies", [])
    poetry = pyproject.get("tool", {}).get("poetry", {}).get("dependencies", {})
    names = [*own, *(name for name in poetry if name != "python")]
    return [_parse(text, "pyproject.toml") for text in names]


def _through_local(
    declarations: Iterable[Declaration], workspace: Workspace
) -> tuple[Declaration, ...]:
    """A local package that is not installed travels as source, and its own list stands for it."""
    found, followed = list(declarations), set()
    for key in (each.key for each in found):
        if key in workspace.uninstalled_packages and key not in followed:
            followed.add(key)
            pyproject = read_toml(workspace.uninstalled_packages[key] / "pyproject.toml")
            found += _applying(_dependencies(pyproject), workspace)
    return tuple(each for each in found if each.key not in followed)


def exact_version(requirement: Requirement) -> str | None:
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


def _script_block(file: Path, shown: str) -> list[Declaration]:
    """Reads a script's inline metadata (PEP 723)."""
    block = _SCRIPT_BLOCK.search(read_text(file, is_strict=False))
    if not block:
        return []
    table = parse_toml(
        "\n".join(line[2:] for line in block[1].splitlines()), f"{shown}'s script block"
    )
    return [_parse(text, shown) for text in table.get("dependencies", [])]


def requirements_in(file: Path, depth: int = 0) -> Iterator[Declaration]:
    if file.is_file() and depth <= 8:
        lines = read_text(file).replace("\\\n", " ").splitlines()
        yield from requirements_among(lines, file, depth)


def requirements_among(lines: Iterable[str], file: Path, depth: int = 0) -> Iterator[Declaration]:
    for line in lines:
        line = _OPTION_AT_END.sub("", re.sub(r"(^|\s)#.*", "", line)).strip()
        if nested := re.fullmatch(r"(?:-r|--requirement)[ =]*(.+)", line):
            yield from requirements_in(file.parent / nested[1], depth + 1)
        # pip's options, paths and bare URLs name no version, and the scan reads installs for those.
        elif line and not re.match(r"[-./~]|[\w+]+://|[^@]*/", line):
            with suppress(BundleError):  # The file may be conda's. Missing imports are reported.
                yield _parse(line, file.name)


def _locked_packages(root: Path, markers: dict[str, str]) -> Iterator[dict[str, Any]]:
    for name, table in _LOCK_FILES.items():
        for package in read_toml(root / name).get(table, []):
            # A universal lock may hold several versions of a package, each for some targets.
            written = (
                package.get("resolution-markers") or package.get("marker") or package.get("markers")
            )
            if isinstance(written, str):
                written = [written]
            conditions = written if isinstance(written, list) else []
            applies = not conditions or any(
                "extra" in text or "dependency_groups" in text or Marker(text).evaluate(markers)
                for text in conditions
            )
            if applies and "name" in package and "version" in package:
                yield package
