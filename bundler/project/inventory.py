"""The project's files. Each folder is listed once, when it is first asked for."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from bundler.config.folders import local_root

_TOOLS_OWN = {
    *(".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", "node_modules", ".DS_Store"),
    *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", ".tox", ".nox", ".pixi"),
    *(".idea", ".vscode"),
}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Inventory:
    def __init__(self, root: Path) -> None:
        self.root = root
        jobs = local_root()
        self._ours = {str(jobs), str(jobs.parent)} if jobs.name == "host" else {str(jobs)}
        self._listings: dict[Path, list[os.DirEntry[str]]] = {}

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """By name, without what belongs to version control, environments and tools."""
        if folder not in self._listings:
            self._listings[folder] = []
            with suppress(OSError), os.scandir(folder) as found:
                own = (entry for entry in found if not self._belongs_to_tool(entry))
                self._listings[folder] = sorted(own, key=lambda entry: entry.name)
        return self._listings[folder]

    def _belongs_to_tool(self, entry: os.DirEntry[str]) -> bool:
        if entry.name in _TOOLS_OWN or entry.name.endswith(".bundle.tar.gz"):
            return True
        return os.path.isdir(entry) and (entry.path in self._ours or is_environment(entry.path))


def is_environment(folder: str | Path) -> bool:
    return any(os.path.exists(f"{folder}/{mark}") for mark in _ENVIRONMENT_MARKS)
