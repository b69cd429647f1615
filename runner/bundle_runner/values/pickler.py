"""The one pickler, for arguments and results: C for plain data, by value for what has no name."""

from __future__ import annotations

import abc
import copyreg
import enum
import functools
import pickle
import sys
import types
from typing import IO, Any

from bundle_runner import revive, revive_classes
from bundle_runner.values import classes, type_hints
from bundle_runner.values.names import is_users, name_in, users_modules
from bundle_runner.values.standard_types import reducer_for, refuse_if_bound
from bundle_runner.values.steps import Step

PROTOCOL = 5

Namespace = dict[str, Any]

CACHED_FUNCTION = type(functools.lru_cache(len))
_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__")
_OF_EVERY_CACHE = (
    *functools.WRAPPER_ASSIGNMENTS,
    *("__wrapped__", "cache_parameters", "cache_clear", revive.SENT_ENTRIES),
)
_MADE_BY_PYTHON = 1 << 9  # The flag of a class that is not built in.
_MOVED = ("pathlib",)
_OF_IMPORT = ("__builtins__", "__spec__", "__loader__", "__cached__")
_PLACE_OF_MODULE = ("__name__", "__package__")


class ValuePickler(pickle.Pickler, abc.ABC):
    """Each direction says what the other side can import, and how code and globals get there."""

    # Whether a class that the other side already has is given the attributes that it has here.
    updates_classes: bool

    def __init__(self, file: IO[bytes], has_annotations: bool = True) -> None:
        super().__init__(file, PROTOCOL)
        self.has_annotations = has_annotations
        self._ordinary: set[type] = set()
        self._namespaces: dict[int, Step] = {}
        self._methods: dict[int, list[types.FunctionType]] = {}

    @abc.abstractmethod
    def is_importable(self, obj: Any) -> bool:
        """Whether the other side finds this function, class or module by its name."""

    @abc.abstractmethod
    def code_of(self, function: types.FunctionType) -> Step:
        """Loads its code."""

    @abc.abstractmethod
    def namespace_of(self, function: types.FunctionType) -> Step:
        """Loads the dictionary of its globals."""

    @abc.abstractmethod
    def globals_of(self, function: types.FunctionType) -> Namespace:
        """The values to put in that dictionary."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in self._ordinary:
            return NotImplemented
        if kind is Step:
            return obj.function, obj.arguments()
        if kind is types.FunctionType or issubclass(kind, (type, types.ModuleType)):
            return self.reduce_definition(obj)
        return self.reduce_object(obj)

    def reduce_definition(self, obj: Any) -> Any:
        if isinstance(obj, types.ModuleType):
            return self.reduce_module(obj)
        if self.is_importable(obj):
            return self.reduce_import(obj)
        if isinstance(obj, type):
            return self.reduce_class(obj) if obj.__flags__ & _MADE_BY_PYTHON else _with_dill(obj)
        if {"registry", "dispatch"} <= vars(obj).keys():  # functools.singledispatch
            return revive.dispatching, (dict(vars(obj)["registry"]),)
        return self.reduce_function(obj)

    def reduce_import(self, obj: Any) -> Any:
        """By its public name, since Python moves classes between its private modules."""
        public, private, _ = (obj.__module__ or "").partition("._")
        name = getattr(obj, "__qualname__", "")
        if private and public in _MOVED and getattr(sys.modules.get(public), name, None) is obj:
            return revive.imported, (public, name)
        return NotImplemented

    def reduce_module(self, module: types.ModuleType) -> Any:
        if self.is_importable(module):
            return revive.import_modules, (module.__name__, ())
        names = {name: value for name, value in vars(module).items() if name not in _OF_IMPORT}
        return revive.make_module, (module.__name__,), names

    def reduce_object(self, obj: Any) -> Any:
        refuse_if_bound(obj)
        kind = type(obj)
        if kind is object:
            return self.reduce_sentinel(obj)
        if classes.is_missing(obj):
            return revive.imported, ("dataclasses", "MISSING")
        if kind is types.CodeType:
            return self.reduce_code(obj)
        if kind is CACHED_FUNCTION and not self.is_importable(obj):
            arguments = (obj.__wrapped__, obj.cache_parameters())
            return revive.cached, arguments, self.state_of(obj), None, None, revive.fill
        if type_hints.is_definition(obj) and not self.is_importable(obj):
            return type_hints.reduce(obj)
        if isinstance(obj, enum.Enum) and revive_classes.has_id(kind):
            return classes.reduce_member(obj)
        if reducer := reducer_for(kind):
            return reducer(obj)
        if is_users(kind.__module__) and (name := name_in(kind.__module__, obj)):
            return self._reduce_singleton(obj, name)
        # Other objects of these types may be found by name, or need one of the cases above.
        if not (callable(obj) or type_hints.is_definition(obj) or isinstance(obj, enum.Enum)):
            self._ordinary.add(kind)
        return NotImplemented

    @abc.abstractmethod
    def reduce_code(self, code: types.CodeType) -> Any:
        """For a code object that is a value of its own."""

    def reduce_sentinel(self, sentinel: object) -> Any:
        """`UNSET = object()` is only ever compared by identity, so it must stay that global."""
        for module in users_modules():
            if name := name_in(module, sentinel):
                return revive.sentinel, (self.module_namespace(module), name, object)
        return NotImplemented

    def _reduce_singleton(self, obj: Any, name: str) -> Any:
        """A global instance stays that global if it says so, or is a module's and has no state."""
        kind, reduced = type(obj), obj.__reduce_ex__(PROTOCOL)
        is_empty = reduced[0] is copyreg.__newobj__ and len(reduced[1]) == 1  # type: ignore[attr-defined]
        is_empty = is_empty and all(part is None for part in reduced[2:])
        if reduced == name or (is_empty and self.is_importable(kind)):
            return revive.sentinel, (self.module_namespace(kind.__module__), name, kind)
        return NotImplemented

    def module_namespace(self, module: str) -> Step:
        return Step.of(revive.namespace, module, False)

    def own_namespace(self, names: Namespace) -> Step:
        """A new dictionary, which the functions that share `names` here share there."""
        if id(names) not in self._namespaces:
            place = {name: names[name] for name in _PLACE_OF_MODULE if name in names}
            self._namespaces[id(names)] = Step.of(revive.new_namespace, place)
        return self._namespaces[id(names)]

    def reduce_function(self, function: types.FunctionType) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        arguments = (self.code_of(function), self.namespace_of(function), cells)
        if (waiting := self._methods.pop(id(function), None)) is not None:
            waiting.append(function)
            return revive.make_function, arguments
        return revive.make_function, arguments, self.state_of(function), None, None, revive.fill

    def state_of(self, function: Any) -> tuple[Namespace, Step, Namespace]:
        """What `revive.fill` gives a function, or a cache around one."""
        if type(function) is CACHED_FUNCTION:
            own = {k: v for k, v in vars(function).items() if k not in _OF_EVERY_CACHE}
            return own, Step.of(dict), {}
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        attributes["__defaults__"] = function.__defaults__
        attributes["__kwdefaults__"] = function.__kwdefaults__
        if self.has_annotations:
            attributes |= type_hints.of_function(function)
        return attributes | vars(function), self.namespace_of(function), self.globals_of(function)

    def reduce_class(self, kind: type) -> Any:
        """In three steps, since its methods' globals and its attributes may hold instances of it.

        Those can be loaded and hashed only once the class has its methods.
        """
        parts = self.parts_of(kind)
        waiting: list[types.FunctionType] = []
        self._methods |= {id(function): waiting for function in parts.functions}

        def fill_methods() -> tuple[list[Step]]:
            for function in parts.functions:  # Some were pickled before, and are complete.
                self._methods.pop(id(function), None)
            return ([Step.of(revive.fill, each, self.state_of(each)) for each in waiting],)

        steps = (
            Step.of(revive_classes.set_methods, kind, parts.first, parts.dataclass),
            # A method's globals may hold a class whose statement reads these.
            Step.of(revive_classes.set_annotations, kind, parts.annotations),
            Step(revive.in_order, fill_methods),
            parts.rest,
            self.updates_classes,
        )
        return *parts.empty_class, steps, None, None, revive_classes.complete

    def parts_of(self, kind: type) -> classes.Parts:
        return classes.parts_of(kind, lambda name, value: value)


def _with_dill(kind: type) -> Any:
    """dill knows the built-in classes that no module names, such as that of a dictionary's keys."""
    if name := name_in("types", kind):
        return revive.imported, ("types", name)
    import dill

    return revive.load_with_dill, (dill.dumps(kind, PROTOCOL),)
