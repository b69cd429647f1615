"""Editable and local-path installs, which no index has: they travel as source."""

from __future__ import annotations

from collections.abc import Iterator

from bundle_runner.formats.manifest import LIBRARIES
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.layout import BundledFile, Home
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.source.facts import Necessity


def follow_metadata(walk: Walk) -> None:
    """Adds the distributions that are behind travelling modules, or are looked up by name."""
    installed = walk.workspace.finder.installed
    for unit in list(walk.units.values()):
        if unit.module and unit.module.distribution:
            walk.add_distribution(unit.module.distribution, unit.site(None), "belongs to it")
        for lookup in unit.facts.metadata_lookups:
            if (found := installed.get(lookup.text)) and found.key != OUR_DISTRIBUTION:
                walk.add_distribution(found, unit.site(lookup.line), "reads its metadata")
        for group in unit.facts.plugin_groups:
            for plugin in installed:
                for value in plugin.entry_points.get(group.text, {}).values():
                    site, why = unit.site(group.line), f"loads the plug-ins of {group.text}"
                    walk.add_distribution(plugin, site, why)
                    walk.require(value.partition(":")[0].strip(), site, why, Necessity.MAYBE)
    seen: set[str] = set()
    for distribution in list(walk.distributions.values()):
        if distribution.key not in seen:
            _follow_local_requirements(walk, distribution, seen)


def files_of(distribution: Distribution) -> Iterator[BundledFile]:
    """Enough metadata for `importlib.metadata`; and all the files of a copy that is installed."""
    site = distribution.info.parent
    name = f"{distribution.key.replace('-', '_')}-{distribution.version}.dist-info"
    home = Home(site, f"{LIBRARIES}/installed")
    fields = ["Metadata-Version: 2.1", f"Name: {distribution.name}"]
    fields += [f"Version: {distribution.version}"]
    # A requirement's URL may be a path on this machine.
    fields += [
        f"Requires-Dist: {r}" for r in distribution.requirements(with_extras=True) if not r.url
    ]
    yield BundledFile(site / name / "METADATA", home, "".join(f"{f}\n" for f in fields).encode())
    if entry_points := distribution.read("entry_points.txt"):
        yield BundledFile(site / name / "entry_points.txt", home, entry_points.encode())
    if not distribution.is_editable:
        yield from (BundledFile(file, home) for file in distribution.files if file.is_file())


def _follow_local_requirements(walk: Walk, distribution: Distribution, seen: set[str]) -> None:
    """A pinned library may need one that is installed from a checkout, whose use we cannot see."""
    finder = walk.workspace.finder
    seen.add(distribution.key)
    markers = {**walk.workspace.target.markers, "extra": ""}
    for requirement in distribution.requirements(with_extras=False):
        needed = finder.installed.get(requirement.name)
        if not needed or needed.key == OUR_DISTRIBUTION:
            continue
        if requirement.marker and not requirement.marker.evaluate(markers):
            continue
        if needed.local_source and not distribution.local_source:
            site = UseSite(GraphNode.dist(distribution.key))
            walk.add_distribution(needed, site, "requires it")
            for package in finder.top_names(needed):
                walk.require_tree(package, site, Necessity.OPTIONAL)
        if needed.key not in seen:
            _follow_local_requirements(walk, needed, seen)
