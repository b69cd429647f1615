"""Reads what `functools.cache` has stored, so that the job's function answers as this one does."""

from __future__ import annotations

import ast
import functools
import gc
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from bundle_runner.lazy import regex
from bundle_runner.values.classes import functions_behind
from bundle_runner.values.code import attributes_named
from bundle_runner.values.names import is_users, users_modules
from bundler.serialize import statements
from bundler.serialize.code import SourceFile, Sources, imports_in

_COMPUTING_LIBRARIES = {
    *("builtins", "abc", "collections", "copy", "dataclasses", "enum", "functools", "itertools"),
    *("operator", "re", "string", "types", "typing", "datetime", "time", "uuid", "random"),
    *("cmath", "decimal", "fractions", "math", "statistics", "numpy", "scipy", "torch", "jax"),
}
# Functions of those libraries, and methods of any object, that may read from outside the process.
_READS = regex(
    r"(?i)open|input|read|load|fetch|request|glob$|from_?(file|pretrained)|genfromtxt|memmap"
    r"|secret|passw|token$|credential"
)

Entry = tuple[tuple[object, ...], dict[str, object], object]  # The arguments, and the value.


def entries_of(cached: Any) -> list[Entry]:
    """functools has no public way to them, but it shows them to the garbage collector."""
    if not cached.cache_info().currsize:
        return []
    parameters = cached.cache_parameters()
    held, table = gc.get_referents(cached), _table_of(cached)
    pairs = table.items() if parameters["maxsize"] is None else _in_order_of_use(held, table)
    return [(*_arguments_in(key, parameters["typed"]), value) for key, value in pairs]


def only_computes(function: FunctionType) -> bool:
    """Whether all the user's code that it reaches keeps to libraries which read nothing."""
    pending: list[object] = [function]
    seen: set[int] = set()
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if not is_users(home := _module_of(each)):
            if home.partition(".")[0] not in _COMPUTING_LIBRARIES:
                return False
        elif isinstance(each, FunctionType):
            names = attributes_named(each.__code__)
            if any(map(_READS.search, (each.__name__, *names))):
                return False
            pending += _named_by(each, names)
        elif isinstance(each, type):
            methods = (f for member in vars(each).values() for f in functions_behind(member))
            pending += (*each.__bases__, *methods)
        elif not isinstance(each, ModuleType):
            pending.append(getattr(each, "__wrapped__", type(each)))
    return True


def is_result_changed(function: str, sources: Sources) -> bool:
    """As by `settings().lr = 5`, or the same through a variable or a function's parameter."""
    modules = (sys.modules[name] for name in users_modules() if name != "__main__")
    files = [*sources.of_script(vars(sys.modules["__main__"]))]
    files += filter(None, (sources.open(module.__file__ or "") for module in modules))
    changers = {name for file in files for name in _functions_that_change_arguments(file)}
    scopes = (
        scope
        for file in files
        if function in file.words
        for scope in (file.tree, *file.functions.values())
    )
    return any(_changes_result(scope, function, changers) for scope in scopes)


def _changed_names(scope: ast.AST) -> set[str]:
    augmented = (node.target for node in ast.walk(scope) if isinstance(node, ast.AugAssign))
    return {write.path[0] for write in statements.writes_in(scope)} | set(map(_root_of, augmented))


def _functions_that_change_arguments(file: SourceFile) -> Iterator[str]:
    for node in file.functions.values():
        parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        if (parameters - {"self", "cls"}) & _changed_names(node):
            yield node.name


def _changes_result(scope: ast.AST, function: str, changers: set[str]) -> bool:
    """A variable counts only in the scope that gives it the result, and in those inside."""
    changed, nodes = _changed_names(scope), list(ast.walk(scope))
    for node in nodes:
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            given = [*node.args, *(each.value for each in node.keywords)]
            changed.update(map(_root_of, given) if name in (*changers, "setattr") else ())
            changed.update([_root_of(node.func)] if statements.is_changing_method(name) else ())
        elif isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            changed.update([] if isinstance(node, ast.Name) else [_root_of(node)])
    body = statements.in_scope(getattr(scope, "body", []))
    assigned = (each for each in body if isinstance(each, (ast.Assign, ast.AnnAssign)))
    holders = {
        name
        for each in assigned
        if _root_of(each.value) == f"{function}()"
        for name in statements.bindings_in([each])
    }
    return not changed.isdisjoint({f"{function}()", *holders})


def _root_of(node: ast.AST | None) -> str:
    """For `a.b[0]` it is "a", and for `lib.load(x).b` it is "load()"."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    if isinstance(node, ast.Call):
        return f"{ast.unparse(node.func).rpartition('.')[2]}()"
    return getattr(node, "id", "")


def _module_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    owner = value if callable(value) and hasattr(value, "__module__") else type(value)
    return owner.__module__ or "builtins"


def _named_by(function: FunctionType, names: set[str]) -> list[object]:
    found = [function.__globals__[name] for name in names & function.__globals__.keys()]
    found += filter(None, map(sys.modules.get, imports_in(function.__code__)))
    found += (cell.cell_contents for cell in function.__closure__ or () if cell != CellType())
    modules = [each for each in found if isinstance(each, ModuleType) and is_users(each.__name__)]
    for module in modules:
        inner = [vars(module)[name] for name in names & vars(module).keys()]
        found += inner
        own = (m for m in inner if isinstance(m, ModuleType) and is_users(m.__name__))
        modules += [each for each in own if each not in modules]
    return found


def _table_of(cached: Any) -> dict[object, object]:
    tables = (each for each in gc.get_referents(cached) if type(each) is dict)
    return [table for table in tables if table is not vars(cached)][-1]


def _in_order_of_use(held: list[object], table: dict[object, object]) -> Iterator[tuple[Any, Any]]:
    """A cache with a size keeps its values in a list of its own, each after its key."""
    keys, rest = set(map(id, table)), iter(held)
    for each in rest:
        if id(each) in keys:
            keys.remove(id(each))
            yield each, next(rest)


def _arguments_in(key: Any, is_typed: bool) -> tuple[tuple[object, ...], dict[str, object]]:
    """A key has the arguments, a mark, each keyword with its value, and then any types."""
    if type(key) is not tuple:
        return (key,), {}
    count = next((index for index, part in enumerate(key) if part is _keyword_mark()), None)
    if count is None:
        return key[: len(key) // 2] if is_typed else key, {}
    named = (len(key) - 2 * count - 1) // 3 if is_typed else (len(key) - count - 1) // 2
    pairs = key[count + 1 :][: 2 * named]
    return key[:count], dict(zip(pairs[::2], pairs[1::2], strict=True))


@functools.cache
def _keyword_mark() -> object:
    probe: Any = functools.cache(dict)
    probe(name=0)
    [key] = _table_of(probe)
    return key[0]  # type: ignore[index]
