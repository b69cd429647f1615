"""Why a file, a module or a distribution is in a bundle, or is not."""

from __future__ import annotations

import re
from dataclasses import dataclass

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.manifest import Edge, canonical_name
from bundler.report.document import Document
from bundler.report.text import located, printable
from bundler.scan.findings import chain_to, label


@dataclass(frozen=True)
class Explanation:
    name: str
    included: bool
    chain: tuple[Edge, ...]  # For one that is left out, the last step says why.


def explain(document: Document, name: str) -> Explanation:
    inside, outside = _names(document, document.graph), _names(document, document.left_out)
    for spelling in (
        name,
        name.removeprefix("./"),
        name.removeprefix("src/"),
        canonical_name(name),
    ):
        if spelling in inside:
            node = inside[spelling]
            return Explanation(label(node), True, tuple(chain_to(node, document.graph)))
        for edge in document.left_out:
            if outside.get(spelling) == edge.target:
                return Explanation(
                    label(edge.target), False, (*chain_to(edge.source, document.graph), edge)
                )
    for edge in document.left_out:  # A folder may be left out as a whole.
        if f"file:{name.removeprefix('./')}".startswith(f"{edge.target}/"):
            return Explanation(name, False, (*chain_to(edge.source, document.graph), edge))
    for pin in document.runtime:
        if canonical_name(pin.name) == canonical_name(name):
            edge = Edge(
                f"entry:{document.entry}", f"dist:{pin.name}", "the runner installs it when needed"
            )
            return Explanation(pin.name, True, (edge,))
    hint = suggest(name, [*inside, *outside], "to add it, build with --include or --require")
    raise BundleError(
        f"{name!r} is not in the bundle: nothing that {document.entry} needs names it", hint
    )


def describe_explanation(document: Document, explanation: Explanation) -> str:
    verdict = "is in the bundle" if explanation.included else "is left out"
    lines = [f"{explanation.name} {verdict}:", f"  {document.entry}"]
    width = max((len(label(edge.target)) for edge in explanation.chain), default=0)
    for edge in explanation.chain:
        is_break = not explanation.included and edge is explanation.chain[-1]
        where = located(edge.file, edge.line)
        reason = f"{where}{':' * is_break} {edge.why}" if where else edge.why
        lines.append(f"  {'✗' if is_break else '→'} {label(edge.target):<{width}}  {reason}")
    return "\n".join(map(printable, lines))


def _names(document: Document, edges: tuple[Edge, ...]) -> dict[str, str]:
    """Each node, by every name that a user may know it by."""
    nodes = {edge.target for edge in edges}
    names: dict[str, str] = {}
    for edge in edges:
        imported = re.fullmatch(r"imports (\S+)", edge.why)
        if imported and edge.target.startswith("dist:"):
            names |= {imported[1].partition(".")[0]: edge.target, imported[1]: edge.target}
    for source in document.sources:
        for node in nodes.intersection((f"module:{source.module}", f"file:{source.place}")):
            names |= {source.path: node, source.place: node}
    for node in sorted(nodes):
        if node.startswith("module:"):
            names.setdefault(f"{label(node).replace('.', '/')}.py", node)
        names[label(node)] = node
    return names
