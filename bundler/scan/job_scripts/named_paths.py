"""Sorts the paths that a job script names by what the host's copy of the project gives for them."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from bundler.scan.data.collect import Collector
from bundler.scan.data.matcher import roles_of
from bundler.scan.data.mentions import Origin
from bundler.scan.job_scripts.portable import PortableScript
from bundler.scan.layout import is_below
from bundler.scan.processes import Processes
from bundler.scan.source.patterns import GAPS, before_gaps, to_glob

_MOST_ABSENT, _LONGEST_NAME = 500, 200


class NamedPaths(NamedTuple):
    """The paths that a job names, by what the host's copy of the project is to give it for them."""

    linked: list[Path]  # The project lacks them, and the job only reads them.
    outputs: list[Path]  # The project lacks them, and the job writes them.
    compared: list[Path]  # Globs that it reads, and for which the job has its own files.


def named_paths(portable: PortableScript, processes: Processes, collector: Collector) -> NamedPaths:
    if not portable.copies:
        return NamedPaths([], [], [])
    notes, root = collector.path_notes, collector.data.workspace.project.root
    named = [*notes.lacking, *((match.mention, match.pattern) for match in collector.matches)]
    inputs, outputs = set(processes.commands.entered), set(map(before_gaps, notes.written))
    read = set()
    for mention, pattern in named:
        path = before_gaps(pattern)
        path = next((p for p in (path, *path.parents) if not re.search(r"[*?[]", str(p))), path)
        roles = roles_of(mention, collector.roles)
        (outputs if "write" in roles else inputs).add(path)
        is_listed = mention.use == "list" or (mention.origin is Origin.COMMAND and path != pattern)
        if "read" in roles or is_listed:
            read.add((pattern, is_listed))

    def is_near(path: Path) -> bool:
        """Inside the project, or beside it as `../data` is."""
        return root.parent in path.parents and path != root and len(path.name) < _LONGEST_NAME

    outputs, linked = set(filter(is_near, outputs)), set()
    for path in filter(is_near, inputs):
        # A folder is linked whole, unless the job also writes into it.
        absent = (p for p in (*reversed(path.parents), path) if not os.path.exists(p))
        first = next((p for p in absent if not any(is_below(o, p) for o in outputs)), None)
        if first and not any(is_below(first, each) for each in outputs):
            linked.add(first)
        elif (
            os.path.isdir(path)
            and path not in outputs
            and all(map(_is_placeholder, path.iterdir()))
        ):
            linked.add(path / "*")
    compared = {
        Path(to_glob(str(pattern)))
        for pattern, is_listed in read
        if is_near(before_gaps(pattern))
        and (
            is_listed
            or os.path.isdir(pattern)
            or not (GAPS.search(str(pattern)) or os.path.exists(pattern))
        )
    }
    wanted = (path for path in linked if path.suffix not in (".py", ".sh"))
    new = (path for path in outputs if not os.path.exists(path) and root in path.parents)
    return NamedPaths(*(sorted(paths)[:_MOST_ABSENT] for paths in (wanted, new, compared)))


def _is_placeholder(file: Path) -> bool:
    """Git keeps an empty folder only with such a file in it."""
    return file.name.startswith((".", "README"))
