"""Reads a typer app's functions as the click commands that typer makes of them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from bundler.scan.evaluation.click_model import Command, choice_type
from bundler.scan.evaluation.command_words import Choices
from bundler.scan.evaluation.libraries import Libraries
from bundler.scan.evaluation.values import (
    ABSENT,
    UNKNOWN,
    Call,
    Class,
    External,
    Function,
    Modelled,
    Native,
    NotKnown,
    Scope,
    Value,
    plain,
)
from bundler.scan.source.patterns import dotted

_REQUIRED = External("builtins.Ellipsis")
_SINGLE_VALUES = (
    r"builtins\.(str|int|float|bool)|pathlib\.Path|datetime\.datetime|uuid\.UUID|typer\.File\w+"
)
_KEPT_KEYWORDS = {"envvar", "prompt", "prompt_required", "callback", "is_eager", "count"}
_SPECIAL = {"cls", "chain", "callback", "result_callback"}
_COMPLETION = ("--install-completion", "--show-completion")


@dataclass(eq=False)
class _Declared(Modelled):
    """What `typer.Option` or `typer.Argument` returns."""

    is_argument: bool
    given: Call


class _TyperCommand(Command):
    is_top = False

    def parameters(self) -> Iterator[tuple[bool, Call]]:
        for name in _COMPLETION if self.is_top else ():
            yield False, Call((name,), {"is_eager": True, "is_flag": True})
        if self.function is None:
            return
        if type(self.function) is not Function or self.function.is_wrapped:
            raise NotKnown
        declared = self.function.node.args
        if declared.vararg or declared.kwarg:  # It may be a wrapper, whose signature typer ignores.
            raise NotKnown
        for parameter in (*declared.posonlyargs, *declared.args, *declared.kwonlyargs):
            yield from self._parameter(parameter, self.function)

    def _parameter(self, parameter: ast.arg, function: Function) -> Iterator[tuple[bool, Call]]:
        kind, is_list, declared = self._read(parameter.annotation, function.scope)
        if kind == External("typer.Context"):
            return
        default = function.defaults.get(parameter.arg, ABSENT)
        names = declared.given.args if declared else ()
        if isinstance(default, _Declared):
            declared, names = default, default.given.args[1:]
            default = declared.given.get(0, "default", ABSENT)
        is_required = default in (ABSENT, _REQUIRED)
        is_argument = declared.is_argument if declared else is_required
        given = declared.given if declared else Call((), {})
        keywords = {key: given.keywords[key] for key in _KEPT_KEYWORDS & given.keywords.keys()}
        if "default_factory" in given.keywords:
            default, is_required = UNKNOWN, False
        if given.keywords.keys() & {"parser", "click_type"}:
            kind, default, is_required = UNKNOWN, UNKNOWN, False
        elif kind is None:
            is_typed = type(default) in (bool, int, float)
            kind = External(f"builtins.{type(default).__name__ if is_typed else 'str'}")
        elif type(kind) is not Class and not re.fullmatch(
            _SINGLE_VALUES, getattr(kind, "name", "")
        ):
            raise NotKnown
        if type(kind) is Class:  # An Enum, whose member the function gets.
            members = [value for name, value in kind.table.items() if not name.startswith("_")]
            is_case_sensitive = given.get(None, "case_sensitive", True)
            kind, default = choice_type(Choices(members), is_case_sensitive), UNKNOWN
        keywords |= {"type": kind, "required": is_required}
        keywords |= {} if is_required else {"default": default}
        if is_argument:
            keywords |= {"nargs": -1} if is_list else {}
            yield True, Call((parameter.arg,), keywords, given.is_whole)
            return
        is_switch = kind == External("builtins.bool")
        own = parameter.arg.replace("_", "-")  # Older versions of typer make it lower case.
        usual = [f"--{n}/--no-{n}" if is_switch else f"--{n}" for n in sorted({own, own.lower()})]
        flags = [name for name in map(plain, names) if not name.isidentifier()] or usual
        keywords |= {"multiple": is_list, **({"is_flag": True} if is_switch else {})}
        yield False, Call((parameter.arg, *flags), keywords, given.is_whole)

    def _read(self, node: ast.expr | None, scope: Scope) -> tuple[Value, bool, _Declared | None]:
        """An annotation's type, whether it is a list of that, and what `Annotated` adds."""
        if isinstance(node, ast.BinOp):
            is_optional = isinstance(node.right, ast.Constant)
            return self._read(node.left, scope) if is_optional else (UNKNOWN, False, None)
        if not isinstance(node, ast.Subscript):
            return self.evaluator.value(node, scope), False, None
        name = dotted(node.value, {}).rpartition(".")[2]
        first, *rest = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        kind, is_list, declared = self._read(first, scope)
        if name == "Annotated":
            added = (self.evaluator.value(each, scope) for each in rest)
            if not isinstance(declared := next(added), _Declared):
                raise NotKnown
        elif name not in ("Optional", "List", "list"):
            raise NotKnown
        return kind, is_list or name.lower() == "list", declared

    def names(self, given: Value) -> set[str]:
        if self.is_group and not (given or self.name):  # typer's versions differ on this one.
            raise NotKnown
        return super().names(given)

    def attribute(self, name: str) -> Value:
        if name in ("command", "callback"):
            return Native(lambda options: Native(partial(self._register, name, options)))
        if name == "add_typer":
            return Native(self._add_app)
        return Modelled.attribute(self, name)

    def _register(self, kind: str, options: Call, call: Call) -> Value:
        function = call.get(0, default=UNKNOWN)
        command = self if kind == "callback" else _TyperCommand(self.evaluator)
        command.function = function
        _configure(command, options)
        if command is not self:
            self.add(command)
        return function

    def _add_app(self, call: Call) -> None:
        self.add(app := call.get(0, "typer_instance"))
        if isinstance(app, _TyperCommand):
            self.is_understood &= app.name is None  # Each parent could give it another name.
            _configure(app, Call(call.args[1:], call.keywords, call.is_whole))

    def call(self, call: Call) -> Value:
        only = self.children[0][1] if len(self.children) == 1 else None
        is_single = self.is_understood and self.function is None and not self.settings
        top = only if isinstance(only, _TyperCommand) and not only.is_group else None
        if top and self.function is None:  # An app with one command needs no name for it.
            top.is_understood &= is_single
        else:
            top = self
        top.is_top = True
        return Command.call(top, call)


def _configure(command: Command, options: Call) -> None:
    command.name = options.get(0, "name", command.name)
    command.settings = options.get(None, "context_settings", command.settings)
    command.is_understood &= options.is_whole and not options.keywords.keys() & _SPECIAL


def call_typer(evaluator: Libraries, name: str, call: Call) -> Value:
    if name in ("Option", "Argument"):
        return _Declared(name == "Argument", call)
    if name == "run":
        return Command.call(_TyperCommand(evaluator, call.get(0, "function")), Call((), {}))
    if name != "Typer":
        raise NotImplementedError
    app = _TyperCommand(evaluator, is_group=True)
    _configure(app, call)
    evaluator.parsers.append(app)
    return app
