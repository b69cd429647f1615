"""The pins that widening adds. One that the target cannot have is dropped, with a note."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Pin
from bundle_runner.venvs.indexes import Indexes
from bundler.pin.closure import Closure
from bundler.pin.resolvers import NoIndex, Query, resolve
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode
from bundler.scan.package_sources import PackageSources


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
        """All at once if they resolve, else each half by itself."""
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
