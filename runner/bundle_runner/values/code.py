"""What bytecode shows: the globals that it reads, and which source it was compiled from."""

from __future__ import annotations

import dis
import functools
import marshal
import os
import sys
from collections.abc import Iterator
from types import CodeType

from bundle_runner.revive import code_objects, namesakes

_READS_GLOBAL = ("LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
# How a method is looked up and called depends on what was compiled with it, as in a notebook.
_SAME_AS = {"LOAD_METHOD": "LOAD_ATTR", "CALL_METHOD": "CALL_FUNCTION"}
_IGNORED = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_SIGNATURE_FLAGS = 0x0C  # *args and **kwargs


@functools.lru_cache(1024)
def globals_read(code: CodeType) -> tuple[str, ...]:
    """In order, by `code` and by all the code inside it."""
    return tuple({name: None for c in (code, *code_objects(code)) for name in own_globals(c)})


def own_globals(code: CodeType) -> Iterator[str]:
    """A class's body may read a global of the same name as one of its attributes."""
    for step in dis.get_instructions(code):
        if step.opname in _READS_GLOBAL or step.opname == "LOAD_NAME":
            yield step.argval


def attributes_named(code: CodeType) -> set[str]:
    return {name for c in (code, *code_objects(code)) for name in c.co_names}


def ordinal_in(module: CodeType, live: CodeType) -> int | None:
    """The index of `live` among code of its name and line. None if none does what it does."""
    candidates = namesakes(module, live.co_name, live.co_firstlineno)
    if live in candidates and len(candidates) == 1:
        return 0
    wanted = behaviour(live)
    return next((i for i, each in enumerate(candidates) if behaviour(each) == wanted), None)


def behaviour(code: CodeType) -> object:
    """Equal for two pieces of code only if they do the same."""
    steps: list[dis.Instruction] = []
    index_at: dict[int, int] = {}
    for step in dis.get_instructions(code):
        index_at[step.offset] = len(steps)
        if step.opname not in _IGNORED:
            steps.append(step)
    operations = [
        (
            _SAME_AS.get(step.opname, step.opname),
            index_at.get(step.argval) if step.opcode in _JUMPS else _constant(step.argval),
        )
        for step in steps
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    signature = counts, code.co_flags & _SIGNATURE_FLAGS, code.co_varnames, code.co_freevars
    others = [_constant(c) for c in code.co_consts if not isinstance(c, CodeType)]
    return signature, others, operations


def marshalled(code: CodeType) -> bytes:
    """Without this machine's paths. Later versions of the format depend on reference counts."""
    version = 2 if sys.version_info < (3, 14) else marshal.version  # 3.14 has constant slices.
    return marshal.dumps(_without_paths(code), version)


def _constant(value: object) -> object:
    """By its text, since 1, 1.0 and True are equal."""
    if isinstance(value, CodeType):
        return behaviour(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _without_paths(code: CodeType) -> CodeType:
    constants = tuple(_without_paths(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    name = os.path.basename(code.co_filename).strip("<>")
    return code.replace(co_filename=f"<{name}>", co_consts=constants)
