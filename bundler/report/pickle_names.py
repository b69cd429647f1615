"""The classes and functions that a pickle names, read from its opcodes without loading it."""

from __future__ import annotations

import pickletools
from typing import IO

COMPUTED = "<a name that is computed>"

_TEXTS = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "UNICODE"}
# Our step that imports a module's global. What counts is the global, named by its two arguments.
_IMPORTER = "bundle_runner.revive.imported"


def names_in_pickle(file: IO[bytes]) -> set[str]:
    """Raises ValueError for what is no pickle. A name that cannot be read off is `COMPUTED`."""
    names: set[str] = set()
    memo: dict[int, object] = {}
    stack: list[object] = [None] * 3  # Its top: text, the importer, or None for anything else.
    importer, unread_imports = object(), 0
    for opcode, argument, _ in pickletools.genops(file):
        kind, pushed = opcode.name, None
        is_name = all(isinstance(part, str) for part in stack[1:])
        name = f"{stack[1]}.{stack[2]}" if is_name else COMPUTED
        if kind == "MEMOIZE" or kind.endswith("PUT"):
            memo[len(memo) if argument is None else int(argument)] = stack[2]
        elif kind in _TEXTS or kind.endswith("GET"):
            pushed = str(argument) if kind in _TEXTS else memo.get(int(argument or 0))
            stack = [*stack[1:], pushed]
        elif kind != "FRAME":
            if kind in ("GLOBAL", "INST"):
                names.add(str(argument).replace(" ", "."))
                unread_imports += _IMPORTER in names
            elif kind == "STACK_GLOBAL" and name == _IMPORTER:
                pushed = importer
            elif kind == "STACK_GLOBAL" or (kind == "TUPLE2" and stack[0] is importer):
                names.add(name)
                unread_imports -= kind == "TUPLE2"
            elif kind.startswith("EXT"):
                names.add(COMPUTED)
            stack = [None, None, pushed]
        unread_imports += pushed is importer
    return names | {COMPUTED} if unread_imports else names
