"""Turns a build's findings into the manifest's, with no path of this machine left in them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from bundle_runner.formats.manifest import Edge, Notice
from bundler.scan.findings import Findings, Reason, Severity
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.layout import Layout


class Reasons:
    def __init__(self, findings: Findings, layout: Layout) -> None:
        self._findings, self._base = findings, layout.base
        self._places = {item.file: source.place for source, item in layout.sources.items()}

    def graph(self) -> tuple[Edge, ...]:
        return self._edges(self._findings.reasons.values())

    def left_out(self) -> tuple[Edge, ...]:
        taken = {target for _, target in self._findings.reasons}
        return self._edges(r for r in self._findings.left_out.values() if r.target not in taken)

    def notices(self, severity: Severity) -> tuple[Notice, ...]:
        is_minor = severity == "minor"
        notices = {
            Notice(
                p.code,
                p.message,
                p.hint,
                self._file_of(p.site),
                p.site.line,
                is_minor,
            )
            for p in self._findings.problems
            if p.severity == severity
        }
        return tuple(sorted(notices, key=lambda n: (n.file or "", n.line or 0, n.code, n.message)))

    def _edges(self, reasons: Iterable[Reason]) -> tuple[Edge, ...]:
        edges = (
            Edge(
                self._node(site.node),
                self._node(target),
                why,
                self._file_of(site),
                site.line,
            )
            for site, target, why in reasons
        )
        return tuple(sorted(edges, key=lambda edge: (edge.source, edge.target)))

    def _node(self, node: GraphNode) -> str:
        if node.kind == "file":
            node = GraphNode.file(self._place(Path(node.name)))
        return node.stored

    def _file_of(self, site: UseSite) -> str | None:
        if site.file is None or (site.file not in self._places and not site.line):
            return None
        return self._place(site.file)

    def _place(self, file: Path) -> str:
        return self._places.get(file) or os.path.relpath(file, self._base)
