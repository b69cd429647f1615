"""A call's arguments: read from text, and checked against the function's parameters."""

from __future__ import annotations

import ast
import json
import operator
import pickle
import reprlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from pathlib import PurePath
from typing import Any

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.manifest import Argument, Entry, Parameter
from bundle_runner.frozen import frozen
from bundler.project.secrets import find_secrets
from bundler.serialize import Arguments

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_MOST_SPELLED_ITEMS, _LONGEST_SPELLED_TEXT = 1000, 4096
_WANTED = {"bool": "true or false", "int": "a whole number", "float": "a number", "Path": "a path"}


@frozen
class Call:
    """The arguments of one call, as they were given."""

    args: Sequence[object] = ()
    kwargs: Mapping[Any, object] = field(default_factory=dict)  # A number is a position.
    texts: Mapping[str, str] = field(default_factory=dict)  # From `--arg`, still to be read.
    generators: Mapping[str, bytes] | None = None  # The states that it starts from, by module.

    def __bool__(self) -> bool:
        return bool(self.args or self.kwargs or self.texts)


def bind(entry: Entry, call: Call, already: Collection[int | str] = ()) -> Arguments:
    """A name overrides whatever `call.args` or `already` gave by position."""
    parameters = entry.parameters or ()
    by_name = {p.name: p for p in parameters if "*" not in p.kind}
    positions = {p.name: i for i, p in enumerate(parameters) if p.kind in ("positional", "either")}
    named = dict(call.kwargs)
    for name, text in call.texts.items():
        named[name] = _read_for(entry, by_name[name], text) if name in by_name else read_value(text)
    arguments: Arguments = dict(enumerate(call.args))
    for name in list(named):
        position = positions.get(name)
        if position is None:
            continue
        if position in arguments and name not in call.texts:
            raise BundleError(f"{entry.name} is given {name!r} twice", "give it once")
        if position in arguments or position in already or by_name[name].kind == "positional":
            arguments[position] = named.pop(name)
    for name, position in positions.items():
        if position in arguments and name in already:
            named[name] = arguments.pop(position)
    # In the order of the signature, so that the order of flags does not change the bundle.
    ranks = {name: rank for rank, name in enumerate(by_name)}
    keywords = sorted(named.items(), key=lambda item: ranks.get(item[0], len(ranks)))
    return {**dict(sorted(arguments.items())), **dict(keywords)}


def merged_pickles(first: bytes, second: bytes) -> bytes:
    """The pickle of two tables of arguments, one over the other. Neither is loaded here."""
    return pickle.dumps(_Call(operator.or_, *(_Call(pickle.loads, p) for p in (first, second))), 5)


class _Call:
    def __init__(self, function: object, *arguments: object) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


def misfit(entry: Entry, given: Collection[int | str]) -> BundleError | None:
    """The error, if arguments with these positions and names do not fit the signature."""
    if entry.parameters is None:
        return None
    function = f"{entry.name}{entry.signature}"
    kinds = {parameter.kind for parameter in entry.parameters}
    positional = [p for p in entry.parameters if p.kind in ("positional", "either")]
    keywords = [p.name for p in entry.parameters if p.kind in ("either", "keyword")]
    positions = sorted(key for key in given if isinstance(key, int))
    unknown = [name for name in given if isinstance(name, str) and name not in keywords]
    if unknown and "**" not in kinds:
        otherwise = f"it takes {', '.join(keywords) or 'no keyword argument'}"
        hint = suggest(unknown[0], keywords, otherwise)
        return BundleError(f"{function} has no parameter {unknown[0]!r}", hint)
    if len(positions) > len(positional) and "*" not in kinds:
        message = f"{function} takes {len(positional)} positional arguments, not {len(positions)}"
        return BundleError(message, "give fewer, or give them by name")

    def is_missing(parameter: Parameter) -> bool:
        index = positional.index(parameter) if parameter in positional else None
        is_skipped = index is not None and bool(positions) and index < positions[-1]
        return (
            (parameter.required or is_skipped)
            and parameter.name not in given
            and index not in given
        )

    if missing := [p.name for p in entry.parameters if is_missing(p)]:
        flags = " ".join(f"--arg {name}=VALUE" for name in missing)
        return BundleError(f"{function} needs {', '.join(missing)}", f"add {flags}")
    return None


def keys_of(arguments: Sequence[Argument]) -> list[int | str]:
    return [int(a.name) if a.name.isdecimal() else a.name for a in arguments]


def read_value(text: str) -> object:
    """JSON, else a Python literal, else the text itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for parse in (json.loads, ast.literal_eval):
            try:
                # To Python a `#` starts a comment, and `3#4` would silently be 3.
                return (
                    parse(text)
                    if parse is json.loads or "#" not in text or text[0] in "[{('\""
                    else text
                )
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return text


def _read_for(entry: Entry, parameter: Parameter, text: str) -> object:
    kind = parameter.annotation
    if kind is None:
        return _read_like_default(text, parameter.default_type)
    if parameter.takes_none and text in ("None", "null"):
        return None
    with suppress(KeyError, ValueError):
        match kind:
            case "str":
                return text
            case "bool":
                return _BOOLEANS[text.lower()]
            case "int":
                return _read_int(text)
            case "float":
                return float(text)
            case "Path" if text:
                return _PathText(text)
    wanted = f"{_WANTED[kind]}, or None" if parameter.takes_none else _WANTED[kind]
    raise BundleError(
        f"--arg {parameter.name} is {text!r:.60}, and {entry.name} annotates it as {kind}",
        f"give {wanted}; to pass something else, use --args JSON",
    )


def _read_like_default(text: str, default_type: str | None) -> object:
    """A default is only an example, so what is plainly of another type stays as it is written."""
    value = read_value(text)
    if default_type == "str" and isinstance(value, (int, float, complex)):
        return text
    if default_type == "bool":
        return _BOOLEANS.get(text.lower(), value)
    if default_type == "float" and type(value) is int and abs(value) < 2**53:
        return float(value)
    return value


def _read_int(text: str) -> int:
    value = read_value(text)
    # As in `steps=1e6`. A larger float may already have lost digits.
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53):
        return int(value)
    return int(text)


class _PathText(str):
    """A Path in the job. Not pickled as one, since that class moves between Python versions."""

    def __reduce__(self) -> tuple[object, ...]:
        from bundle_runner import revive

        return revive.plain_path, (str(self),)


def summarize(arguments: Arguments) -> tuple[Argument, ...]:
    return tuple(Argument(str(key), _Summary().repr(value)) for key, value in arguments.items())


def spelled_out(arguments: Arguments) -> dict[str, str]:
    """Each argument as Python would write it. Plain values are whole, up to the limits above."""
    return {str(key): _Spelling().repr(value) for key, value in arguments.items()}


class _Summary(reprlib.Repr):
    """Calls no object's own `repr`, which may be slow or hold an address."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring = 3, 60

    def repr1(self, x: Any, level: int) -> str:
        kind = type(x)
        if kind is _PathText:
            return f"Path({self.repr1(str(x), level)})"
        if kind in (dict, set, frozenset) and len(x) > 1000:  # reprlib would sort it whole.
            return f"<{kind.__name__} of {len(x):,}>"
        if kind is str and any(find_secrets([x[:4096].encode(errors="replace")], thorough=False)):
            return "<text that seems to hold a secret>"
        if kind in (str, int, list, tuple, dict, set, frozenset):
            return super().repr1(x, level)
        if x is None or kind in (bool, float, complex, range):
            return repr(x)
        shape = getattr(x, "shape", None)
        detail = f" {tuple(shape)}" if isinstance(shape, tuple) else ""
        return (
            f"<{getattr(x, '__name__', kind.__name__) if callable(x) else kind.__name__}{detail}>"
        )


class _Spelling(_Summary):
    def __init__(self) -> None:
        super().__init__()
        self._items_left = _MOST_SPELLED_ITEMS
        self.maxlist = self.maxtuple = self.maxdict = _MOST_SPELLED_ITEMS
        self.maxset = self.maxfrozenset = _MOST_SPELLED_ITEMS
        self.maxlevel, self.maxstring, self.maxlong = 20, _LONGEST_SPELLED_TEXT, 1000

    def repr1(self, x: Any, level: int) -> str:
        self._items_left -= 1
        if isinstance(x, PurePath):
            return f"Path({super().repr1(str(x), level)})"
        return super().repr1(x, level) if self._items_left >= -1 else "..."
