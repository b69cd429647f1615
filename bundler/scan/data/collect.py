"""The files that travel beside the code: included, inferred, or named by a pickle's values."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from bundler.scan.data.configs import follow_config
from bundler.scan.data.data_files import DataFiles
from bundler.scan.data.paths import DataFinder
from bundler.scan.findings import Site
from bundler.scan.imports import Walk
from bundler.scan.roots import Extras, walk_to_the_end
from bundler.scan.source.facts import Facts, Need, PathUse
from bundler.scan.units import Unit

_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
_ZIPPED_PICKLES = (".pt", ".pth", ".ckpt")
_PICKLE_BYTES_READ = 32 << 20
# A module's name as GLOBAL and STACK_GLOBAL take it. `pickletools` would stop at joblib's raw
# arrays and at torch's zip; a false match names no module, and is passed over.
_PICKLED_MODULES = (
    re.compile(rb"c([A-Za-z_][\w.]{0,200})\n[\w.]+\n"),
    re.compile(rb"\x8c.([A-Za-z_][\w.]{0,200})\x94(?:\x8c.[\w.]+\x94|h.|j....)\x93", re.DOTALL),
)


def collect_data(walk: Walk, extras: Extras) -> DataFiles:
    data = DataFiles(walk.workspace, walk.findings)
    _add_included(data, walk)
    finder = DataFinder(walk, data)
    holder = Unit(walk.findings.root.node, walk.workspace.project.cwd / "_", b"", Facts())
    for text in extras.global_texts:
        finder.follow(holder, PathUse(text, 0, "text"))
    # A pickle or a config among the data brings modules, which may name more data.
    followed, opened = -1, set[Path]()
    while followed < len(walk.units):
        units = list(walk.units.values())
        finder.follow_units(units[max(followed, 0) :])
        followed = len(units)
        for file in sorted({file for _, file in data.files} - opened):
            opened.add(file)
            _follow_pickle(walk, file)
            follow_config(walk, file)
        if len(walk.units) > followed:
            walk_to_the_end(walk)
    _check_arguments(data, walk, extras)
    return data


def _add_included(data: DataFiles, walk: Walk) -> None:
    workspace, findings = walk.workspace, walk.findings
    selection, root = workspace.selection, findings.root
    code = {unit.file for unit in walk.units.values()}
    for file, pattern in selection.included.items():
        if file in code:
            continue
        is_secret = selection.is_secret(file)
        caution = f"{workspace.project.show(file)} may hold secrets" if is_secret else ""
        if is_secret and not selection.names_exactly(file):
            findings.leave_out(root, f"file:{file}", "it may hold secrets")
            findings.report("note", "secret-file", root, f"{caution}, so {pattern} passes it by")
            continue
        data.add(file, None, root, f"--include {pattern}")
        if is_secret:
            message = f"{caution}, and travels as --include asks"
            findings.report("warning", "secret-file", root, message, "use --secret NAME instead")


def _follow_pickle(walk: Walk, file: Path) -> None:
    """A saved model needs its classes, which no import may name."""
    for name in sorted(set(_pickled_modules(file))):
        if walk.workspace.finder.find(name):
            walk.require(name, Site(f"file:{file}"), "is a pickle that names it", Need.MAYBE)


def _pickled_modules(file: Path) -> Iterator[str]:
    with open(file, "rb") as stream:
        start = stream.read(2)
        if _PICKLE_START.match(start) or (start == b"PK" and file.suffix in _ZIPPED_PICKLES):
            content = stream.read(_PICKLE_BYTES_READ)
            for pattern in _PICKLED_MODULES:
                yield from (name.decode() for name in pattern.findall(content))


def _check_arguments(data: DataFiles, walk: Walk, extras: Extras) -> None:
    workspace, findings = walk.workspace, walk.findings
    cwd = workspace.project.cwd
    carried = [unit.file for unit in walk.units.values()] + [f for _, f in data.files]
    for text, holder in extras.argument_texts.items():
        path = Path(os.path.normpath(cwd / os.path.expanduser(text)))
        if not os.path.exists(path) or cwd.is_relative_to(path):
            continue
        travels = not os.path.isabs(text) and any(file.is_relative_to(path) for file in carried)
        if not travels and not workspace.selection.excludes(path):
            message = f"{holder} names {text}, which exists here and does not travel"
            hint = "--include it and give a relative path; if the job needs no copy, --exclude it"
            findings.report("warning", "argument-file", findings.root, message, hint)
