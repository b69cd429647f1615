"""One self-contained page with a bundle's graph."""

from __future__ import annotations

import json
from importlib import resources

from bundle_runner.formats.manifest import canonical_name
from bundler.config.units import show_size
from bundler.report.document import Document
from bundler.report.text import describe_notice, headline, located, printable
from bundler.scan.findings import label, shortest_ways


def page_of(document: Document) -> str:
    sizes = {
        f"module:{s.module}" if s.module else f"file:{s.place}": s.size for s in document.sources
    }
    versions = {f"dist:{canonical_name(pin.name)}": pin.version for pin in document.requirements}
    root, ways = f"entry:{document.entry}", shortest_ways(document.graph)
    nodes = [root, *ways]
    numbers = {node: number for number, node in enumerate(nodes)}
    edges = [e for e in document.graph if e.source in numbers and e.target in numbers]
    data = {
        "title": printable(document.entry + document.signature),
        "facts": headline(document),
        "nodes": [
            {
                "name": printable(label(node)),
                "kind": node.partition(":")[0],
                "parent": numbers.get(ways[node].source, 0) if node in ways else None,
                "bytes": sizes.get(node, 0),
                "detail": show_size(sizes[node]) if node in sizes else versions.get(node, ""),
            }
            for node in nodes
        ],
        "edges": [
            [numbers[e.source], numbers[e.target], printable(f"{located(e.file, e.line)} {e.why}")]
            for e in edges
        ],
        "warnings": [describe_notice(notice) for notice in document.warnings],
        "leftOut": [printable(f"{label(edge.target)}: {edge.why}") for edge in document.left_out],
    }
    # With no `<` in it, no name can end the script element that holds the data.
    payload = json.dumps(data).replace("<", "\\u003c")
    return (
        resources.files(__package__)
        .joinpath("page.html")
        .read_text("utf-8")
        .replace("__DATA__", payload)
    )
