"""What a command line needs of the project."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import warn
from bundler.config.project import Project
from bundler.scan.data.data_files import MOST_DOUBTFUL_BYTES, SETTLE
from bundler.scan.selection import files_below


def files_named(command: Sequence[str], project: Project) -> tuple[str, ...]:
    """As patterns to include: `train.py`, `--config=a.yaml`, and the module after `-m`."""
    words = list(command)
    with suppress(ValueError):  # If its quotes do not pair up, bash will say so.
        if len(command) == 1:
            lexer = shlex.shlex(command[0], posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words = list(lexer)
    names = [word.rpartition("=")[2] for word in words]
    for flag, module in itertools.pairwise(words):
        if flag == "-m":
            paths = (folder + module.replace(".", "/") for folder in ("", "src/"))
            names += [path + end for path in paths for end in (".py", "/__main__.py")]
    root, here = project.root.resolve(), project.cwd.resolve()
    places = {name: Path(name).resolve() for name in names if os.path.exists(name)}
    return tuple(
        name
        for name, place in places.items()
        if not os.path.isabs(name) and place.is_relative_to(root) and not here.is_relative_to(place)
        # A folder may be a data set or an earlier run's output, which only --include should send.
        if place.is_file() or _is_light(place)
    )


def _is_light(folder: Path) -> bool:
    sizes = itertools.accumulate(file.stat().st_size for file in files_below(folder))
    if is_heavy := any(size > MOST_DOUBTFUL_BYTES for size in sizes):
        warn(f"the command names {folder.name}, which has over 10 MB and does not travel; {SETTLE}")
    return not is_heavy
