"""The data files that travel, and the rules for letting an inferred one in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bundler.scan.findings import Findings, Site
from bundler.scan.layout import BundledFile, Home
from bundler.scan.secrets import find_secrets
from bundler.scan.workspace import Workspace

MOST_INFERRED_BYTES = 100_000_000
MOST_DOUBTFUL_BYTES = 10_000_000
SETTLE = "send it with --include, leave it with --exclude, or link the host's copy with --mount"
_LARGEST_SETTINGS = 64 * 1024


@dataclass
class DataFiles:
    workspace: Workspace
    findings: Findings
    files: dict[tuple[Home | None, Path], BundledFile] = field(default_factory=dict)
    folders: set[Path] = field(default_factory=set)  # The code writes into these.
    _inferred_bytes: int = 0

    def add(self, file: Path, home: Home | None, site: Site, why: str) -> None:
        self.files[home, file] = BundledFile(file, home)
        self.findings.link(site, f"file:{file}", why)

    def infer(self, files: Iterable[Path], home: Home | None, site: Site) -> None:
        selection, ignored = self.workspace.selection, []
        for file in self._admitted(files, site):
            is_news = (home, file) not in self.files and file not in selection.included
            self.add(file, home, site, "names it")
            if is_news:
                # Stopping here spares walking a data set of a million files.
                if not self._fits(file, site):
                    return
                self._warn_of_tokens(file, site)
                ignored += [file] * (home is None and selection.is_git_ignored(file))
        if ignored:
            others = f" and {len(ignored) - 1} more" if ignored[1:] else ""
            message = f"names {self._show(ignored[0])}{others}, which git ignores; it travels"
            self.findings.report("warning", "git-ignored", site, message, SETTLE)

    def infer_if_light(
        self, files: Iterable[Path], home: Home | None, site: Site, name: str
    ) -> None:
        """What the function may well not read travels if it is small, and otherwise warns."""
        selection, light, size = self.workspace.selection, [], 0
        for file in files:
            light.append(file)
            if file not in selection.included and not selection.excludes(file):
                size += file.stat().st_size
            if size > MOST_DOUBTFUL_BYTES:
                message = f"may read {name}, which has over 10 MB and does not travel"
                self.findings.report("warning", "dynamic-path", site, message, SETTLE)
                return
        self.infer(light, home, site)

    def _admitted(self, files: Iterable[Path], site: Site) -> Iterator[Path]:
        selection = self.workspace.selection
        for file in files:
            if selection.excludes(file):
                self.findings.leave_out(site, f"file:{file}", "--exclude names it")
            elif selection.is_secret(file) and not selection.names_exactly(file):
                self.findings.leave_out(site, f"file:{file}", "it may hold secrets")
                message = f"names {self._show(file)}, which may hold secrets and does not travel"
                hint = "pass each value with --secret NAME, and say so with --exclude"
                self.findings.report("warning", "secret-file", site, message, hint)
            else:
                yield file

    def _fits(self, file: Path, site: Site) -> bool:
        had_room = self._inferred_bytes <= MOST_INFERRED_BYTES
        self._inferred_bytes += file.stat().st_size
        if had_room and self._inferred_bytes > MOST_INFERRED_BYTES:
            message = (
                f"names {self._show(file)}, with which the inferred data comes to "
                f"{self._inferred_bytes / 1e6:,.0f} MB; the limit is 100 MB"
            )
            self.findings.report("error", "large-data", site, message, SETTLE)
        return self._inferred_bytes <= MOST_INFERRED_BYTES

    def _warn_of_tokens(self, file: Path, site: Site) -> None:
        if file.stat().st_size > _LARGEST_SETTINGS:
            return
        for line, what in list(find_secrets([file.read_bytes()], thorough=False))[:1]:
            message = f"names {self._show(file)}, whose line {line} seems to hold {what}"
            hint = "pass it with --secret NAME; if it is none, say so with --include"
            self.findings.report("warning", "secret-file", site, message, hint)

    def _show(self, file: Path) -> str:
        return self.workspace.project.show(file)
