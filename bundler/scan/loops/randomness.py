"""Refuses a loop whose iterations draw from one random stream, which each share would repeat."""

from __future__ import annotations

import builtins
import inspect
import linecache
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType

import libcst as cst
import libcst.matchers as m
from libcst.helpers import get_full_name_for_node

from bundle_runner.revive import code_objects
from bundle_runner.wrappers.loop_rewriting import ADDING, is_random_generator
from bundler.scan.loops.tree import Tree, root_of, statements_of

_MAKER = re.compile(r"(.*\.)?(default_rng|Random|RandomState|Generator|check_random_state)")
_SEEDER = re.compile(r"(.*\.)?(seed|manual_seed(_all)?|set_(\w+_)?seeds?|seed_(all|everything))")
_DRAW = re.compile(
    r"random|rand[n]?|rand(int|range)|integers|choices?|shuffle|permutation|permuted|uniform|gauss"
    r"|\w*normal|\w+variate|standard_\w+|binomial|poisson|exponential|getrandbits|spawn"
)
_LIBRARIES = {"random": "random", "np": "numpy", "numpy": "numpy", "torch": "torch"}
_ANY = "any"  # Of a call that may seed, or draw from, any library's own generator.


class Streams:
    def __init__(
        self, tree: Tree, place: int, loop: cst.CSTNode, given: Mapping[str, object]
    ) -> None:
        self._tree, self._loop, self._given = tree, loop, given
        self._before = tree.statements[:place]
        self._body = loop.body if isinstance(loop, cst.For) else loop
        head = loop.iter if isinstance(loop, cst.For) else loop.for_in.iter  # type: ignore[attr-defined]
        self._head = set(m.findall(head, m.Name() | m.Call()))  # It is worked out only once.
        self._generators: set[str] = set()

    def check(self) -> None:
        for statement in (*self._before, self._loop):
            self._note_generators(statement)
        own = {name.value for name in self._tree.stores(self._loop)}
        for name in self._tree.reads(self._body):
            if name not in self._head and name.value not in own and self._is_drawn_from(name):
                raise self._tree.refuse(
                    name,
                    f"`{name.value}` would give each share of the loop the same random numbers: "
                    "make a generator inside the loop, seeded from the loop variable",
                )
        self._check_seeds()

    def _note_generators(self, statement: cst.CSTNode) -> None:
        for node in m.findall(statement, m.Assign() | m.AnnAssign() | m.FunctionDef()):
            if isinstance(node, cst.FunctionDef) and self._mentions_generator(node.body):
                self._generators.add(node.name.value)
            elif self._gives_generator(getattr(node, "value", None)):
                self._generators.update(name.value for name in self._tree.stores(node))

    def _mentions_generator(self, node: cst.CSTNode) -> bool:
        return any(map(self._is_drawn_from, self._tree.reads(node)))

    def _gives_generator(self, value: cst.CSTNode | None) -> bool:
        match value:
            case cst.Call() if m.matches(value.func, m.Attribute(attr=m.Name("manual_seed"))):
                return True
            case cst.Call() if not _dotted(value.func).endswith("partial"):
                return _is_maker(value)
            case cst.Call() | cst.Lambda():
                return self._mentions_generator(value)
            case cst.BooleanOperation() | cst.IfExp() | cst.Tuple() | cst.Element():
                return any(map(self._gives_generator, value.children))
            case cst.Name() | cst.Attribute():
                return bool((root := root_of(value)) and self._is_drawn_from(root))
        return False

    def _is_drawn_from(self, name: cst.Name) -> bool:
        parents, value = self._tree.parents, self._value(name.value)
        if name.value in self._generators or _draws(value, set()):
            return True
        node: cst.CSTNode = name
        while isinstance(outer := parents[node], (cst.Attribute, cst.Subscript)):
            if outer.value is not node:
                break
            node = outer
            value = _member(value, outer.attr.value) if isinstance(outer, cst.Attribute) else None
            if _draws(value, set()):
                return True
        # Of an object that cannot be seen from here, only the method's name tells.
        is_called = isinstance(node, cst.Attribute) and isinstance(parents[node], cst.Call)
        is_unseen = value is None and not self._tree.is_library(name.value)
        return is_called and is_unseen and bool(_DRAW.fullmatch(_dotted(node).rpartition(".")[2]))

    def _check_seeds(self) -> None:
        """Of the generators that `random`, numpy and torch keep for themselves."""
        before = [call for statement in self._before for call in self._calls(statement)]
        names = [*self._called_on_import(), *(_dotted(call.func) for call in before)]
        seeded = {self._library(name) for name in names if self._is_seeder(name)}
        fresh: set[str | None] = set()
        is_block = isinstance(self._body, cst.BaseSuite)
        for statement in statements_of(self._body) if is_block else [self._body]:  # type: ignore[arg-type]
            for call in self._calls(statement):
                name = _dotted(call.func)
                library = self._library(name)
                if self._is_seeder(name):
                    fresh |= {library} if isinstance(statement, cst.BaseSmallStatement) else set()
                elif library and not _is_maker(call) and not _covers(fresh, library):
                    # After `from random import gauss`, the generator is copied with that name.
                    is_copied = is_random_generator(getattr(self._value(name), "__self__", None))
                    if is_copied or _covers(seeded, library):
                        raise self._tree.refuse(
                            call,
                            f"`{name}` may give each share of the loop the same random numbers: "
                            "seed at the top of the loop, from the loop variable",
                        )

    def _is_seeder(self, name: str) -> bool:
        return bool(_SEEDER.fullmatch(name) and self._library(name))

    def _library(self, called: str) -> str | None:
        """Whose own generator a call may use."""
        root, _, rest = called.partition(".")
        value = self._value(root)
        if is_random_generator(owner := getattr(value, "__self__", None)):
            return type(owner).__module__.partition(".")[0]
        path = f"{value.__name__ if isinstance(value, ModuleType) else root}.{rest}".split(".")
        library = _LIBRARIES.get(path[0], _ANY)
        is_builtin = not rest and value is None and root in vars(builtins)
        is_plain = path[0] == "math" or (library == "numpy" and "random" not in path)
        is_apart = root in self._generators or is_random_generator(value)
        return None if is_builtin or is_plain or is_apart or path[-1] in ADDING else library

    def _calls(self, node: cst.CSTNode) -> Iterator[cst.Call]:
        for call in m.findall(node, m.Call()):
            assert isinstance(call, cst.Call)
            is_on_new = isinstance(call.func, cst.Attribute) and _is_maker(call.func.value)
            if call not in self._head and not is_on_new:
                yield call

    def _called_on_import(self) -> list[str]:
        """Each share imports the function's module. A script's top level does not run there."""
        function = self._tree.function
        if function.__module__ == "__main__":
            return []
        text = "".join(linecache.getlines(function.__code__.co_filename))
        return re.findall(r"^([\w.]+)\(", text, re.MULTILINE)

    def _value(self, name: str) -> object:
        """None if it is not known before the call."""
        function = self._tree.function
        if self._tree.is_own(name):
            return self._given.get(name)
        return _variables(function).get(name)


def _dotted(node: cst.CSTNode) -> str:
    return get_full_name_for_node(node) or ""


def _covers(seeded: set[str | None], library: str) -> bool:
    return bool(seeded if library == _ANY else seeded & {library, _ANY})


def _is_maker(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and bool(_MAKER.fullmatch(_dotted(node.func)))


def _variables(function: FunctionType) -> dict[str, object]:
    found = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not bound yet.
            found[name] = cell.cell_contents
    return found


def _member(owner: object, name: str) -> object:
    """Without running any of the owner's code."""
    found = inspect.getattr_static(owner, name, None)
    is_method = isinstance(found, FunctionType) and not isinstance(owner, ModuleType)
    return MethodType(found, owner) if is_method else found


def _draws(value: object, seen: set[object]) -> bool:
    """Whether it is a generator, or a function that gets to one within its own module."""
    function = value.__func__ if isinstance(value, MethodType) else value
    if not isinstance(function, FunctionType) or function in seen:
        return is_random_generator(value)
    seen.add(function)
    code, variables = function.__code__, _variables(function)
    names = {name for c in (code, *code_objects(code)) for name in (*c.co_names, *c.co_freevars)}
    reached = [variables.get(name) for name in names]
    if isinstance(value, MethodType):
        reached += [_member(value.__self__, name) for name in names]
    near = (v for v in reached if not inspect.isfunction(v) or v.__module__ == function.__module__)
    return any(_draws(each, seen) for each in near)
