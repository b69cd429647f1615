"""Decides which of the project's declared requirements the job gets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError, suggest
from bundle_runner.venvs.indexes import without_credentials
from bundler.config.machine import OLDEST_PYTHON
from bundler.config.project import table_at
from bundler.pin.absent import cover_absent_imports, declared_extras, hidden_requirements
from bundler.pin.closure import Closure
from bundler.pin.resolve import query_for
from bundler.pin.resolvers import resolve
from bundler.scan.declared import Declared, without_marker
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.listed import Declaration, Listed
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.scanner import Scan
from bundler.scan.source.facts import Necessity
from bundler.scan.workspace import Workspace

_NEWEST_PYTHON = 20


def with_urls_named(workspace: Workspace, scan: Scan) -> Scan:
    declared = scan.declared
    if not any(missing.need is Necessity.CERTAIN for missing in scan.absent):
        return scan
    named = list(named_requirements(workspace, declared, declared.listed))
    sources = replace(declared.sources, urls={**{d.key: d for d in named}, **declared.sources.urls})
    declared = replace(declared, offered=(*declared.offered, *named), sources=sources)
    return replace(scan, declared=declared)


def named_requirements(
    workspace: Workspace, declared: Declared, listed: Listed
) -> Iterator[Declaration]:
    """A line may be a bare URL, and only the package there knows its name."""
    for url, origin in listed.unnamed:
        query = replace(query_for(workspace, declared, ()), requirements=(url,), constraints=())
        try:
            [pin] = resolve(replace(query, finds_origins=True))
        except BundleError as error:
            message = f"{origin}: {without_credentials(url)} cannot be followed, as {error.message}"
            raise BundleError(message, "install it here, or write it as NAME @ URL") from None
        yield Declaration(Requirement(f"{pin.name} @ {url}"), origin)


def add_declared(closure: Closure, scan: Scan, is_command: bool) -> dict[str, Requirement]:
    """Pins the declared requirements that are installed, and gives the others."""
    workspace, findings, declared = closure.workspace, closure.findings, scan.declared
    installed = workspace.finder.installed
    offered = {d.key: d for d in declared.offered if not installed.get(d.key)}
    # A command that runs here gets what it has here. Otherwise declarations stand for the venv.
    is_sure_to_lack = any(missing.need is Necessity.CERTAIN for missing in scan.absent)
    if is_command and not is_sure_to_lack and len(offered) < len(declared.offered):
        declared, offered = replace(declared, offered=(), optional=()), {}
    covering = cover_absent_imports(workspace, scan.absent, declared, findings)
    if is_sure_to_lack:
        _refuse_unread(workspace, declared, [each for each, _ in covering])
    wanted = [*((declaration, findings.root) for declaration in declared.required), *covering]
    if is_sure_to_lack and workspace.scope == "all":
        wanted += [(declaration, findings.root) for declaration in offered.values()]
    elif is_sure_to_lack and workspace.scope != "minimal":
        imported = {each.key: each for each, _ in covering}
        unused = {
            key: each
            for key, each in offered.items()
            if not (key in imported or workspace.selection.excludes_name(key))
        }
        imported |= {each.key: each for each in declared.offered if each.key in closure.pins}
        local = workspace.uninstalled_packages
        remote = (each for key, each in imported.items() if key not in local)
        wanted += declared_extras(workspace, declared, remote, unused)
    libraries = {*closure.pins, *(declaration.key for declaration, _ in wanted)}
    for hidden, site, _ in hidden_requirements(sorted(libraries), scan.needed.signs):
        wanted += [(offered[hidden.name], site)] if hidden.name in offered else []

    merged: dict[str, Requirement] = {}
    for declaration, site in wanted:
        key = declaration.key
        # A local package's imports travel as source, and its name must reach no index.
        if key != OUR_DISTRIBUTION and key not in workspace.uninstalled_packages:
            findings.link(site, GraphNode.dist(key), f"{declaration.origin} names it")
            _merge(merged.setdefault(key, Requirement(declaration.requirement.name)), declaration)
    asked: dict[str, Requirement] = {}
    for key, requirement in merged.items():
        own = installed.get(key)
        if own and not requirement.url and requirement.specifier.contains(own.version, True):
            closure.add(requirement, UseSite(GraphNode.dist(key)), "", direct=True)
            asked |= _lacking_for_extras(closure, own, requirement)
        else:
            asked[key] = _with_source(requirement, declared)
    closure.remove(asked)
    closure.kept.update(each.key for each in scan.declared.offered)
    _refuse_other_python(workspace, declared, is_resolved=bool(covering))
    return asked


def _merge(requirement: Requirement, declaration: Declaration) -> None:
    """Two declarations of one distribution must both hold."""
    more = declaration.requirement
    requirement.extras |= more.extras
    requirement.url = requirement.url or more.url
    requirement.specifier = (
        SpecifierSet() if requirement.url else requirement.specifier & more.specifier
    )


def _with_source(requirement: Requirement, declared: Declared) -> Requirement:
    """A `--require` of some version is for an index, whatever source the project names."""
    key = canonicalize_name(requirement.name)
    source = declared.sources.urls.get(key)
    if source and not any(each.specifier or each.url for each in _given_for(key, declared)):
        requirement.url, requirement.specifier = source.requirement.url, SpecifierSet()
    return requirement


def _given_for(key: str, declared: Declared) -> list[Requirement]:
    return [d.requirement for d in declared.required if d.key == key and d.origin == "--require"]


def _lacking_for_extras(
    closure: Closure, distribution: Distribution, requirement: Requirement
) -> dict[str, Requirement]:
    """What the extras that were asked for need, and this machine does not have."""
    known, lacking = distribution.extras, {}
    for extra in sorted(map(canonicalize_name, requirement.extras)):
        if extra not in known and _given_for(distribution.key, closure.declared):
            listed = f"its extras are: {', '.join(known)}" if known else "it has no extras"
            message = f"{distribution.name} {distribution.version} has no extra {extra!r}"
            raise BundleError(message, suggest(extra, known, listed))
    if requirement.extras:
        own = Closure(closure.workspace, Findings("", closure.workspace.project), closure.declared)
        own.add(Requirement(distribution.key), closure.findings.root, "", direct=False)
        plain = set(own.lacking)
        own.add(requirement, closure.findings.root, "", direct=False)
        lacking = {key: each for key, (each, _) in own.lacking.items() if key not in plain}
    return {
        key: _with_source(without_marker(each), closure.declared) for key, each in lacking.items()
    }


def _refuse_unread(workspace: Workspace, declared: Declared, used: list[Declaration]) -> None:
    """What could not be read may name another source or version for the packages that are used."""
    is_all_required = used and all(each.origin == "--require" for each in used)
    if declared.listed.unread and not is_all_required:
        lines = "".join(f"\n  {line}" for line in declared.listed.unread[:5])
        hint = "correct that, or install the project's dependencies here and build again"
        raise BundleError(
            f"the code's packages are not installed, and this cannot be followed{lines}", hint
        )
    project = workspace.project
    is_pixis = (
        table_at(project.pyproject, "tool", "pixi") and not (project.root / "pixi.lock").exists()
    )
    if is_pixis and used:
        message = "the code's packages are not installed, and pyproject.toml leaves them to pixi"
        raise BundleError(message, "run `pixi lock`, or `pixi install`")


def _refuse_other_python(workspace: Workspace, declared: Declared, is_resolved: bool) -> None:
    """The project's own range matters only where its venv is not the one that runs here."""
    python = workspace.target.python
    for allowed, origin in declared.pythons if is_resolved or declared.scripts else ():
        minors = [n for n in range(OLDEST_PYTHON[1], _NEWEST_PYTHON) if _admits(allowed, n)]
        if workspace.target.version[1] not in minors and not workspace.content.python:
            nearest = min(minors, key=lambda n: abs(n - workspace.target.version[1]), default=0)
            raise BundleError(
                f"{origin} asks for Python {allowed}, and {workspace.python_origin} has {python}",
                f"build with --python 3.{nearest}" if nearest else "allow Python 3.9 or later",
            )


def _admits(text: str, minor: int) -> bool:
    try:
        allowed = SpecifierSet(text)
    except InvalidSpecifier:  # As in "3.11", which says too little to refuse for.
        return True
    return any(allowed.contains(f"3.{minor}.{patch}") for patch in range(40))
