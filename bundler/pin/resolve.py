"""Chooses the pins for the target. An index is asked only if installed metadata will not do."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Pin
from bundle_runner.frozen import frozen
from bundle_runner.venvs.indexes import Indexes
from bundler.config.machine import NEWEST_GLIBC
from bundler.pin.closure import Closure, note_dropped, public_url, torch_index_of
from bundler.pin.resolvers import NoIndex, Query, resolve
from bundler.scan.declared import Declared, exact_version, for_developers, without_marker
from bundler.scan.graph import GraphNode
from bundler.scan.listed import Declaration
from bundler.scan.package_sources import build_of
from bundler.scan.workspace import Workspace


@frozen
class PinRequest:
    """What must be pinned."""

    closure: Closure
    asked: Mapping[str, Requirement]  # Declared, and not satisfied by what is installed.
    runtime: Mapping[str, Pin]  # For the runner, unless the others bring another version.
    own_indexes: Mapping[str, str | None] = field(default_factory=dict)  # These come first.

    @property
    def differs_from_here(self) -> bool:
        workspace = self.closure.workspace
        return bool(self.asked or (workspace.is_foreign and self.closure.pins))

    def index_of(self, key: str) -> str | None:
        return self.own_indexes.get(key, self.closure.declared.sources.index_of(key))


def choose_pins(request: PinRequest) -> tuple[list[Pin], bool]:
    """The pins, and whether they name every dependency."""
    closure = request.closure
    content, findings = closure.workspace.content, closure.findings
    known = list({**request.runtime, **closure.pins}.values())
    if not request.differs_from_here and not content.hashes:
        # The code runs here without these, so the job is given the same.
        for requirement, site in closure.lacking.values():
            message = f"{site.node.name} requires {requirement.name}, which is not installed here"
            hint = f"install it, or --exclude {requirement.name}"
            findings.report("warning", "incomplete-environment", findings.root, message, hint)
        return known, True
    try:
        return list(_explained(_resolve(request), request)), True
    except NoIndex:
        sources = closure.declared.sources
        # The host would ask its own index for what the project's might have.
        if content.hashes or content.wheels or request.own_indexes or sources.has_own_places:
            raise
    target = closure.workspace.target
    message = (
        f"no package index answers, so the pins were not checked for {target.platform} and "
        f"Python {target.python}; the host will resolve whatever they lack"
    )
    findings.report("warning", "unresolved-pins", findings.root, message, "connect, and rebuild")
    versions = closure.declared.versions
    return [*known, *(_as_declared(r, versions.get(k)) for k, r in request.asked.items())], False


def query_for(workspace: Workspace, declared: Declared, requirements: Iterable[str]) -> Query:
    """With the sources, constraints and settings that the project declares."""
    lines, installed = tuple(sorted(set(requirements))), workspace.finder.installed
    parsed = [Requirement(line) for line in lines]
    # What is installed or asked for by name wins over what the project's files say.
    given = {each.key for each in declared.required if each.origin == "--require"}
    overridden = map(Requirement, declared.uv_settings.get("override-dependencies", ()))
    chosen = given | {canonicalize_name(each.name) for each in overridden}
    chosen |= {canonicalize_name(each.name) for each in parsed if each.url}
    limits = [
        each
        for each in (*declared.offered, *declared.limits, *declared.sources.urls.values())
        if not (each.key in chosen or installed.get(each.key))
    ]
    urls = {each.key: each.requirement.url for each in limits if each.requirement.url}
    constraints = [f"{key} @ {url}" for key, url in urls.items()]
    constraints += [f"{d.key}{d.requirement.specifier}" for d in limits if d.key not in urls]
    exact = (Pin(each.name, exact_version(each) or "", False) for each in parsed)
    torch_indexes = sorted(set(filter(None, map(torch_index_of, exact))))
    indexes = declared.sources.indexes
    return Query(
        requirements=lines,
        preferences=tuple(
            f"{key}=={version}" for key, version in sorted(declared.versions.items())
        ),
        target=workspace.target,
        indexes=indexes[0].adding(torch_indexes),
        or_else=indexes[-1].adding(torch_indexes) if indexes[1:] else None,
        sources=declared.sources.for_asking(each.name for each in parsed if not each.url),
        constraints=tuple(sorted(set(constraints))),
        settings=declared.uv_settings,
        provided=tuple(sorted(workspace.uninstalled_packages)),
        strict_extras=tuple(sorted(given)),
    )


def _query(request: PinRequest, requirements: Iterable[str], preferred: Iterable[Pin]) -> Query:
    closure, workspace = request.closure, request.closure.workspace
    content, sources, preferred = workspace.content, closure.declared.sources, list(preferred)
    query = query_for(workspace, closure.declared, requirements)
    hashes = bool(content.hashes and not content.wheels)
    if hashes and (from_git := next((r for r in query.requirements if "git+" in r), None)):
        message = f"{public_url(from_git.partition(' @ ')[2])} is a repository, which has no hash"
        raise BundleError(message, "add --wheels")
    named = [pin.key for pin in preferred if not (pin.url or pin.key in closure.provided)]
    versions = closure.declared.versions | {p.key: p.version for p in preferred if not p.url}
    own = {**query.sources, **sources.for_asking(named), **request.own_indexes}
    # ROCm's torch needs a triton that only its own index has.
    beside = (url for url in request.own_indexes.values() if url and "/cu" not in url)
    is_as_installed = not request.asked or request.own_indexes
    return replace(
        query,
        preferences=tuple(sorted(f"{key}=={version}" for key, version in versions.items())),
        target=workspace.target_on_host,
        indexes=query.indexes.adding(sorted(set(beside))),
        sources={key: url for key, url in own.items() if url},
        hashes=hashes,
        # pip-tools can resolve only for the interpreter that runs it.
        with_uv=content.resolver == "uv" or not hashes or request.differs_from_here,
        provided=tuple(sorted({*query.provided, *closure.provided})),
        settings={
            k: v for k, v in query.settings.items() if not (is_as_installed and "newer" in k)
        },
    )


def _resolve(request: PinRequest) -> list[Pin]:
    closure, declared = request.closure, request.closure.declared
    # What the code imports or the project names keeps its version. The rest does where it can.
    requirements = [
        pin.spec
        for key, pin in closure.pins.items()
        if key not in closure.provided
        and (pin.direct or pin.url or key in closure.kept or not request.differs_from_here)
    ]
    requirements += map(str, [*request.asked.values(), *closure.required_by_provided])
    requirements += request.runtime if closure.workspace.content.hashes else ()
    query = _query(request, requirements, [*request.runtime.values(), *closure.pins.values()])
    if request.asked and (unused := _unused_requirements(request)):
        # The project's own tool would install these too, and they may limit the others' versions.
        sourced = [each for each in unused if declared.sources.index_of(each.key)]
        with suppress(BundleError):
            with_all = _beside(query, unused, declared)
            keys = {pin.key for pin in resolve(with_all)}
            # Those that the job needs after all may be built, and so have newer versions.
            needed = (str(without_marker(d.requirement)) for d in unused if d.key in keys)
            with_rest = _beside(query, [d for d in unused if d.key not in keys], declared)
            lines = (*query.requirements, *needed)
            return resolve(replace(with_rest, requirements=lines, sources=with_all.sources))
        query = _beside(query, sourced, declared)
    try:
        return resolve(query)
    except BundleError as error:
        if isinstance(error, NoIndex) or query.target.is_mac or closure.workspace.host_glibc():
            raise _with_lines(error, request) from None
        try:  # There is no host to ask, and it may have a newer one.
            pins = resolve(replace(query, target=replace(query.target, glibc=NEWEST_GLIBC)))
        except BundleError:
            raise _with_lines(error, request) from None
    message = f"some pins need a glibc above 2.{query.target.glibc}, which the host must have"
    closure.findings.report("note", "newer-glibc", closure.findings.root, message)
    return pins


def _unused_requirements(request: PinRequest) -> list[Declaration]:
    declared, installed = request.closure.declared, request.closure.workspace.finder.installed
    return [
        each
        for each in (*declared.offered, *for_developers(request.closure.workspace))
        if not (each.key in request.asked or each.key in request.closure.provided)
        and not (each.key in declared.sources.urls or installed.get(each.key))
    ]


def _beside(query: Query, unused: Sequence[Declaration], declared: Declared) -> Query:
    lines = tuple(sorted(str(without_marker(each.requirement)) for each in unused))
    own = declared.sources.for_asking(each.key for each in unused)
    return replace(query, beside=lines, sources={**own, **query.sources})


def _with_lines(error: BundleError, request: PinRequest) -> BundleError:
    """Adds the places where the packages that the resolver has named are declared."""
    declared = request.closure.declared
    words = {canonicalize_name(word) for word in re.findall(r"\w[\w.-]*", error.message)}
    every = (*declared.required, *declared.offered, *declared.limits)
    lines = [
        f"\n  {d.origin} has {d.key}{d.requirement.specifier}" for d in every if d.key in words
    ]
    return type(error)(error.message + "".join(list(dict.fromkeys(lines))[:6]), error.hint)


def _explained(answer: list[Pin], request: PinRequest) -> Iterator[Pin]:
    """The resolver's pins, with what we knew of each before."""
    closure = request.closure
    workspace, findings = closure.workspace, closure.findings
    yield from (pin for key, pin in closure.pins.items() if key in closure.provided)
    answered = {pin.key for pin in answer}
    yield from (pin for key, pin in request.runtime.items() if key not in answered)
    for pin in answer:
        if asked := request.asked.get(pin.key):
            yield replace(pin, direct=True, extras=tuple(sorted(asked.extras)))
        elif before := closure.pins.get(pin.key):
            if pin.version not in ("", before.version):
                message = f"{before.name} is {before.version} here, and {pin.version} in the job"
                findings.report("note", "version-changed", findings.root, message)
            yield replace(before, version=pin.version or before.version, hashes=pin.hashes)
        elif not workspace.selection.excludes_name(pin.key):
            if pin.key not in closure.lacking and pin.key not in request.runtime:
                why = "another pin requires it on the target"
                findings.link(findings.root, GraphNode.dist(pin.key), why)
            yield pin


def _as_declared(requirement: Requirement, locked: str | None) -> Pin:
    version = exact_version(requirement) or locked or ""
    if not version and not requirement.url:
        raise BundleError(
            f"{requirement} is not installed here, and no package index answers",
            f"install it, or give its version: --require {requirement.name}==VERSION",
        )
    return Pin(requirement.name, version, True, tuple(sorted(requirement.extras)), requirement.url)


def optional_pins(request: PinRequest, wider: Closure, required: Sequence[Pin]) -> list[Pin]:
    """The pins of `wider` beyond `required`, at versions that are compatible with those."""
    taken = {*request.closure.provided, *(pin.key for pin in required)}
    pins = [pin for key, pin in sorted(wider.pins.items()) if key not in taken]
    workspace = wider.workspace
    if pins and (request.asked or workspace.is_foreign or workspace.content.hashes):
        try:
            pins = _resolved(request, wider, pins, required)
        except NoIndex:
            pins = [] if workspace.content.hashes else pins  # The host drops what it cannot get.
    kept = (pin for pin in pins if pin.key not in taken)
    return [replace(pin, direct=False, extras=(), optional=True) for pin in kept]


def _resolved(
    request: PinRequest, wider: Closure, pins: list[Pin], required: Sequence[Pin]
) -> list[Pin]:
    provided = request.closure.provided | wider.provided
    request = replace(request, closure=replace(request.closure, provided=provided))
    # A pin that was resolved from a URL needs its credentials again, which the declarations have.
    kept = [pin.spec if not pin.url else pin.name for pin in required if pin.key not in provided]
    answer: list[Pin] = []

    def add(group: list[str]) -> None:
        """Adds the requirements all at once if they resolve, and otherwise each half by itself."""
        try:
            answer[:] = resolve(_query(request, [*kept, *group], pins))
            kept.extend(group)
        except NoIndex:
            raise
        except BundleError:
            if group[1:]:
                add(group[: len(group) // 2])
                add(group[len(group) // 2 :])
            elif pin := next((pin for pin in pins if pin.spec in group), None):
                target = wider.workspace.target
                why = f"it cannot be had on {target.platform} with Python {target.python}"
                why += ", beside the other pins"
                note_dropped(pin, request.closure.findings, why)

    # A pin that another one needs may be dropped or changed by the resolver, as the target asks.
    own = [p.spec for p in pins if (p.direct or p.key in wider.kept) and p.key not in provided]
    add([*own, *map(str, wider.required_by_provided)])
    return [*answer, *(pin for pin in pins if pin.key in provided)]


def with_indexes(request: PinRequest, pins: Sequence[Pin]) -> list[Pin]:
    """Ties each pin that is from one of the project's indexes to it, so that no other is asked."""
    closure, sources = request.closure, request.closure.declared.sources
    pins = [p if p.url else replace(p, index=request.index_of(p.key)) for p in pins]
    known = {*closure.provided, *request.runtime, *sources.needs}
    loose = [p for p in pins if not (p.url or p.index or p.key in known or torch_index_of(p))]
    if loose and (listed := closure.declared.listed).has_unread_index:
        message = "the project names a package index that cannot be read"
        hint = "correct it or set its variable; or ignore that file with --exclude requirements.txt"
        raise BundleError("\n  ".join([message, *listed.unread[:5]]), hint)
    if not (loose and sources.has_own_places):
        return pins
    found = _origins(request, loose)
    own = {key: sources.place_among_own(origin) for key, origin in found.items()}
    # PyTorch's indexes also copy some of PyPI's packages.
    is_copy = {p.key for p in loose if build_of(own.get(p.key) or "") and "+" not in p.version}
    return [replace(p, index=own[p.key]) if p.key in own.keys() - is_copy else p for p in pins]


def _origins(request: PinRequest, pins: Sequence[Pin]) -> dict[str, str | None]:
    lines = tuple(f"{pin.name}==={pin.version}" for pin in pins)
    workspace, usual = request.closure.workspace, Indexes.of_this_machine()
    own = request.closure.declared.sources.indexes[0]
    # An installed package may be from the usual index, even if the project names another default.
    urls = [
        url
        for url in (*own.extra_urls, own.url)
        if url and url not in (*usual.extra_urls, usual.url)
    ]
    first = replace(
        own, url=usual.url, offline=usual.offline, extra_urls=tuple(urls), takes_first=True
    )
    every = replace(first.adding(usual.extra_urls), takes_first=False)
    query = Query(lines, (), workspace.target_on_host, first, finds_origins=True, or_else=every)
    try:
        return {pin.key: pin.index for pin in resolve(query)}
    except BundleError as error:
        message = f"the project names other package indexes, but {error.message}"
        hint = "connect, or correct them; if requirements.txt names them, --exclude it"
        raise BundleError(message, hint) from None
