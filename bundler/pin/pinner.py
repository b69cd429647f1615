"""Pinning from end to end. An index is asked only where installed metadata is not enough."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from bundle_runner.errors import BundleError
from bundle_runner.indexes import Indexes
from bundle_runner.manifest import Pin, Runtime
from bundler.config.machine import this_machine
from bundler.pin.absent import cover_absent_imports
from bundler.pin.closure import Closure, public_url
from bundler.pin.declared import Declared, exact_version, read_declared
from bundler.pin.hidden import hidden_requirements
from bundler.pin.resolvers import Question, Unreachable, resolve
from bundler.pin.wheels import fetch_wheels
from bundler.scan.findings import Findings, Site
from bundler.scan.scanner import Scan
from bundler.scan.workspace import Workspace

# Used where the project has none of its own. Later Rays need Python 3.10.
TESTED_DILL = "0.4.1"
TESTED_RAY = "2.61.0"
LAST_RAY_FOR_3_9 = "2.51.2"


@dataclass(frozen=True)
class Pins:
    requirements: tuple[Pin, ...]
    runtime: Runtime
    indexes: tuple[str, ...]
    wheels: tuple[Path, ...]


def pin(workspace: Workspace, scan: Scan, entry_file: Path | None, findings: Findings) -> Pins:
    declared = read_declared(workspace, entry_file)
    closure = Closure(workspace, findings, declared.indexes)
    _add_found(closure, scan, declared, scan.distributions)
    _note_slim_savings(closure, scan, declared)
    asked = _add_declared(closure, scan, declared)
    findings.raise_errors()

    content = workspace.content
    indexes = Indexes.of_this_machine().adding(sorted(closure.indexes))
    has_own_dill = "dill" in closure.pins or "dill" in asked
    dill = (
        [] if has_own_dill else [Pin("dill", _own_version(workspace, "dill") or TESTED_DILL, False)]
    )
    pins, complete = _settle(closure, asked, declared, dill, indexes)
    wheels: list[Path] = []
    if content.wheels:
        wheels = fetch_wheels(pins, workspace.target, indexes)
        pins = [_as_embedded(p, w, bool(content.hashes)) for p, w in zip(pins, wheels, strict=True)]
    always = tuple(p for p in pins if dill and p.name == "dill")
    requirements = tuple(p for p in pins if p not in always)
    ray, ray_complete = _ray_pins(workspace, {canonicalize_name(p.name) for p in pins})
    runtime = Runtime(always, ray, complete, ray_complete)
    return Pins(requirements, runtime, tuple(sorted(closure.indexes)), tuple(wheels))


def _add_found(closure: Closure, scan: Scan, declared: Declared, keys: Iterable[str]) -> None:
    workspace = closure.workspace
    # The project may ask for extras, which an import cannot.
    with_extras = {d.key: d.requirement for d in declared.offered if d.requirement.extras}
    for key in sorted(keys):
        # The project's own code was scanned, so its whole list of dependencies would be too much.
        if scan.distributions[key].local_source != workspace.project.root:
            closure.add(
                with_extras.get(key, Requirement(key)), Site(f"dist:{key}"), "", direct=True
            )
    for requirement, site, why in list(hidden_requirements(closure.pins, scan.signs)):
        name = requirement.name
        if workspace.finder.installed.get(name) and not workspace.selection.excludes_name(name):
            closure.add(requirement, site, why, direct=True)


def _note_slim_savings(closure: Closure, scan: Scan, declared: Declared) -> None:
    if not scan.unneeded:
        return
    slim = Closure(closure.workspace, Findings("", closure.workspace.project), declared.indexes)
    _add_found(slim, scan, declared, set(scan.distributions) - scan.unneeded)
    if names := sorted(
        closure.pins[k].name for k in scan.unneeded if k in closure.pins and k not in slim.pins
    ):
        message = f"the function does not reach {', '.join(names)}; --slim would leave that out"
        closure.findings.report("note", "slim-would-drop", closure.findings.root, message)


def _add_declared(closure: Closure, scan: Scan, declared: Declared) -> dict[str, Requirement]:
    """Gives those that the installed versions do not satisfy."""
    workspace, findings = closure.workspace, closure.findings
    wanted = [(declaration, findings.root) for declaration in declared.required]
    wanted += cover_absent_imports(workspace, scan.absent, declared, findings)
    asked = {}
    for declaration, site in wanted:
        requirement, why = declaration.requirement, f"{declaration.origin} names it"
        installed = workspace.finder.installed.get(declaration.key)
        if (
            installed
            and not requirement.url
            and requirement.specifier.contains(installed.version, True)
        ):
            closure.add(requirement, site, why, direct=True)
            continue
        findings.link(site, f"dist:{declaration.key}", why)
        asked[declaration.key] = requirement = Requirement(str(requirement))
        requirement.marker = None
        requirement.url = requirement.url and public_url(requirement.url)
        if requirement.url and requirement.url.startswith("file:"):
            message = f"{declaration.origin} names {requirement.name} by a path on this machine"
            findings.report(
                "error",
                "local-requirement",
                findings.root,
                message,
                "install it here, and it travels",
            )
    asked.pop("function-bundler", None)
    for key in asked:
        closure.pins.pop(key, None)
    return asked


def _settle(
    closure: Closure,
    asked: dict[str, Requirement],
    declared: Declared,
    dill: list[Pin],
    indexes: Indexes,
) -> tuple[list[Pin], bool]:
    """The final pins, and whether they name every dependency."""
    workspace, findings = closure.workspace, closure.findings
    content, target = workspace.content, workspace.target
    known = closure.pins | {pin.name: pin for pin in dill}
    is_foreign = target != workspace.environment.machine and bool(closure.pins)
    if not (is_foreign or asked or content.hashes):
        for requirement, site in closure.lacking.values():
            # The code runs here without it, so the job is given the same.
            message = f"{site.node[5:]} requires {requirement.name}, which is not installed here"
            findings.report(
                "warning",
                "incomplete-environment",
                findings.root,
                message,
                f"install it, or --exclude {requirement.name}",
            )
        return _sorted(known.values()), True
    is_loose = is_foreign or bool(asked)
    held = [
        pin.spec for pin in known.values() if pin.direct or pin.url or pin in dill or not is_loose
    ]
    from_sources = [str(r) for r, site in closure.lacking.values() if site.node[5:] not in known]
    # Those that only a travelling library needs would otherwise be asked for by nobody.
    from_sources += [
        known[reason.target[5:]].name
        for reason in findings.reasons.values()
        if reason.target[5:] in known
        and reason.site.node.startswith("dist:")
        and reason.site.node[5:] not in known
    ]
    versions = declared.locked | {key: pin.version for key, pin in known.items() if not pin.url}
    question = Question(
        requirements=tuple(sorted({*held, *from_sources, *map(str, asked.values())})),
        preferences=tuple(sorted(f"{key}=={version}" for key, version in versions.items())),
        target=target,
        indexes=indexes,
        hashes=bool(content.hashes and not content.wheels),
        # pip-tools can resolve only for the interpreter that runs it.
        with_uv=content.resolver == "uv" or not content.hashes or target != this_machine(),
    )
    if question.hashes and (by_url := [text for text in question.requirements if "git+" in text]):
        raise BundleError(f"{by_url[0]} comes from a repository, which has no hash", "add --wheels")
    try:
        answer = resolve(question)
    except Unreachable:
        if content.hashes or content.wheels:
            raise
        return _without_an_index(closure, known, asked, declared), False
    pins = []
    for found in answer:
        key = canonicalize_name(found.name)
        before = known.get(key)
        if before and not before.url and before.version != found.version and key not in asked:
            message = f"{before.name} is {before.version} here, and {found.version} in the job"
            findings.report("note", "version-changed", findings.root, message)
        if not before and key not in asked and key not in closure.lacking:
            findings.link(
                findings.root, f"dist:{key}", f"another pin requires it on {target.platform}"
            )
        extras = (
            before.extras if before else tuple(sorted(asked[key].extras)) if key in asked else ()
        )
        version = found.version or (before.version if before else "")
        direct = key in asked or bool(before and before.direct)
        name = before.name if before else found.name
        if not workspace.selection.excludes_name(key) or direct:
            pins.append(replace(found, name=name, version=version, direct=direct, extras=extras))
    return _sorted(pins), True


def _without_an_index(
    closure: Closure, known: dict[str, Pin], asked: dict[str, Requirement], declared: Declared
) -> list[Pin]:
    pins = list(known.values())
    for key, requirement in asked.items():
        version = exact_version(requirement) or declared.locked.get(key)
        if not version and not requirement.url:
            raise BundleError(
                f"{requirement} is not installed here, and no package index answers",
                f"install it, or give its version: --require {requirement.name}==VERSION",
            )
        pins.append(
            Pin(
                requirement.name,
                version or "",
                True,
                tuple(sorted(requirement.extras)),
                requirement.url,
            )
        )
    target = closure.workspace.target
    message = (
        f"no package index answers, so the pins were not checked for {target.platform} and "
        f"Python {target.python}; the host will resolve whatever they lack"
    )
    closure.findings.report(
        "warning", "unresolved-pins", closure.findings.root, message, "connect, and build again"
    )
    return _sorted(pins)


def _ray_pins(workspace: Workspace, pinned: set[str]) -> tuple[tuple[Pin, ...], bool]:
    """For a job that starts Ray although the code does not import it."""
    if "ray" in pinned:
        return (), True
    if _own_version(workspace, "ray") and workspace.target == workspace.environment.machine:
        closure = Closure(workspace, Findings("", workspace.project), {})
        closure.add(Requirement("ray"), Site(""), "", direct=False)
        return tuple(
            _sorted(p for key, p in closure.pins.items() if key not in pinned)
        ), not closure.lacking
    tested = TESTED_RAY if workspace.target.version >= (3, 10) else LAST_RAY_FOR_3_9
    return (Pin("ray", tested, False),), False


def _own_version(workspace: Workspace, name: str) -> str | None:
    distribution = workspace.finder.installed.get(name)
    return distribution.version if distribution and not distribution.origin else None


def _as_embedded(pin: Pin, wheel: Path, hashed: bool) -> Pin:
    hashes = (f"sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}",) if hashed else ()
    return replace(pin, version=str(parse_wheel_filename(wheel.name)[1]), url=None, hashes=hashes)


def _sorted(pins: Iterable[Pin]) -> list[Pin]:
    return sorted(pins, key=lambda pin: canonicalize_name(pin.name))
