"""How sure each file is to be imported, and which functions are sure to be called."""

from __future__ import annotations

from bundler.scan.graph import GraphNode
from bundler.scan.imports import ImportLink, Walk
from bundler.scan.source.facts import Necessity
from bundler.scan.units import Unit

Function = tuple[GraphNode, str]  # A unit's node, and a qualified name in it; "" is its top level.


class Certainty:
    """For one process. A call counts only where it stands under no `if`."""

    def __init__(self, walk: Walk, entry: Function | None = None) -> None:
        self._units = walk.units
        self.of_unit = {walk.findings.root.node: Necessity.CERTAIN, **walk.starts}
        self._called: set[Function] = set()
        if entry:
            self._call(entry)
        for unit in walk.units.values():
            if unit.kind == "fragment":  # Only the parts that the function uses are here.
                self.of_unit[unit.node] = Necessity.CERTAIN
                owners = {each.owner for each in unit.facts.imports}
                owners.update(each.owner for each in unit.facts.paths)
                for owner in owners.union(each.owner for each in unit.facts.program_starts):
                    self._call((unit.node, owner))
            elif walk.starts.get(unit.node) is Necessity.CERTAIN:
                self._call((unit.node, ""))
        pending_links, before = walk.links, None
        while before != (before := dict(self.of_unit)):
            pending_links = list(filter(self._propagate, pending_links))

    def of(self, node: GraphNode, owner: str, need: Necessity = Necessity.CERTAIN) -> Necessity:
        """Of a statement in the function `owner`, which has `need` within that function."""
        is_run = not owner or (node, owner) in self._called
        here = self.of_unit.get(node, Necessity.NEVER)
        return min(here, need, Necessity.CERTAIN if is_run else Necessity.MAYBE)

    def of_link(self, link: ImportLink) -> Necessity:
        return self.of(link.site.node, link.statement.owner, link.statement.need)

    def _propagate(self, link: ImportLink) -> bool:
        """Raises the necessity of the link's target. Says whether it could rise further."""
        had = self.of_unit.get(link.target, Necessity.NEVER)
        if had >= link.statement.need:
            return False
        if (need := self.of_link(link)) > had:
            self.of_unit[link.target] = need
            if need is Necessity.CERTAIN:
                self._call((link.target, ""))
        return True

    def _call(self, first: Function) -> None:
        pending = [first]
        while pending:
            node, name = function = pending.pop()
            if function in self._called or node not in self._units or name.count(".") > 8:
                continue
            self._called.add(function)
            unit = self._units[node]
            head, dot, rest = name.partition(".")
            if head in unit.facts.aliases:
                pending.append(self._resolve(unit, unit.facts.aliases[head] + dot + rest))
            if name and not name.endswith("__init__"):
                pending.append((node, f"{name}.__init__"))
            for called in unit.facts.calls.get(name, ()):
                pending += [self._resolve(unit, called), (node, f"{name}.{called}")]

    def _resolve(self, unit: Unit, name: str) -> Function:
        parts = (unit.absolute(name) or name).split(".")
        if name in unit.facts.bound and name not in unit.facts.aliases:
            return unit.node, name
        for end in range(len(parts) - 1, 0, -1):
            node = GraphNode.module(".".join(parts[:end]))
            if node in self._units:
                return node, ".".join(parts[end:])
        return unit.node, name
