"""One self-contained page with a bundle's graph."""

from __future__ import annotations

import json
from importlib import resources

from bundle_runner.formats.manifest import canonical_name
from bundler.config.units import describe_notice, located, printable, show_size
from bundler.report.document import InspectDocument
from bundler.report.text import headline
from bundler.scan.graph import GraphNode, nearest_parents, read_edges, target_of


def page_of(document: InspectDocument) -> str:
    sizes = {
        GraphNode.module(s.module) if s.module else GraphNode.file(s.place): s.size
        for s in document.sources
    }
    versions = {
        GraphNode.dist(canonical_name(pin.name)): pin.version for pin in document.requirements
    }
    graph = read_edges(document.graph)
    parents = nearest_parents(graph)
    nodes = [GraphNode("entry", document.entry), *parents]
    numbers = {node: number for number, node in enumerate(nodes)}
    data = {
        "title": printable(document.entry + document.signature),
        "facts": headline(document),
        "nodes": [
            {
                "name": printable(node.name),
                "kind": node.kind,
                "parent": numbers.get(parents[node], 0) if node in parents else None,
                "bytes": sizes.get(node, 0),
                "detail": show_size(sizes[node]) if node in sizes else versions.get(node, ""),
            }
            for node in nodes
        ],
        "edges": [
            [numbers[source], numbers[target], printable(f"{located(e.file, e.line)} {e.why}")]
            for (source, target), e in graph.items()
            if source in numbers and target in numbers
        ],
        "warnings": [describe_notice(notice) for notice in document.warnings],
        "leftOut": [printable(f"{target_of(edge).name}: {edge.why}") for edge in document.left_out],
    }
    # With no `<` in it, no name can end the script element that holds the data.
    payload = json.dumps(data).replace("<", "\\u003c")
    return (
        resources.files(__package__)
        .joinpath("page.html")
        .read_text("utf-8")
        .replace("__DATA__", payload)
    )
