"""Pins installed distributions and all that they require, from metadata alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Pin
from bundle_runner.lazy import regex
from bundle_runner.venvs.indexes import Indexes
from bundler.pin.resolvers import NoIndex, Query, fits, resolve
from bundler.scan.declared import without_marker
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.package_sources import PackageSources
from bundler.scan.workspace import Workspace

_TORCH_INDEX = "https://download.pytorch.org/whl/"
_TORCH_BUILD = regex(r"cpu|cu\d+|rocm[\d.]+|xpu")
_TORCH_FAMILY = ("torch", "torchvision", "torchaudio", "torchcodec", "torchao", "xformers")


@dataclass
class Closure:
    workspace: Workspace
    findings: Findings
    known_indexes: Mapping[str, str]
    pins: dict[str, Pin] = field(default_factory=dict)
    lacking: dict[str, tuple[Requirement, UseSite]] = field(default_factory=dict)  # Not installed.
    for_sources: list[Requirement] = field(default_factory=list)  # Of libraries that travel.
    indexes: set[str] = field(default_factory=set)
    wheels: dict[str, Path] = field(default_factory=dict)  # Of those installed from a wheel's path.
    provided: tuple[str, ...] = ()  # What conda supplies in place of pins.
    _extras_seen: dict[str, set[str]] = field(default_factory=dict)

    def add(self, requirement: Requirement, site: UseSite, why: str, direct: bool) -> None:
        key = canonicalize_name(requirement.name)
        if key == OUR_DISTRIBUTION:
            return
        if not direct and self.workspace.selection.excludes_name(key):
            self.findings.leave_out(site, GraphNode.dist(key), "--exclude names it")
            return
        self.findings.link(site, GraphNode.dist(key), why)
        distribution = self.workspace.finder.installed.get(key)
        if distribution is None:
            self.lacking.setdefault(key, (requirement, site))
            return
        if not distribution.local_source:
            pin = self.pins.get(key) or self._pin(distribution, site)
            extras = tuple(sorted({*pin.extras, *requirement.extras})) if direct else pin.extras
            self.pins[key] = replace(pin, direct=pin.direct or direct, extras=extras)
        seen = self._extras_seen.setdefault(key, set())
        for extra in sorted({"", *requirement.extras} - seen):
            seen.add(extra)
            markers = {**self.workspace.target.markers, "extra": extra}
            for needed in distribution.requirements(with_extras=bool(extra)):
                if needed.marker.evaluate(markers) if needed.marker else not extra:
                    why = f"its extra {extra} requires it" if extra else "requires it"
                    self.add(needed, UseSite(GraphNode.dist(key)), why, direct=False)
                    key_needed = canonicalize_name(needed.name)
                    if distribution.local_source and key_needed in self.pins | self.lacking:
                        self.for_sources.append(without_marker(needed))

    def leave_to_conda(self, keys: Collection[str]) -> dict[str, Pin]:
        """Returns the pins that are taken out."""
        self.provided = tuple(sorted(keys))
        self.for_sources = [r for r in self.for_sources if canonicalize_name(r.name) not in keys]
        self.lacking = {key: each for key, each in self.lacking.items() if key not in keys}
        return {key: self.pins.pop(key) for key in self.provided if key in self.pins}

    def _pin(self, distribution: Distribution, site: UseSite) -> Pin:
        name, version = distribution.name, distribution.version
        if self.workspace.finder.installed.conda_package_of(distribution):
            return Pin(name, version, False)
        if wheel := distribution.local_wheel:
            if fits(wheel, self.workspace.target):
                self.wheels[distribution.key] = wheel
                return Pin(name, version, False)
            message = f"{name} was installed from {wheel.name}, which is not for the target"
            self.findings.report(
                "note", "unusable-wheel", site, f"{message}; an index must supply it"
            )
        elif lost := distribution.lost_wheel:
            message = f"{name} was installed from {lost}, which is gone; an index must supply it"
            self.findings.report("note", "unusable-wheel", site, message)
        url = _direct_url(distribution)
        public, _, label = version.partition("+")
        if url or not label:
            return Pin(name, version, False, url=url)
        is_torch = distribution.key in _TORCH_FAMILY and _TORCH_BUILD.fullmatch(label)
        index = _TORCH_INDEX + label if is_torch else self.known_indexes.get(distribution.key)
        if index:
            self.indexes.add(index)
            self.findings.report(
                "note", "local-version", site, f"{name} {version} comes from {index}"
            )
            return Pin(name, version, False)
        if self.workspace.content.wheels:
            return Pin(name, version, False)
        message = f"{name} {version} is pinned as {public}: no known index has +{label}"
        self.findings.report("warning", "local-version", site, message, "keep it with --wheels")
        return Pin(name, public, False)


def public_url(url: str) -> str:
    """The URL without a password or a token. The `git@` of an SSH address is neither."""
    parts = urlsplit(url)
    user = f"{parts.username}@" if "ssh" in parts.scheme and parts.username else ""
    return urlunsplit(parts._replace(netloc=user + parts.netloc.rpartition("@")[2], query=""))


def _direct_url(distribution: Distribution) -> str | None:
    origin = distribution.origin
    url, vcs = origin.get("url", ""), origin.get("vcs_info")
    if not url or (url.startswith("file:") and not vcs):
        return None
    folder = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
    if vcs:
        return f"{vcs['vcs']}+{public_url(url).removeprefix('git+')}@{vcs['commit_id']}{folder}"
    return public_url(url) + folder


def optional_pins(
    closure: Closure,
    required: Sequence[Pin],
    indexes: Indexes,
    findings: Findings,
    must_resolve: bool,
    sources: PackageSources,
) -> list[Pin]:
    """The pins of `closure` beyond `required`, at versions that are compatible with those."""
    taken = {canonicalize_name(pin.name) for pin in required}
    pins = [pin for key, pin in sorted(closure.pins.items()) if key not in taken]
    workspace = closure.workspace
    is_foreign = workspace.target != workspace.environment.machine
    if pins and (must_resolve or is_foreign or workspace.content.hashes):
        try:
            pins = _resolved(closure, pins, required, indexes, findings, sources)
        except NoIndex:
            pins = [] if workspace.content.hashes else pins  # The host drops what it cannot get.
    kept = (pin for pin in pins if canonicalize_name(pin.name) not in taken)
    return [replace(pin, direct=False, extras=(), optional=True) for pin in kept]


def note_dropped(pin: Pin, findings: Findings, why: str) -> None:
    node = GraphNode.dist(canonicalize_name(pin.name))
    findings.reasons = {edge: each for edge, each in findings.reasons.items() if node not in edge}
    findings.leave_out(findings.root, node, why)
    findings.report("note", "dropped-pin", findings.root, f"{pin.spec} is left out: {why}")


def _resolved(
    closure: Closure,
    pins: list[Pin],
    required: Sequence[Pin],
    indexes: Indexes,
    findings: Findings,
    sources: PackageSources,
) -> list[Pin]:
    target, content = closure.workspace.target_on_host, closure.workspace.content
    hashes = bool(content.hashes and not content.wheels)
    versions = tuple(pin.spec for pin in pins if not pin.url)
    kept: list[Pin] = []
    answer: list[Pin] = []

    def add(group: list[Pin]) -> None:
        """Adds the pins all at once if they resolve, and otherwise each half by itself."""
        specs = tuple(pin.spec for pin in (*required, *kept, *group))
        asked = (*required, *kept, *group, *(pin for pin in pins if not pin.direct))
        own = sources.for_asking(pin.name for pin in asked if not pin.url)
        try:
            query = Query(specs, versions, target, indexes, hashes, True, own, closure.provided)
            answer[:] = resolve(query)
            kept.extend(group)
        except NoIndex:
            raise
        except BundleError:
            if group[1:]:
                add(group[: len(group) // 2])
                add(group[len(group) // 2 :])
            else:
                why = f"it cannot be had on {target.platform} with Python {target.python}"
                note_dropped(group[0], findings, why)

    # A pin that another one needs may be dropped or changed by the resolver, as the target asks.
    add([pin for pin in pins if pin.direct])
    return answer
