"""Finds the globals of importable modules whose current values the job must be given.

The job imports such a module afresh, which loses whatever was done to its globals since.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import NamedTuple

from bundle_runner import revive
from bundle_runner.errors import BundleError
from bundle_runner.values.classes import functions_behind, is_plain
from bundle_runner.values.code import attributes_named, globals_read
from bundle_runner.values.names import is_found_by_name, name_in
from bundler.serialize import kept_variables, module_globals, unpicklable_globals
from bundler.serialize.code import imports_in
from bundler.serialize.code_uses import reads_command_line
from bundler.serialize.needs import Needs, Refusal
from bundler.serialize.pickler import pickling_error

Reached = dict[object, tuple[object, set[str]]]

_LOOK_UP_BY_TEXT = {"getattr", "vars", "__dict__"}
_MOST_ITEMS = 1000  # Of a registry, in which code is looked for.


class Change(NamedTuple):
    module: str
    name: str  # Of a global, or with dots that of a class's attribute.
    value: object
    is_rebound: bool  # Otherwise the job's own object is updated, since others may hold it.
    is_scripts_doing: bool

    def portable(self, needs: Needs) -> object:
        if revive.KEPT in self.name:
            return needs.portable(self.name.rpartition(".")[2], self.value, "variable")
        return needs.portable(self.name, self.value)


def changed_globals(needs: Needs, sent: Container[str], given: Container[int]) -> list[Change]:
    """One that was `sent` before is always sent again, since the process may keep the old value.

    So is one whose id is `given`, as an argument's, so that the two stay one object.
    """
    reach = _Reachable(needs)
    for thing, attributes in list(needs.imported):
        reach.visit(thing, attributes)
    found = list(_of_modules(needs, reach.globals, sent, given))
    found += [change for owner in reach.owners for change in _of_owner(needs, owner, sent)]
    found += [change for each in reach.functions for change in _of_function(needs, each, sent)]
    needs.sent_before |= {id(each.value) for each in found if f"{each.module}.{each.name}" in sent}
    changes = [part for change in found for part in _parts_to_send(needs, change)]
    changes += _command_line(needs)
    needs.changed_ids = [id(change.value) for change in changes]
    needs.is_sent |= {f"{module}.{name}": False for module, name in reach.globals}
    needs.is_sent |= {f"{change.module}.{change.name}": True for change in changes}
    return changes


def _of_modules(
    needs: Needs, names: Iterable[tuple[str, str]], sent: Container[str], given: Container[int]
) -> Iterator[Change]:
    for home, name in names:
        module = sys.modules[home]
        value = vars(module)[name]
        is_given = id(value) in given and type(value) in module_globals.CONTAINERS
        is_rebound = module_globals.is_rebound(needs, module, name)
        if not is_rebound:
            _note_container(needs, home, name, value)
        if is_given or f"{home}.{name}" in sent or module_globals.must_be_sent(needs, module, name):
            is_assigned = name in needs.script_writes.assigned(module)
            yield Change(home, name, value, is_rebound, is_assigned)


def _of_owner(needs: Needs, owner: type | FunctionType, sent: Container[str]) -> Iterator[Change]:
    prefix = f"{owner.__module__}.{owner.__qualname__}"
    changed = set(module_globals.changed_attributes(needs, owner))
    for name, value in list(vars(owner).items()):
        is_assigned = name in needs.script_writes.assigned(owner)
        path = f"{owner.__qualname__}.{name}"
        if not name.startswith("__"):
            needs.watch(prefix, vars(owner), name)
        if not (name.startswith("_") or is_assigned):
            _note_container(needs, owner.__module__, path, value)
        if name in changed or f"{prefix}.{name}" in sent:
            yield Change(owner.__module__, path, value, is_assigned, is_assigned)


def _note_container(needs: Needs, module: str, name: str, value: object) -> None:
    if issubclass(type(value), (*module_globals.CONTAINERS, SimpleNamespace)):
        needs.containers.setdefault(id(value), (module, name, value))


def _of_function(needs: Needs, function: FunctionType, sent: Container[str]) -> Iterator[Change]:
    variables, module = kept_variables.variables_with_state(function), function.__module__
    if variables and (path := revive.path_to_variables(function)):
        for name, value in variables.items():
            needs.watch(f"{module}.{path}", {name: value}, name)
            was_sent = f"{module}.{path}.{name}" in sent
            if was_sent or kept_variables.must_be_sent(needs, function, name, value):
                yield Change(
                    module, f"{path}.{name}", value, is_rebound=True, is_scripts_doing=False
                )


def _command_line(needs: Needs) -> Iterator[Change]:
    """It is sent only to code that may read it, since it may be private, and differs by run."""
    if reads_command_line(needs.functions):
        needs.watch("sys", vars(sys), "argv")
        words = [*map(os.path.basename, sys.argv[:1]), *sys.argv[1:]]
        yield Change("sys", "argv", words, is_rebound=False, is_scripts_doing=False)


def _parts_to_send(needs: Needs, change: Change) -> Iterator[Change]:
    """Yields the change, or if its value has no pickle, the attributes that may have changed."""
    error = pickling_error(change.value, needs)
    if error is None:
        yield change
    elif change.is_scripts_doing:
        reason = error.message if isinstance(error, BundleError) else error
        raise Refusal(
            f"the script sets {change.module}.{change.name}, which cannot be pickled: {reason}",
            "set it inside the function instead",
        )
    else:
        attributes = getattr(change.value, "__dict__", {})
        assigned = sorted(needs.script_writes.assigned(change.value) & attributes.keys())
        parts = {f"{change.name}.{name}": attributes[name] for name in assigned}
        for name, value in parts.items():
            yield from _parts_to_send(needs, Change(change.module, name, value, True, True))
        if unpicklable_globals.may_have_changed(needs, change.name):
            for name, value in unpicklable_globals.parts_of(needs, *change[:4]):
                if name not in parts:
                    yield Change(change.module, name, value, False, False)


def own_code(needs: Needs) -> Reached:
    """The user's code among what was pickled. Closures made from one source count once."""
    found: Reached = {}
    for thing, attributes in needs.imported:
        is_module = isinstance(thing, ModuleType)
        name = getattr(thing, "__name__" if is_module else "__module__", "")
        is_own = needs.is_script(name) or needs.is_project(sys.modules.get(name))
        is_code = is_module or isinstance(thing, (type, FunctionType))
        if is_own and (is_code or inspect.getattr_static(thing, "__wrapped__", None)):
            source = thing.__code__ if isinstance(thing, FunctionType) else thing
            found[id(source), frozenset(attributes)] = thing, attributes
    return found


class _Reachable:
    """The project's globals and classes that some code can get to."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._seen: dict[object, object] = {}  # It keeps each object, and so its id.
        self.globals: dict[tuple[str, str], None] = {}
        self.owners: list[type | FunctionType] = []  # Their attributes may have changed.
        self.functions: list[FunctionType] = []  # The project's, which the job imports.

    def visit(self, thing: object, attributes: set[str]) -> None:
        key = (id(thing), frozenset(attributes) if isinstance(thing, ModuleType) else None)
        if key in self._seen:
            return
        self._seen[key] = thing
        if isinstance(thing, ModuleType):
            settings = _settings_of(thing) if _LOOK_UP_BY_TEXT & attributes else ()
            self._read(thing, sorted({*attributes, *settings}), attributes)
        elif isinstance(thing, type):
            self._visit_class(thing)
        else:
            for part in _code_inside(thing):
                self.visit(part, set())
        if isinstance(thing, FunctionType):
            self._visit_function(thing)

    def _visit_class(self, kind: type) -> None:
        if self._needs.is_project(sys.modules.get(kind.__module__)):
            if is_found_by_name(kind):
                self.owners.append(kind)
            for member in (*kind.__bases__, *vars(kind).values()):
                self.visit(member, set())

    def _visit_function(self, function: FunctionType) -> None:
        code, module = function.__code__, sys.modules.get(function.__globals__.get("__name__", ""))
        if module and (self._needs.is_project(module) or self._needs.is_script(module.__name__)):
            attributes = attributes_named(code)
            self._needs.functions.append(function)
            if self._needs.is_project(module):
                self._needs.project_code[code] = module
                if not self._needs.is_script(function.__module__):
                    self.functions.append(function)
            if vars(function) and is_found_by_name(function) and self._needs.is_project(module):
                self.owners.append(function)
            for held in _held_by(function):  # As `def fit(config=CONFIG)` holds a global.
                is_shared = module_globals.is_mutable(held)
                if is_shared and (holder := name_in(module.__name__, held)):
                    self._read(module, [holder], attributes)
                self.visit(held, attributes)
            self._read(module, globals_read(code), attributes)
            for name in filter(sys.modules.__contains__, imports_in(code)):
                self.visit(sys.modules[name], attributes)

    def _read(self, module: ModuleType, names: Iterable[str], attributes: set[str]) -> None:
        if self._needs.is_project(module):
            for name in names:
                if name in vars(module) and not name.startswith("__"):
                    if not isinstance(vars(module)[name], ModuleType):
                        self.globals[module.__name__, name] = None
                        self._needs.watch(module.__name__, vars(module), name)
                    self.visit(vars(module)[name], attributes)


def _settings_of(module: ModuleType) -> Iterator[str]:
    return (name for name, value in vars(module).items() if is_plain(value))


def _held_by(function: FunctionType) -> Iterator[object]:
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Its variable is not bound.
            yield cell.cell_contents


def _code_inside(thing: object) -> Iterator[object]:
    """Its class, what it wraps, and the functions in it if it is a registry."""
    yield type(thing)
    yield inspect.getattr_static(thing, "__wrapped__", None)
    yield from functions_behind(thing)
    if isinstance(thing, (functools.partial, MethodType)):
        yield thing.func if isinstance(thing, functools.partial) else thing.__func__
    elif isinstance(thing, (dict, list, tuple)):
        items = thing.values() if isinstance(thing, dict) else thing
        yield from filter(callable, list(itertools.islice(items, _MOST_ITEMS)))
