"""The graph that says why each module, file and distribution is in a bundle."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar, cast

from bundle_runner.formats.manifest import Edge

T = TypeVar("T")

# code: Python that is in no file, as after `python -c`. dist: a distribution.
NodeKind = Literal["entry", "module", "file", "code", "dist"]
WIDENED_FILE = "is tracked by git or is code, which widening sends"  # An edge's reason.


class GraphNode(NamedTuple):
    """One thing that a bundle runs or needs. A manifest stores it as `kind:name`."""

    kind: NodeKind
    name: str

    @staticmethod
    @functools.cache
    def module(name: str) -> GraphNode:
        return GraphNode("module", name)

    @classmethod
    def file(cls, path: Path | str) -> GraphNode:
        return cls("file", str(path))

    @classmethod
    def dist(cls, canonical_name: str) -> GraphNode:
        return cls("dist", canonical_name)

    @classmethod
    def from_stored(cls, text: str) -> GraphNode:
        kind, _, name = text.partition(":")
        return cls(cast(NodeKind, kind), name)

    @property
    def stored(self) -> str:
        return f"{self.kind}:{self.name}"


class UseSite(NamedTuple):
    """Where something is needed: a node of the graph, and the line that says so."""

    node: GraphNode
    file: Path | None = None
    line: int | None = None


def target_of(edge: Edge) -> GraphNode:
    return GraphNode.from_stored(edge.target)


def read_edges(edges: Iterable[Edge]) -> dict[tuple[GraphNode, GraphNode], Edge]:
    """A manifest's edges, by their source and target."""
    graph: dict[tuple[GraphNode, GraphNode], Edge] = {}
    for edge in edges:
        graph.setdefault((GraphNode.from_stored(edge.source), target_of(edge)), edge)
    return graph


def nearest_parents(edges: Iterable[tuple[GraphNode, GraphNode]]) -> dict[GraphNode, GraphNode]:
    """For each node that the entry leads to, the node before it on a shortest path."""
    targets: dict[GraphNode, list[GraphNode]] = {}
    for source, target in edges:
        targets.setdefault(source, []).append(target)
    parents: dict[GraphNode, GraphNode] = {}
    queue = deque(node for node in targets if node.kind == "entry")
    while queue:
        source = queue.popleft()
        for target in targets.get(source, ()):
            if target not in parents and target.kind != "entry":
                parents[target] = source
                queue.append(target)
    return parents


def chain_to(node: GraphNode, graph: Mapping[tuple[GraphNode, GraphNode], T]) -> list[T]:
    """The edges of a shortest path from the entry to `node`."""
    parents, chain = nearest_parents(graph), []
    while node in parents:
        chain.append(graph[parents[node], node])
        node = parents[node]
    return chain[::-1]
