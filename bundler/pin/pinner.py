"""Pinning from end to end."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import CondaPin, Pin, Runtime
from bundle_runner.frozen import frozen
from bundle_runner.venvs.indexes import Indexes
from bundler.pin.absent import cover_absent_imports, hidden_requirements
from bundler.pin.closure import Closure, note_dropped, optional_pins, public_url
from bundler.pin.conda import CondaChoice
from bundler.pin.resolve import PinRequest, choose_pins
from bundler.pin.resolvers import fetch_wheels
from bundler.scan.declared import Declaration, Declared
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.modules.installed import OUR_DISTRIBUTION
from bundler.scan.scanner import Scan, UsedDistributions
from bundler.scan.source.facts import Necessity
from bundler.scan.workspace import Workspace

# Used where the project has none of its own. Later Rays need Python 3.10.
TESTED_DILL = "0.4.1"
TESTED_RAY = "2.61.0"
LAST_RAY_FOR_3_9 = "2.51.2"


@frozen
class Pins:
    """A bundle's exact requirements, and the indexes and wheels that supply them."""

    requirements: tuple[Pin, ...]
    runtime: Runtime
    indexes: tuple[str, ...]
    wheels: tuple[Path, ...]
    conda: tuple[CondaPin, ...]


def pin(workspace: Workspace, scan: Scan, findings: Findings, is_command: bool) -> Pins:
    conda = CondaChoice()
    if scan.absent or scan.host.other_programs:
        from bundler.pin.conda.declared import from_project_file

        conda, scan = from_project_file(workspace, scan, findings)
    declared, content = scan.declared, workspace.content
    closure = Closure(workspace, findings, declared.indexes)
    closure.indexes.update(declared.extra_indexes)
    _add_found(closure, scan.needed, declared)
    _note_slim_savings(closure, scan)
    asked = _add_declared(closure, scan, is_command)
    findings.raise_errors()

    wider = Closure(workspace, findings.quiet(), declared.indexes)
    _add_found(wider, scan.optional, declared, also=closure.pins)
    if workspace.finder.installed.conda is not None and not conda.pins:
        from bundler.pin.conda.installed import from_environment

        found = {key: replace(pin, optional=True) for key, pin in wider.pins.items()} | closure.pins
        conda = from_environment(workspace, found, declared.sources, findings)
    of_conda = _leave_to_conda(conda, closure, wider, asked)
    local = wider.wheels | closure.wheels
    indexes = Indexes.of_this_machine().adding(sorted(closure.indexes))
    folders = dict.fromkeys(str(wheel.parent) for wheel in local.values())
    indexes = replace(indexes, find_links=(*folders, *indexes.find_links))
    dill = {"dill": Pin("dill", _own_version(workspace, "dill") or TESTED_DILL, False)}
    added = {key: pin for key, pin in dill.items() if key not in {*closure.pins, *asked, *of_conda}}
    required, complete = choose_pins(
        PinRequest(closure, asked, added, declared.locked, indexes, declared.sources)
    )
    ray, ray_complete = _ray_pins(
        workspace, {*of_conda, *(canonicalize_name(p.name) for p in required)}
    )
    indexes = indexes.adding(sorted(wider.indexes - closure.indexes))
    pins = _sorted(
        [
            *required,
            *optional_pins(wider, required, indexes, findings, bool(asked), declared.sources),
        ]
    )
    pins = [p if p.url else replace(p, index=declared.sources.index_of(p.name)) for p in pins]

    wheels = {
        p: local[key] for p in pins if (key := canonicalize_name(p.name)) in local.keys() - asked
    }
    if content.wheels:
        wheels |= fetch_wheels(
            [p for p in pins if p not in wheels],
            workspace.target_on_host,
            indexes,
            workspace.project,
        )
        for dropped in (p for p in pins if p not in wheels):
            note_dropped(dropped, findings, "it has no wheel for the target")
        pins = [p for p in pins if p in wheels]
    pins = [_as_embedded(p, wheels[p], bool(content.hashes)) if p in wheels else p for p in pins]
    always = tuple(p for p in pins if p.name in added)
    requirements = tuple(_sorted(p for p in (*pins, *of_conda.values()) if p not in always))
    runtime = Runtime(always, ray, complete, ray_complete)
    all_indexes = tuple(sorted(closure.indexes | wider.indexes))
    return Pins(requirements, runtime, all_indexes, tuple(wheels.values()), conda.pins)


def _leave_to_conda(
    conda: CondaChoice, closure: Closure, wider: Closure, asked: dict[str, Requirement]
) -> dict[str, Pin]:
    """Takes what conda supplies out of pip's part, and gives pins that only record it."""
    provided = dict(conda.provided)
    for key in provided.keys() & asked.keys():
        wanted = asked[key]
        if wanted.url or wanted.extras or not wanted.specifier.contains(provided[key], True):
            del provided[key]  # pip's goes on top of conda's.
        else:
            del asked[key]
    wider.leave_to_conda(provided)
    found = closure.leave_to_conda(provided)
    direct = {key for key, pin in found.items() if pin.direct} | conda.imported
    if conda.pins:  # Whatever conda installed and the target lacks must not be sought on PyPI.
        installed = closure.workspace.finder.installed
        for key, pin in list(wider.pins.items()):
            if (own := installed.get(key)) and installed.conda_package_of(own):
                del wider.pins[key]
                if key not in closure.pins:
                    note_dropped(pin, closure.findings, "conda does not have it for the target")
    return {
        key: Pin(key, version, key in direct, from_conda=True) for key, version in provided.items()
    }


def _add_found(
    closure: Closure, needs: UsedDistributions, declared: Declared, also: Iterable[str] = ()
) -> None:
    """`also` are libraries that are pinned elsewhere, and may have hidden dependencies."""
    workspace = closure.workspace
    # The project may ask for extras, which an import cannot.
    with_extras = {d.key: d.requirement for d in declared.offered if d.requirement.extras}
    for key, distribution in sorted(needs.distributions.items()):
        # The project's own code was scanned, so its whole list of dependencies would be too much.
        if distribution.local_source != workspace.project.root:
            requirement = with_extras.get(key, Requirement(key))
            closure.add(requirement, UseSite(GraphNode.dist(key)), "", direct=True)
    for requirement, site, why in list(hidden_requirements([*closure.pins, *also], needs.signs)):
        name = requirement.name
        if workspace.finder.installed.get(name) and not workspace.selection.excludes_name(name):
            closure.add(requirement, site, why, direct=True)


def _note_slim_savings(closure: Closure, scan: Scan) -> None:
    if not scan.unneeded:
        return
    declared, needed = scan.declared, scan.needed
    slim = Closure(closure.workspace, Findings("", closure.workspace.project), declared.indexes)
    staying = {key: each for key, each in needed.distributions.items() if key not in scan.unneeded}
    _add_found(slim, replace(needed, distributions=staying), declared)
    saved = scan.unneeded & closure.pins.keys() - slim.pins.keys()
    if names := sorted(closure.pins[key].name for key in saved):
        message = f"the function does not reach {', '.join(names)}; --slim would leave that out"
        closure.findings.report("note", "slim-would-drop", closure.findings.root, message)


def _add_declared(closure: Closure, scan: Scan, is_command: bool) -> dict[str, Requirement]:
    """Pins the declared requirements that are installed, and gives the others."""
    workspace, findings, declared = closure.workspace, closure.findings, scan.declared
    wanted = [(declaration, findings.root) for declaration in declared.required]
    offered = {d.key: d for d in declared.offered if not workspace.finder.installed.get(d.key)}
    # A command that runs here gets what it has here. Otherwise declarations stand for the venv.
    is_sure_to_lack = any(missing.need is Necessity.CERTAIN for missing in scan.absent)
    if is_command and not is_sure_to_lack and len(offered) < len(declared.offered):
        declared, offered = replace(declared, offered=(), optional=()), {}
    wanted += cover_absent_imports(workspace, scan.absent, declared, findings)
    libraries = {*closure.pins, *(declaration.key for declaration, _ in wanted)}
    for hidden, site, _ in hidden_requirements(sorted(libraries), scan.needed.signs):
        wanted += [(offered[hidden.name], site)] if hidden.name in offered else []
    merged: dict[str, Requirement] = {}
    for declaration, site in wanted:
        if declaration.key != OUR_DISTRIBUTION:
            findings.link(site, GraphNode.dist(declaration.key), f"{declaration.origin} names it")
            _merge(
                merged.setdefault(declaration.key, Requirement(declaration.requirement.name)),
                declaration,
            )
    asked = {}
    for key in merged.keys() & workspace.uninstalled_packages.keys():
        del merged[key]  # Its imports travel as source, and its name must reach no index.
    for key, requirement in merged.items():
        installed = workspace.finder.installed.get(key)
        fits = installed and requirement.specifier.contains(installed.version, prereleases=True)
        if fits and not requirement.url:
            closure.add(requirement, UseSite(GraphNode.dist(key)), "", direct=True)
        else:
            asked[key] = requirement
    for key in asked:
        closure.pins.pop(key, None)
    return asked


def _merge(requirement: Requirement, declaration: Declaration) -> None:
    """Two declarations of one distribution must both hold."""
    more = declaration.requirement
    if more.url and more.url.startswith("file:"):
        message = f"{declaration.origin} names {more.name} by a path on this machine"
        raise BundleError(message, "install it here instead, and it travels")
    requirement.extras |= more.extras
    requirement.url = public_url(more.url) if more.url else requirement.url
    requirement.specifier = (
        SpecifierSet() if requirement.url else requirement.specifier & more.specifier
    )


def _ray_pins(workspace: Workspace, pinned: set[str]) -> tuple[tuple[Pin, ...], bool]:
    """For a job that starts Ray although the code does not import it."""
    if "ray" in pinned:
        return (), True
    if _own_version(workspace, "ray") and workspace.target == workspace.environment.machine:
        closure = Closure(workspace, Findings("", workspace.project), {})
        closure.add(Requirement("ray"), closure.findings.root, "", direct=False)
        missing = _sorted(pin for key, pin in closure.pins.items() if key not in pinned)
        return tuple(missing), not closure.lacking
    tested = TESTED_RAY if workspace.target.version >= (3, 10) else LAST_RAY_FOR_3_9
    return (Pin("ray", tested, False),), False


def _own_version(workspace: Workspace, name: str) -> str | None:
    distribution = workspace.finder.installed.get(name)
    return distribution.version if distribution and not distribution.origin else None


def _as_embedded(pin: Pin, wheel: Path, hashed: bool) -> Pin:
    hashes = (f"sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}",) if hashed else ()
    return replace(
        pin, version=str(parse_wheel_filename(wheel.name)[1]), url=None, hashes=hashes, index=None
    )


def _sorted(pins: Iterable[Pin]) -> list[Pin]:
    return sorted(pins, key=lambda pin: canonicalize_name(pin.name))
