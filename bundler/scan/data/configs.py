"""Hydra's `_target_` strings, which are imports that no statement shows."""

from __future__ import annotations

import re
from pathlib import Path

from bundler.scan.findings import Site
from bundler.scan.imports import Walk
from bundler.scan.source.facts import Need

_TARGET = re.compile(
    rb"""^[^#\n]*\b_target_["']?\s*[:=]\s*["']?([A-Za-z_][\w.]*)(?![\w.$])""", re.MULTILINE
)
_CONFIGS = (".yaml", ".yml", ".toml", ".json")
_LARGEST_CONFIG = 1 << 20


def follow_target(walk: Walk, dotted: str, site: Site, why: str, need: Need) -> None:
    parts = dotted.split(".")
    prefixes = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
    module = next(filter(walk.workspace.finder.find, prefixes), parts[0])
    walk.require(module, site, why, need, tuple(parts[module.count(".") + 1 :][:1]))


def follow_config(walk: Walk, file: Path) -> None:
    """The run may choose another option of its group, so what is missing is not surely needed."""
    if file.suffix in _CONFIGS and file.stat().st_size < _LARGEST_CONFIG:
        content = file.read_bytes()
        for match in _TARGET.finditer(content) if b"_target_" in content else ():
            site = Site(f"file:{file}", file, content.count(b"\n", 0, match.start(1)) + 1)
            follow_target(walk, match[1].decode(), site, "names it as a _target_", Need.MAYBE)
