"""Cuts a module down to the top-level statements that some names can reach."""

from __future__ import annotations

from collections.abc import Iterable

from bundle_runner.formats.manifest import Entry
from bundle_runner.frozen import frozen
from bundler.scan.entries.function import outline_of
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.modules.finder import Module
from bundler.scan.roots import Extras, walk_from_roots
from bundler.scan.source.facts import Effect, Import, Statement
from bundler.scan.source.patterns import absolute
from bundler.scan.workspace import Workspace

# With these, code can reach any global by a computed name.
_REFLECTION = {"globals", "eval", "exec"}


def apply_slim(walk: Walk, module: Module, entry: Entry, extras: Extras) -> None:
    workspace, findings = walk.workspace, walk.findings

    def trial_walk(rewritten: dict[str, bytes]) -> Walk:
        trial = Walk(workspace, Findings(entry.name, workspace.project), rewritten)
        walk_from_roots(trial, entry, extras)
        return trial

    cut = slice_module(workspace, module, _wanted(entry, extras), look_deeper=True)
    if site := _importer(trial_walk({module.name: cut.source}), module):
        findings.report("note", "slim-whole", site, f"imports {module.name}, so it stays whole")
        return
    walk.rewritten = {module.name: cut.source}
    for reason in trial_walk({}).findings.reasons.values():
        findings.leave_out(reason.site, reason.target, "--slim: the function cannot reach it")
    for statement in cut.unused_imports:
        found = workspace.finder.find(statement.module) if statement.module[0] != "." else None
        if found and found.kind == "installed":
            site = UseSite(GraphNode.module(module.name), module.file, statement.line)
            message = f"imports {statement.module} and never uses it, so --slim drops it"
            hint = "if it is there for a side effect, mark the line with # noqa"
            findings.report("note", "slim-unused", site, message, hint)


def unneeded_distributions(walk: Walk, module: Module, entry: Entry, extras: Extras) -> set[str]:
    """Those that only statements which `--slim` would drop import."""
    if not walk.distributions or _importer(walk, module):
        return set()
    cut = slice_module(walk.workspace, module, _wanted(entry, extras), look_deeper=False)
    kept = walk.workspace.parser.facts(cut.source, bool(module.folders)).imports
    staying = {(statement.module, statement.line) for statement in kept}
    used = {
        link.target
        for link in walk.links
        if link.site.node != GraphNode.module(module.name)
        or (link.statement.module, link.site.line) in staying
    }
    imported = {link.target for link in walk.links}
    return {key for key in walk.distributions if GraphNode.dist(key) in imported - used}


def _wanted(entry: Entry, extras: Extras) -> set[str]:
    prefix = f"{entry.module}."
    pickled = [
        n.removeprefix(prefix) for n in extras.names | extras.globals if n.startswith(prefix)
    ]
    return {name.partition(".")[0] for name in (entry.qualname, *pickled)}


def _importer(walk: Walk, module: Module) -> UseSite | None:
    """Another file that imports the module, and so may want anything in it."""
    node = GraphNode.module(module.name)
    sites = (link.site for link in walk.links if link.target == node)
    return next((site for site in sites if site.file and site.node != node), None)


@frozen
class Slice:
    source: bytes  # With blank lines where statements were, so that tracebacks stay right.
    unused_imports: tuple[Import, ...]  # Left out, and read by nothing: perhaps there for effect.
    has_effects: bool


def slice_module(
    workspace: Workspace, module: Module, wanted: Iterable[str], look_deeper: bool
) -> Slice:
    """Unless `look_deeper`, every import of a project module is taken to have side effects."""
    return _Slicer(workspace, module, {module.name} if look_deeper else None).cut(wanted)


class _Slicer:
    def __init__(self, workspace: Workspace, module: Module, visited: set[str] | None) -> None:
        assert module.file
        self._workspace, self._module, self._visited = workspace, module, visited
        self._source = module.file.read_bytes()
        self._outline = outline_of(workspace, module)
        self._facts = workspace.parser.facts(self._source, bool(module.folders))
        self._statements = [s for s in self._outline.statements if s.effect is not Effect.UNREACHED]
        self._bound = {name for statement in self._statements for name in statement.binds}
        self._read = {name for statement in self._outline.statements for name in statement.reads}

    def cut(self, wanted: Iterable[str]) -> Slice:
        needed = set(wanted)
        forced = [
            s for s in self._statements if s.effect is Effect.ANY or self._imports_for_effect(s)
        ]
        dropped, adding = self._statements, forced
        while True:
            needed.update(*(statement.reads for statement in adding))
            # A call of a function that stays may be what sets the globals that it declares.
            needed.update(*(s.binds for s in adding if s.binds & self._outline.definitions.keys()))
            dropped = [statement for statement in dropped if statement not in adding]
            adding = [statement for statement in dropped if self._matters(statement, needed)]
            if not adding:
                break
        finds_itself = b"sys.modules" in self._source and "sys" in needed
        if finds_itself or needed & (_REFLECTION - self._bound):
            return Slice(self._source, (), has_effects=True)
        unused = [i for s in dropped if not s.binds & self._read for i in self._imports_in(s)]
        has_effects = any(
            [i.module for i in self._imports_in(statement)] != ["__future__"]
            for statement in self._statements
            if statement not in dropped
        )
        return Slice(self._render(dropped, needed, forced), tuple(unused), has_effects)

    def _matters(self, statement: Statement, needed: set[str]) -> bool:
        if statement.binds & needed:
            return True
        if statement.effect is Effect.SUBCLASSES:
            return any(
                self._is_from_project(n) or self._is_class(n, needed) for n in statement.reads
            )
        in_use = {self._origin(name) for name in needed & self._bound}
        if statement.effect is Effect.CALLS:
            touched = self._all_read_by(statement)
            return any(self._origin(n) in in_use or self._is_from_project(n) for n in touched)
        # As `from sklearn.experimental import enable_iterative_imputer`, beside other uses of it.
        is_never_read = bool(self._imports_in(statement)) and not statement.binds & self._read
        return is_never_read and any(self._origin(name) in in_use for name in statement.binds)

    def _imports_for_effect(self, statement: Statement) -> bool:
        imports = self._imports_in(statement)
        if imports and statement.is_marked:
            return True
        return any(self._has_effects(module) for i in imports for module in self._modules_run_by(i))

    def _modules_run_by(self, statement: Import) -> list[Module]:
        parts = (absolute(statement.module, self._module.package) or "").split(".")
        names = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        names += [f"{names[-1]}.{name}" for name in statement.names]
        found = map(self._workspace.finder.find, filter(None, names))
        return [module for module in found if module and module.travels]

    def _has_effects(self, module: Module) -> bool:
        if self._visited is None or module.kind != "source":
            return True
        if module.name in self._visited:
            return False  # The first visit has already counted its effects.
        self._visited.add(module.name)
        return _Slicer(self._workspace, module, self._visited).cut(()).has_effects

    def _imports_in(self, statement: Statement) -> list[Import]:
        return [
            i for i in self._facts.imports if i.line in statement.lines and i.need and not i.owner
        ]

    def _all_read_by(self, statement: Statement) -> set[str]:
        names: set[str] = set()
        more = set(statement.reads)
        while more - names:
            names |= more
            more = {name for s in self._statements if s.binds & names for name in s.reads}
        return names & self._bound

    def _origin(self, name: str) -> str:
        """Names that were imported from one package count as one."""
        meaning = self._facts.aliases.get(name)
        return f"import {meaning.partition('.')[0]}" if meaning else name

    def _is_from_project(self, name: str) -> bool:
        meaning = self._facts.aliases.get(name, "")
        top = (
            self._workspace.finder.find(meaning.partition(".")[0])
            if meaning[:1].strip(".")
            else None
        )
        return meaning.startswith(".") or bool(top and top.kind in ("source", "namespace"))

    def _is_class(self, name: str, among: set[str]) -> bool:
        definition = self._outline.definitions.get(name)
        return name in among and definition is not None and definition.parameters is None

    def _render(self, dropped: list[Statement], needed: set[str], forced: list[Statement]) -> bytes:
        lines = self._source.splitlines(keepends=True)
        for statement in self._outline.statements:
            parts = [code for name, code in statement.aliases.items() if name in needed]
            is_dropped = statement in dropped or statement.effect is Effect.UNREACHED
            if statement.effect is Effect.NONE and not statement.binds:
                continue  # A docstring.
            if is_dropped or (parts and statement not in forced):
                for number in statement.lines:
                    lines[number - 1] = b"\n"
            if parts and not is_dropped and statement not in forced:
                lines[statement.lines.start - 1] = f"import {', '.join(parts)}\n".encode()
        return b"".join(lines)
