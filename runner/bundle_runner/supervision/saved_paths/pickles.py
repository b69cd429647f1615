"""Changes the strings in a pickle without loading it, since its classes are only in the venv."""

from __future__ import annotations

import os
import pickle
import pickletools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

# Ranges of the pickle's bytes, each with what replaces it.
Edits = dict[tuple[int, int], bytes]

_OPCODES = {each.code.encode("latin-1"): each for each in pickletools.opcodes}
_STRINGS = ("SHORT_BINUNICODE", "BINUNICODE")
_PUTS, _GETS = ("MEMOIZE", "BINPUT", "LONG_BINPUT"), ("BINGET", "LONG_BINGET")
_LENGTH_BYTES = {pickletools.TAKEN_FROM_ARGUMENT4U: 4, pickletools.TAKEN_FROM_ARGUMENT8U: 8}
_LONGEST_READ = 1 << 24  # A longer value is an array, which may not fit in memory.
_CHUNK = 1 << 20


class _String(NamedTuple):
    text: str
    span: tuple[int, int]
    keys: list[int]  # Where it is put in the pickle's memo.


def edits_of(stream: IO[bytes], change: Callable[[str], str]) -> Edits:
    """There are none unless the stream is exactly one pickle, which joblib's files are not."""
    with suppress(ValueError, OverflowError):
        return _edits_of(stream, change)
    return {}


def write_edited(stream: IO[bytes], edits: Edits, output: IO[bytes]) -> None:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    for (start, end), new in (*sorted(edits.items()), ((size, size), b"")):
        while chunk := stream.read(min(start - stream.tell(), _CHUNK)):
            output.write(chunk)
        output.write(new)
        stream.seek(end)


def _edits_of(stream: IO[bytes], change: Callable[[str], str]) -> Edits:
    edits: Edits = {}
    frames: Edits = {}  # They are optional, and their lengths would be wrong.
    memo: dict[int, str | None] = {}
    overwritten: set[int] = set()  # The memo's keys that no longer give their strings.
    row: list[_String] = []  # The strings since the last other opcode, which is `before_row`.
    before_row = ""
    for name, value, span in _operations(stream):
        text = memo.get(value) if name in _GETS else value if name in _STRINGS else None
        if name == "FRAME":
            frames[span] = b""
        elif name in _PUTS:
            key = len(memo) if value is None else value
            memo[key] = row[-1].text if row else None
            if row:
                row[-1].keys.append(key)
        elif text is not None:
            if text == "latin1" and row:  # Protocol 2 writes bytes as a string in this encoding.
                edits.pop(row[-1].span, None)
            if value in overwritten or (name in _STRINGS and change(text) != text):
                edits[span] = _pushing(change(text))
            row.append(_String(text, span, []))
        else:
            # A `Path` is a tuple of its parts. Empty ones keep the memo's numbers as they are.
            if (before_row, name) == ("MARK", "TUPLE") and row and row[0].text == "/":
                path = os.path.join(*(part.text for part in row))
                if change(path) != path:
                    edits |= {part.span: _pushing("") for part in row}
                    edits[row[0].span] = _pushing(change(path))
                    overwritten.update(key for part in row for key in part.keys)
            row, before_row = [], name
    return edits | frames if edits else {}


def _operations(stream: IO[bytes]) -> Iterator[tuple[str, Any, tuple[int, int]]]:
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
