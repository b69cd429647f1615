"""Walks the imports of each Python process of a job, and says which lines the entry can reach."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from bundle_runner.lazy import regex
from bundler.scan.entries.command import CommandResolver
from bundler.scan.entries.programs import ANCHOR, Invocation, PythonProgram, place_of, start_program
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.missing_imports import Certainty, Function
from bundler.scan.roots import complete_walk
from bundler.scan.source.facts import Effect, Necessity, ProgramStart
from bundler.scan.source.patterns import FILE, GAP, SYMBOL
from bundler.scan.units import Unit
from bundler.scan.workspace import Workspace

# With these, code can get at any definition without naming it.
_REFLECTION = regex(rb"\b(globals|eval|exec|Fire)\(|sys\.modules")


class Processes:
    def __init__(self, workspace: Workspace, findings: Findings, resolver: CommandResolver) -> None:
        self.workspace, self.findings, self.resolver = workspace, findings, resolver
        self.commands = resolver.needs
        self.walks: list[Walk] = []
        self.fallback_roots: list[Path] = []  # Python would not search them by itself.
        self._entry: Function | None = None
        self._by_path: dict[tuple[Path, ...], Walk] = {}
        self._certainties: dict[int, tuple[int, Certainty]] = {}
        self._started: set[PythonProgram] = set()
        self._followed: set[tuple[int, GraphNode]] = set()

    def add_function(self, walk: Walk, entry: Function) -> None:
        self.walks.insert(0, walk)
        self._entry = entry

    def main_walk(self) -> Walk:
        """The function's walk, or that of the command's first Python."""
        cwd = self.workspace.project.cwd
        return self.walks[0] if self.walks else self._walk_for(cwd, [])

    @property
    def units(self) -> Iterator[Unit]:
        return (unit for walk in self.walks for unit in walk.units.values())

    def certainty(self, walk: Walk) -> Certainty:
        size = len(walk.units) + len(walk.links)
        if self._certainties.get(id(walk), (-1,))[0] != size:
            entry = self._entry if walk is self.walks[0] else None
            self._certainties[id(walk)] = (size, Certainty(walk, entry))
        return self._certainties[id(walk)][1]

    def run(self) -> None:
        """Code starts programs, whose code may start more."""
        while True:
            for program in self.commands.programs:
                if program not in self._started:
                    self._started.add(program)
                    start_program(self.walk_of(program), program)
            for distribution, site in self.commands.distributions.items():
                self.main_walk().add_distribution(
                    distribution, site, "installs a program that it starts"
                )
            for walk in self.walks:
                complete_walk(walk)
                while self._add_fallback_root(walk):
                    complete_walk(walk)
                self._follow_program_starts(walk)
            added = {each for walk in self.walks for each in walk.distributions.values()}
            if (
                self._started >= set(self.commands.programs)
                and added >= self.commands.distributions.keys()
            ):
                return

    def walk_of(self, program: PythonProgram) -> Walk:
        own = [*filter(None, [program.own_folder]), *program.python_path]
        return self._walk_for(program.cwd, own)

    def _walk_for(self, cwd: Path, own: list[Path]) -> Walk:
        key = (cwd, *own)
        if key not in self._by_path:
            first = [*own, *self.workspace.environment.first]
            workspace = self.workspace.for_process(cwd, first)
            self._by_path[key] = Walk(workspace, self.findings, relative_roots=set(own))
            self.walks.append(self._by_path[key])
        return self._by_path[key]

    def _add_fallback_root(self, walk: Walk) -> bool:
        """For a module that is missing, and that the project has: code may put it on the path."""
        finder = walk.workspace.finder
        missed = (
            m for m in walk.misses if m.kind == "module" and m.statement.need >= Necessity.MAYBE
        )
        for top in dict.fromkeys(miss.name.partition(".")[0] for miss in missed):
            for folder in () if finder.find(top) else self._folders_that_may_hold(top, walk):
                if folder not in finder.roots and finder.is_in(top, folder):
                    self.fallback_roots.append(folder)
                    walk.add_root(folder)
                    return True
        return False

    def _folders_that_may_hold(self, name: str, walk: Walk) -> Iterator[Path]:
        workspace = self.workspace
        root, cwd = workspace.project.root, walk.workspace.project.cwd
        yield from (cwd, root, cwd / "src", root / "src")
        # Python follows a link to a script, where the job has a copy.
        scripts = (unit.file for unit in walk.units.values() if unit.kind == "main")
        yield from (f for script in scripts if (f := script.resolve().parent).is_relative_to(root))
        facts = [unit.facts for unit in walk.units.values()]
        if workspace.scope != "minimal" and any(
            f.dynamic_sys_paths or f.changes_folder for f in facts
        ):
            yield from (path.parent for path in workspace.files.named(name))

    def _follow_program_starts(self, walk: Walk) -> None:
        for unit in list(walk.units.values()):
            if unit.facts.program_starts and (id(walk), unit.node) not in self._followed:
                self._followed.add((id(walk), unit.node))
                for start in unit.facts.program_starts:
                    self.resolver.add(self._invocation(start, unit, walk))

    def _invocation(self, start: ProgramStart, unit: Unit, walk: Walk) -> Invocation:
        need = self.certainty(walk).of(unit.node, start.owner, start.need)
        here = walk.workspace.project.cwd
        cwd = place_of(_anchored(start.cwd, unit), here)
        is_known = cwd is not None and os.path.isdir(cwd)
        if not is_known or any(each.facts.changes_folder for each in walk.units.values()):
            need = min(need, Necessity.MAYBE)
        return Invocation(
            tuple(_anchored(word, unit) for word in start.words),
            unit.site(start.line),
            cwd if cwd and is_known else here,
            need,
            is_fatal=start.is_checked,
            is_checked=start.is_checked,
            is_first=False,
        )


def _anchored(text: str, unit: Unit) -> str:
    text = text.replace(FILE, ANCHOR + str(unit.file))
    return text.replace(SYMBOL, GAP)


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
        """Returns None if other code may use any of the unit's names."""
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
