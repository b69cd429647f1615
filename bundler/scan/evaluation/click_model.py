"""Builds real click commands from a program's decorators, and gives them the command."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import click

from bundler.scan.evaluation.branches import Leaving
from bundler.scan.evaluation.command_words import (
    Choices,
    ExistingFile,
    are_exact,
    choices_of,
    converted,
    converter_for,
    hint_for,
    words_for,
)
from bundler.scan.evaluation.libraries import Libraries
from bundler.scan.evaluation.values import (
    OPEN,
    UNKNOWN,
    Call,
    External,
    Function,
    Mapping,
    Modelled,
    Native,
    NotKnown,
    Value,
    items_of,
    join,
    plain,
    plain_or,
    truth,
    wrapped,
)
from bundler.scan.source.patterns import GAP

_PARAMETERS, _GETS_CONTEXT = "__click_params__", "__gets_context__"  # Attributes of a function.
_SHAPES = ("is_flag", "flag_value", "multiple", "count", "nargs")
_GIVES_VALUE = {"envvar", "prompt", "callback"}
_PARSER_SETTINGS = ("ignore_unknown_options", "allow_extra_args", "allow_interspersed_args")
_HARMLESS_SETTINGS = ("help_option_names", "show_default", "max_content_width", "terminal_width")
_TEXT = External("builtins.str")
_EXITING = {"version_option": "--version", "help_option": "--help"}


@dataclass(eq=False)
class _Type(Modelled):
    """A `click.Choice`."""

    choices: Choices
    is_case_sensitive: bool = True


class _Converter(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, kind: Value) -> None:
        self.name, self._kind = "value", kind

    def convert(self, value: Any, param: Any, ctx: Any) -> Value:
        kind = self._kind
        if isinstance(kind, ExistingFile) and type(value) is str:
            return kind.check(value)
        if isinstance(kind, _Type) and type(value) is str and GAP not in value:
            same = (c for c in kind.choices if c.casefold() == value.casefold())
            if (value := value if kind.is_case_sensitive else next(same, value)) in kind.choices:
                return value
            raise _BadValue(value, param, hint_for(value, kind.choices, "choices"))
        try:
            return converted(converter := converter_for(kind), value)
        except ValueError:
            raise _BadValue(value, param, f"give it as {converter.__name__}") from None


class _BadValue(Exception):
    def __init__(self, value: str, parameter: click.Parameter, hint: str) -> None:
        self.message, self.hint = f"{parameter.opts[0]} cannot be {value!r}", hint


@dataclass(eq=False)
class Command(Modelled):
    evaluator: Libraries
    function: Value = None
    name: Value = None
    is_group: bool = False
    settings: Value = None
    children: list[tuple[Value, Command]] = field(default_factory=list)
    is_understood: bool = True

    def escape(self) -> None:
        self.is_understood = False

    def parameters(self) -> Iterator[tuple[bool, Call]]:
        """Each declaration, and whether it is an argument. Raises `NotKnown`."""
        if self.function is not None:
            if type(self.function) is not Function or self.function.is_wrapped:
                raise NotKnown
            if type(declared := self.function.table.get(_PARAMETERS, ())) is not tuple:
                raise NotKnown
            yield from reversed(declared)

    def names(self, given: Value) -> set[str]:
        """click's versions differ in what they make of a function's name."""
        if (name := given or self.name) is not None:
            return {plain(name)}
        if type(self.function) is not Function:
            raise NotKnown
        own = plain(self.function.table["__name__"])
        dashed = own.lower().replace("_", "-")
        return {own, dashed, re.sub(r"-(command|cmd|group|grp)$", "", dashed)}

    def attribute(self, name: str) -> Value:
        if name in ("command", "group") and self.is_group:
            return Native(partial(_command_decorator, self.evaluator, name == "group", self))
        if name == "add_command":
            return Native(lambda call: self.add(call.get(0, "cmd"), call.get(1, "name")))
        return self if name == "main" else super().attribute(name)

    def add(self, child: Value, name: Value = None) -> None:
        if isinstance(child, Command):
            self.children.append((name, child))
        else:
            self.escape()

    def call(self, call: Call) -> Value:
        evaluator = self.evaluator
        words = words_for(evaluator, call.get(0, "args"))
        try:
            if (
                words is None
                or not call.is_whole
                or call.keywords.keys() - {"args", "obj", "prog_name"}
            ):
                raise NotKnown
            self._run(words)
        except (NotKnown, TypeError, ValueError):
            evaluator.is_guessing = True
            self._call_back()
            return UNKNOWN
        raise Leaving("exit")

    def _invoke(self, context: click.Context, words: list[str]) -> None:
        evaluator, where = self.evaluator, self.evaluator.where
        evaluator.may_have_written |= not are_exact(words) or evaluator.mentions("default_map")
        if not self.is_group:
            evaluator.is_guessing |= not are_exact(words)
            evaluator.has_parsed()
        if self.function is not None:
            first = (UNKNOWN,) * (_GETS_CONTEXT in self.function.table)
            values = {key: wrapped(each) for key, each in context.params.items()}
            evaluator.call(self.function, Call(first, values, is_whole=False))
        evaluator.where = where

    def _call_back(self) -> None:
        """Follows what may run, where the command could not be parsed."""
        if type(self.function) is Function:
            self.evaluator.call_back(self.function)
        words = {word.replace("-", "_") for word in self.evaluator.program.words or ()}
        for _, child in self.children:
            if type(child.function) is Function and child.function.table["__name__"] in words:
                child._call_back()  # noqa: SLF001

    def _run(self, words: list[str]) -> None:
        """Follows the commands that the words choose. Raises `NotKnown` unless it refuses them."""
        command, rest, help_names = self, words, {"--help"}
        while True:
            real = command.as_real(help_names)
            # A group that is given no words shows its help, with a status that depends on click.
            if command.is_group and not rest:
                raise NotKnown
            try:
                context = real.make_context("command", list(rest))
            except (click.UsageError, _BadValue) as error:
                self._refuse(error, real, words)
                raise NotKnown from None
            if not command.is_group:
                return command._invoke(context, words)
            if not context.args:
                raise NotKnown
            name, *rest = context.args
            children = {n: child for given, child in command.children for n in child.names(given)}
            if name not in children:
                if are_exact(words):
                    hint = hint_for(name, children, "commands")
                    self.evaluator.refuse(f"has no command {name!r}", hint)
                raise NotKnown
            command._invoke(context, words)
            command = children[name]

    def _refuse(self, error: Exception, real: click.Command, words: list[str]) -> None:
        evaluator = self.evaluator
        if isinstance(error, click.NoSuchOption):
            # click names only the first letter of a word that has one dash.
            flag = next((w for w in words if w.startswith(error.option_name)), error.option_name)
            flag = flag.partition("=")[0]
            known = (n for each in real.params for n in (*each.opts, *each.secondary_opts))
            hint = hint_for(flag, (name for name in known if name.startswith("-")), "options")
            if GAP not in flag and (are_exact(words) or not self.is_group):
                evaluator.refuse(f"has no option {flag}", hint)
        elif not are_exact(words):
            return
        elif isinstance(error, _BadValue):
            evaluator.refuse(f"refuses the command: {error.message}", error.hint)
        elif isinstance(error, click.UsageError):
            is_lacking = isinstance(error, (click.MissingParameter, click.BadOptionUsage))
            if not (evaluator.program.may_get_more and (is_lacking or "takes" in error.message)):
                hint = "add it to the command" if is_lacking else "correct the command"
                evaluator.refuse(f"refuses the command: {error.format_message()}", hint)

    def as_real(self, help_names: set[str]) -> click.Command:
        """A group is built as a command that leaves the words from its subcommand on.

        Its names for `--help` reach its commands, so they are added to `help_names`.
        """
        given = Mapping() if self.settings is None else self.settings
        if not self.is_understood or type(given) is not Mapping or OPEN in given.table:
            raise NotKnown
        if given.table.keys() - {*_PARSER_SETTINGS, *_HARMLESS_SETTINGS}:
            raise NotKnown
        settings = {key: plain(given.table[key]) for key in _PARSER_SETTINGS if key in given.table}
        if self.is_group:
            settings = {"allow_extra_args": True, "allow_interspersed_args": False, **settings}
        parameters = [_real_parameter(*each) for each in self.parameters()]
        for each in parameters if self.evaluator.mentions("default_map") else ():
            each.required = False
        help_names.update(plain(given.table.get("help_option_names", ())))
        taken = {name for each in parameters for name in each.opts}
        parameters += (_exiting(name, "help") for name in sorted(help_names - taken))
        return click.Command(None, settings, params=parameters, add_help_option=False)


def _real_parameter(is_argument: bool, call: Call) -> click.Parameter:
    given, names = call.keywords, list(map(plain, call.args))
    if not call.is_whole or "cls" in given or "prompt_required" in given:
        raise NotKnown
    if truth(given.get("is_eager")) is not False:
        return _exiting(*names, is_flag=bool(plain(given.get("is_flag"))))
    keywords = {key: plain(given[key]) for key in _SHAPES if key in given}
    kind, default = given.get("type"), plain_or(given.get("default"))
    is_switch = keywords.keys() & {"count", "flag_value"} or keywords.get("is_flag")
    is_switch = is_switch or any("/" in name for name in names)
    if (kinds := items_of(kind)) is not None:
        keywords["nargs"], kind = len(kinds), UNKNOWN
    elif kind is None and "nargs" not in given and not keywords.get("multiple"):
        # click takes the type, and the number of values, from the default.
        if isinstance(default, (tuple, list)):
            raise NotKnown
        kind = External(f"builtins.{'str' if default is None else type(default).__name__}")
    if not is_switch:
        keywords["type"] = _Converter(kind)
    is_required = truth(given.get("required", is_argument and "default" not in given))
    is_required = is_required and given.get("default") is None
    is_required = is_required and keywords.get("nargs") != -1 and not given.keys() & _GIVES_VALUE
    keywords["required"] = bool(is_required)
    keywords["callback"] = partial(_given_or_default, given, bool(is_switch))
    return (click.Argument if is_argument else click.Option)(names, **keywords)


def _given_or_default(
    declared: dict[str, Value], is_switch: bool, context: click.Context, parameter: Any, value: Any
) -> Value:
    source = context.get_parameter_source(parameter.name)
    if source is not click.core.ParameterSource.COMMANDLINE:
        value = declared.get("default", value)
        is_converted = "type" in declared and type(value) is str and not is_switch
        value = join([value, UNKNOWN]) if is_converted and declared["type"] != _TEXT else value
    is_plain = not (declared.keys() & _GIVES_VALUE or (is_switch and "flag_value" in declared))
    return value if is_plain and type(value) is not Function else join([wrapped(value), UNKNOWN])


def _exiting(*names: str, is_flag: bool = True) -> click.Option:
    def leave(context: object, parameter: object, value: object) -> None:
        if value:
            raise Leaving("exit")

    return click.Option(names, is_flag=is_flag, is_eager=True, expose_value=False, callback=leave)


def call_click(evaluator: Libraries, name: str, call: Call) -> Value:
    if name in ("command", "group"):
        return _command_decorator(evaluator, name == "group", None, call)
    if name in _EXITING:
        names = [each for each in call.args if type(each) is str and each.startswith("-")]
        declared = Call((*names, _EXITING[name]), {"is_eager": True, "is_flag": True})
        return Native(partial(_declare, evaluator, (False, declared)))
    if name in ("option", "argument"):
        return Native(partial(_declare, evaluator, (name == "argument", call)))
    if name in ("pass_context", "pass_obj") and type(function := call.get(0)) is Function:
        function.table[_GETS_CONTEXT] = True
        return function
    if name == "Choice":
        choices = choices_of(evaluator, call, call.get(0, "choices"))
        return choice_type(choices, call.get(1, "case_sensitive", True))
    is_read = name == "File" and call.get(0, "mode", "r") in ("r", "rb")
    if is_read or (name == "Path" and call.get(0, "exists") is True):
        return ExistingFile(evaluator)
    if name in ("Tuple", "types.Tuple"):
        return call.get(0, "types")
    raise NotImplementedError


def choice_type(choices: Choices, is_case_sensitive: Value) -> Value:
    is_plain = choices and all(type(each) is str for each in choices)
    return _Type(choices, truth(is_case_sensitive) is True) if is_plain else UNKNOWN


def _declare(evaluator: Libraries, parameter: tuple[bool, Call], call: Call) -> Value:
    subject = call.get(0)
    function = subject.function if isinstance(subject, Command) else subject
    if type(function) is Function and type(had := function.table.get(_PARAMETERS, ())) is tuple:
        evaluator.branches.write(function, _PARAMETERS, (*had, parameter))
    else:
        evaluator.escape([subject])
    return subject


def _command_decorator(
    evaluator: Libraries, is_group: bool, parent: Command | None, call: Call
) -> Value:
    def decorate(given: Call, decorated: Call) -> Command:
        keywords = given.keywords
        command = Command(evaluator, decorated.get(0, default=UNKNOWN), given.get(0, "name"))
        command.is_group, command.settings = is_group, keywords.get("context_settings")
        is_special = keywords.keys() & {"cls", "chain", "params", "commands", "aliases"}
        command.is_understood = given.is_whole and not (is_special or given.args[1:])
        if parent:
            parent.add(command)
            parent.is_understood &= "aliases" not in keywords
        evaluator.parsers.append(command)
        return command

    is_bare = type(call.get(0)) is Function
    return decorate(Call((), {}), call) if is_bare else Native(partial(decorate, call))
