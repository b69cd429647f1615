"""Finds the globals of importable modules whose current values the job must be given.

The job imports such a module afresh, which loses whatever was done to its globals since.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType

from bundler.scan.source.names import absolute
from bundler.serialize import code as tracing
from bundler.serialize.code import SourceFile
from bundler.serialize.needs import Needs
from bundler.serialize.pickler import pickling_error

# A global that is computed from these depends on the machine, so the job computes it again.
_MACHINE_DEPENDENT = re.compile(
    r"__file__|environ|getenv|cwd\(|home\(|expanduser|abspath|resolve\(|is_available|device_count"
    r"|cpu_count|platform|gethostname|tempfile|getLogger|context\(|\bobject\(\)"
)

Reached = dict[object, tuple[object, set[str]]]


def changed_globals(needs: Needs, sent: Container[str]) -> list[tuple[str, str, object]]:
    """Each as its module, its name there, and its value.

    One that was `sent` before is always sent again, since the process may keep the old value.
    """
    reach = _Reachable(needs)
    for thing, attributes in list(needs.imported):
        reach.visit(thing, attributes)
    found = [
        (module, name, vars(sys.modules[module])[name])
        for module, name in reach.globals
        if f"{module}.{name}" in sent or _must_be_sent(needs, sys.modules[module], name)
    ]
    found += [change for kind in reach.classes for change in _changed_attributes(needs, kind, sent)]
    return [change for change in found if pickling_error(change[2], needs) is None]


def own_code(needs: Needs) -> Reached:
    """The user's code among what was pickled. Closures made from one source count once."""
    found: Reached = {}
    for thing, attributes in needs.imported:
        is_module = isinstance(thing, ModuleType)
        name = getattr(thing, "__name__" if is_module else "__module__", "")
        is_own = needs.is_script(name) or _is_project(needs, sys.modules.get(name))
        is_code = is_module or isinstance(thing, (type, FunctionType))
        if is_own and (is_code or inspect.getattr_static(thing, "__wrapped__", None)):
            source = thing.__code__ if isinstance(thing, FunctionType) else thing
            found[id(source), frozenset(attributes)] = thing, attributes
    return found


class _Reachable:
    """The project's globals and classes that some code can get to."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._seen: set[object] = set()
        self.globals: dict[tuple[str, str], None] = {}
        self.classes: list[type] = []

    def visit(self, thing: object, attributes: set[str]) -> None:
        key = (id(thing), frozenset(attributes) if isinstance(thing, ModuleType) else None)
        if key in self._seen:
            return
        self._seen.add(key)
        if isinstance(thing, ModuleType):
            self._read(thing, sorted(attributes), attributes)
        elif isinstance(thing, type):
            self._visit_class(thing)
        elif isinstance(thing, (staticmethod, classmethod, property)):
            self.visit(thing.fget if isinstance(thing, property) else thing.__func__, set())
        else:
            self.visit(inspect.getattr_static(thing, "__wrapped__", None), set())
            self.visit(type(thing), set())
        if isinstance(thing, FunctionType):
            self._visit_function(thing)

    def _visit_class(self, kind: type) -> None:
        if _is_project(self._needs, sys.modules.get(kind.__module__)):
            self.classes.append(kind)
            for member in (*kind.__bases__, *vars(kind).values()):
                self.visit(member, set())

    def _visit_function(self, function: FunctionType) -> None:
        code, module = function.__code__, sys.modules.get(function.__globals__.get("__name__", ""))
        if module and (_is_project(self._needs, module) or self._needs.is_script(module.__name__)):
            attributes = tracing.attributes_named(code)
            self._read(module, tracing.globals_read(code), attributes)
            for name in filter(sys.modules.__contains__, tracing.imports_in(code)):
                self.visit(sys.modules[name], attributes)

    def _read(self, module: ModuleType, names: Iterable[str], attributes: set[str]) -> None:
        for name in names if _is_project(self._needs, module) else ():
            if name in vars(module) and not name.startswith("__"):
                if not isinstance(vars(module)[name], ModuleType):
                    self.globals[module.__name__, name] = None
                    self._needs.watch(module.__name__, vars(module), name)
                self.visit(vars(module)[name], attributes)


def _changed_attributes(
    needs: Needs, kind: type, sent: Container[str]
) -> Iterator[tuple[str, str, object]]:
    """As `Config.lr = 5`, where the class's own statement gives a literal."""
    source = needs.sources.open(sys.modules[kind.__module__].__file__ or "")
    statements = source.bindings(kind.__qualname__) if source and type(kind) is type else []
    for statement in getattr(statements[-1], "body", []) if statements else []:
        for name in sorted(tracing.names_bound_by(statement) & vars(kind).keys()):
            is_data = not hasattr(type(vars(kind)[name]), "__get__")
            needs.watch(owner := f"{kind.__module__}.{kind.__qualname__}", vars(kind), name)
            was_sent = f"{owner}.{name}" in sent
            if is_data and (was_sent or _differs_from_literal(statement, vars(kind)[name])):
                yield kind.__module__, f"{kind.__qualname__}.{name}", vars(kind)[name]


def _differs_from_literal(statement: ast.stmt, value: object) -> bool | None:
    """None if the statement assigns no literal."""
    with suppress(ValueError, TypeError, AttributeError):
        written = ast.literal_eval(statement.value)  # type: ignore[attr-defined]
        return type(written) is not type(value) or bool(written != value)
    return None


def _is_set_by_the_script(needs: Needs, name: str) -> bool:
    files = [getattr(sys.modules["__main__"], "__file__", ""), *needs.sources.cells()]
    sources = filter(None, map(needs.sources.open, files))
    return any(re.search(rf"\.{name}\s*=(?!=)", source.text) for source in sources)


def _must_be_sent(needs: Needs, module: ModuleType, name: str, hops_left: int = 8) -> bool:
    value = vars(module)[name]
    if callable(value) and hasattr(value, "__qualname__"):
        return needs.is_script(getattr(value, "__module__", None))
    source = needs.sources.open(module.__file__ or "")
    if source is None:
        return False
    statements = source.bindings(name)
    if not statements:
        facts = needs.workspace.parser.facts(source.text.encode(), hasattr(module, "__path__"))
        meaning = absolute(facts.aliases.get(name, ""), module.__package__ or "") or ""
        home, _, original = meaning.rpartition(".")
        origin = sys.modules.get(home)
        if origin is None or vars(origin).get(original) is not value:
            return True
        return (
            bool(hops_left)
            and _is_project(needs, origin)
            and _must_be_sent(needs, origin, original, hops_left - 1)
        )
    differs = _differs_from_literal(statements[0], value) if len(statements) == 1 else None
    if differs is not None:
        return differs
    return _is_set_by_the_script(needs, name) or not _depends_on_machine(source, name, set())


def _depends_on_machine(source: SourceFile, name: str, seen: set[str]) -> bool:
    seen.add(name)
    lines = {statement.lineno for statement in source.bindings(name)}
    # The whole top-level statement counts, for the sake of `if cuda.is_available(): DEVICE = ...`.
    for statement in source.tree.body:
        if lines.intersection(tracing.lines_of(statement)):
            read = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            inputs = (_depends_on_machine(source, other, seen) for other in read - seen)
            if _MACHINE_DEPENDENT.search(ast.unparse(statement)) or any(inputs):
                return True
    return False


def _is_project(needs: Needs, module: ModuleType | None) -> bool:
    found = needs.workspace.finder.find(module.__name__) if module else None
    return found is not None and found.kind == "source"
