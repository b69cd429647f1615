"""The classes and functions that a pickle names, read from its opcodes without loading it."""

from __future__ import annotations

import pickletools
from typing import IO

COMPUTED = "<a name that is computed>"

_TEXTS = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "UNICODE"}


def names_in_pickle(file: IO[bytes]) -> set[str]:
    """Raises ValueError for what is no pickle. A name that cannot be read off is `COMPUTED`."""
    names: set[str] = set()
    memo: dict[int, str | None] = {}
    below = top = None  # The top of the stack, where it is known to be text.
    for opcode, argument, _ in pickletools.genops(file):
        kind = opcode.name
        if kind in _TEXTS:
            below, top = top, str(argument)
        elif kind.endswith("GET"):
            below, top = top, memo.get(int(argument or 0))
        elif kind == "MEMOIZE" or kind.endswith("PUT"):
            memo[len(memo) if argument is None else int(argument)] = top
        elif kind != "FRAME":
            if kind == "STACK_GLOBAL":
                names.add(f"{below}.{top}" if below and top else COMPUTED)
            elif kind in ("GLOBAL", "INST"):
                names.add(str(argument).replace(" ", "."))
            elif kind.startswith("EXT"):
                names.add(COMPUTED)
            below = top = None
    return names
