"""Traces live code back to its source, in a script or in a notebook's cell."""

from __future__ import annotations

import ast
import dis
import hashlib
import inspect
import linecache
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

from bundle_runner import revive
from bundler.config.project import Project
from bundler.scan.roots import Fragment


@dataclass
class SourceFile:
    """A script or a cell, and which of its lines the pickles use."""

    file: Path  # For a cell, or a script outside the project, a made-up place inside it.
    text: str
    tree: ast.Module
    code: CodeType
    used: set[int] = field(default_factory=set)

    def locate(self, live: CodeType) -> int | None:
        """The index of `live` among code of the same name and line. None if the file was edited."""
        candidates = revive.namesakes(self.code, live.co_name, live.co_firstlineno)
        alike = [
            i
            for i, candidate in enumerate(candidates)
            if _fingerprint(candidate) == _fingerprint(live)
        ]
        exact = [i for i in alike if candidates[i].co_code == live.co_code]
        if not exact and (
            len(alike) != 1 or _operations(candidates[alike[0]]) != _operations(live)
        ):
            return None
        for code in (live, *revive.code_objects(live)):
            self.used.update(line for *_, line in code.co_lines() if line)
        self.used.add(live.co_firstlineno)
        for node in ast.walk(self.tree):
            if (
                isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
                and node.name == live.co_name
            ):
                self.used.update(
                    lines_of(node) if lines_of(node).start == live.co_firstlineno else ()
                )
        return (exact or alike)[0]

    def bindings(self, name: str) -> list[ast.stmt]:
        return [node for node in module_level(self.tree.body) if name in names_bound_by(node)]

    def fragment(self) -> Fragment:
        kept = {1} if self.text.startswith("#") else set()
        for node in self.tree.body:
            is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
            if is_future or self.used.intersection(lines_of(node)):
                kept.update(lines_of(node))
        lines = self.text.split("\n")[: max(kept, default=0)]
        source = "".join(f"{line}\n" if n in kept else "\n" for n, line in enumerate(lines, 1))
        return Fragment(self.file, self.text.encode(), source.encode(), frozenset(self.used))


class Sources:
    """Reads each source file or notebook cell once."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._files: dict[str, SourceFile | None] = {}

    def open(self, filename: str) -> SourceFile | None:
        if filename not in self._files:
            self._files[filename] = self._read(filename)
        return self._files[filename]

    def cells(self) -> Iterator[str]:
        """The file names of a notebook's cells, the latest first. Only they have no mtime."""
        entries = reversed(list(linecache.cache.items()))
        return (name for name, entry in entries if len(entry) == 4 and entry[1] is None)

    def _read(self, filename: str) -> SourceFile | None:
        linecache.checkcache(filename)
        lines = linecache.getlines(filename)
        # It is stored as UTF-8, whatever encoding the file declared.
        heading = [
            "#\n" if line.startswith("#") and "coding" in line else line for line in lines[:2]
        ]
        text = "".join(heading + lines[2:])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree, code = ast.parse(text), revive.compile_file(text, filename)
        except (SyntaxError, ValueError):
            return None
        file = Path(os.path.abspath(filename))
        if not (file.is_file() and file.is_relative_to(self._project.root)):
            file = self._project.cwd / f"_cell_{hashlib.sha256(text.encode()).hexdigest()[:8]}.py"
        return SourceFile(file, text, tree, code) if text else None


def globals_read(code: CodeType) -> dict[str, None]:
    """In order, by `code` and by all the code inside it."""
    return {name: None for c in (code, *revive.code_objects(code)) for name in _own_globals(c)}


def globals_read_at_once(code: CodeType) -> dict[str, None]:
    """While a class is being made: by its body and comprehensions, and not by its methods."""
    names = dict.fromkeys(_own_globals(code))
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and (
            not inner.co_flags & inspect.CO_OPTIMIZED
            or inner.co_name.startswith(("<", "__annotate"))
        ):
            names |= globals_read_at_once(inner)
    return names


def names_in_annotations(statement: ast.stmt) -> list[str]:
    fields = (node.annotation for node in ast.walk(statement) if isinstance(node, ast.AnnAssign))
    return [node.id for field in fields for node in ast.walk(field) if isinstance(node, ast.Name)]


def imports_in(code: CodeType) -> list[str]:
    steps = (step for c in (code, *revive.code_objects(code)) for step in dis.get_instructions(c))
    return [step.argval for step in steps if step.opname == "IMPORT_NAME" and step.argval]


def without_paths(code: CodeType) -> CodeType:
    constants = tuple(without_paths(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=f"<{os.path.basename(code.co_filename)}>", co_consts=constants)


def _own_globals(code: CodeType) -> Iterator[str]:
    stored = set()
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME":
            stored.add(step.argval)
        elif step.opname == "LOAD_GLOBAL" or (
            step.opname == "LOAD_NAME" and step.argval not in stored
        ):
            yield step.argval


def attributes_named(code: CodeType) -> set[str]:
    return {name for c in (code, *revive.code_objects(code)) for name in c.co_names}


def lines_of(node: ast.stmt) -> range:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or node.lineno) + 1)


def names_bound_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.ClassDef):
        return {node.name}
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    is_assignment = isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign))
    parts = (part for target in targets if target and is_assignment for part in ast.walk(target))
    return {p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)}


def module_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield node
        if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            for block in ("body", "orelse", "finalbody", "handlers"):
                yield from module_level(getattr(node, block, []))


def _fingerprint(code: CodeType) -> object:
    constants = [_fingerprint(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_names, code.co_varnames, code.co_freevars, constants


def _operations(code: CodeType) -> list[tuple[str, object]]:
    """How a method is looked up depends on what else was compiled with it, as in a notebook."""
    significant = (
        "BINARY",
        "COMPARE",
        "UNARY",
        "IS_",
        "CONTAINS",
        "INPLACE",
        "LOAD_FAST",
        "LOAD_SMALL",
    )
    return [
        (s.opname, s.arg) for s in dis.get_instructions(code) if s.opname.startswith(significant)
    ]
