"""The paths in a file of code, each made absolute as the process that runs it would."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from bundler.scan.data.mentions import Origin, PathMention
from bundler.scan.graph import GraphNode
from bundler.scan.imports import Walk
from bundler.scan.layout import Home, home_of
from bundler.scan.source.facts import PathUse
from bundler.scan.source.patterns import GAPS, PathPattern
from bundler.scan.units import Unit, locate


class CodeMentions:
    def __init__(self, walk: Walk) -> None:
        self._walk, self._cwd = walk, walk.workspace.project.cwd
        self._here = set(os.listdir(self._cwd))

    def of(self, unit: Unit) -> Iterator[tuple[PathMention, Path, PathUse]]:
        """Yields each mention in the unit, with the pattern that it stands for."""
        for path in (*unit.facts.paths, *self._imported_paths(unit)):
            is_plausible = path.use not in ("text", "path") or self._may_exist(path.pattern)
            if path.use in ("prepend", "append", "modules") or not is_plausible:
                continue
            place = locate(path.pattern, unit, self._walk.units, self._walk.workspace)
            home = (
                self._home_of(place, unit) if place and path.pattern.is_relative_to_code else None
            )
            if place and (home is None or place.is_relative_to(home.folder)):
                yield self.mention(unit, path)._replace(home=home), place, path

    def mention(self, unit: Unit, path: PathUse) -> PathMention:
        site = unit.site(path.line or None)
        return PathMention(
            path.pattern.rest, Origin.CODE, site, self._cwd, path.key, path.use, path.node
        )

    def _may_exist(self, pattern: PathPattern) -> bool:
        """Most strings are no paths, and their first part says so cheaply."""
        first = pattern.rest.partition("/")[0]
        if pattern.start != "cwd" or GAPS.match(first):
            return True
        if first in self._here or first in (".", ".."):
            return True
        start = GAPS.split(first)[0]
        return start != first and any(name.startswith(start) for name in self._here)

    def _home_of(self, place: Path, unit: Unit) -> Home | None:
        workspace, roots = self._walk.workspace, self._walk.relative_roots
        home = home_of(workspace, unit.file, roots)
        is_beside = home and place.is_relative_to(home.folder)
        return home if is_beside else home_of(workspace, place, roots) or home

    def _imported_paths(self, unit: Unit) -> Iterator[PathUse]:
        """Another module's path constants, where this one uses them whole."""
        for statement in unit.facts.imports:
            owner = self._walk.units.get(GraphNode.module(unit.absolute(statement.module) or ""))
            if owner is None or not statement.need:
                continue
            for name in filter(owner.facts.constants.__contains__, statement.names):
                constant = f"{statement.module}.{name}"
                used = (path.pattern for path in unit.facts.paths)
                if not any(p.start == "constant" and p.name.startswith(constant) for p in used):
                    pattern = PathPattern("constant", constant, "")
                    yield PathUse(pattern, statement.line, "text", key=name, node=name)
