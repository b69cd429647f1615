"""Inside the venv: pickles what a call returned or raised."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import sys
import types
from importlib.util import MAGIC_NUMBER
from typing import IO, Any

from bundle_runner import revive, revive_classes
from bundle_runner.values import code as bytecode
from bundle_runner.values.names import is_found_by_name, is_loaded, is_users, submodules
from bundle_runner.values.pickler import Namespace, ValuePickler
from bundle_runner.values.steps import Step


def dump_result(value: object, file: IO[bytes]) -> None:
    pickler = _ResultPickler(file, copies_globals=True)
    try:
        pickler.dump(value)
    except OSError:
        raise
    except Exception:
        if not pickler.has_copied_globals:
            raise
        # One of them may be a lock, say. The laptop has the module too, and so has its own.
        file.seek(0)
        file.truncate()
        _ResultPickler(file, copies_globals=False).dump(value)


class _ResultPickler(ValuePickler):
    """A function takes a copy of the user's globals along, and leaves the laptop's as they are."""

    updates_classes = False

    def __init__(self, file: IO[bytes], copies_globals: bool) -> None:
        super().__init__(file)
        self._copies_globals, self.has_copied_globals = copies_globals, False

    def is_importable(self, obj: Any) -> bool:
        if isinstance(obj, types.ModuleType):
            return is_loaded(obj)
        return is_found_by_name(obj) and not revive_classes.has_id(obj)

    def reduce_class(self, kind: type) -> Any:
        if revive_classes.is_global_at_home(kind):
            return revive_classes.known_class, (revive_classes.id_of(kind),)
        return super().reduce_class(kind)

    def reduce_code(self, code: types.CodeType) -> Any:
        return revive.load_result_code, _portable(code, code.co_filename)

    def code_of(self, function: types.FunctionType) -> Step:
        return Step.of(revive.load_result_code, *self.reduce_code(function.__code__)[1])

    def namespace_of(self, function: types.FunctionType) -> Step:
        module = self._shared_module(function)
        return self.module_namespace(module) if module else self.own_namespace(function.__globals__)

    def globals_of(self, function: types.FunctionType) -> Namespace:
        if self._shared_module(function):
            return {}
        names = function.__globals__
        self.has_copied_globals = True
        read = bytecode.globals_read(function.__code__)
        values = {name: names[name] for name in read if name in names and name != "__builtins__"}
        attributes = bytecode.attributes_named(function.__code__)
        for name, value in values.items():
            if isinstance(value, types.ModuleType) and self.is_importable(value):
                values[name] = Step.of(revive.import_modules, *submodules(value, attributes))
        return values

    def _shared_module(self, function: types.FunctionType) -> str | None:
        name: str = function.__globals__.get("__name__", "")
        if getattr(sys.modules.get(name), "__dict__", None) is not function.__globals__:
            return None
        is_copied = self._copies_globals and (is_users(name) or name in revive.SCRIPTS)
        return None if is_copied else name


@functools.lru_cache(1024)
def _portable(code: types.CodeType, filename: str) -> tuple[Any, ...]:
    """As bytecode, and as the statement that holds it, for a reader with another Python."""
    flags = code.co_flags & __future__.annotations.compiler_flag
    line, text, ordinal = 1, "", None
    lines = linecache.getlines(filename)
    for first, last in _statements(filename):
        if first <= code.co_firstlineno <= last:
            line, text = first, "".join(lines[first - 1 : last])
            ordinal = bytecode.ordinal_in(revive.compile_statement(line, text, flags), code)
    where = (code.co_name, code.co_firstlineno, ordinal)
    source = None if ordinal is None else (line, text, flags, *where)
    return code.co_name, MAGIC_NUMBER, bytecode.marshalled(code), source


@functools.lru_cache(64)
def _statements(filename: str) -> list[tuple[int, int]]:
    """The first and last line of each at the file's top level."""
    try:
        body = ast.parse("".join(linecache.getlines(filename))).body
    except SyntaxError:  # It is not Python, or not the file that the code came from.
        return []
    return [
        (min(n.lineno for n in (node, *getattr(node, "decorator_list", ()))), node.end_lineno or 0)
        for node in body
    ]
