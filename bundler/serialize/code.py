"""Traces live code back to its source, in a script or in a notebook's cell."""

from __future__ import annotations

import ast
import dis
import hashlib
import inspect
import linecache
import os
import sys
import threading
import time
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from bundle_runner import revive
from bundle_runner.values.code import behaviour, ordinal_in, own_globals
from bundler.config.project import Project
from bundler.project.inventory import CLOCK_TICK
from bundler.scan.roots import Fragment
from bundler.serialize import statements
from bundler.serialize.statements import Write, lines_of


@dataclass
class SourceFile:
    """A script, a cell or a module, and which of its lines the pickles use."""

    file: Path  # For a cell, or a script outside the project, a made-up place inside it.
    text: str
    tree: ast.Module
    code: CodeType
    used: set[int] = field(default_factory=set)
    _ordinals: dict[CodeType, int | None] = field(default_factory=dict)

    @cached_property
    def bindings(self) -> dict[str, list[ast.stmt]]:
        """The statements of the top level that bind each name."""
        return statements.bindings_in(self.tree.body)

    @cached_property
    def aliases(self) -> dict[str, str]:
        return statements.aliases_in(self.tree)

    @cached_property
    def imports(self) -> list[str]:
        """The dotted names that its top level imports. A relative one keeps its leading dots."""
        return [
            f"{'.' * each.level}{each.module + '.' if each.module else ''}{alias.name}"
            if isinstance(each, ast.ImportFrom)
            else alias.name
            for each in statements.in_scope(self.tree.body)
            if isinstance(each, statements.IMPORTS)
            for alias in each.names
        ]

    @cached_property
    def declared_global(self) -> set[str]:
        """The names that its functions may bind."""
        return statements.declared_global(self.tree) if "global" in self.text else set()

    @cached_property
    def writes(self) -> list[Write]:
        return list(statements.writes_in(self.tree))

    @cached_property
    def words(self) -> set[str]:
        return set(statements.words_in(self.text))

    @cached_property
    def functions(self) -> dict[int, ast.FunctionDef | ast.AsyncFunctionDef]:
        """By their first lines, which may be those of decorators."""
        nodes = (node for node in ast.walk(self.tree) if isinstance(node, statements.FUNCTIONS))
        return {lines_of(node).start: node for node in nodes}

    def locate(self, live: CodeType) -> int | None:
        """The index of `live` among code of the same name and line. None if the file was edited."""
        if live not in self._ordinals:
            self._ordinals[live] = ordinal_in(self.code, live)
        return self._ordinals[live]

    def has_code_like(self, live: CodeType) -> bool:
        """On any line, since an edit above it changes nothing."""
        if self.locate(live) is not None:
            return True
        namesakes = (c for c in revive.code_objects(self.code) if c.co_name == live.co_name)
        return behaviour(live) in map(behaviour, namesakes)

    def use(self, live: CodeType) -> None:
        for code in (live, *revive.code_objects(live)):
            self.used.update(line for *_, line in code.co_lines() if line)
        definition = self.functions.get(live.co_firstlineno)
        self.used.update(lines_of(definition) if definition else [live.co_firstlineno])

    def was_edited(self) -> bool:
        """Since the main thread began to run it."""
        frames = sys._current_frames()  # noqa: SLF001
        frame: FrameType | None = frames.get(threading.main_thread().ident or 0)
        while frame:
            running, frame = frame.f_code, frame.f_back
            if (running.co_name, running.co_filename) == ("<module>", self.code.co_filename):
                return os.path.isfile(running.co_filename) and running != self.code
        return False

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
        self._read_at: dict[str, int] = {}

    def open(self, filename: str) -> SourceFile | None:
        if filename not in self._files:
            self._read_at[filename] = time.time_ns()
            self._files[filename] = self._read(filename)
        return self._files[filename]

    def open_current(self, filename: str) -> SourceFile | None:
        """Reads a module's file again if it may have been written since it was read."""
        if os.stat(filename).st_ctime_ns > self._read_at.get(filename, 0) - CLOCK_TICK:
            self._files.pop(filename, None)
        return self.open(filename)

    def of_script(self, namespace: dict[str, Any]) -> list[SourceFile]:
        """A script's file, or a notebook's cells. Only cells have no mtime."""
        entries = list(linecache.cache.items())
        cells = [name for name, entry in entries if len(entry) == 4 and entry[1] is None]
        cells = [name for name in cells if not name.startswith("<attrs")]
        file = namespace.get("__file__") or ""
        return list(filter(None, map(self.open, dict.fromkeys([file, *cells]))))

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


def globals_read_at_once(code: CodeType) -> dict[str, None]:
    """While a class is being made: by its body and comprehensions, and not by its methods."""
    names = dict.fromkeys(own_globals(code))
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and (
            not inner.co_flags & inspect.CO_OPTIMIZED
            or inner.co_name.startswith(("<", "__annotate"))
        ):
            names |= globals_read_at_once(inner)
    return names


def imports_in(code: CodeType) -> list[str]:
    steps = (step for c in (code, *revive.code_objects(code)) for step in dis.get_instructions(c))
    return [step.argval for step in steps if step.opname == "IMPORT_NAME" and step.argval]
