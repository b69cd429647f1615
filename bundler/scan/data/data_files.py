"""The data files that travel, and the rules for letting an inferred one in."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from bundler.project.secrets import find_secrets
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.layout import BundledFile, Home
from bundler.scan.workspace import Workspace

MOST_INFERRED_BYTES = 100_000_000
MOST_UNCERTAIN_BYTES = 10_000_000
MOST_INFERRED_FILES = 50_000
DATA_HINT = (
    "keep it on the host with --data, send it with --include, leave it with --exclude, "
    "or link the host's copy with --mount"
)
_LARGEST_SETTINGS = 64 * 1024


@dataclass
class _Total:
    bytes: int = 0


@dataclass
class DataFiles:
    workspace: Workspace
    findings: Findings
    files: dict[tuple[Home | None, Path], BundledFile] = field(default_factory=dict)
    folders: set[Path] = field(default_factory=set)  # The code writes into these.
    _inferred: _Total = field(default_factory=_Total)

    def quiet(self) -> DataFiles:
        """The same files, for adding those whose problems are not reported."""
        return replace(self, findings=self.findings.quiet())

    def add(
        self, file: Path, home: Home | None, site: UseSite, why: str, content: bytes | None = None
    ) -> None:
        self.files.setdefault((home, file), BundledFile(file, home, content))
        self.findings.link(site, GraphNode.file(file), why)

    def keep_folder(self, folder: Path) -> None:
        if os.path.isdir(folder) and not self.workspace.project.root.is_relative_to(folder):
            self.folders.add(folder)

    def within_limit(
        self, files: Iterable[Path], limit: int = MOST_INFERRED_BYTES
    ) -> list[Path] | None:
        """All of them if there is room, else None: half of a data set would give a wrong result."""
        selection, found, size = self.workspace.selection, [], 0
        for file in files:
            found.append(file)
            is_listed = file in selection.included or selection.excludes(file)
            if (None, file) not in self.files and not is_listed:
                size += file.stat().st_size
            is_full = size > min(limit, MOST_INFERRED_BYTES - self._inferred.bytes)
            if is_full or len(found) > MOST_INFERRED_FILES:
                return None
        return found

    def add_named(self, file: Path, site: UseSite) -> None:
        """Adds a file that a command names."""
        if any(self._admitted([file], site)):
            self.add(file, None, site, "names it")
            self._warn_of_tokens(file, site)

    def add_quietly(self, files: Iterable[Path], site: UseSite, why: str) -> list[Path]:
        """Leaves out, with no warning, whatever may be a secret. Gives those that are new."""
        added = []
        for file in files:
            if (None, file) in self.files:
                self.findings.link(site, GraphNode.file(file), why)
            elif reason := self.reason_to_omit(file):
                self.findings.leave_out(site, GraphNode.file(file), reason)
            else:
                self.add(file, None, site, why)
                self._inferred.bytes += file.stat().st_size
                added.append(file)
        return added

    def reason_to_omit(self, file: Path, content: bytes | None = None) -> str | None:
        """Why an optional file must be left out, if it must."""
        selection = self.workspace.selection
        if selection.excludes(file):
            return selection.why_excluded(file)
        if not os.access(file, os.R_OK):
            return "it cannot be read"
        return "it may hold secrets" if selection.may_hold_secret(file, content) else None

    def infer(self, files: Iterable[Path], home: Home | None, site: UseSite) -> None:
        selection, ignored = self.workspace.selection, []
        for file in self._admitted(files, site):
            is_new = (home, file) not in self.files and file not in selection.included
            self.add(file, home, site, "names it")
            if is_new:
                # Stopping here spares walking a data set of a million files.
                if not self._fits(file, site):
                    return
                self._warn_of_tokens(file, site)
                if home is None and selection.is_git_ignored(file):
                    ignored.append(file)
        if ignored:
            others = f" and {len(ignored) - 1} more" if ignored[1:] else ""
            message = f"names {self._show(ignored[0])}{others}, which git ignores; it travels"
            self.findings.report("warning", "git-ignored", site, message, DATA_HINT)

    def infer_if_small(
        self, files: Iterable[Path], home: Home | None, site: UseSite, name: str
    ) -> None:
        """For files that the function may not read: adds them if small, and otherwise warns."""
        small = self.within_limit(files, MOST_UNCERTAIN_BYTES)
        if small is None:
            message = f"may read {name}, which has over 10 MB and does not travel"
            self.findings.report("warning", "dynamic-path", site, message, DATA_HINT)
        else:
            self.infer(small, home, site)

    def _admitted(self, files: Iterable[Path], site: UseSite) -> Iterator[Path]:
        selection = self.workspace.selection
        for file in files:
            if selection.excludes(file):
                self.findings.leave_out(site, GraphNode.file(file), selection.why_excluded(file))
            elif selection.is_secret(file) and not selection.names_exactly(file):
                self.findings.leave_out(site, GraphNode.file(file), "it may hold secrets")
                message = (
                    f"{_names(site)} {self._show(file)}, which may hold secrets and does not travel"
                )
                hint = "pass each value with --secret NAME, and say so with --exclude"
                self.findings.report("warning", "secret-file", site, message, hint)
            else:
                yield file

    def _fits(self, file: Path, site: UseSite) -> bool:
        had_room = self._inferred.bytes <= MOST_INFERRED_BYTES
        self._inferred.bytes += file.stat().st_size
        if had_room and self._inferred.bytes > MOST_INFERRED_BYTES:
            message = (
                f"names {self._show(file)}, with which the inferred data comes to "
                f"{self._inferred.bytes / 1e6:,.0f} MB; the limit is 100 MB"
            )
            self.findings.report("error", "large-data", site, message, DATA_HINT)
        return self._inferred.bytes <= MOST_INFERRED_BYTES

    def _warn_of_tokens(self, file: Path, site: UseSite) -> None:
        if file.stat().st_size > _LARGEST_SETTINGS or file in self.workspace.selection.included:
            return
        selection, names = self.workspace.selection, f"{_names(site)} {self._show(file)}"
        hint = "pass it with --secret NAME; if it is no secret, say so with --include"
        if token := next(find_secrets([file.read_bytes()], thorough=False), None):
            message = f"{names}, whose line {token[0]} seems to hold {token[1]}"
            self.findings.report("warning", "secret-file", site, message, hint)
        elif selection.is_git_ignored(file) and selection.may_hold_secret(file):
            message = f"{names}, which git ignores and which may hold a secret; it travels"
            self.findings.report("warning", "secret-file", site, message, hint)

    def _show(self, file: Path) -> str:
        return self.workspace.project.show(file)


def _names(site: UseSite) -> str:
    """With a file and line, those are the subject of the message."""
    return "names" if site.file else "the entry names"
