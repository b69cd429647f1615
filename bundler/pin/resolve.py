"""Chooses the pins for the target. An index is asked only if installed metadata will not do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Pin
from bundle_runner.frozen import frozen
from bundle_runner.venvs.indexes import Indexes
from bundler.config.machine import NEWEST_GLIBC, this_machine
from bundler.pin.closure import Closure
from bundler.pin.resolvers import NoIndex, Query, resolve
from bundler.scan.declared import exact_version
from bundler.scan.graph import GraphNode
from bundler.scan.package_sources import PackageSources


@frozen
class PinRequest:
    """What must be pinned, and where to look for it."""

    closure: Closure
    asked: dict[str, Requirement]  # Declared, and not satisfied by what is installed.
    runtime: dict[str, Pin]
    locked: dict[str, str]
    indexes: Indexes
    sources: PackageSources

    @property
    def known(self) -> dict[str, Pin]:
        return self.closure.pins | self.runtime

    @property
    def differs_from_here(self) -> bool:
        workspace = self.closure.workspace
        is_foreign = workspace.target != workspace.environment.machine
        return bool(self.asked or (is_foreign and self.closure.pins))


def choose_pins(request: PinRequest) -> tuple[list[Pin], bool]:
    """The pins, and whether they name every dependency."""
    closure = request.closure
    content, findings = closure.workspace.content, closure.findings
    if not request.differs_from_here and not content.hashes:
        # The code runs here without these, so the job is given the same.
        for requirement, site in closure.lacking.values():
            message = f"{site.node.name} requires {requirement.name}, which is not installed here"
            hint = f"install it, or --exclude {requirement.name}"
            findings.report("warning", "incomplete-environment", findings.root, message, hint)
        return list(request.known.values()), True
    try:
        return list(_explained(_resolve(request), request)), True
    except NoIndex:
        if content.hashes or content.wheels:
            raise
    target = closure.workspace.target
    message = (
        f"no package index answers, so the pins were not checked for {target.platform} and "
        f"Python {target.python}; the host will resolve whatever they lack"
    )
    findings.report("warning", "unresolved-pins", findings.root, message, "connect, and rebuild")
    unresolved = (_as_declared(r, request.locked.get(key)) for key, r in request.asked.items())
    return [*request.known.values(), *unresolved], False


def _resolve(request: PinRequest) -> list[Pin]:
    query, closure = _query(request), request.closure
    try:
        return resolve(query)
    except BundleError as error:
        if isinstance(error, NoIndex) or query.target.is_mac or closure.workspace.host_glibc():
            raise
        try:  # There is no host to ask, and it may have a newer one.
            pins = resolve(replace(query, target=replace(query.target, glibc=NEWEST_GLIBC)))
        except BundleError:
            raise error from None
    message = f"some pins need a glibc above 2.{query.target.glibc}, which the host must have"
    closure.findings.report("note", "newer-glibc", closure.findings.root, message)
    return pins


def _query(request: PinRequest) -> Query:
    closure, known = request.closure, request.known
    content, target = closure.workspace.content, closure.workspace.target
    # What the code imports keeps its version. The rest does too, where the target allows.
    requirements = {
        pin.spec
        for key, pin in known.items()
        if pin.direct or pin.url or key in request.runtime or not request.differs_from_here
    }
    requirements.update(map(str, [*request.asked.values(), *closure.for_sources]))
    hashes = bool(content.hashes and not content.wheels)
    from_git = min((text for text in requirements if "git+" in text), default=None)
    if hashes and from_git:
        raise BundleError(f"{from_git} comes from a repository, which has no hash", "add --wheels")
    versions = request.locked | {key: pin.version for key, pin in known.items() if not pin.url}
    named = [key for key, pin in known.items() if not pin.url and key not in closure.wheels]
    return Query(
        requirements=tuple(sorted(requirements)),
        preferences=tuple(sorted(f"{key}=={version}" for key, version in versions.items())),
        target=closure.workspace.target_on_host,
        sources=request.sources.for_asking(
            [*named, *request.asked, *(r.name for r in closure.for_sources)]
        ),
        indexes=request.indexes,
        hashes=hashes,
        # pip-tools can resolve only for the interpreter that runs it.
        with_uv=content.resolver == "uv" or not hashes or target != this_machine(),
        provided=closure.provided,
    )


def _explained(answer: list[Pin], request: PinRequest) -> Iterator[Pin]:
    """The resolver's pins, with what we knew of each before."""
    closure, known = request.closure, request.known
    workspace, findings = closure.workspace, closure.findings
    for pin in answer:
        key = canonicalize_name(pin.name)
        if asked := request.asked.get(key):
            yield replace(pin, direct=True, extras=tuple(sorted(asked.extras)))
        elif before := known.get(key):
            if pin.version not in ("", before.version):
                message = f"{before.name} is {before.version} here, and {pin.version} in the job"
                findings.report("note", "version-changed", findings.root, message)
            yield replace(before, version=pin.version or before.version, hashes=pin.hashes)
        elif not workspace.selection.excludes_name(key):
            if key not in closure.lacking:
                findings.link(
                    findings.root, GraphNode.dist(key), "another pin requires it on the target"
                )
            yield pin


def _as_declared(requirement: Requirement, locked: str | None) -> Pin:
    version = exact_version(requirement) or locked or ""
    if not version and not requirement.url:
        raise BundleError(
            f"{requirement} is not installed here, and no package index answers",
            f"install it, or give its version: --require {requirement.name}==VERSION",
        )
    return Pin(requirement.name, version, True, tuple(sorted(requirement.extras)), requirement.url)
