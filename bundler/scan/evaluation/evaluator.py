"""Evaluates a program: its modules, its objects' attributes, and its calls."""

from __future__ import annotations

import ast
import builtins
import collections.abc
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from bundle_runner.lazy import regex
from bundler.scan.entries.programs import keyed
from bundler.scan.evaluation.branches import ANY_ERROR, Leaving
from bundler.scan.evaluation.expressions import Stopped
from bundler.scan.evaluation.program import Evaluated, Program, Source, Surroundings
from bundler.scan.evaluation.statements import Statements
from bundler.scan.evaluation.values import (
    ABSENT,
    OPEN,
    UNKNOWN,
    Bound,
    Call,
    Class,
    External,
    Function,
    Imported,
    Instance,
    Items,
    Mapping,
    Modelled,
    Native,
    OneOf,
    Scope,
    Value,
    items_of,
    join,
    options_of,
    wrapped,
)

_DEEPEST_CALL = 40
_MOST_CALLS = 400  # Of one function.
_LONGEST_NAME = 200
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Try, ast.If)
_DEFINES_COMMAND = regex(rb"argparse|click|typer|hydra|add_argument|\.command\(")
_BINDINGS = regex(r"builtins\.(staticmethod|classmethod|property)|functools\.cached_(property)")
_MODELLED_DECORATORS = regex(r"(rich_)?click\.(command|group|pass_context|pass_obj)")
_KEEPS_ARGUMENTS = regex(r"(bundler|functools|typing|abc|torch|numba|jax|beartype|typeguard)\..*")


class Evaluator(Statements):
    """`Libraries` adds what is known of code outside the project."""

    def __init__(
        self,
        program: Program,
        surroundings: Surroundings,
        parse: Callable[[Source], ast.Module | None],
        is_thorough: bool,
    ) -> None:
        """Unless `is_thorough`, a module with no parser in it is evaluated only when it is used."""
        super().__init__()
        self.program, self.surroundings, self.found = program, surroundings, Evaluated()
        self._parse, self._is_thorough = parse, is_thorough
        self.module_scopes: dict[str, Scope] = {}
        self._packages = {name.rsplit(".", cut)[0] for name in program.modules for cut in range(9)}
        self._active: list[ast.AST] = []
        self._calls: dict[ast.AST, int] = {}
        self._handed_over: dict[Instance, None] = {}  # A library may call their methods.
        self.may_have_written = False  # So a file that is absent here may exist by now.

    def library_attribute(self, owner: Value, name: str) -> Value:
        raise NotImplementedError

    def call_library(self, name: str, call: Call) -> Value:
        raise NotImplementedError

    def call_unknown(self, call: Call) -> Value:
        """Calls something that may be the project's own code."""
        raise NotImplementedError

    def evaluate(self) -> Evaluated:
        try:
            with suppress(Leaving):
                self._start()
            self.branches.doubt_rest_of("program")
            while self._handed_over:
                self._call_unused_methods(self._handed_over.popitem()[0])
        except (Stopped, RecursionError):
            pass
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            self.found.failure = f"{self.where.file}:{self.where.line} ({error!r:.100})"
        return self.found

    def _start(self) -> None:
        program = self.program
        if main := program.modules.get("__main__"):
            self.imported(main.package)
            self.module_scope("__main__")
        if program.fragments:
            self._add_fragments()
        for arguments in program.calls:
            self._call_entry(self.located(".".join(program.function)), arguments)
        for name in program.other_functions:
            self._call_back_unused([self.located(name)])
        if program.fragments:
            self._call_back_unused(list(self.module_scopes["__main__"].table.values()))

    def _call_entry(
        self, function: Value, arguments: collections.abc.Mapping[int | str, object]
    ) -> None:
        given = {key: wrapped(each) for key, each in arguments.items()}
        args = tuple(each for key, each in given.items() if type(key) is int)
        keywords = {key: each for key, each in given.items() if isinstance(key, str)}
        is_method = type(function) is Function and function.owner and not function.binding
        if self.program.has_own_state:
            args = (self._unknown_instance(function.owner),) if is_method else ()
            function = self._unknown_instance(function) if type(function) is Class else function
        elif is_method:
            args = (self.call(function.owner, Call((), {})), *args)
        is_whole = not (self.program.may_get_more or self.program.has_own_state)
        self.call(function, Call(args, keywords, is_whole))

    def _unknown_instance(self, kind: Class) -> Instance:
        self.forget(made := Instance(kind))
        return made

    def _add_fragments(self) -> None:
        """Only their definitions count, since the job gets the other values as they are now."""
        shared = self.module_scopes["__main__"] = Scope("", "")
        self._packages.add("__main__")
        shared.table.update(self._live_globals("__main__"), __name__="__main__")
        for source in self.program.fragments:
            scope = Scope(source.file, "")
            scope.table = shared.table
            for statement in getattr(self._parse(source), "body", ()):
                if isinstance(statement, _DEFINITIONS):
                    self.run([statement], scope)
        shared.table.update(self._live_globals("__main__"))

    def _live_globals(self, module: str) -> dict[str, Value]:
        return {k: wrapped(v) for k, v in self.program.live_globals.get(module, {}).items()}

    def located(self, name: str) -> Value:
        """What a dotted name stands for."""
        top, *rest = name.split(".")
        return functools.reduce(self.attribute, rest, self.imported(top))

    def _call_back_unused(self, values: list[Value]) -> None:
        for value in values:
            if type(value) is Function and value.node not in self._calls:
                self.call_back(value)
            elif type(value) is Class:
                self._handed_over[Instance(value)] = None

    def _call_unused_methods(self, instance: Instance) -> None:
        for kind in instance.kind.order:
            for name, method in list(kind.table.items()):
                is_unused = type(method) is Function and method.node not in self._calls
                if is_unused and instance.kind.find(name) is method:
                    self.call_back(self._bound(method, instance, is_called=False))

    def unused_functions(self) -> list[Function]:
        return [each for node, each in self.functions.items() if node not in self._calls]

    # Modules

    def imported(self, module: str, name: str = "") -> Value:
        if module not in self._packages:
            return self.attribute(External(module), name) if name else External(module)
        parts = module.split(".")
        for end in range(1, len(parts) + 1):
            source = self.program.modules.get(each := ".".join(parts[:end]))
            if source and (self._is_thorough or _DEFINES_COMMAND.search(source.text)):
                self.module_scope(each)
        if name and (module in self.module_scopes or f"{module}.{name}" in self._packages):
            return self.attribute(Imported(module), name)
        return Imported(module, name)

    def module_scope(self, name: str) -> Scope | None:
        if name not in self.module_scopes and (source := self.program.modules.get(name)):
            scope = self.module_scopes[name] = Scope(source.file, source.package)
            scope.table.update(__name__=name, __file__=source.file, __package__=source.package)
            where = self.where
            if tree := self._parse(source):
                self.run(tree.body, scope)
            else:
                self.call_unknown(Call((), {}))
            scope.table.update(self._live_globals(name))
            self.where = where
        return self.module_scopes.get(name)

    def look_up(self, name: str, scope: Scope) -> Value:
        for each in scope.outer_names.get(name, scope).chain():
            if name in each.table:
                return self._resolved(each.table[name])
        if hasattr(builtins, name) or name in ("exit", "quit"):
            return External(f"builtins.{name}")
        starred = each.table.get(OPEN)
        return External(f"{starred}.{name}") if type(starred) is str else UNKNOWN

    def _resolved(self, value: Value) -> Value:
        if type(value) is Imported and value.name:
            return self.attribute(Imported(value.module), value.name)
        return join(map(self._resolved, value.options)) if type(value) is OneOf else value

    def store(self, owners: Value, key: Value, value: Value) -> None:
        if type(owners) is Imported:
            owners = self.module_scope(owners.module) or UNKNOWN
        super().store(owners, key, value)

    # Attributes

    def attribute(self, owner: Value, name: str) -> Value:
        self.step()
        if type(owner) is OneOf:  # Where it is None, the job fails.
            return join(self.attribute(o, name) for o in owner.options if o is not None)
        if type(owner) is Imported:
            scope, inner = self.module_scope(owner.module), f"{owner.module}.{name}"
            if scope and name in scope.table:
                return self._resolved(scope.table[name])
            return self.imported(inner) if inner in self._packages else UNKNOWN
        if type(owner) in (Instance, Class):
            return self.member(owner, name)
        if type(owner) in (Function, Mapping) and name in owner.table:
            return owner.table[name]
        if type(owner) is Mapping and name == "__dict__":
            return owner
        if isinstance(owner, Modelled):
            return owner.attribute(name)
        if type(owner) is External and name == "__enter__":
            return owner
        if type(owner) is External and len(owner.name) > _LONGEST_NAME:
            return UNKNOWN
        return self.library_attribute(owner, name)

    def member(self, owner: Instance | Class, name: str, after: Class | None = None) -> Value:
        """With `after`, as `super()` finds it."""
        kind = owner.kind if isinstance(owner, Instance) else owner
        if name == "__dict__":
            return self.call(External("builtins.vars"), Call((owner,), {}))
        if isinstance(owner, Instance) and name in owner.table and not after:
            is_plain = kind.find("__setattr__") is ABSENT and kind.find(name) != UNKNOWN
            return owner.table[name] if is_plain else join([owner.table[name], UNKNOWN])
        found = self._resolved(kind.find(name, after))
        if type(found) is Function:
            return self._bound(found, owner)
        if found is not ABSENT:  # An Enum or a model of settings changes its class's values.
            is_plain = not kind.foreign_base and OPEN not in owner.table
            return found if is_plain else join([found, UNKNOWN])
        if type(kind.foreign_base) is External and kind.find("__getattr__") is ABSENT:
            return External(f"{kind.foreign_base.name}.{name}")
        return Native(lambda call: None) if after and not kind.foreign_base else UNKNOWN

    def _bound(self, method: Function, owner: Instance | Class, is_called: bool = True) -> Value:
        if method.binding == "classmethod":
            return Bound(method, Call((getattr(owner, "kind", owner),), {}))
        if method.binding == "staticmethod" or isinstance(owner, Class):
            return method
        bound = Bound(method, Call((owner,), {}))
        return self.call(bound, Call((), {})) if method.binding and is_called else bound

    # Calls

    def call(self, function: Value, call: Call) -> Value:
        match function:
            case OneOf(options):
                return self.branches.fork(*(partial(self.call, each, call) for each in options))
            case Function():
                return self._call_function(function, call)
            case Bound(inner, given):
                keywords, is_whole = (
                    given.keywords | call.keywords,
                    given.is_whole and call.is_whole,
                )
                return self.call(inner, Call((*given.args, *call.args), keywords, is_whole))
            case Class():
                return self._instantiate(function, call)
            case Instance() if type(method := self.member(function, "__call__")) is Bound:
                return self.call(method, call)
            case Native() | Modelled():
                return function.call(call)
            case External(name):
                return self.call_library(name, call)
        return self.call_unknown(call)

    def _call_function(self, function: Function, call: Call) -> Value:
        node = function.node
        self._calls[node] = self._calls.get(node, 0) + 1
        is_deep = self._active.count(node) > 1 or len(self._active) > _DEEPEST_CALL
        if is_deep or self._calls[node] > _MOST_CALLS:
            return self.call_unknown(call)
        self.bind_arguments(function, call, scope := function.scope.inner())
        body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        is_deferred = function.is_wrapped or isinstance(node, ast.AsyncFunctionDef)
        catches = ANY_ERROR if is_deferred else frozenset()
        where = self.where
        self._active.append(node)
        try:
            with self.branches.block("function", catches) as block:
                if is_generator := _is_generator(node):
                    self.branches.doubt_rest_of("function")
                self.run([*body, ast.Return()], scope)
        finally:
            self._active.pop()
            self.where = where
        if is_generator:
            return UNKNOWN
        return join(block.returned) if block.returned else UNKNOWN

    def _instantiate(self, kind: Class, call: Call) -> Value:
        made = Instance(kind)
        if kind.foreign_base:
            self._handed_over[made] = None
        self.may_have_written |= kind.find("__del__") is not ABSENT
        if kind.find("__new__") is not ABSENT:
            return self.call_unknown(call)
        if kind.find("__init__") is not ABSENT:
            self.call(self.member(made, "__init__"), call)
        elif kind.is_dataclass or kind.fields:
            made.table |= dict(zip(kind.fields, call.args, strict=False)) | call.keywords
            if kind.foreign_base or not call.is_whole:
                self.forget(made)
            if kind.find("__post_init__") is not ABSENT:
                self.call(self.member(made, "__post_init__"), Call((), {}, is_whole=False))
        elif kind.foreign_base:
            self.call(kind.foreign_base, call)
        return made

    def decorate(self, decorator: Value, subject: Value) -> Value:
        """A library's decorator is taken to return a function that calls the one it is given."""
        if decorator is UNKNOWN:
            self.call_unknown(Call((), {}))
        elif type(decorator) is not External or _MODELLED_DECORATORS.fullmatch(decorator.name):
            return self.call(decorator, Call((subject,), {}))
        name = "" if decorator is UNKNOWN else decorator.name
        if type(subject) is Function and (binding := _BINDINGS.fullmatch(name)):
            subject.binding = binding[1] or binding[2]
        elif type(subject) is Function:
            subject.is_wrapped |= not _KEEPS_ARGUMENTS.fullmatch(name)
        elif type(subject) is Class:
            subject.is_dataclass |= "dataclass" in name
        else:
            self.escape([subject])
        return subject

    def escape(self, values: Sequence[Value]) -> None:
        for value in self.parts(values):
            if type(value) is Native:  # It may be a method of a parser.
                value = getattr(getattr(value.call, "func", value.call), "__self__", None)
            if isinstance(value, Modelled):
                value.escape()

    def hand_over(self, call: Call) -> None:
        """Code that cannot be followed gets these arguments, and may call those that it can."""
        self.escape(call.values)
        for value in self.parts(call.values):
            if type(value) is Instance:
                self._handed_over[value], self.may_have_written = None, True
        given = items_of(call.keywords.get("args"))
        for value in (option for each in call.values for option in options_of(each)):
            if type(value) in (Function, Bound):
                # torch's `spawn` puts the rank before `args`, and a Thread or a Process does not.
                is_target = value is call.keywords.get("target") or given is None
                self.call_back(value, (*(() if is_target else [UNKNOWN]), *(given or ())))

    def call_back(self, function: Value, args: tuple[Value, ...] = ()) -> None:
        """Follows a call that a library may make. Fire takes keywords from the command's words."""
        words = {
            key: join([text, UNKNOWN]) for key, text in keyed(self.program.words or ()) if text
        }
        declared = function.node.args if type(function) is Function else None
        names = [each.arg for each in (*declared.args, *declared.kwonlyargs)] if declared else []
        keywords = {name: words[name] for name in names[len(args) :] if name in words}
        self.branches.perhaps(partial(self.call, function, Call(args, keywords, is_whole=False)))

    def forget_all(self, values: Sequence[Value]) -> None:
        for value in self.parts(values):
            if type(value) in (Mapping, Items, Instance):
                self.forget(value)


def _is_generator(function: ast.AST) -> bool:
    if not hasattr(function, "is_generator"):  # The answer is kept on the node.
        pending = list(ast.iter_child_nodes(function))
        for node in pending:
            if not isinstance(node, (ast.FunctionDef, ast.Lambda, ast.ClassDef)):
                pending += ast.iter_child_nodes(node)
        vars(function)["is_generator"] = any(type(n) in (ast.Yield, ast.YieldFrom) for n in pending)
    return bool(vars(function)["is_generator"])
