"""Pins installed distributions and all that they require, from metadata alone."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bundle_runner.formats.manifest import Pin
from bundle_runner.venvs.indexes import Indexes
from bundler.scan.declared import Declared, without_marker
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.package_sources import build_of, torch_index
from bundler.scan.workspace import Workspace

TORCH_FAMILY = ("torch", "torchvision", "torchaudio", "torchcodec", "torchao", "xformers")


@dataclass(repr=False, eq=False)
class Closure:
    workspace: Workspace
    findings: Findings
    declared: Declared
    pins: dict[str, Pin] = field(default_factory=dict)
    lacking: dict[str, tuple[Requirement, UseSite]] = field(default_factory=dict)  # Not installed.
    wheels: dict[str, Path] = field(default_factory=dict)  # Of the pins that the bundle holds.
    # No index is asked for these: they travel, or come from a URL or from conda.
    provided: set[str] = field(default_factory=set)
    required_by_provided: list[Requirement] = field(default_factory=list)
    kept: set[str] = field(default_factory=set)  # Like direct pins, these keep their versions.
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
        if distribution.local_source:
            self.provided.add(key)
        else:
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
                    if key in self.provided:
                        self._add_required_by_provided(needed)

    def _add_required_by_provided(self, needed: Requirement) -> None:
        key, bare = canonicalize_name(needed.name), without_marker(needed)
        if key in self.pins:  # What is installed counts, and not the URL that it was asked by.
            bare.url = None
        if key in self.pins or key in self.lacking:
            self.required_by_provided.append(bare)

    def copy(self, findings: Findings) -> Closure:
        return replace(
            self,
            findings=findings,
            pins=dict(self.pins),
            lacking=dict(self.lacking),
            wheels=dict(self.wheels),
            provided=set(self.provided),
            required_by_provided=list(self.required_by_provided),
            kept=set(self.kept),
            _extras_seen={key: set(seen) for key, seen in self._extras_seen.items()},
        )

    def embed(self, pin: Pin, wheel: Path) -> Pin:
        self.pins[pin.key], self.wheels[pin.key] = pin, wheel
        self.provided.add(pin.key)
        return pin

    def remove(self, keys: Iterable[str]) -> None:
        """For pins that something else takes the place of."""
        for key in keys:
            self.pins.pop(key, None)
            self.wheels.pop(key, None)
            self.provided.discard(key)

    def leave_to_conda(self, keys: Collection[str]) -> dict[str, Pin]:
        """Returns the pins that are taken out."""
        self.provided.update(keys)
        self.lacking = {key: each for key, each in self.lacking.items() if key not in keys}
        return {key: self.pins.pop(key) for key in sorted(keys) if key in self.pins}

    def _pin(self, distribution: Distribution, site: UseSite) -> Pin:
        workspace, key = self.workspace, distribution.key
        pin = Pin(distribution.name, distribution.version, False)
        if workspace.finder.installed.conda_package_of(distribution):
            return pin
        wheel, url = distribution.local_wheel, direct_url(distribution)
        if wheel and workspace.target.can_install(wheel.name):
            return self.embed(pin, wheel)
        is_from_here = bool(wheel or distribution.lost_wheel or (url and is_local_url(url)))
        if url and not is_from_here:
            if not workspace.content.hashes:  # Otherwise the resolver must fetch its hash.
                self.provided.add(key)
            return replace(pin, url=url)
        if is_from_here or ("+" in pin.version and not self._has_source(pin)):
            from bundler.pin.installed_wheels import repacked

            if wheel := repacked(distribution, workspace.target, workspace.host_glibc):
                return self.embed(pin, wheel)
        if is_from_here and all(each.key != key for each in self.declared.required):
            target = workspace.target
            self.findings.report(
                "error",
                "unusable-wheel",
                UseSite(GraphNode.dist(key)),
                f"{pin.name} was installed from a file on this machine, and is not built for "
                f"{target.platform} and Python {target.python}",
                f"if the index's {pin.name} is the same project, --require {pin.spec}; "
                f"otherwise --require '{pin.name} @ URL'",
            )
        return pin

    def _has_source(self, pin: Pin) -> bool:
        """For a version with a label, which PyPI never has. A site's wheelhouse may."""
        folders = map(Path, Indexes.of_this_machine().find_links)
        in_folders = (any(folder.glob(f"*-{pin.version}-*.whl")) for folder in folders)
        return bool(
            self.declared.sources.index_of(pin.key) or torch_index_of(pin) or any(in_folders)
        )


def torch_index_of(pin: Pin) -> str | None:
    """A label such as +cu126 is only on PyTorch's index."""
    label = build_of(pin.version.partition("+")[2])
    return torch_index(label) if label and pin.key in TORCH_FAMILY else None


def public_url(url: str) -> str:
    """The URL without a password or a token. The `git@` of an SSH address is neither."""
    if is_local_url(url):
        return url
    parts = urlsplit(url)
    user = f"{parts.username}@" if "ssh" in parts.scheme and parts.username else ""
    return urlunsplit(parts._replace(netloc=user + parts.netloc.rpartition("@")[2], query=""))


def is_local_url(url: str) -> bool:
    return url.partition(":")[0].endswith("file")


def direct_url(distribution: Distribution) -> str | None:
    origin = distribution.origin
    url, vcs = origin.get("url", ""), origin.get("vcs_info")
    if not url or (url.startswith("file:") and not vcs):
        return None
    folder = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
    if vcs:
        return f"{vcs['vcs']}+{public_url(url).removeprefix('git+')}@{vcs['commit_id']}{folder}"
    return public_url(url) + folder


def remove_reasons(key: str, findings: Findings, replacements: Iterable[str] = ()) -> None:
    """Takes a distribution out of the graph of reasons. Its `replacements` take its place there."""
    node, others = GraphNode.dist(key), [GraphNode.dist(other) for other in sorted(replacements)]
    for site, target, why in [findings.reasons.pop(e) for e in list(findings.reasons) if node in e]:
        for other in others:
            findings.link(*((site, other) if target == node else (UseSite(other), target)), why)


def note_dropped(pin: Pin, findings: Findings, why: str) -> None:
    remove_reasons(pin.key, findings)
    findings.leave_out(findings.root, GraphNode.dist(pin.key), why)
    findings.report("note", "dropped-pin", findings.root, f"{pin.spec} is left out: {why}")
