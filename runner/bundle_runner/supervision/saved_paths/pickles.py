"""Changes the strings in a pickle without loading it, since its classes are only in the venv."""

from __future__ import annotations

import os
import pickle
import pickletools
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

_Span = tuple[int, int]  # A range of the pickle's bytes.

_OPCODES = {each.code.encode("latin-1"): each for each in pickletools.opcodes}
_STRINGS = ("SHORT_BINUNICODE", "BINUNICODE")
_PUTS, _GETS = ("MEMOIZE", "BINPUT", "LONG_BINPUT"), ("BINGET", "LONG_BINGET")
_TUPLES = ("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")
_PATH_CLASS = re.compile(r"pathlib[\w.]* \w*Path")
_LENGTH_BYTES = {pickletools.TAKEN_FROM_ARGUMENT4U: 4, pickletools.TAKEN_FROM_ARGUMENT8U: 8}
_LONGEST_READ = 1 << 24  # A longer value is an array, which may not fit in memory.
_CHUNK = 1 << 20


class NothingToChange(Exception):
    """The stream has no path to change, or holds more than one pickle, as joblib's files do."""


class _String(NamedTuple):
    text: str
    span: _Span
    keys: list[int]  # Where it is put in the pickle's memo.


def copy_changed(stream: IO[bytes], output: IO[bytes], change: Callable[[str], str]) -> None:
    """Copies a pickle with its strings changed. Discard the output on `NothingToChange`."""
    copied, is_changed = 0, False

    def copy_until(end: int) -> None:
        position = stream.tell()
        stream.seek(copied)
        while chunk := stream.read(min(end - stream.tell(), _CHUNK)):
            output.write(chunk)
        stream.seek(position)

    try:
        for (start, end), new in _edits_of(stream, change):
            copy_until(start)
            output.write(new)
            copied, is_changed = end, is_changed or bool(new)
    except (ValueError, OverflowError) as error:
        raise NothingToChange from error
    if not is_changed:
        raise NothingToChange
    copy_until(stream.tell())


def _edits_of(stream: IO[bytes], change: Callable[[str], str]) -> Iterator[tuple[_Span, bytes]]:
    """Yields, in order, each range that is to be replaced, with its replacement."""
    edits: dict[_Span, bytes] = {}  # The edits since the last opcode that gave no string.
    row: list[_String] = []  # The strings since then.
    memo: dict[int, str] = {}
    overwritten: set[int] = set()  # The memo's keys that no longer give their strings.
    path_classes: set[int] = set()  # The memo's keys that give a class of `pathlib`.
    puts, is_in_path = 0, False
    for name, value, span in _operations(stream):
        text = memo.get(value) if name in _GETS else value if name in _STRINGS else None
        if name == "FRAME":  # Frames are optional, and their lengths would be wrong.
            edits[span] = b""
        elif name in _PUTS:
            key, puts = puts if value is None else value, puts + 1
            if row:
                memo[key] = row[-1].text
                row[-1].keys.append(key)
            elif is_in_path:
                path_classes.add(key)
        elif text is not None:
            if text == "latin1" and row:  # Protocol 2 writes bytes as a string in this encoding.
                edits.pop(row[-1].span, None)
            if value in overwritten or (name in _STRINGS and change(text) != text):
                edits[span] = _pushing(change(text))
            row.append(_String(text, span, []))
        else:
            if is_in_path and row and name in _TUPLES and (parts := _edits_of_path(row, change)):
                edits |= parts
                overwritten.update(key for part in row for key in part.keys)
            if name in ("GLOBAL", "STACK_GLOBAL"):
                is_in_path = bool(
                    _PATH_CLASS.fullmatch(value or " ".join(s.text for s in row[-2:]))
                )
            elif name != "MARK" or row:
                is_in_path = name in _GETS and value in path_classes
            if edits:
                yield from sorted(edits.items())
            edits, row = {}, []


def _edits_of_path(parts: list[_String], change: Callable[[str], str]) -> dict[_Span, bytes]:
    """The first part becomes the whole path. Empty ones keep the memo's numbers as they are."""
    path = os.path.join(*(part.text for part in parts))
    if change(path) == path and change(parts[0].text) == parts[0].text:
        return {}
    return {part.span: _pushing("") for part in parts} | {parts[0].span: _pushing(change(path))}


def _operations(stream: IO[bytes]) -> Iterator[tuple[str, Any, _Span]]:
    """As `pickletools.genops`, which would read every array."""
    name, end = "", 0
    while name != "STOP":
        if not (opcode := _OPCODES.get(stream.read(1))):
            raise ValueError("it has an unknown opcode")
        name, value, start = opcode.name, None, end
        if opcode.arg:
            width = _LENGTH_BYTES.get(opcode.arg.n, 0)
            length = int.from_bytes(stream.read(width), "little")
            stream.seek(length if length > _LONGEST_READ else -width, os.SEEK_CUR)
            value = None if length > _LONGEST_READ else opcode.arg.reader(stream)
        end = stream.tell()
        yield name, value, (start, end)
    if stream.read(1):
        raise ValueError("more follows its end")


def _pushing(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data
