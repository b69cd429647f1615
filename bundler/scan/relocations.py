"""The absolute paths that stand for places in the job, and the files that hold them."""

from __future__ import annotations

import os
from pathlib import Path

from bundler.scan.data.configs import is_config
from bundler.scan.layout import Layout, data_place
from bundler.scan.workspace import Workspace

_TEXT_SUFFIXES = (".py", ".sh", ".ipynb", ".args", ".in", ".inp", "")
_LARGEST_TEXT = 1 << 20


def relocations(workspace: Workspace, layout: Layout) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns each absolute path with its place, and the places of the files that hold one.

    A path that no file holds is left out, so that a bundle says nothing of where it was built.
    """
    root = workspace.project.root.relative_to(layout.base).as_posix()
    known = dict.fromkeys(workspace.project.spellings, root)
    for path in workspace.selection.data:
        if not path.is_relative_to(workspace.project.root):
            known[str(path)] = data_place(workspace, path, layout.base)
    found: dict[str, str] = {}
    places = []
    for source, item in layout.sources.items():
        content = _text_of(item.file) if item.content is None else item.content
        held = {path: place for path, place in known.items() if os.fsencode(path) in content}
        if held and b"\0" not in content:
            found |= held
            places.append(source.place)
    return found, tuple(sorted(places))


def _text_of(file: Path) -> bytes:
    """The content of a small file whose suffix is that of code or settings, and otherwise b""."""
    is_text = is_config(file) or file.suffix in _TEXT_SUFFIXES
    return file.read_bytes() if is_text and file.stat().st_size <= _LARGEST_TEXT else b""
