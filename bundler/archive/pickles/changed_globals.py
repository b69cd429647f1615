"""Finds the globals of importable modules whose current values the job must be given.

The job imports such a module afresh, which loses whatever was done to its globals since.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType

from bundler.archive.pickles import code as tracing
from bundler.archive.pickles.code import SourceFile
from bundler.archive.pickles.needs import Needs
from bundler.archive.pickles.pickler import obstacle
from bundler.scan.source.names import absolute

# A global that is worked out from these is about the machine, so the job works it out again.
_ABOUT_THE_MACHINE = re.compile(
    r"__file__|environ|getenv|cwd\(|home\(|expanduser|abspath|resolve\(|is_available|device_count"
    r"|cpu_count|platform|gethostname|tempfile|getLogger|context\(|\bobject\(\)"
)


def changed_globals(needs: Needs) -> list[tuple[str, str, object]]:
    found = []
    for module, name in _globals_reached(needs):
        value = vars(module)[name]
        if _must_travel(needs, module, name) and obstacle(value, needs) is None:
            found.append((module.__name__, name, value))
    return found


def _globals_reached(needs: Needs) -> Iterator[tuple[ModuleType, str]]:
    pending, visited = list(needs.imported), set[object]()
    while pending:
        thing, attributes = pending.pop()
        module, names = None, list[str]()
        if isinstance(thing, ModuleType):
            module, names = thing, sorted(attributes)
        elif id(thing) in visited:
            continue
        elif isinstance(thing, FunctionType):
            module = sys.modules.get(thing.__globals__.get("__name__", ""))
            if module and _is_project(needs, module):
                names = list(tracing.globals_read(thing.__code__))
                attributes = tracing.attributes_named(thing.__code__)
        elif isinstance(thing, type):
            for base in thing.__mro__:
                if _is_project(needs, sys.modules.get(base.__module__)):
                    pending += [(member, set()) for member in vars(base).values()]
        for link in ("__wrapped__", "__func__", "fget"):
            if isinstance(inner := inspect.getattr_static(thing, link, None), FunctionType) or (
                isinstance(thing, (staticmethod, classmethod, property))
                and (inner := getattr(thing, link, None))
            ):
                pending.append((inner, set()))
        visited.add(id(thing))
        for name in names if module and _is_project(needs, module) else ():
            assert module
            if name not in vars(module) or name.startswith("__"):
                continue
            value, key = vars(module)[name], (module.__name__, name)
            if isinstance(value, ModuleType) and (key, *sorted(attributes)) not in visited:
                visited.add((key, *sorted(attributes)))
                pending.append((value, attributes))
            elif not isinstance(value, ModuleType) and key not in visited:
                visited.add(key)
                pending += [(value, set()), (type(value), set())]
                yield module, name


def _must_travel(needs: Needs, module: ModuleType, name: str, hops_left: int = 8) -> bool:
    value = vars(module)[name]
    if callable(value) and hasattr(value, "__qualname__"):
        return needs.is_script(getattr(value, "__module__", None))
    source = needs.sources.open(module.__file__ or "")
    if source is None:
        return False
    statements = source.bindings(name)
    if not statements:
        aliases = needs.workspace.parser.facts(
            source.text.encode(), hasattr(module, "__path__")
        ).aliases
        home, _, original = (
            absolute(aliases.get(name, ""), module.__package__ or "") or ""
        ).rpartition(".")
        origin = sys.modules.get(home)
        if origin is None or vars(origin).get(original) is not value:
            return True
        return (
            bool(hops_left)
            and _is_project(needs, origin)
            and _must_travel(needs, origin, original, hops_left - 1)
        )
    if len(statements) == 1:
        with suppress(ValueError, TypeError, AttributeError):
            written = ast.literal_eval(statements[0].value)  # type: ignore[attr-defined]
            return type(written) is not type(value) or bool(written != value)
    return not _is_about_the_machine(source, name, set())


def _is_about_the_machine(source: SourceFile, name: str, seen: set[str]) -> bool:
    seen.add(name)
    lines = {statement.lineno for statement in source.bindings(name)}
    # The whole top-level statement counts, for the sake of `if cuda.is_available(): DEVICE = ...`.
    for statement in source.tree.body:
        if lines.intersection(tracing.lines_of(statement)):
            read = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            if _ABOUT_THE_MACHINE.search(ast.unparse(statement)) or any(
                _is_about_the_machine(source, other, seen) for other in read - seen
            ):
                return True
    return False


def _is_project(needs: Needs, module: ModuleType | None) -> bool:
    found = needs.workspace.finder.find(module.__name__) if module else None
    return found is not None and found.kind == "source"
