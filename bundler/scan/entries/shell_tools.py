"""What the usual programs of a shell script list and read. The guard does not see them do so."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from bundler.scan.source.patterns import GAP

_CAPTURES = ("command_substitution", "process_substitution", "pipeline", "redirected_statement")
_PRINT_NAMES = ("echo", "printf", "ls", "find")
_HANDLE_FILES = ("chgrp", "chmod", "cp", "du", "mv", "rsync", "scp", "tar", "zip")
_READ_OPERANDS = {
    *(".", "awk", "cat", "cd", "cut", "grep", "head", "ls", "pushd", "sed", "sort", "source"),
    *("tail", "wc"),
}


def read_by(words: Sequence[str]) -> Sequence[str]:
    if words[0] in ("cp", "rsync"):
        return words[1:-1]
    return words[1:] if words[0] in _READ_OPERANDS else ()


def searched_by(words: Sequence[str]) -> Iterator[str]:
    """The patterns that a program matches by itself, where its words name no such file."""
    name, operands = words[0], [word for word in words[1:] if not word.startswith("-")]
    if name == "ls" and operands in ([], ["."]):
        yield "*"
    elif name == "grep" and "." in operands and re.search(r" -\w*[rR]", " ".join(words)):
        included = re.findall(r"--include=(\S+)", " ".join(words))
        yield from [f"**/{pattern}" for pattern in included] or ["*"]
    elif name == "find" and not {"-delete", "rm"} & set(words):
        tops = list(itertools.takewhile(lambda word: word[:1] not in "-!(", words[1:]))
        names = [value for key, value in itertools.pairwise(words) if key == "-name"]
        is_narrowed = names and not {"!", "-not", "-prune"} & set(words)
        for top in (each for each in tops or ["."] if not each.startswith(("/", "~", "$", GAP))):
            yield from (f"{top}/**/{n}" for n in names) if is_narrowed else [f"{top}/*"]


def depends_on_names(words: Sequence[str], command: Node) -> bool:
    """False for a command that shows or copies whatever is there, as `ls -l` and `cp * TO` do."""
    if words[0] not in _PRINT_NAMES:
        return words[0] not in _HANDLE_FILES
    if words[0] == "ls" and any(re.match(r"-\w*l", word) for word in words):
        return False
    # Unquoted stars are often meant as a banner, as in `echo *** start *** | tee log`.
    kinds = _CAPTURES[:2] if words[0] == "echo" else _CAPTURES
    above = command.parent
    while above and above.type not in kinds and above.type != "compound_statement":
        above = above.parent
    return "-exec" in words or bool(above and above.type in kinds)
