"""Remakes what has no importable name: a script's functions, lambdas, closures, odd objects.

Stored pickles call these functions, so none may go or change its arguments. Bytecode differs
between Python versions, so the laptop's pickles only say where in a bundled file the code stands.
No file's top level is run.
"""

from __future__ import annotations
import __future__

import ast
import collections
import enum
import functools
import hashlib
import importlib
import linecache
import marshal
import os
import sys
import types
import typing
import weakref
from collections.abc import Container, Iterator
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import Any

from bundle_runner.context import PROJECT_VARIABLE

Namespace = dict[str, Any]

SENT_ENTRIES = "_sent_entries"
KEPT = "<kept>"  # In a dotted name: what follows is a function's default or closure's variable.
ITEMS = "<items>"  # Ends a dotted name whose value has only some of a dictionary's items.
SCRIPTS: set[str] = set()  # The modules that pickles have filled, since they cannot be imported.
_SHARED_ARGUMENTS: dict[Any, object] = {}


def project_path(place: str) -> Path:
    return Path(os.path.normpath(os.path.join(os.environ[PROJECT_VARIABLE], place)))


def plain_path(text: str) -> Path:
    return Path(text)


def namespace(module: str, is_script: bool) -> Namespace:
    if is_script:
        SCRIPTS.add(module)
        sys.modules.setdefault(module, types.ModuleType(module))
    names = vars(importlib.import_module(module))
    names.setdefault("__builtins__", __builtins__)
    return names


def new_namespace(names: Namespace) -> Namespace:
    return {"__builtins__": __builtins__, **names}


def set_global(names: Namespace, name: str, value: object) -> None:
    names[name] = value


def imported(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def sentinel(names: Namespace, name: str, kind: type) -> object:
    """The global of that name, which is made if this process does not have it yet."""
    if type(names.get(name)) is not kind:
        names[name] = object.__new__(kind)
    return names[name]


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from code_objects(constant)


def namesakes(module: types.CodeType, name: str, line: int) -> list[types.CodeType]:
    """Several lambdas can share a line."""
    return [c for c in code_objects(module) if (c.co_name, c.co_firstlineno) == (name, line)]


def compile_file(source: bytes | str, filename: str) -> types.CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # A notebook's cell may have it.
    code: types.CodeType = compile(source, filename, "exec", flags, dont_inherit=True)
    return code


def load_code(place: str, name: str, line: int, ordinal: int) -> types.CodeType:
    return namesakes(_compiled(project_path(place)), name, line)[ordinal]


def load_module_code(module: str, name: str, line: int, ordinal: int) -> types.CodeType:
    file = Path(importlib.import_module(module).__file__ or "")
    return namesakes(_compiled(file), name, line)[ordinal]


def compile_statement(line: int, text: str, flags: int) -> types.CodeType:
    """Its source is kept, for tracebacks and so that its functions can be sent again."""
    text = "\n" * (line - 1) + text
    if flags and line > 1:
        text = "from __future__ import annotations" + text
    filename = f"<result {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    return compile_file(text, filename)


def load_result_code(
    name: str, magic: bytes, bytecode: bytes, source: tuple[int, str, int, str, int, int] | None
) -> types.CodeType:
    if source:
        *statement, name, line, ordinal = source
        return namesakes(compile_statement(*statement), name, line)[ordinal]  # type: ignore[arg-type]
    if magic != MAGIC_NUMBER:
        raise ValueError(f"{name} has no source, and its bytecode is for another version of Python")
    code: types.CodeType = marshal.loads(bytecode)
    return code


def load_with_dill(data: bytes) -> object:
    import dill

    loaded = dill.loads(data, ignore=True)
    # With its name back in place, an instance returns home as one of the class that is there.
    if isinstance(loaded, type) and loaded.__module__ == "__main__":
        namespace("__main__", True).setdefault(loaded.__qualname__, loaded)
    return loaded


def make_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[object]) -> None:
    cell.cell_contents = contents[0]


def make_function(
    code: types.CodeType, names: Namespace, cells: dict[str, types.CellType]
) -> types.FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    return types.FunctionType(code, names, None, None, closure or None)


def make_module(name: str) -> types.ModuleType:
    module = types.ModuleType(name)
    vars(module).update(new_namespace({}))
    return module


def make_descriptor(kind: Any, base: Any, *arguments: object) -> object:
    """A subclass's own `__init__` may take other arguments."""
    descriptor = base.__new__(kind)
    base.__init__(descriptor, *arguments)
    return descriptor


def make_os_error(kind: type[OSError], *arguments: object) -> OSError:
    error = OSError.__new__(kind, *arguments)
    OSError.__init__(error, *arguments)
    return error


def bound_method(function: Any, instance: object) -> object:
    return types.MethodType(function, instance)


def class_member(kind: type, name: str) -> object:
    return vars(kind)[name]


def enum_member(kind: Any, name: str) -> object:
    return kind[name]


def mapping_proxy(items: dict[object, object]) -> object:
    return types.MappingProxyType(items)


def dictionary_view(is_ordered: bool, part: str, items: list[Any]) -> object:
    pairs = {"keys": ((key, None) for key in items), "values": enumerate(items), "items": items}
    return getattr((collections.OrderedDict if is_ordered else dict)(pairs[part]), part)()


def memory_view(data: bytes, format: Any, shape: tuple[int, ...], is_read_only: bool) -> object:
    view = memoryview(data if is_read_only else bytearray(data))
    return view.cast(format, shape) if data else view


def forward_reference(text: str) -> object:
    return typing.ForwardRef(text)


def weak_reference(target: object) -> object:
    return weakref.ref(set() if target is None else target)  # The set is gone at once.


def fill_array(array: Any, state: tuple[object, Namespace]) -> None:
    array.__setstate__(state[0])
    getattr(array, "__dict__", {}).update(state[1])


def in_order(*steps: object) -> None:
    """Loading its arguments is all the work."""


def first(value: object, *steps: object) -> object:
    return value


def last(*steps: object) -> object:
    return steps[-1]


def cached(function: Any, options: dict[str, Any]) -> object:
    return functools.lru_cache(**options)(function)


def cached_as_sent(function: Any, options: dict[str, Any]) -> object:
    """A cached function that first gives the values which the laptop's cache held.

    `fill` gives it those, as a list of arguments, keywords and values.
    """

    def key_of(args: tuple[object, ...], kwargs: Namespace) -> object:
        types = map(type, (*args, *kwargs.values())) if options["typed"] else ()
        return args, *kwargs.items(), *types

    @functools.wraps(function)
    def answer(*args: object, **kwargs: object) -> object:
        # An argument may be hashable only once the whole pickle is loaded.
        entries = vars(wrapper).get(SENT_ENTRIES, {})
        if isinstance(entries, list):
            entries = vars(wrapper)[SENT_ENTRIES] = {key_of(*each[:2]): each for each in entries}
        key = key_of(args, kwargs)
        return entries.pop(key)[2] if key in entries else function(*args, **kwargs)

    def clear() -> None:
        vars(wrapper).pop(SENT_ENTRIES, None)
        clear_own()

    wrapper = functools.lru_cache(**options)(answer)
    clear_own = wrapper.cache_clear
    vars(wrapper).update(__wrapped__=function, cache_clear=clear)
    return wrapper


def array_view(memory: Any, offset: int, layout: tuple[Any, Any, Any], is_writable: bool) -> Any:
    """One of several arrays that share their memory."""
    shape, dtype, strides = layout
    view = type(memory)(shape, dtype, memory, offset, strides)
    view.flags.writeable = is_writable
    return view


def storage_as(memory: Any, dtype: object) -> Any:
    """A storage of torch's that shares the memory of an array or of another storage."""
    import torch

    is_storage = isinstance(memory, torch.TypedStorage)
    # The public ways to a TypedStorage warn that it is deprecated, and yet pickles need one.
    untyped = memory._untyped_storage if is_storage else torch.from_numpy(memory).untyped_storage()  # noqa: SLF001
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def dispatching(registry: dict[type, Any]) -> object:
    function = functools.singledispatch(registry[object])
    for kind, variant in registry.items():
        function.register(kind, variant)
    return function


def fill(definition: object, state: tuple[dict[str, Any], Namespace, Namespace]) -> None:
    """The second step for a function or class, apart so that definitions can name each other."""
    attributes, names, values = state
    for name, value in attributes.items():
        setattr(definition, name, value)
    names.update(values)


def run_statement(place: str, line: int, names: Namespace, needs: Namespace, name: str) -> object:
    """Runs the statement that binds `name`, once however many pickles ask, and gives the value."""
    if name not in names:
        path = project_path(place)
        kinds = (ast.ClassDef, ast.Assign, ast.AnnAssign)
        nodes = ast.walk(ast.parse(path.read_bytes()))
        statement = next(n for n in nodes if isinstance(n, kinds) and n.lineno == line)
        flags = _compiled(path).co_flags & __future__.annotations.compiler_flag
        names.update(needs)
        exec(compile(ast.Module([statement], []), str(path), "exec", flags, True), names)
    return names[name]


def import_modules(name: str, submodules: tuple[str, ...]) -> types.ModuleType:
    """`import a.b` binds `a`, and the code then counts on `a.b`."""
    for submodule in submodules:
        importlib.import_module(submodule)
    return importlib.import_module(name)


def restore_globals(
    function: object,
    values: list[tuple[str, str, object]],
    rebound: Container[str] = (),
    arguments: dict[Any, object] | None = None,
) -> object:
    """Gives imported modules' globals the values that they had on the laptop.

    The `arguments` are here if they share objects with the function or with those values.
    """
    _SHARED_ARGUMENTS.update(arguments or {})
    updated: dict[int, object] = {}
    for module, dotted, value in values:
        *path, name = dotted.split(".")
        if KEPT in path:
            *qualified, _, place = path
            _keep(_functions_named(module, qualified)[int(place)], name, value)
            continue
        owner = functools.reduce(getattr, path, importlib.import_module(module))
        if name == ITEMS:
            owner.update(value)
            continue
        old = vars(owner).get(name)
        is_updated = id(value) not in updated and f"{module}.{dotted}" not in rebound
        if is_updated and old is not value and _update_in_place(old, value):
            updated[id(value)] = old
        elif old is not updated.get(id(value), value) or name not in vars(owner):
            setattr(owner, name, updated.get(id(value), value))
    for names in (_SHARED_ARGUMENTS, *(vars(sys.modules[script]) for script in SCRIPTS)):
        names.update({k: updated[id(v)] for k, v in names.items() if id(v) in updated})
    return function


def shared_arguments() -> dict[Any, object]:
    return dict(_SHARED_ARGUMENTS)


def global_container(module: str, dotted: str, kind: Any) -> object:
    *path, name = dotted.split(".")
    owner = functools.reduce(getattr, path, importlib.import_module(module))
    if type(vars(owner).get(name)) is not kind:
        setattr(owner, name, kind.__new__(kind))
    return vars(owner)[name]


def refill(container: Any, state: tuple[Any, Namespace]) -> None:
    items, attributes = state
    if items is None:
        vars(container).clear()
    elif _try_to_clear(container):
        if isinstance(container, dict):  # A Counter's `update` would add up.
            for key, value in items.items():
                container[key] = value
        else:
            (container.extend if isinstance(container, list) else container.update)(items)
    for name, value in attributes.items():
        object.__setattr__(container, name, value)


def path_to_variables(function: types.FunctionType) -> str | None:
    """What `restore_globals` finds the function's own variables by, if a name leads to it."""
    with suppress(AttributeError, ImportError, KeyError, ValueError):
        place = _functions_named(function.__module__, function.__qualname__.split(".")).index(
            function
        )
        return f"{function.__qualname__}.{KEPT}.{place}"
    return None


def kept_by(function: types.FunctionType) -> Namespace:
    """Its defaults and the variables of its closure."""
    code = function.__code__
    names = reversed(code.co_varnames[: code.co_argcount])
    cells = zip(code.co_freevars, function.__closure__ or ())
    return {
        **dict(zip(names, reversed(function.__defaults__ or ()))),
        **(function.__kwdefaults__ or {}),
        **{name: cell.cell_contents for name, cell in cells if cell != types.CellType()},
    }


def _functions_named(module: str, path: list[str]) -> list[types.FunctionType]:
    """The function that has this name, and those behind its decorators."""
    owner = functools.reduce(getattr, path[:-1], importlib.import_module(module))
    found = [vars(owner)[path[-1]]]
    for each in found:
        inner = [getattr(each, "__dict__", {}).get("__wrapped__")]
        if isinstance(each, (classmethod, staticmethod, property)):
            inner = [each.fget if isinstance(each, property) else each.__func__]
        elif isinstance(each, types.FunctionType):
            inner += (v for v in kept_by(each).values() if isinstance(v, types.FunctionType))
        for part in filter(None, inner):
            found += [] if any(part is known for known in found) else [part]
    return [each for each in found if isinstance(each, types.FunctionType)]


def _keep(function: Any, name: str, value: object) -> None:
    code = function.__code__
    if name in code.co_freevars:
        function.__closure__[code.co_freevars.index(name)].cell_contents = value
    elif name in (function.__kwdefaults__ or ()):
        function.__kwdefaults__[name] = value
    else:
        defaults = list(function.__defaults__)
        defaults[code.co_varnames.index(name) - code.co_argcount] = value
        function.__defaults__ = tuple(defaults)


def _update_in_place(old: Any, value: Any) -> bool:
    """For the sake of whoever took hold of it on import."""
    kind = type(old)
    if kind is not type(value):
        return False
    if isinstance(old, (dict, list, set)):
        if not _try_to_clear(old):
            return False
        (old.extend if isinstance(old, list) else old.update)(value)
        getattr(old, "__dict__", {}).update(getattr(value, "__dict__", {}))
        return True
    if isinstance(old, types.SimpleNamespace):  # Its dictionary cannot be replaced.
        return _update_in_place(vars(old), vars(value))
    is_all_in_dictionary = kind.__basicsize__ == _Plain.__basicsize__ and kind.__dictoffset__
    if not is_all_in_dictionary or isinstance(old, enum.Enum):
        return False
    object.__setattr__(old, "__dict__", vars(value))
    return True


def _try_to_clear(container: Any) -> bool:
    """Empties it, unless its class is a frozen one."""
    with suppress(TypeError, AttributeError, NotImplementedError):
        container.clear()
        return True
    return False


class _Plain:
    """As large as any class whose instances have no more than a `__dict__`."""


@functools.cache
def _compiled(path: Path) -> types.CodeType:
    return compile_file(path.read_bytes(), str(path))
