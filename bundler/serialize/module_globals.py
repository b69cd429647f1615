"""Decides whether importing a project's module in the job gives a global the value it has here."""

from __future__ import annotations

import abc
import argparse
import ast
import enum
import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from bundle_runner.values.cache_entries import Entry, entries_of
from bundle_runner.values.classes import functions_behind, is_plain
from bundle_runner.values.names import is_found_by_name
from bundle_runner.values.pickler import CACHED_FUNCTION
from bundler.scan.source.patterns import absolute
from bundler.serialize import statements
from bundler.serialize.cached_results import is_result_changed
from bundler.serialize.code import SourceFile
from bundler.serialize.computing import only_computes
from bundler.serialize.machine_values import MachineReader, Reads
from bundler.serialize.needs import Needs

CONTAINERS = (dict, list, set)

_MOST_IMPORTS_FOLLOWED = 8
_MISSING = object()


def must_be_sent(
    needs: Needs, module: ModuleType, name: str, hops_left: int = _MOST_IMPORTS_FOLLOWED
) -> bool:
    value, source = vars(module)[name], needs.source_of(module)
    if name in needs.script_writes.assigned(module) or is_scripts_code(needs, value):
        return True
    if cache_to_send(needs, value):
        return True
    if source is None or isinstance(value, logging.Logger):
        return False
    bound_by = source.bindings.get(name, [])
    if origin := origin_of(vars(module), [source], name):
        is_followed = hops_left and needs.is_project(origin[0])
        return bool(is_followed) and must_be_sent(needs, *origin, hops_left - 1)
    if (
        is_definition(value)
        and name not in source.declared_global
        and not _is_closure(needs, value)
    ):
        is_assigned = bound_by and not isinstance(bound_by[-1], statements.DEFINITIONS)
        is_elsewhere = is_found_by_name(value) and value.__module__ != module.__name__
        if not (is_assigned and is_elsewhere):
            return False
    differs = _differs_from_literal(bound_by[0], value) if len(bound_by) == 1 else None
    if differs is not None:
        return differs
    if not depends_on_machine(needs, module, name):
        return True
    is_changed = is_mutable(value) and needs.script_writes.changes(value)
    has_new_part = len(bound_by) == 1 and _has_new_part(getattr(bound_by[0], "value", None), value)
    return is_changed or has_new_part or _is_changed_by_a_function(needs, module, name)


def _is_changed_by_a_function(needs: Needs, module: ModuleType, name: str) -> bool:
    """As by `config.set_device("cpu")` or `STATE.step()` in the script."""
    writes, value = needs.callers_writes, vars(module)[name]
    is_used = name in needs.callers_code.names and is_mutable(value)
    return writes.rebinds(module, name) or (is_used and bool(writes.changed_parts(value)))


def depends_on_machine(needs: Needs, module: ModuleType, name: str) -> bool:
    """What a function returned is the machine's only if nothing can have changed it since."""
    value, source = vars(module)[name], needs.source_of(module)
    if source is None:
        return False
    reads = MachineReader(needs, not is_mutable(value)).of_global(module, source, name)
    if reads is Reads.LOCATION and (is_mutable(value) or name in source.declared_global):
        return not _is_portable(needs, value)  # As a config that was read from its file is.
    return reads.is_machine


def cache_to_send(needs: Needs, value: Any) -> list[Entry]:
    """What the user's cached function has stored is a global too, if it was only computed.

    What was read from outside may be private, and the job may have another file to read it from.
    So that stays here, unless the user's code changes it.
    """
    if type(value) is not CACHED_FUNCTION or not value.cache_info().currsize:
        return []
    function = inspect.unwrap(value)
    module = sys.modules.get(getattr(function, "__globals__", {}).get("__name__", ""))
    if not (module and (needs.is_project(module) or needs.is_script(module.__name__))):
        return []
    entries = entries_of(value)
    changeable = [entry[2] for entry in entries if is_mutable(entry[2])]
    if any(map(needs.script_writes.changes, changeable)):
        return entries
    if changeable and is_result_changed(function.__name__, needs.sources):
        return entries
    return entries if keeps_only_computed_values(needs, module, function) else []


def keeps_only_computed_values(needs: Needs, module: ModuleType, function: FunctionType) -> bool:
    source = needs.sources.open(function.__code__.co_filename)
    definition = source.functions.get(function.__code__.co_firstlineno) if source else None
    reader = MachineReader(needs, True)
    if source and definition and reader.of_nodes(module, source, definition.body).is_machine:
        return False
    return only_computes(function)


def _is_portable(needs: Needs, value: object, depth: int = 6) -> bool:
    """Whether it is made of settings alone, with no path that only this machine has."""
    if isinstance(value, PurePath):
        return not value.is_absolute() or needs.project_place(str(value)) is not None
    if isinstance(value, str):
        return not value.startswith(str(needs.workspace.project.root.parent))
    if isinstance(value, (*CONTAINERS, tuple)):
        parts = value.values() if isinstance(value, dict) else value
        return bool(depth) and all(_is_portable(needs, part, depth - 1) for part in parts)
    is_own = needs.is_project(sys.modules.get(type(value).__module__))
    if is_own or isinstance(value, (SimpleNamespace, argparse.Namespace)):
        return _is_portable(needs, getattr(value, "__dict__", {}), depth)
    return is_plain(value)


def is_rebound(needs: Needs, module: ModuleType, name: str) -> bool:
    """Whether the name may now stand for another object than the one that the import made."""
    source = needs.source_of(module)
    is_declared = source is not None and name in source.declared_global
    return is_declared or name in needs.script_writes.assigned(module)


def changed_attributes(needs: Needs, owner: type | FunctionType) -> Iterator[str]:
    """Of a module's class or function, as after `Config.lr = 5`."""
    module = sys.modules[owner.__module__]
    source = needs.source_of(module)
    definitions = source.bindings.get(owner.__qualname__, []) if source else []
    bodies = [each.body for each in definitions if isinstance(each, ast.ClassDef)]
    bound = statements.bindings_in([statement for body in bodies for statement in body])
    for name, value in vars(owner).items():
        functions = functions_behind(value)
        if name in needs.script_writes.assigned(owner) or cache_to_send(needs, value):
            yield name
        elif name.startswith("__") or type(owner) not in (type, abc.ABCMeta, FunctionType):
            continue
        elif any(is_scripts_code(needs, function) for function in functions):
            yield name
        elif source and not hasattr(type(value), "__get__"):
            bound_by = bound.get(name, [])
            differs = _differs_from_literal(bound_by[0], value) if len(bound_by) == 1 else None
            if differs is None and (is_plain(value) or (bound_by and has_state(value))):
                reader = MachineReader(needs, not is_mutable(value))
                differs = not reader.of_nodes(module, source, bound_by).is_machine
            if differs or (is_mutable(value) and needs.script_writes.changes(value)):
                yield name


def origin_of(
    namespace: dict[str, Any], sources: list[SourceFile], name: str
) -> tuple[ModuleType, str] | None:
    """The module and its global, if `name` was imported from there and still holds that object."""
    bound_by = [each for source in sources for each in source.bindings.get(name, ())]
    if not all(isinstance(each, statements.IMPORTS) for each in bound_by):
        return None
    stars = [each for source in sources for each in source.bindings.get("*", ())]
    for statement in (*bound_by, *stars):
        aliases = statements.aliases_in(statement)
        written = aliases.get(name) or aliases["*"].replace("*", name)
        meaning = absolute(written, namespace.get("__package__") or "") or ""
        home, _, original = meaning.rpartition(".")
        module = sys.modules.get(home)
        if module and vars(module).get(original, _MISSING) is namespace[name]:
            return module, original
    return None


def is_scripts_code(needs: Needs, value: object) -> bool:
    """`functools.wraps` gives a script's function the module of the one that it wraps."""
    if isinstance(value, FunctionType) and needs.is_script(value.__globals__.get("__name__")):
        return True
    return is_definition(value) and needs.is_script(getattr(value, "__module__", None))


def is_definition(value: object) -> bool:
    return callable(value) and hasattr(value, "__qualname__")


def _is_closure(needs: Needs, value: object) -> bool:
    """Whether a function of the project has made it, so that its variables may have changed."""
    if not (isinstance(value, FunctionType) and value.__closure__) or is_found_by_name(value):
        return False
    return needs.is_project(sys.modules.get(value.__globals__.get("__name__", "")))


def is_mutable(value: object) -> bool:
    kind = type(value)
    return kind.__hash__ is None or kind.__hash__ is object.__hash__ or kind is tuple


def has_state(value: object) -> bool:
    is_named = is_definition(value) or isinstance(value, (ModuleType, enum.Enum, logging.Logger))
    return not is_named and type(value) is not object


def _differs_from_literal(statement: ast.stmt, value: object) -> bool | None:
    """Returns None if the statement assigns no literal to one name."""
    match statement:
        case ast.Assign(targets=[ast.Name()], value=node) | ast.AnnAssign(value=node) if node:
            return differs_from(node, value)
    return None


def differs_from(node: ast.expr, value: object) -> bool | None:
    with suppress(ValueError, TypeError):
        written = ast.literal_eval(node)
        if type(written) is not type(value) or not is_plain(value, depth=20):
            return True
        # By their text too, since 1 equals True, and a dictionary's order matters.
        return written != value or (type(value) is not set and repr(written) != repr(value))
    return None


def _has_new_part(node: ast.expr | None, value: object) -> bool:
    """Whether a literal inside, such as `lr` in `dict(root=getcwd(), lr=0.1)`, has changed."""
    match node:
        case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
            written = dict(zip(map(ast.literal_eval, node.keys), node.values, strict=True))  # type: ignore[arg-type]
            is_whole = True
        case ast.Call():
            written = {keyword.arg: keyword.value for keyword in node.keywords}
            is_whole = ast.unparse(node.func) == "dict" and not node.args and None not in written
        case _:
            return False
    live = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if is_whole and live.keys() != written.keys():
        return True
    # A constructor may turn its argument into something else.
    parts = [(part, live[key]) for key, part in written.items() if key in live]
    comparable = (pair for pair in parts if is_whole or is_plain(pair[1]))
    return any(differs_from(*pair) or _has_new_part(*pair) for pair in comparable)
