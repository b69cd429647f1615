"""What the user's functions do with random generators and with the command line, by bytecode."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType

from bundle_runner.lazy import regex
from bundle_runner.revive import code_objects
from bundle_runner.values.code import attributes_named

_READS_COMMAND_LINE = regex(r"argv|Fire|docopt")
_PARSES = regex(r"parse_(known_)?(intermixed_)?args\w*")
_STARTS_A_STREAM = ("seed", "manual_seed", "setstate", "set_state", "spawn", "jumped")
_CALLED_UNNAMED = regex(r"__(?!init__|post_init__)\w+__|forward")


def reads_command_line(functions: Iterable[FunctionType]) -> bool:
    return any(_reads_command_line(function.__code__) for function in functions)


@functools.lru_cache(1024)
def _reads_command_line(code: CodeType) -> bool:
    names = attributes_named(code)
    if any(map(_READS_COMMAND_LINE.fullmatch, names)):
        return True
    return any(map(_PARSES.fullmatch, names)) and any(
        first.opcode in dis.hasname and _PARSES.fullmatch(first.argval) and not _is_literal(second)
        for first, second in _neighbours(code)
    )


def _is_literal(step: dis.Instruction) -> bool:
    """Whether the instruction starts a literal argument, as in `parse_args([])`."""
    return step.opname == "BUILD_LIST" or (step.opname == "LOAD_CONST" and step.argval is not None)


def names_in_use(functions: Sequence[FunctionType], called: object) -> set[str]:
    """All that the functions name, but for the methods that nothing calls."""
    names, waiting = {getattr(called, "__name__", "")}, list(functions)
    while due := [each for each in waiting if each.__name__ in names or _may_run_unnamed(each)]:
        waiting = [each for each in waiting if each not in due]
        for function in due:
            names.update(attributes_named(function.__code__), function.__code__.co_freevars)
    return names


def _may_run_unnamed(function: FunctionType) -> bool:
    owner = function.__qualname__.rpartition(".")[0]
    is_method = bool(owner) and not owner.endswith("<locals>")
    return not is_method or bool(_CALLED_UNNAMED.fullmatch(function.__name__))


def names_reseeded(functions: Iterable[FunctionType]) -> set[object]:
    """Each `name` of a `name.seed(...)`, or of the like. `spawn(1)` gives every call one stream."""
    return {
        first.argval[-1] if isinstance(first.argval, tuple) else first.argval  # 3.13 loads pairs.
        for function in functions
        for (first, second), (_, third) in itertools.pairwise(_neighbours(function.__code__))
        if second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _STARTS_A_STREAM
        if (second.argval, third.argval) != ("spawn", 1)
    }


def _neighbours(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    for each in (code, *code_objects(code)):
        steps = dis.get_instructions(each)
        yield from itertools.pairwise(
            s for s in steps if s.opname not in ("PUSH_NULL", "EXTENDED_ARG")
        )
