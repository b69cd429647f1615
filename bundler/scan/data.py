"""Finds the data files that the code names."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bundler.scan.findings import Site
from bundler.scan.imports import Unit, Walk
from bundler.scan.layout import Cargo, Home, home_of
from bundler.scan.secrets import find_secrets
from bundler.scan.selection import files_below
from bundler.scan.source.facts import ANY_DEPTH, GAP, IMPORTED, PathUse
from bundler.scan.source.names import absolute

MOST_INFERRED_BYTES = 100_000_000
MOST_DOUBTFUL_BYTES = 10_000_000
_SETTLE = "send it with --include, leave it with --exclude, or link the host's copy with --mount"
_LARGEST_SETTINGS = 64 * 1024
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
        if path.use in ("text", "path") and not self._may_exist(path.text):
            return
        place = self.walk.locate(path.text, unit)
        if place is None or path.use in ("prepend", "append", "modules"):
            return
        home = self._home_of(place, unit) if path.text.startswith("\0") else None
        if home and not place.is_relative_to(home.folder):
            return
        is_written = str(place) in self._written
        if path.use in ("write", "mkdir") or path.is_base or (path.is_assigned and is_written):
            self._keep_folder(place if path.use == "mkdir" or path.is_base else place.parent, home)
            return
        is_doubtful = is_written and path.use != "read"
        if _GAPS.search(str(place)):
            # `f"{name}.csv"` may be a file's name, or only a label.
            is_doubtful |= path.use == "text" and path.text[0] == GAP
            files = self._matches(place, path, site)
        elif os.path.isdir(place) and not self._surrounds_code(place, unit):
            is_doubtful |= path.use == "text" and "/" not in path.text
            if is_doubtful and any(file.is_relative_to(place) for file in self._code):
                return
            self._keep_folder(place, home)
            files = list(files_below(place))
        else:
            files = [place] * os.path.isfile(place)
        if path.use == "read" and not os.path.exists(place) and not self._is_settled(place):
            message = f"reads {self._show(place)}, which does not exist here"
            hint = "if the job makes it or --mount brings it, say so with --exclude"
            self.walk.findings.report("warning", "missing-file", site, message, hint)
        if not is_doubtful or self._is_light(files, place, site):
            self._infer(files, home, site)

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

    def _home_of(self, place: Path, unit: Unit) -> Home | None:
        workspace, roots = self.walk.workspace, self.walk.relative_roots
        home = home_of(workspace, unit.file, roots)
        is_beside = home and place.is_relative_to(home.folder)
        return home if is_beside else home_of(workspace, place, roots) or home

    def _borrowed_paths(self, unit: Unit) -> Iterator[PathUse]:
        """Another module's path constants, where this one uses them whole."""
        package = unit.module.package if unit.module else ""
        for statement in unit.facts.imports:
            home = self.walk.units.get(f"module:{absolute(statement.module, package)}")
            if home is None or not statement.need or not home.facts.constants:
                continue
            for name in filter(home.facts.constants.__contains__, statement.names):
                text = f"{IMPORTED}{statement.module}.{name}"
                if not any(path.text.startswith(text) for path in unit.facts.paths):
                    yield PathUse(text, statement.line, "text")

    def _matches(self, pattern: Path, path: PathUse, site: Site) -> list[Path]:
        fixed = Path(_GAPS.split(str(pattern))[0] + "_").parent
        rest, workspace = str(pattern.relative_to(fixed)), self.walk.workspace
        if workspace.project.cwd.is_relative_to(fixed) and not _GAPS.sub("", rest).strip("/."):
            # It could be any file of the project.
            if path.text.startswith("\0") and not workspace.content.include:
                message = "builds a path whose file name is computed"
                self.walk.findings.report("warning", "dynamic-path", site, message, _SETTLE)
            return []
        wildcards = re.sub(f"{GAP}+", "*", glob.escape(rest)).replace(ANY_DEPTH, "**")
        names = sorted(glob.glob(wildcards, root_dir=fixed, recursive=True))
        files = (file for name in names for file in files_below(fixed / name))
        return [file for file in files if file.suffix != ".py" or path.use == "script"]

    def _is_light(self, files: list[Path], place: Path, site: Site) -> bool:
        """What the function may well not read travels if it is small, and otherwise warns."""
        selection = self.walk.workspace.selection
        unsettled = (f for f in files if f not in selection.included and not selection.excludes(f))
        size = sum(file.stat().st_size for file in unsettled)
        if size > MOST_DOUBTFUL_BYTES:
            name = _GAPS.sub("*", self._show(place))
            message = f"may read {name}, which has {size / 1e6:,.0f} MB and does not travel"
            self.walk.findings.report("warning", "dynamic-path", site, message, _SETTLE)
        return size <= MOST_DOUBTFUL_BYTES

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
                    self._warn_of_tokens(file, site)
                    ignored += [file] * (home is None and selection.is_git_ignored(file))
        if ignored:
            others = f" and {len(ignored) - 1} more" if ignored[1:] else ""
            message = f"names {self._show(ignored[0])}{others}, which git ignores; it travels"
            findings.report("warning", "git-ignored", site, message, _SETTLE)

    def _warn_of_tokens(self, file: Path, site: Site) -> None:
        if file.stat().st_size < _LARGEST_SETTINGS:
            for line, what in itertools.islice(
                find_secrets([file.read_bytes()], thorough=False), 1
            ):
                message = f"names {self._show(file)}, whose line {line} seems to hold {what}"
                hint = "pass it with --secret NAME; if it is none, say so with --include"
                self.walk.findings.report("warning", "secret-file", site, message, hint)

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
        return (
            is_made or bool(_GAPS.search(str(file))) or self.walk.workspace.selection.excludes(file)
        )

    def _is_in_project(self, text: str) -> bool:
        return Path(text).is_relative_to(self.walk.workspace.project.root)

    def _show(self, file: Path) -> str:
        return self.walk.workspace.project.show(file)
