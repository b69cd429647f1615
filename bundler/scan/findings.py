"""What a build learns as it goes: the graph of reasons, and all that is wrong."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Edge
from bundler.config.project import Project

# minor: has a warning's code, though the job is unlikely to differ from home. It is kept as a note.
Severity = Literal["error", "warning", "minor", "note"]


class Site(NamedTuple):
    """Where a need was stated: a node of the graph, and the line that says so."""

    node: str
    file: Path | None = None
    line: int | None = None


class Reason(NamedTuple):
    site: Site
    target: str
    why: str


class Problem(NamedTuple):
    severity: Severity
    code: str
    site: Site
    message: str  # Reads on from "file:line ", where there is a file.
    hint: str | None


@dataclass
class Findings:
    entry: str
    project: Project
    reasons: dict[tuple[str, str], Reason] = field(default_factory=dict)
    left_out: dict[str, Reason] = field(default_factory=dict)
    problems: dict[Problem, None] = field(default_factory=dict)
    minor_codes: frozenset[str] = frozenset()  # Warnings with these are only minor.

    def quiet(self) -> Findings:
        """For what widening adds: its reasons are kept, and its problems are nobody's concern."""
        return replace(self, problems={})

    @property
    def root(self) -> Site:
        return Site(f"entry:{self.entry}")

    def link(self, site: Site, target: str, why: str) -> None:
        if site.node != target and (site.node, target) not in self.reasons:
            self.reasons[site.node, target] = Reason(site, target, why)

    def leave_out(self, site: Site, target: str, why: str) -> None:
        self.left_out.setdefault(target, Reason(site, target, why))

    def report(
        self, severity: Severity, code: str, site: Site, message: str, hint: str | None = None
    ) -> None:
        if severity == "warning" and code in self.minor_codes:
            severity = "minor"
        self.problems[Problem(severity, code, site, message, hint)] = None

    def lower_warnings(self, is_minor: Callable[[Problem], bool]) -> None:
        self.problems = {
            p._replace(severity="minor") if p.severity == "warning" and is_minor(p) else p: None
            for p in self.problems
        }

    def raise_errors(self) -> None:
        """All of them together, so that one round of fixes is enough."""
        errors = [problem for problem in self.problems if problem.severity == "error"]
        if errors:
            *others, last = errors
            blocks = [str(BundleError(self._describe(error), error.hint)) for error in others]
            raise BundleError("\nerror: ".join([*blocks, self._describe(last)]), last.hint)

    def _describe(self, problem: Problem) -> str:
        text = f"{self.locate(problem.site)} {problem.message}".strip()
        edges = [
            Edge(r.site.node, r.target, r.why, self.locate(r.site)) for r in self.reasons.values()
        ]
        steps = [
            self._show(edge.target) + (f" ({edge.file})" if edge.file else "")
            for edge in chain_to(problem.site.node, edges)
            if self._show(edge.target) not in (self.entry.partition(":")[0], *self.entry.split())
        ]
        if not problem.site.file:
            return text
        return f"{text}\n  needed by: {' → '.join([self.entry, *steps])}"

    def _show(self, node: str) -> str:
        return self.project.show(Path(label(node))) if node.startswith("file:") else label(node)

    def locate(self, site: Site) -> str:
        name = self.project.show(site.file) if site.file else ""
        return f"{name}:{site.line}" if name and site.line else name


def label(node: str) -> str:
    return node.partition(":")[2]


def shortest_ways(edges: Iterable[Edge]) -> dict[str, Edge]:
    """For each node that the entry leads to, the last step of a shortest way there."""
    outgoing: dict[str, list[Edge]] = {}
    for edge in edges:
        outgoing.setdefault(edge.source, []).append(edge)
    ways: dict[str, Edge] = {}
    queue = deque(node for node in outgoing if node.startswith("entry:"))
    while queue:
        for edge in outgoing.get(queue.popleft(), ()):
            if edge.target not in ways and not edge.target.startswith("entry:"):
                ways[edge.target] = edge
                queue.append(edge.target)
    return ways


def chain_to(node: str, edges: Iterable[Edge]) -> list[Edge]:
    ways, chain = shortest_ways(edges), []
    while node in ways:
        chain.append(ways[node])
        node = ways[node].source
    return chain[::-1]
