"""Finds the data files that the code names."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bundler.scan.findings import Site
from bundler.scan.imports import Unit, Walk
from bundler.scan.layout import Cargo, Home, home_of
from bundler.scan.selection import files_below
from bundler.scan.source.facts import ANY_DEPTH, GAP, PathUse
from bundler.scan.source.names import absolute

MOST_INFERRED_BYTES = 100_000_000
_SETTLE = "send it with --include, leave it with --exclude, or link the host's copy with --mount"
_ON_EVERY_HOST = re.compile(r"/(dev|proc|sys|tmp|etc|usr|bin|sbin|lib\w*|var|run)(/|$)")
_LIKE_STORAGE = re.compile(r"/(scratch|work|data\w*|home|users|Users|mnt|projects?|nas|gpfs)/")
_GAPS = re.compile(f"[{GAP}{ANY_DEPTH}]")


@dataclass
class Data:
    walk: Walk
    cargoes: dict[tuple[Home | None, Path], Cargo] = field(default_factory=dict)
    folders: set[Path] = field(default_factory=set)  # The code writes into these.
    _inferred: dict[Path, Site] = field(default_factory=dict)
    _written: set[str] = field(default_factory=set)
    _code: set[Path] = field(default_factory=set)
    _visited: set[str] = field(default_factory=set)

    def gather(self) -> None:
        units = self.walk.units.values()
        self._code = {unit.file for unit in units}
        self._written = {
            str(self.walk.locate(path.text, unit))
            for unit in units
            for path in unit.facts.paths
            if path.use in ("write", "mkdir")
        }
        for unit in units:
            if unit.node not in self._visited:
                self._visited.add(unit.node)
                for path in dict.fromkeys([*unit.facts.paths, *self._borrowed_paths(unit)]):
                    self.follow(unit, path)

    def add(self, file: Path, home: Home | None, site: Site, why: str) -> None:
        self.cargoes[home, file] = Cargo(file, home)
        self.walk.findings.link(site, f"file:{file}", why)

    def follow(self, unit: Unit, path: PathUse) -> None:
        site = unit.site(path.line or None)
        if path.text.startswith(("/", "~")):
            self._note_absolute(path, site)
            return
        if path.use in ("text", "path", "base") and not self._may_exist(path.text):
            return
        place = self.walk.locate(path.text, unit)
        if place is None or path.use in ("prepend", "append", "modules"):
            return
        is_anchored = path.text.startswith("\0")
        home = (
            home_of(self.walk.workspace, unit.file, self.walk.relative_roots)
            if is_anchored
            else None
        )
        if is_anchored and not (home and place.is_relative_to(home.folder)):
            home = home_of(self.walk.workspace, place, self.walk.relative_roots) or home
        if home and not place.is_relative_to(home.folder):
            return
        if path.use in ("write", "mkdir", "base"):
            self._keep_folder(place if path.use == "base" else place.parent, home)
        if _GAPS.search(str(place)):
            self._follow_pattern(place, path, unit, home)
        elif os.path.isdir(place):
            self._follow_folder(place, path, unit, home)
        elif path.use in ("write", "mkdir") or (path.use != "read" and str(place) in self._written):
            return
        elif os.path.isfile(place):
            self._infer([place], home, site)
        elif path.use == "read" and not self._is_settled(place):
            message = f"reads {self._show(place)}, which does not exist here"
            hint = "if the job makes it or --mount brings it, say so with --exclude"
            self.walk.findings.report("warning", "missing-file", site, message, hint)

    def check_size(self) -> None:
        sizes = {file: file.stat().st_size for file in self._inferred}
        if sum(sizes.values()) > MOST_INFERRED_BYTES:
            largest = max(sizes, key=lambda file: sizes[file])
            message = (
                f"names {self._show(largest)}, and the inferred data comes to "
                f"{sum(sizes.values()) / 1e6:,.0f} MB; the limit is 100 MB"
            )
            self.walk.findings.report(
                "error", "large-data", self._inferred[largest], message, _SETTLE
            )

    def _may_exist(self, text: str) -> bool:
        """Most strings are no paths, and their first part says so cheaply."""
        first = text.partition("/")[0]
        if first.startswith(("\0", GAP, ANY_DEPTH)) or first in (".", ".."):
            return True
        start = _GAPS.split(first)[0]
        return first in self._here or (
            start != first and any(n.startswith(start) for n in self._here)
        )

    @cached_property
    def _here(self) -> set[str]:
        return set(os.listdir(self.walk.workspace.project.cwd))

    def _borrowed_paths(self, unit: Unit) -> Iterable[PathUse]:
        """Another module's path constants, where this one uses them whole."""
        for statement in unit.facts.imports if unit.module else ():
            assert unit.module
            home = self.walk.units.get(f"module:{absolute(statement.module, unit.module.package)}")
            for name in statement.names if home and statement.need else ():
                assert home
                text = f"\0name:{statement.module}.{name}"
                is_extended = any(path.text.startswith(f"{text}/") for path in unit.facts.paths)
                is_base = any(
                    path.use == "base" and path.text == home.facts.constants.get(name)
                    for path in home.facts.paths
                )
                if is_base and not is_extended:
                    yield PathUse(text, statement.line, "path")

    def _follow_folder(self, folder: Path, path: PathUse, unit: Unit, home: Home | None) -> None:
        if path.use in ("write", "mkdir", "base") or self._surrounds_code(folder, unit):
            return
        if str(folder) in self._written or (path.use == "text" and "/" not in path.text):
            return
        self._keep_folder(folder, home)
        self._infer(files_below(folder), home, unit.site(path.line))

    def _follow_pattern(self, pattern: Path, path: PathUse, unit: Unit, home: Home | None) -> None:
        if path.use in ("write", "mkdir") or (path.use != "read" and str(pattern) in self._written):
            return
        site, fixed = unit.site(path.line), Path(_GAPS.split(str(pattern))[0] + "_").parent
        rest = str(pattern.relative_to(fixed))
        project = self.walk.workspace.project
        if path.use == "base" or (
            path.use == "text" and fixed == project.cwd and rest[0] in (GAP, ANY_DEPTH)
        ):
            return
        if project.cwd.is_relative_to(fixed) and not _GAPS.sub("", rest).strip("/."):
            # It could be any file of the project.
            if path.text.startswith("\0") and not self.walk.workspace.content.include:
                message = "builds a path whose file name is computed"
                self.walk.findings.report("warning", "dynamic-path", site, message, _SETTLE)
            return
        if not os.path.isdir(fixed):
            return
        wildcards = glob.escape(rest).replace(GAP, "*").replace(ANY_DEPTH, "**")
        for name in sorted(
            glob.glob(re.sub(r"\*{3,}", "*", wildcards), root_dir=fixed, recursive=True)
        ):
            files = files_below(fixed / name)
            self._infer((f for f in files if f.suffix != ".py" or rest.endswith(".py")), home, site)

    def _infer(self, files: Iterable[Path], home: Home | None, site: Site) -> None:
        selection, findings = self.walk.workspace.selection, self.walk.findings
        ignored = []
        for file in files:
            if file in self._code or file in self._inferred or file.name.endswith(".bundle.tar.gz"):
                continue
            if selection.excludes(file):
                findings.leave_out(site, f"file:{file}", "--exclude names it")
            elif selection.is_secret(file) and not selection.names_exactly(file):
                findings.leave_out(site, f"file:{file}", "it may hold secrets")
                message = f"names {self._show(file)}, which may hold secrets and does not travel"
                hint = "pass each value with --secret NAME, and say so with --exclude"
                findings.report("warning", "secret-file", site, message, hint)
            else:
                is_news = file not in selection.included
                self.add(file, home, site, "names it")
                if is_news:
                    self._inferred[file] = site
                    ignored += [file] * (home is None and selection.is_git_ignored(file))
        if ignored:
            others = f" and {len(ignored) - 1} more" if ignored[1:] else ""
            message = f"names {self._show(ignored[0])}{others}, which git ignores; it travels"
            findings.report("warning", "git-ignored", site, message, _SETTLE)

    def _note_absolute(self, path: PathUse, site: Site) -> None:
        text = _GAPS.sub("*", path.text)
        is_path = path.use != "text" or _LIKE_STORAGE.match(text) or os.path.isfile(text)
        if not is_path or (_ON_EVERY_HOST.match(text) and not self._is_in_project(text)):
            return
        if self._is_in_project(text) and path.use not in ("prepend", "append"):
            # The path itself stays out of the message, and so out of the bundle.
            message = f"names {self._show(Path(text))} by its absolute path on this machine"
            hint = "write it relative to the project or to __file__, and it travels"
            self.walk.findings.report("warning", "absolute-path", site, message, hint)
        elif len(text.strip("/~*")) > 1 and path.use not in ("prepend", "append"):
            message = f"names {text}, which is expected on the host"
            self.walk.findings.report("note", "host-path", site, message)

    def _keep_folder(self, folder: Path, home: Home | None) -> None:
        while _GAPS.search(str(folder)):
            folder = folder.parent
        root = self.walk.workspace.project.root
        if home is None and os.path.isdir(folder) and not root.is_relative_to(folder):
            self.folders.add(folder)

    def _surrounds_code(self, folder: Path, unit: Unit) -> bool:
        workspace = self.walk.workspace
        around = (unit.file, workspace.project.cwd, *self.walk.relative_roots)
        return (
            any(path.is_relative_to(folder) for path in around)
            or (folder / "__init__.py") in self._code
        )

    def _is_settled(self, file: Path) -> bool:
        is_made = any(file.is_relative_to(written) for written in self._written)
        return is_made or self.walk.workspace.selection.excludes(file)

    def _is_in_project(self, text: str) -> bool:
        return Path(text).is_relative_to(self.walk.workspace.project.root)

    def _show(self, file: Path) -> str:
        return self.walk.workspace.project.show(file)
