"""Cuts a module down to the top-level statements that some names can reach."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from bundler.scan.entries.function import outline_of
from bundler.scan.modules.finder import Module
from bundler.scan.source.facts import Import
from bundler.scan.source.names import absolute
from bundler.scan.source.statements import Effect, Statement
from bundler.scan.workspace import Workspace

# With these, code can reach any global by a computed name.
_REFLECTION = {"globals", "eval", "exec"}


@dataclass(frozen=True)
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
