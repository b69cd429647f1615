"""The graph that says why each module, file and distribution is in a bundle."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar, cast

from bundle_runner.formats.manifest import Edge

T = TypeVar("T")

# code: Python that is in no file, as after `python -c`. dist: a distribution.
NodeKind = Literal["entry", "module", "file", "code", "dist"]


class Node(NamedTuple):
    """One thing that a bundle runs or needs. A manifest stores it as `kind:name`."""

    kind: NodeKind
    name: str

    @classmethod
    def module(cls, name: str) -> Node:
        return cls("module", name)

    @classmethod
    def file(cls, path: Path | str) -> Node:
        return cls("file", str(path))

    @classmethod
    def dist(cls, canonical_name: str) -> Node:
        return cls("dist", canonical_name)

    @classmethod
    def from_stored(cls, text: str) -> Node:
        kind, _, name = text.partition(":")
        return cls(cast(NodeKind, kind), name)

    @property
    def stored(self) -> str:
        return f"{self.kind}:{self.name}"


class UseSite(NamedTuple):
    """Where something is needed: a node of the graph, and the line that says so."""

    node: Node
    file: Path | None = None
    line: int | None = None


def target_of(edge: Edge) -> Node:
    return Node.from_stored(edge.target)


def read_edges(edges: Iterable[Edge]) -> dict[tuple[Node, Node], Edge]:
    """A manifest's edges, by their source and target."""
    graph: dict[tuple[Node, Node], Edge] = {}
    for edge in edges:
        graph.setdefault((Node.from_stored(edge.source), target_of(edge)), edge)
    return graph


def nearest_parents(edges: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """For each node that the entry leads to, the node before it on a shortest path."""
    targets: dict[Node, list[Node]] = {}
    for source, target in edges:
        targets.setdefault(source, []).append(target)
    parents: dict[Node, Node] = {}
    queue = deque(node for node in targets if node.kind == "entry")
    while queue:
        source = queue.popleft()
        for target in targets.get(source, ()):
            if target not in parents and target.kind != "entry":
                parents[target] = source
                queue.append(target)
    return parents


def chain_to(node: Node, graph: Mapping[tuple[Node, Node], T]) -> list[T]:
    """The edges of a shortest path from the entry to `node`."""
    parents, chain = nearest_parents(graph), []
    while node in parents:
        chain.append(graph[parents[node], node])
        node = parents[node]
    return chain[::-1]
