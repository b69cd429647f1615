"""Pickles whatever has no importable name as a reference to its source, with its live values."""

from __future__ import annotations
import __future__

import abc
import ast
import functools
import io
import marshal
import os
import sys
from pathlib import Path, PosixPath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import IO, Any

from bundle_runner import revive
from bundle_runner.calls import pickling
from bundle_runner.decorated import Decorated
from bundler.serialize import code as tracing
from bundler.serialize.code import SourceFile
from bundler.serialize.job_results import ResultReference
from bundler.serialize.needs import Needs, Step

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
_CACHED_FUNCTION = type(functools.lru_cache(len))
_PLAIN = (bool, int, float, str, bytes, list, tuple, dict, set, type(None))


class SourcePickler(pickling.Pickler):
    """Pickles a value, and records in `needs` what the job must have to load it."""

    def __init__(self, file: IO[bytes], needs: Needs) -> None:
        super().__init__(file)
        self._needs = needs
        self._ordinary: set[type] = set()

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in self._ordinary:
            return NotImplemented
        match obj:
            case Step():
                return obj.function, obj.arguments()
            case FunctionType() | type() | ModuleType():
                return self._reduce_definition(obj)
            case CellType():
                return self._reduce_cell(obj)
            case PosixPath() if type(obj) is PosixPath:
                return self._reduce_path(obj)
        if hasattr(type(obj), "__result_reference__"):
            return self._reduce_job(obj)
        # Some objects are pickled by name, as functions are: ufuncs, cached functions, TypeVars.
        is_typing = type(obj).__module__ == "typing"
        module = getattr(obj, "__module__", None) if callable(obj) or is_typing else None
        is_scripts = self._needs.is_script(module)
        if isinstance(obj, _CACHED_FUNCTION) and (is_scripts or not pickling.is_found_by_name(obj)):
            return revive.cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, Decorated) and (is_scripts or not pickling.is_found_by_name(obj)):
            return obj.__reduce_by_value__()
        if is_typing and is_scripts:
            return self._reduce_statement(obj, obj.__name__)
        if isinstance(module, str) and not is_scripts:
            self._needs.modules.setdefault(module, self._needs.why)
            self._needs.imported.append((obj, set()))
            if hasattr(obj, "__qualname__") and pickling.is_found_by_name(obj):
                self._needs.names.add(f"{module}.{obj.__qualname__}")
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented and module is None and not isinstance(obj, BaseException):
            self._ordinary.add(type(obj))
        return reduced

    def reduce_with_dill(self, obj: object) -> Any:
        import dill

        needs = self._needs

        class Observed(dill.Pickler):  # type: ignore[misc]
            def persistent_id(self, part: Any) -> None:
                pickling.refuse_if_bound(part)
                if isinstance(part, CodeType):
                    needs.bytecode.append(part.co_name)
                name = part.__name__ if isinstance(part, ModuleType) else None
                name = part.__module__ if isinstance(part, (type, FunctionType)) else name
                if name and not needs.is_script(name) and not name.startswith("dill"):
                    needs.modules.setdefault(name, needs.why)

        buffer = io.BytesIO()
        Observed(buffer, pickling.PROTOCOL, byref=False, recurse=True).dump(obj)
        needs.names.add("dill.loads")
        return revive.load_with_dill, (buffer.getvalue(),)

    def _reduce_definition(self, obj: Any) -> Any:
        needs = self._needs
        if isinstance(obj, ModuleType):
            return revive.import_modules, self._needs.module_arguments(obj, set())
        is_named = pickling.is_found_by_name(obj)
        if is_named and not needs.is_script(obj.__module__):
            needs.modules.setdefault(obj.__module__, needs.why)
            needs.names.add(f"{obj.__module__}.{obj.__qualname__}")
            needs.imported.append((obj, set()))
            return NotImplemented
        if isinstance(obj, FunctionType) and {"registry", "dispatch"} <= vars(obj).keys():
            return revive.dispatching, (dict(vars(obj)["registry"]),)  # functools.singledispatch
        if isinstance(obj, FunctionType):
            return self._reduce_function(obj, is_named)
        outer, _, name = obj.__qualname__.rpartition(".")
        if is_named and outer:
            owner = functools.reduce(getattr, outer.split("."), sys.modules[obj.__module__])
            return getattr, (owner, name)
        return self._reduce_statement(obj, name) if is_named else self.reduce_with_dill(obj)

    def _reduce_function(self, function: FunctionType, is_named: bool) -> Any:
        needs, code = self._needs, function.__code__
        module = function.__globals__.get("__name__", "")
        if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
            module = "__main__"  # It comes from `exec`.
        is_script, read = needs.is_script(module), tracing.globals_read(code)
        values = needs.globals_for(function.__globals__, read, code) if is_script else {}
        if is_script and is_named and "." not in function.__qualname__:
            values[function.__name__] = function
        if not is_script:
            needs.modules.setdefault(module, needs.why)
            needs.globals.update(f"{module}.{name}" for name in read)
        needs.imported.append((function, set()))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        needs.values += [(f"the variable {name!r}", cell) for name, cell in cells.items()]
        defaults = [function.__defaults__, function.__kwdefaults__]
        needs.values.append((f"a default of {function.__name__}", defaults))
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        arguments = (self._code(function, module, is_script), needs.namespace(module), cells)
        state = (attributes | vars(function), needs.namespace(module), values)
        return revive.make_function, arguments, state, None, None, revive.fill

    def _code(self, function: FunctionType, module: str, is_script: bool) -> Step:
        code, needs = function.__code__, self._needs
        found = None if is_script else needs.workspace.finder.find(module)
        # The standard library's lines move between releases, so its source cannot be referred to.
        source = (
            needs.sources.open(code.co_filename) if is_script or (found and found.file) else None
        )
        ordinal = source.locate(code) if source else None
        if source is None or ordinal is None:
            needs.bytecode.append(function.__qualname__)
            for name in tracing.imports_in(code):
                needs.modules.setdefault(name, f"{function.__qualname__} imports it")
            return Step(marshal.loads, lambda: (marshal.dumps(tracing.without_paths(code)),))
        where = (code.co_name, code.co_firstlineno, ordinal)
        if is_script:
            return Step(revive.load_code, lambda: (self._needs.include(source), *where))
        return Step(revive.load_module_code, lambda: (module, *where))

    def _reduce_statement(self, obj: Any, name: str) -> Any:
        """A script's class is made again by running its statement, whatever its metaclass does."""
        module = obj.__module__
        namespace = vars(sys.modules[module])
        found = self._find_statement(obj, name, namespace)
        if found is None:
            return self.reduce_with_dill(obj)
        source, statement = found
        source.used.update(tracing.lines_of(statement))
        flags = source.code.co_flags & __future__.annotations.compiler_flag
        code = compile(ast.Module([statement], []), "", "exec", flags, dont_inherit=True)
        early = tracing.globals_read_at_once(code)
        late = tracing.globals_read(code)
        for annotated in tracing.names_in_annotations(statement) if flags else ():
            is_own = self._needs.is_script(getattr(namespace.get(annotated), "__module__", None))
            (late if is_own else early)[annotated] = None
        early.pop(name, None)
        attributes = {}
        if type(obj) in (type, abc.ABCMeta):
            attributes = {k: v for k, v in vars(obj).items() if type(v) in _PLAIN and k[0] != "_"}
        for attribute in attributes:
            self._needs.watch(f"{module}.{name}", vars(obj), attribute)
        where = (self._needs.include(source), statement.lineno, self._needs.namespace(module))
        arguments = (*where, self._needs.globals_for(namespace, early, code), name)
        state = (
            attributes,
            self._needs.namespace(module),
            self._needs.globals_for(namespace, late, code),
        )
        return revive.run_statement, arguments, state, None, None, revive.fill

    def _find_statement(
        self, obj: object, name: str, namespace: dict[str, Any]
    ) -> tuple[SourceFile, ast.stmt] | None:
        members = vars(obj).values() if isinstance(obj, type) else ()
        codes = [m.__code__ for m in members if getattr(m, "__globals__", None) is namespace]
        own_files = [
            code.co_filename for code in codes if not code.co_filename.startswith("<string")
        ]
        for filename in [*own_files, namespace.get("__file__", ""), *self._needs.sources.cells()]:
            source = self._needs.sources.open(filename)
            statements = source.bindings(name) if source else []
            holding = [
                s for s in statements if any(c.co_firstlineno in tracing.lines_of(s) for c in codes)
            ]
            if source and statements:
                return source, (holding or statements)[-1]
        return None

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
        return dependencies.result_of, (
            result.folder,
            result.calls,
            result.call,
            result.origin.function,
        )

    def _reduce_cell(self, cell: CellType) -> Any:
        try:
            return revive.make_cell, (), (cell.cell_contents,), None, None, revive.fill_cell
        except ValueError:  # Its variable is not bound yet.
            return revive.make_cell, ()

    def _reduce_path(self, path: Path) -> Any:
        place = self._needs.project_place(str(path))
        # Not by its class, which has moved between modules from one Python to the next.
        return (revive.project_path, (place,)) if place else (revive.plain_path, (str(path),))


def pickling_error(value: object, needs: Needs) -> Exception | None:
    """Why `value` cannot be pickled, if it cannot."""
    try:
        with open(os.devnull, "wb") as nowhere:
            SourcePickler(nowhere, Needs(needs.workspace, needs.sources)).dump(value)
    except Exception as error:
        return error
    return None
