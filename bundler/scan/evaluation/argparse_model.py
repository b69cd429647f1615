"""Builds a real argparse parser from a program's calls, and gives it the command."""

from __future__ import annotations

import argparse
import ast
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NoReturn

from bundler.scan.evaluation.branches import Leaving
from bundler.scan.evaluation.command_words import (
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
    plain,
    truth,
    wrapped,
)
from bundler.scan.source.patterns import GAP

_CONSTANT_NAMES = "SUPPRESS REMAINDER OPTIONAL ZERO_OR_MORE ONE_OR_MORE BooleanOptionalAction"
_CONSTANTS = {f"argparse.{name}": getattr(argparse, name) for name in _CONSTANT_NAMES.split()}
_ONLY_SHOWN = {
    *("prog", "usage", "description", "epilog", "formatter_class", "help", "metavar", "title"),
    *("version", "conflict_handler", "deprecated", "color", "suggest_on_error"),
}
_PRINTS = ("print_help", "print_usage", "format_help", "format_usage", "prog", "description")
# Python's versions read these words differently.
_READ_BY_VERSION = r"--|-\.?\d.*[^\d.].*"


class _Failure(Exception):
    """What argparse would print before it exits."""


class _Real(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _Failure(message)


class _Exits(argparse.Action):
    """As `--help` and `--version`."""

    def __call__(self, *arguments: object) -> None:
        raise Leaving("exit")


class _Family:
    """What a parser shares with its groups and its subparsers."""

    def __init__(self, evaluator: Libraries) -> None:
        self.evaluator, self.doubts = evaluator, evaluator.branches.doubts
        self.is_understood = True
        self.is_exact = True  # If not, it may lack some of the options that we have given it.
        self.has_subparsers = False
        self.has_optional_positionals = False
        self.options: set[str] = set()

    @contextmanager
    def declaring(self, call: Call) -> Iterator[None]:
        self.is_exact &= self.evaluator.branches.doubts <= self.doubts
        self.is_understood &= call.is_whole
        try:
            yield
        except (NotKnown, argparse.ArgumentError, _Failure, LookupError, TypeError, ValueError):
            self.is_understood = False


class Parser(Modelled):
    """A parser, one of its groups, or what `add_subparsers` returns."""

    def __init__(self, family: _Family, real: Any) -> None:
        self.family, self.real, self._evaluator = family, real, family.evaluator

    def escape(self) -> None:
        self.family.is_understood = False

    def attribute(self, name: str) -> Value:
        methods: dict[str, Callable[[Call], Value]] = {
            "add_argument": self._add_argument,
            "add_argument_group": partial(self._add_part, name),
            "add_mutually_exclusive_group": partial(self._add_part, name),
            "add_subparsers": partial(self._add_part, name),
            "add_parser": partial(self._add_part, name),
            "set_defaults": self._set_defaults,
            "parse_args": partial(self._parse, False),
            "parse_known_args": partial(self._parse, True),
            "error": _fail,
        }
        if name in methods:
            return Native(methods[name])
        return External(f"builtins.str.{name}") if name in _PRINTS else super().attribute(name)

    def _add_part(self, method: str, call: Call) -> Value:
        family = self.family
        with family.declaring(call):
            if method == "add_parser":
                make = partial(self.real.add_parser, plain(call.get(0, "name")))
                return Parser(family, _new_real(family, make, call))
            family.has_subparsers |= method == "add_subparsers"
            keywords = {k: plain(v) for k, v in call.keywords.items() if k not in _ONLY_SHOWN}
            return Parser(family, getattr(self.real, method)(**keywords))
        return UNKNOWN

    def _set_defaults(self, call: Call) -> None:
        self._evaluator.is_guessing |= not call.is_whole
        with self.family.declaring(Call((), {})):
            self.real.set_defaults(**call.keywords)

    def _add_argument(self, call: Call) -> Value:
        family = self.family
        with family.declaring(call):
            names, given = list(map(plain, call.args)), dict(call.keywords)
            keywords: dict[str, Any] = {}
            keywords |= {k: _constant(given[k]) for k in ("dest", "nargs", "action") if k in given}
            keywords |= {
                k: _constant(given[k], given[k]) for k in ("default", "const") if k in given
            }
            if keywords.get("action") in ("help", "version"):
                keywords = {"action": _Exits, "nargs": 0, "default": argparse.SUPPRESS}
            elif keywords.get("action") in ("append", "extend", "append_const", "count"):
                keywords["default"] = plain(given.get("default"))
            if keywords.get("action", "store") in ("store", "append", "extend", None):
                keywords |= self._conversion(call)
            if truth(given.get("required")):
                keywords["required"] = True
            action = self.real.add_argument(*names, **keywords)
            family.options.update(action.option_strings)
            if not action.option_strings:
                family.is_understood &= self._evaluator.branches.doubts <= family.doubts
                family.has_optional_positionals |= isinstance(action.nargs, str)
        return _Action(self)

    def _conversion(self, call: Call) -> dict[str, Any]:
        kind = call.keywords.get("type") or External("builtins.str")
        converter = converter_for(kind)

        def convert(text: str) -> Value:
            if isinstance(kind, ExistingFile):
                return kind.check(text)
            if type(kind) is Function and GAP not in text:
                with suppress(Leaving):
                    return self._evaluator.branches.fork(
                        partial(self._evaluator.call, kind, Call((text,), {}))
                    )
            return converted(converter, text)

        convert.__name__ = getattr(converter, "__name__", "")  # For argparse's message.
        choices = choices_of(self._evaluator, call, call.keywords.get("choices"))
        is_comparable = choices and converter not in (None, PurePosixPath)
        return {"type": convert, **({"choices": choices} if is_comparable else {})}

    def _parse(self, leaves_unknown: bool, call: Call) -> Value:
        evaluator, family, where = self._evaluator, self.family, self._evaluator.where
        words, namespace = words_for(evaluator, call.get(0, "args")), call.get(1, "namespace")
        if namespace is not None or not call.is_whole:
            return evaluator.call_unknown(call)
        prefixes = tuple(self.real.fromfile_prefix_chars or "")
        if words is None or any(word.startswith(prefixes) for word in words):
            words, family.is_understood = [], False
        is_certain = family.is_understood and family.is_exact and are_exact(words)
        evaluator.may_have_written |= not is_certain
        values, rest = argparse.Namespace(), list[str]()
        try:
            rest = self.real.parse_known_args(words, values)[1]
        except _Failure as failure:
            evaluator.where = where
            self._refuse_failure(str(failure), words)
            evaluator.is_guessing = True
        except (AttributeError, TypeError):  # An action has met a value that is unknown.
            evaluator.is_guessing = True
        if rest and not leaves_unknown:
            evaluator.where = where
            self._refuse_unknown(rest, words)
            evaluator.is_guessing = True
        found = Mapping({name: wrapped(value) for name, value in vars(values).items()})
        if not (is_certain and family.is_understood):
            found.table[OPEN] = evaluator.is_guessing = True
        if leaves_unknown:
            return found, wrapped(rest)
        evaluator.has_parsed()
        return found

    def _is_sure_of(self, words: list[str]) -> bool:
        return self.family.is_understood and not any(
            re.fullmatch(_READ_BY_VERSION, w) for w in words
        )

    def _refuse_failure(self, message: str, words: list[str]) -> None:
        is_lacking = "required" in message or "expected" in message
        may_be_added = is_lacking and self._evaluator.program.may_get_more
        if not self._is_sure_of(words):
            return
        if is_lacking and (misspelt := self._misspelt(words)):
            self._refuse_unknown(misspelt, words)
        if not (self.family.is_exact and are_exact(words)) or may_be_added:
            return
        if choice := re.search(r"invalid choice: (.*) \(choose from (.*)\)", message):
            word, known = str(_literal(choice[1])), map(str, map(_literal, choice[2].split(", ")))
            message, hint = message[: choice.end(1)], hint_for(word, known, "choices")
            before = _word_before(word, words)
            if before.startswith("--") and not message.startswith("argument -"):
                hint = f"if {before} belongs to a subcommand, put it after that; or else {hint}"
            self._evaluator.refuse(f"refuses the command: {message}", hint)
        else:
            hint = "add it to the command" if is_lacking else "correct the command"
            self._evaluator.refuse(f"refuses the command: {message}", hint)

    def _misspelt(self, words: list[str]) -> list[str]:
        """argparse first reports an option that is missing, which one of these may stand for."""
        if self.family.has_subparsers or self.family.has_optional_positionals:
            return []
        flags = (
            word.partition("=")[0]
            for word in words
            if re.fullmatch(r"--?[a-zA-Z][\w-]*(=.*)?", word)
        )
        known = self.family.options  # An option may be cut short, and a short one hold its value.
        return [f for f in flags if f[:2] not in known and not any(o.startswith(f) for o in known)]

    def _refuse_unknown(self, rest: list[str], words: list[str]) -> None:
        family = self.family
        flags = [word.partition("=")[0] for word in rest if re.match(r"--?[A-Za-z]", word)]
        is_exact = family.is_exact and are_exact(words)
        if not self._is_sure_of(words) or (family.has_subparsers and not are_exact(words)):
            return
        if flag := next((each for each in flags if GAP not in each), None):
            hint = hint_for(flag, family.options - {"-h", "--help"}, "options")
            self._evaluator.refuse(f"has no option {flag}", hint)
        elif is_exact and not family.has_optional_positionals:
            hint = hint_for(f"--{rest[0].partition('=')[0]}", family.options, "options")
            if (before := _word_before(rest[0], words)) in family.options:
                hint = f"{before} takes no value"
            self._evaluator.refuse(f"takes no argument {rest[0]!r}", hint)


class _Action(Modelled):
    """What `add_argument` returns, through which the option could be changed."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser

    def escape(self) -> None:
        self._parser.escape()


def call_argparse(evaluator: Libraries, name: str, call: Call) -> Value:
    if name == "FileType" and call.get(0, "mode", "r") in ("r", "rb"):
        return ExistingFile(evaluator)
    evaluator.may_have_written |= name == "FileType"
    if name != "ArgumentParser":
        raise NotImplementedError
    family = _Family(evaluator)
    parser = Parser(family, _Real(add_help=False))
    with family.declaring(call):
        family.is_understood &= len(call.args) < 5  # The first four are only shown.
        parser.real = _new_real(family, _Real, call)
    evaluator.parsers.append(parser)
    return parser


def _new_real(family: _Family, make: Callable[..., Any], call: Call) -> Any:
    given = {key: value for key, value in call.keywords.items() if key not in _ONLY_SHOWN}
    parents, has_help = items_of(given.pop("parents", ())), truth(given.pop("add_help", True))
    if parents is None or not all(type(each) is Parser for each in parents):
        raise NotKnown
    for parent in parents:
        family.is_understood &= parent.family.is_understood
        family.is_exact &= parent.family.is_exact
        family.has_subparsers |= parent.family.has_subparsers
        family.has_optional_positionals |= parent.family.has_optional_positionals
        family.options |= parent.family.options
    keywords = {key: _constant(value) for key, value in given.items()}
    family.is_understood &= keywords.get("prefix_chars", "-") == "-"
    own = {"parents": [each.real for each in parents], "conflict_handler": "resolve"}
    real = make(add_help=False, **own, **keywords)
    if has_help is not False:
        real.add_argument("-h", "--help", action=_Exits, nargs=0, default=argparse.SUPPRESS)
        family.options |= {"-h", "--help"}
    return real


def _constant(value: Value, *otherwise: Value) -> Any:
    """One of argparse's own constants, or a plain value. Raises `NotKnown` with no `otherwise`."""
    if type(value) is External and value.name in _CONSTANTS:
        return _CONSTANTS[value.name]
    return otherwise[0] if otherwise else plain(value)


def _word_before(word: str, words: list[str]) -> str:
    return words[words.index(word) - 1] if word in words[1:] else ""


def _literal(text: str) -> object:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def _fail(call: Call) -> NoReturn:
    raise Leaving("raise")
