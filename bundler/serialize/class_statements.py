"""Finds the statement that made a script's class, where running it again is sure to give the same.

Most classes travel by value. A statement is better where a library must see the class being made,
as pydantic or a registry must, and is the only way for one that holds a lock, say.
"""

from __future__ import annotations
import __future__

import abc
import ast
import dataclasses
import enum
import functools
import inspect
import os
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from bundle_runner.values.classes import functions_behind, is_plain
from bundle_runner.values.code import globals_read
from bundle_runner.values.names import is_found_by_name, name_in
from bundler.scan.source.patterns import dotted
from bundler.serialize import module_globals, statements
from bundler.serialize.code import SourceFile, globals_read_at_once
from bundler.serialize.machine_values import MachineReader, Reads
from bundler.serialize.needs import Needs
from bundler.serialize.statements import lines_of

# All that these do shows in the class itself.
_SELF_CONTAINED_MODULES = ("builtins", "abc", "enum", "typing", "typing_extensions")
_SELF_CONTAINED_DECORATORS = (
    *(dataclasses.dataclass, functools.total_ordering, enum.unique),
    *(typing.final, typing.runtime_checkable),
)


class ClassStatement(NamedTuple):
    module: ModuleType
    name: str
    source: SourceFile
    node: ast.ClassDef | ast.Assign

    def compiled(self) -> CodeType:
        flags = self.source.code.co_flags & __future__.annotations.compiler_flag
        code: CodeType = compile(ast.Module([self.node], []), "", "exec", flags, dont_inherit=True)
        return code

    def early_globals(self) -> list[str]:
        """Those that the statement reads as it runs."""
        read = globals_read_at_once(self.compiled())
        return [name for name in read if name in vars(self.module)]


def statement_for(needs: Needs, kind: type, is_preferred: bool) -> ClassStatement | None:
    hooks = set(_modules_of_hooks(kind))
    if any(map(needs.is_script, hooks)):  # What those did has travelled, and would be done twice.
        return None
    if not needs.is_script(kind.__module__):
        return _call_that_made(needs, kind) if hooks else None
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__qualname__ != kind.__name__:
        return None
    sources = needs.sources.of_script(vars(module))
    candidates = [
        (source, node)
        for source in sources
        for node in source.bindings.get(kind.__name__, ())
        if _could_have_made(source, node, kind)
    ]
    if not candidates or not isinstance(node := candidates[-1][1], ast.ClassDef):
        return None
    source = candidates[-1][0]
    found = ClassStatement(module, kind.__name__, source, node)
    is_seen_by_library = hooks or _has_foreign_decorator(needs, node, vars(module))
    if not (is_preferred or is_seen_by_library or _fields_of_host(needs, found)):
        return None
    if len({ast.dump(each) for _, each in candidates}) > 1 or source.was_edited():
        return None
    early = found.early_globals()
    if found.name in early:  # It read an earlier class of its own name.
        return None
    if not all(_is_as_it_was(needs, sources, vars(module), name) for name in early):
        return None
    nested = (value for value in vars(kind).values() if isinstance(value, type))
    if any(map(needs.script_writes.changes, nested)):
        return None
    return found if _is_undecorated(kind, found) or _shows_defaults(needs, found, kind) else None


def _is_undecorated(kind: type, found: ClassStatement) -> bool:
    """Then nothing has made anything of its attributes, and setting them again is all it takes."""
    return not getattr(found.node, "decorator_list", True) and not any(_modules_of_hooks(kind))


def _call_that_made(needs: Needs, kind: type) -> ClassStatement | None:
    """As `Base = declarative_base()`: a library's function, given nothing but literals."""
    module, name = sys.modules["__main__"], name_in("__main__", kind) or ""
    sources = needs.sources.of_script(vars(module))
    bound_by = [(source, node) for source in sources for node in source.bindings.get(name, ())]
    if len({ast.dump(node) for _, node in bound_by}) != 1:
        return None
    source, node = bound_by[-1]
    if not isinstance(node, ast.Assign) or not isinstance(node.value, ast.Call):
        return None
    found = ClassStatement(module, name, source, node)
    is_literal = all(_is_imported(sources, each) for each in found.early_globals())
    return found if is_literal and not source.was_edited() else None


def attributes_to_restore(
    needs: Needs, kind: type, found: ClassStatement, can_be_pickled: Callable[[object], bool]
) -> dict[str, Any]:
    """Those that may have changed since the statement ran, or would come out otherwise."""
    bound, of_host = _bound_in(found), _fields_of_host(needs, found)

    def may_have_changed(name: str, value: object) -> bool:
        if name in needs.script_writes.assigned(kind):
            return True
        if functions := list(functions_behind(value)):
            own = [each for each in functions if needs.is_script(_module_of(each))]
            return any(_is_undecorated(kind, found) or _is_added(each, found) for each in own)
        if name.endswith("__") or hasattr(type(value), "__get__") or isinstance(value, type):
            return False
        is_ordinary = type(kind) in (type, abc.ABCMeta)  # No metaclass has made its attributes.
        if is_plain(value) or type(value) in module_globals.CONTAINERS:
            return is_ordinary or name in bound
        return is_ordinary and name in bound and name not in of_host and can_be_pickled(value)

    return {name: value for name, value in vars(kind).items() if may_have_changed(name, value)}


def registered_subclasses(kind: type, found: ClassStatement) -> list[str]:
    """Where a library has given it an object of its own, as SQLAlchemy's `registry` of tables."""
    bound = _bound_in(found)
    given = (value for name, value in vars(kind).items() if name[0] != "_" and name not in bound)
    data = (value for value in given if not hasattr(type(value), "__get__"))
    if all(is_plain(value) or isinstance(value, dict) for value in data):
        return []
    subclasses: list[type] = type.__subclasses__(kind)
    return [each.__name__ for each in subclasses if is_found_by_name(each)]


def _bound_in(found: ClassStatement) -> dict[str, list[ast.stmt]]:
    return statements.bindings_in(getattr(found.node, "body", []))


def _is_added(function: FunctionType, found: ClassStatement) -> bool:
    """Whether its source is elsewhere. What `dataclass` writes has none."""
    code = inspect.unwrap(function).__code__
    is_generated = code.co_filename.startswith(("<string", "<attrs"))
    return not is_generated and not _lies_in(code, found.source, found.node)


def _module_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__", ""))


def _lies_in(code: CodeType, source: SourceFile, node: ast.stmt) -> bool:
    return code.co_filename == source.code.co_filename and code.co_firstlineno in lines_of(node)


def _modules_of_hooks(kind: type) -> Iterator[str]:
    """Of the metaclasses and the `__init_subclass__` methods that run when it is made."""
    owners = [base for base in kind.__mro__[1:] if "__init_subclass__" in vars(base)]
    modules = (owner.__module__ for owner in (*type.mro(type(kind)), *owners))
    return (module for module in modules if module not in _SELF_CONTAINED_MODULES)


def _could_have_made(source: SourceFile, node: ast.stmt, kind: type) -> bool:
    functions = (each for value in vars(kind).values() for each in functions_behind(value))
    methods = [
        function.__code__
        for function in map(inspect.unwrap, functions)
        if isinstance(function, FunctionType)
        and function.__qualname__ == f"{kind.__qualname__}.{function.__code__.co_name}"
        and function.__module__ == kind.__module__
        and not function.__code__.co_filename.startswith(("<string", "<attrs"))
    ]
    if vars(kind).get("__firstlineno__", lines_of(node).start) != lines_of(node).start:
        return False
    return all(_lies_in(code, source, node) and source.locate(code) is not None for code in methods)


def _has_foreign_decorator(needs: Needs, node: ast.ClassDef, namespace: dict[str, Any]) -> bool:
    for decorator in node.decorator_list:
        called = decorator.func if isinstance(decorator, ast.Call) else decorator
        root, *path = dotted(called, {}).split(".")
        value = functools.reduce(lambda o, n: getattr(o, n, None), path, namespace.get(root))
        is_known = any(value is each for each in _SELF_CONTAINED_DECORATORS)
        if not is_known and not module_globals.is_scripts_code(needs, value):
            return True
    return False


def _fields_of_host(needs: Needs, found: ClassStatement) -> set[str]:
    """As `device = "cuda" if torch.cuda.is_available() else "cpu"`, which the job works out."""
    return {
        name
        for name, bound_by in _bound_in(found).items()
        if not isinstance(bound_by[0], statements.DEFINITIONS)
        and any(_imports_used(found.source, each) for each in bound_by)
        and not any(map(_names_a_setting, bound_by))
        and MachineReader(needs, False).of_nodes(found.module, found.source, bound_by) is Reads.HOST
    }


def _names_a_setting(node: ast.AST) -> bool:
    """As in `os.environ.get("EPOCHS", 1)`, where that is set here and the job would lack it."""
    texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
    values = (os.environ[text] for text in texts if isinstance(text, str) and text in os.environ)
    return any(not os.path.isabs(value) for value in values)


def _imports_used(source: SourceFile, node: ast.AST) -> bool:
    """Without one it reads only the script's globals, which travel with their values."""
    return any(isinstance(part, ast.Name) and part.id in source.aliases for part in ast.walk(node))


def _is_as_it_was(
    needs: Needs, sources: list[SourceFile], namespace: dict[str, Any], name: str
) -> bool:
    """Whether the global is what the statement saw, and the statement cannot change it again."""
    value = namespace[name]
    bound_by = {ast.dump(each) for source in sources for each in source.bindings.get(name, ())}
    if isinstance(value, ModuleType):
        return True
    if len(bound_by) > 1 or any(name in source.declared_global for source in sources):
        return _is_imported(sources, name)
    if isinstance(value, FunctionType) and needs.is_script(_module_of(value)):
        used = (namespace.get(each) for each in globals_read(value.__code__))
        has_no_state = not any(type(each) in module_globals.CONTAINERS for each in used)
        return has_no_state and not value.__closure__
    return isinstance(value, type) or not needs.script_writes.changes(value)


def _is_imported(sources: list[SourceFile], name: str) -> bool:
    """Always as the same thing, though a notebook may import it in many cells."""
    bound_by = [each for source in sources for each in source.bindings.get(name, ())]
    meanings = {statements.aliases_in(each).get(name) for each in bound_by}
    return len(meanings) == 1 and all(isinstance(each, statements.IMPORTS) for each in bound_by)


def _shows_defaults(needs: Needs, found: ClassStatement, kind: type) -> bool:
    """A default that the statement computes, such as a random seed, might come out otherwise."""
    parameters = {}
    with suppress(TypeError, ValueError):
        parameters = dict(inspect.signature(kind).parameters)
    bound, of_host, names = _bound_in(found), _fields_of_host(needs, found), vars(found.module)
    has_init = "__init__" in bound
    for name, parameter in parameters.items():
        nodes = bound["__init__"] if has_init else bound.get(name)
        if nodes and name not in of_host and not _is_shown(parameter.default, nodes, names):
            return False
    values = (node for node in getattr(found.node, "body", ()) if hasattr(node, "value"))
    calls = (
        part.func for node in values for part in _run_at_once(node) if isinstance(part, ast.Call)
    )
    reads = MachineReader(needs, False).of_nodes(found.module, found.source, calls)
    return reads is not Reads.THIS_RUN


def _is_shown(default: object, nodes: list[ast.stmt], namespace: dict[str, Any]) -> bool:
    default = str(default) if isinstance(default, PurePath) else default
    if is_plain(default):
        return any(repr(default) in _values_in(node, namespace) for node in nodes)
    is_marker = type(default).__module__.partition(".")[0] in ("dataclasses", "attr", "pydantic")
    return is_marker or isinstance(default, (type, FunctionType, enum.Enum))


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*statements.FUNCTIONS, ast.Lambda)):
            yield child
            yield from _run_at_once(child)


def _values_in(statement: ast.stmt, namespace: dict[str, Any]) -> Iterator[str]:
    folded = compile(ast.Module([statement], []), "", "exec", dont_inherit=True)  # 2 * 8 is 16.
    yield from map(repr, folded.co_consts)
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and is_plain(value := namespace.get(node.id, ast)):
            yield repr(value)
        elif isinstance(node, ast.expr):
            with suppress(ValueError, TypeError):
                yield repr(ast.literal_eval(node))
