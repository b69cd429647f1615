"""A saved model needs its classes, which no import may name."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.source.facts import Necessity

_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
_ZIPPED_PICKLES = (".pt", ".pth", ".ckpt")
_PICKLE_BYTES_READ = 32 << 20
# A module's name as GLOBAL and STACK_GLOBAL take it. `pickletools` would stop at joblib's raw
# arrays and at torch's zip; a false match names no module, and is passed over.
_PICKLED_MODULES = (
    re.compile(rb"c([A-Za-z_][\w.]{0,200})\n[\w.]+\n"),
    re.compile(rb"\x8c.([A-Za-z_][\w.]{0,200})\x94(?:\x8c.[\w.]+\x94|h.|j....)\x93", re.DOTALL),
)


def follow_pickle(walk: Walk, file: Path) -> None:
    for name in sorted(set(_pickled_modules(file))):
        if walk.workspace.finder.find(name):
            walk.require(
                name, UseSite(GraphNode.file(file)), "is a pickle that names it", Necessity.MAYBE
            )


def _pickled_modules(file: Path) -> Iterator[str]:
    with open(file, "rb") as stream:
        start = stream.read(2)
        if _PICKLE_START.match(start) or (start == b"PK" and file.suffix in _ZIPPED_PICKLES):
            content = stream.read(_PICKLE_BYTES_READ)
            for pattern in _PICKLED_MODULES:
                yield from (name.decode() for name in pattern.findall(content))
