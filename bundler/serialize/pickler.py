"""Pickles a call for the job: code as a reference to its source, with its live values."""

from __future__ import annotations

import enum
import functools
import marshal
import os
import sys
from pathlib import Path, PosixPath
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

from bundle_runner import revive, revive_classes
from bundle_runner.decorated import Decorated
from bundle_runner.values import classes, process_state, type_hints
from bundle_runner.values.code import globals_read, marshalled
from bundle_runner.values.names import is_found_by_name, is_loaded
from bundle_runner.values.pickler import CACHED_FUNCTION, Namespace, ValuePickler
from bundle_runner.values.steps import Step
from bundle_runner.wrappers.random_generators import is_random_generator
from bundler.serialize import ResultReference, class_statements, statements
from bundler.serialize.class_statements import ClassStatement
from bundler.serialize.code import imports_in
from bundler.serialize.module_globals import cache_to_send
from bundler.serialize.needs import Needs
from bundler.serialize.script_globals import ScriptGlobals, names_quoted_in

# Every job has these.
_LOADERS = (revive.__name__, revive_classes.__name__, process_state.__name__)


class Method(enum.IntEnum):
    """Each is tried where those before it fail."""

    BY_VALUE = enum.auto()
    CLASS_STATEMENTS = enum.auto()  # A script's classes are made by their statements.
    NO_ANNOTATIONS = enum.auto()  # And its functions lose their annotations.


class SourcePickler(ValuePickler):
    """Pickles a value, and records in `needs` what the job must have to load it."""

    updates_classes = True

    def __init__(self, file: IO[bytes], needs: Needs, method: Method) -> None:
        super().__init__(file, has_annotations=method < Method.NO_ANNOTATIONS)
        self._needs, self._method = needs, method
        self._globals = ScriptGlobals(needs, self._can_be_pickled)
        self.storages: dict[int, Any] = {}  # The first TypedStorage seen for each buffer.

    def is_importable(self, obj: Any) -> bool:
        needs = self._needs
        if isinstance(obj, ModuleType):
            return is_loaded(obj)
        if not is_found_by_name(obj) or needs.is_script(obj.__module__):
            return False
        if not isinstance(obj, FunctionType):
            return True
        if needs.is_script(obj.__globals__.get("__name__")):
            return False
        module, (*path, name) = sys.modules[obj.__module__], obj.__qualname__.split(".")
        if not needs.is_project(module):
            return True
        return name not in needs.script_writes.assigned(functools.reduce(getattr, path, module))

    def reduce_definition(self, obj: Any) -> Any:
        if type(obj) is FunctionType and obj.__module__ in _LOADERS:
            return NotImplemented
        return super().reduce_definition(obj)

    def reduce_import(self, obj: Any) -> Any:
        self._note_import(obj, obj.__module__)
        return super().reduce_import(obj)

    def reduce_module(self, module: ModuleType) -> Any:
        if not self.is_importable(module):
            return super().reduce_module(module)
        return self.reducer_override(self._needs.import_module(module, set()))

    def reduce_object(self, obj: Any) -> Any:
        if type(obj) is PosixPath:
            return self._reduce_path(obj)
        if hasattr(type(obj), "__result_reference__"):
            return self._reduce_job(obj)
        if type(obj) is getattr(sys.modules.get("numpy"), "ndarray", None):
            self._needs.array_count += 1
            view = self._needs.views.get(id(obj))
            return self.reducer_override(view) if view else NotImplemented
        if type(obj) is getattr(sys.modules.get("torch"), "TypedStorage", None):
            return self._reduce_storage(obj)
        if type(obj) is CACHED_FUNCTION and (reduced := self._reduce_cache(obj)):
            return reduced
        self._needs.has_generator |= is_random_generator(obj)
        if isinstance(obj, Decorated) and not self.is_importable(obj):
            return obj.__reduce_by_value__()
        # Some objects are pickled by name, as functions are: ufuncs, cached functions, TypeVars.
        is_named = callable(obj) or type(obj).__module__ == "typing"
        module = getattr(obj, "__module__", None) if is_named else None
        if isinstance(module, str) and module in sys.modules and not self._needs.is_script(module):
            self._note_import(obj, module)
        return super().reduce_object(obj)

    def reduce_code(self, code: CodeType) -> Any:
        return self.reducer_override(self._script_code(code, code.co_name))

    def module_namespace(self, module: str) -> Step:
        is_script = self._needs.is_script(module)
        if not is_script:
            self._needs.modules.setdefault(module, self._needs.why)
        return Step.of(revive.namespace, module, is_script)

    def reduce_function(self, function: FunctionType) -> Any:
        needs = self._needs
        needs.imported.append((function, set()))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        needs.values += [(f"the variable {name!r}", cell) for name, cell in cells]
        defaults = [function.__defaults__, function.__kwdefaults__]
        needs.values.append((f"a default of {function.__name__}", defaults))
        return super().reduce_function(function)

    def code_of(self, function: FunctionType) -> Step:
        code, module = function.__code__, self._importable_module(function)
        if module is None:
            return self._script_code(code, function.__qualname__)
        # The standard library's lines move between releases, so its source cannot be referred to.
        found = self._needs.workspace.finder.find(module)
        is_there = code.co_filename == getattr(sys.modules[module], "__file__", None)
        source = found and found.file and is_there and self._needs.sources.open(code.co_filename)
        ordinal = source.locate(code) if source else None
        if ordinal is None:
            return self._bytecode(code, function.__qualname__)
        return Step.of(revive.load_module_code, module, code.co_name, code.co_firstlineno, ordinal)

    def namespace_of(self, function: FunctionType) -> Step:
        module = _module_of(function)
        return self.module_namespace(module) if module else self.own_namespace(function.__globals__)

    def globals_of(self, function: FunctionType) -> Namespace:
        read = globals_read(function.__code__)
        if module := self._importable_module(function):
            self._needs.globals.update(f"{module}.{name}" for name in read)
            return {}
        names = function.__globals__
        values = self._globals.values(names, read, function.__code__)
        if self.has_annotations:
            values |= self._quoted(names, type_hints.annotations_of(function))
        return values

    def state_of(self, function: Any) -> tuple[Namespace, Step, Namespace]:
        """Child processes find a script's function by its name, whoever's wrapper it is."""
        attributes, namespace, values = super().state_of(function)
        home, name = function.__module__, function.__qualname__
        if self._needs.is_script(home) and vars(sys.modules[home]).get(name) is function:
            binding = Step.of(revive.set_global, self.module_namespace(home), name, function)
            namespace = Step.of(revive.first, namespace, binding)
        return attributes, namespace, values

    def reduce_class(self, kind: type) -> Any:
        needs = self._needs
        needs.imported.append((kind, set()))
        needs.class_ids.append(revive_classes.id_of(kind))
        is_preferred = self._method >= Method.CLASS_STATEMENTS
        if found := class_statements.statement_for(needs, kind, is_preferred):
            return self._reduce_statement(kind, found)
        outer, _, name = kind.__qualname__.rpartition(".")
        if outer and is_found_by_name(kind):
            outermost = vars(sys.modules[kind.__module__])[outer.partition(".")[0]]
            if class_statements.statement_for(needs, outermost, is_preferred):
                return revive.class_member, (revive.imported(kind.__module__, outer), name)
        return super().reduce_class(kind)

    def parts_of(self, kind: type) -> classes.Parts:
        parts = classes.parts_of(kind, functools.partial(self._attribute, kind))
        module = sys.modules.get(kind.__module__)
        if module and self._needs.is_script(kind.__module__):
            values = self._quoted(vars(module), type_hints.annotations_of(kind))
            values |= self._own_name(kind)
            parts.rest["script"] = (self.module_namespace(kind.__module__), values)
        return parts

    def _can_be_pickled(self, value: object) -> bool:
        return self._needs.is_trial or pickling_error(value, self._needs) is None

    def _own_name(self, kind: type) -> Namespace:
        """Child processes find a class by its name, and one that is nested through its owner."""
        name = kind.__qualname__.partition(".")[0]
        return {name: vars(sys.modules[kind.__module__])[name]} if is_found_by_name(kind) else {}

    def _attribute(self, kind: type, name: str, value: object) -> object:
        self._needs.watch(f"{kind.__module__}.{kind.__qualname__}", vars(kind), name)
        if name in ("__doc__", "__static_attributes__"):
            return value
        return self._needs.portable(f"{kind.__qualname__}.{name}", value, "attribute")

    def _quoted(self, namespace: Namespace, annotations: Namespace) -> Namespace:
        return self._globals.optional_values(namespace, names_quoted_in(annotations.values()))

    def _reduce_statement(self, kind: type, found: ClassStatement) -> Any:
        needs, script, code = self._needs, self._globals, found.compiled()
        names, namespace = vars(found.module), self.module_namespace(found.module.__name__)
        found.source.used.update(statements.lines_of(found.node))
        quoted = names_quoted_in(statements.annotations_in(found.node))
        # A library may evaluate annotations at once. The script's classes may name each other.
        later = [name for name in quoted if needs.is_script(_home_of(names.get(name)))]
        early = script.optional_values(names, [name for name in quoted if name not in later])
        early |= script.values(names, found.early_globals(), code)
        later += class_statements.registered_subclasses(kind, found)
        late = script.optional_values(names, later)
        late |= script.values(names, globals_read(code), code)
        if names.get(found.name) is kind:
            late[found.name] = kind
        restored = class_statements.attributes_to_restore(needs, kind, found, self._can_be_pickled)
        attributes = {name: self._attribute(kind, name, value) for name, value in restored.items()}
        where = (needs.include(found.source), found.node.lineno)
        arguments = (revive_classes.id_of(kind), *where, namespace, early, found.name)
        state = (attributes, namespace, late)
        return revive_classes.run_class_statement, arguments, state, None, None, revive.fill

    def _importable_module(self, function: FunctionType) -> str | None:
        module = _module_of(function)
        return None if self._needs.is_script(module) else module

    def _script_code(self, code: CodeType, name: str) -> Step:
        source = self._needs.sources.open(code.co_filename)
        ordinal = source.locate(code) if source else None
        if source is None or ordinal is None:
            return self._bytecode(code, name)
        source.use(code)
        place = self._needs.include(source)
        return Step.of(revive.load_code, place, code.co_name, code.co_firstlineno, ordinal)

    def _bytecode(self, code: CodeType, name: str) -> Step:
        self._needs.bytecode.append(name)
        for module in imports_in(code):
            self._needs.modules.setdefault(module, f"{name} imports it")
        return Step.of(marshal.loads, marshalled(code))

    def _note_import(self, obj: Any, module: str) -> None:
        self._needs.modules.setdefault(module, self._needs.why)
        self._needs.imported.append((obj, set()))
        if hasattr(obj, "__qualname__") and is_found_by_name(obj):
            self._needs.names.add(f"{module}.{obj.__qualname__}")

    def _reduce_cache(self, cached: Any) -> Any:
        """Returns None if the job can have the function as its import or its source makes it."""
        needs = self._needs
        entries = cache_to_send(needs, cached)
        if entries and not self._can_be_pickled(entries):
            entries = []
        if not entries and id(cached) not in needs.sent_before:
            return None
        needs.values.append((f"the cache of {cached.__name__!r}", entries))
        function = cached.__wrapped__
        if self.is_importable(cached):
            self._note_import(cached, cached.__module__)
            name = f"{cached.__qualname__}.__wrapped__"
            function = Step.of(revive.imported, cached.__module__, name)
        attributes, *rest = self.state_of(cached)
        state = attributes | {revive.SENT_ENTRIES: entries}, *rest
        arguments = function, cached.cache_parameters()
        return revive.cached_as_sent, arguments, state, None, None, revive.fill

    def _reduce_storage(self, storage: Any) -> Any:
        """Tensors that share memory each make an object of their own for it."""
        handle = storage._cdata  # noqa: SLF001
        first = self.storages.setdefault(handle, storage)
        if first is not storage:
            return revive.storage_as, (first, storage.dtype)
        view = self._needs.views.get(handle)
        return (revive.storage_as, (view, storage.dtype)) if view else NotImplemented

    def _reduce_job(self, job: Any) -> Any:
        """Its result may hold whatever its own function and arguments did."""
        result: ResultReference | None = job.__result_reference__()
        if result is None:
            return list, ()
        from bundle_runner import dependencies

        needs = self._needs
        needs.jobs.append(job)
        for module in filter(needs.workspace.finder.find, result.origin.modules):
            why = f"the result of job {result.job_id} may hold its objects"
            needs.modules.setdefault(module, why)
        definitions = (
            result.origin.function,
            *revive_classes.global_classes(result.origin.class_ids),
        )
        arguments = (result.folder, result.calls, result.call, *definitions)
        return dependencies.result_of, arguments

    def _reduce_path(self, path: Path) -> Any:
        place = self._needs.project_place(str(path))
        # Not by its class, which has moved between modules from one Python to the next.
        return (revive.project_path, (place,)) if place else (revive.plain_path, (str(path),))


def pickling_error(value: object, needs: Needs) -> Exception | None:
    """Why `value` cannot be pickled, if it cannot."""
    failure = None
    for method in Method:
        trial = Needs(needs.workspace, needs.sources, is_trial=True)
        try:
            with open(os.devnull, "wb") as nowhere:
                SourcePickler(nowhere, trial, method).dump(value)
        except Exception as error:
            failure = failure or error
        else:
            return None
    return failure


def _module_of(function: FunctionType) -> str | None:
    """Returns None where its globals are a dictionary of their own, as after `exec`."""
    names = function.__globals__
    name: str = names.get("__name__", "")
    is_modules = getattr(sys.modules.get(name), "__dict__", None) is names
    # A profiler or a debugger runs a script in a dictionary that is like its module's.
    return name if is_modules or (name == "__main__" and "__cached__" in names) else None


def _home_of(value: object) -> str | None:
    return getattr(value, "__module__", None) if isinstance(value, type) else None
