"""Why a file, a module or a distribution is in a bundle, or is not."""

from __future__ import annotations

import re

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.manifest import Edge, canonical_name
from bundle_runner.frozen import frozen
from bundler.config.units import located, printable
from bundler.report.document import InspectDocument
from bundler.scan.graph import GraphNode, chain_to, read_edges, target_of


@frozen
class Explanation:
    name: str
    included: bool
    chain: tuple[Edge, ...]  # For one that is left out, the last step says why.


def explain(document: InspectDocument, name: str) -> Explanation:
    inside, outside = _names(document, document.graph), _names(document, document.left_out)
    graph, left_out = read_edges(document.graph), read_edges(document.left_out)
    path = name.removeprefix("./")
    for spelling in (name, path, name.removeprefix("src/"), canonical_name(name)):
        if node := inside.get(spelling):
            return Explanation(node.name, True, tuple(chain_to(node, graph)))
        for (source, target), edge in left_out.items():
            if outside.get(spelling) == target:
                return Explanation(target.name, False, (*chain_to(source, graph), edge))
    for (source, target), edge in left_out.items():  # A folder may be left out as a whole.
        if target.kind == "file" and path.startswith(f"{target.name}/"):
            return Explanation(name, False, (*chain_to(source, graph), edge))
    for pin in document.runtime:
        if canonical_name(pin.name) == canonical_name(name):
            source, target = GraphNode("entry", document.entry), GraphNode.dist(pin.name)
            edge = Edge(source.stored, target.stored, "the runner installs it when needed")
            return Explanation(pin.name, True, (edge,))
    for package in document.conda:
        if canonical_name(package.name) == canonical_name(name):
            source, target = GraphNode("entry", document.entry), GraphNode.dist(package.name)
            edge = Edge(source.stored, target.stored, "its conda environment holds it")
            return Explanation(package.name, True, (edge,))
    hint = suggest(name, [*inside, *outside], "to add it, build with --include or --require")
    raise BundleError(
        f"{name!r} is not in the bundle: nothing that {document.entry} needs names it", hint
    )


def describe_explanation(document: InspectDocument, explanation: Explanation) -> str:
    status = "is in the bundle" if explanation.included else "is left out"
    lines = [f"{explanation.name} {status}:", f"  {document.entry}"]
    width = max((len(target_of(edge).name) for edge in explanation.chain), default=0)
    for edge in explanation.chain:
        is_break = not explanation.included and edge is explanation.chain[-1]
        where = located(edge.file, edge.line)
        separator = ": " if is_break else " "
        reason = where + separator + edge.why if where else edge.why
        lines.append(f"  {'✗' if is_break else '→'} {target_of(edge).name:<{width}}  {reason}")
    return "\n".join(map(printable, lines))


def _names(document: InspectDocument, edges: tuple[Edge, ...]) -> dict[str, GraphNode]:
    """Each node, by every name that a user may know it by."""
    nodes = set(map(target_of, edges))
    names: dict[str, GraphNode] = {}
    for edge in edges:
        # Stored bundles have no field for the name that a distribution was imported by.
        imported, node = re.fullmatch(r"imports (\S+)", edge.why), target_of(edge)
        if imported and node.kind == "dist":
            names |= {imported[1].partition(".")[0]: node, imported[1]: node}
    for source in document.sources:
        for node in nodes.intersection(
            (GraphNode.module(source.module or ""), GraphNode.file(source.place))
        ):
            names |= {source.path: node, source.place: node}
    for node in sorted(nodes):
        if node.kind == "module":
            names.setdefault(f"{node.name.replace('.', '/')}.py", node)
        names[node.name] = node
    return names
