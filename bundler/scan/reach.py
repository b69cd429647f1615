"""Whether the entry can get to a line at all, by the names that libcst's scopes say are read."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.source.statements import Effect
from bundler.scan.units import Unit

# With these, code can get at any definition without naming it.
_REFLECTION = re.compile(rb"\b(globals|eval|exec|Fire)\(|sys\.modules")


class Reach:
    """A line counts as reached unless proved otherwise. libcst is slow, so it runs on demand."""

    def __init__(self, walks: Sequence[Walk], entry_names: Collection[str]) -> None:
        self._walks, self._entry_names = walks, entry_names
        self._unused: dict[tuple[int, GraphNode], list[range]] = {}

    def covers(self, site: UseSite) -> bool:
        holders = [walk for walk in self._walks if site.node in walk.units]
        return not holders or any(
            not any(site.line in lines for lines in self._unused_lines(walk, site.node))
            for walk in holders
        )

    def _unused_lines(self, walk: Walk, node: GraphNode) -> list[range]:
        if (id(walk), node) not in self._unused:
            self._unused[id(walk), node] = self._find_unused(walk, walk.units[node])
        return self._unused[id(walk), node]

    def _find_unused(self, walk: Walk, unit: Unit) -> list[range]:
        used = self._used_from_outside(walk, unit)
        if used is None or unit.kind == "fragment" or _REFLECTION.search(unit.source):
            return []
        try:
            outline = walk.workspace.parser.outline(unit.source)
        except SyntaxError:
            return []
        unused = []
        for statement in outline.statements:
            # A decorator or a base class may register a definition, and so use it.
            if statement.effect is Effect.NONE and statement.binds & outline.definitions.keys():
                unused.append(statement)
            elif statement.effect is not Effect.UNREACHED or unit.kind != "module":
                used |= statement.reads
        while reached := [statement for statement in unused if statement.binds & used]:
            used.update(*(statement.reads for statement in reached))
            unused = [statement for statement in unused if statement not in reached]
        return [statement.lines for statement in unused]

    def _used_from_outside(self, walk: Walk, unit: Unit) -> set[str] | None:
        """None where any of its names may be."""
        if unit.node in walk.starts:
            return set() if unit.kind != "module" else None
        used = set(self._entry_names)
        for site, statement, _ in (link for link in walk.links if link.target == unit.node):
            importer = walk.units.get(site.node)
            if statement.is_prefix or "*" in statement.names or (site.file and not importer):
                return None
            if importer and (importer.facts.dynamic_imports or b"getattr(" in importer.source):
                return None
            used.update(statement.names)
            used.update(
                re.findall(r"\.(\w+)", importer.source.decode("latin-1")) if importer else ()
            )
        return used
