"""From the paths that the code names to the files that they mean."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from bundler.scan.data.data_files import DATA_HINT, DataFiles
from bundler.scan.data.outputs import Outputs, says_input
from bundler.scan.findings import Severity
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.layout import Home, home_of
from bundler.scan.selection import files_below
from bundler.scan.source.facts import PathUse
from bundler.scan.source.patterns import GAPS, PathPattern, before_gaps, show_pattern, to_glob
from bundler.scan.units import Unit, locate

_ON_EVERY_HOST = re.compile(r"/(dev|proc|sys|tmp|etc|usr|bin|sbin|lib\w*|var|run)(/|$)")
_LIKE_STORAGE = re.compile(r"/(scratch|work|data\w*|home|users|Users|mnt|projects?|nas|gpfs)/")


class NamedPlace(NamedTuple):
    place: Path
    site: UseSite
    path: PathUse


class DataFinder:
    """With `outputs`, it matches loosely: any file within the limit travels, except outputs."""

    def __init__(self, walk: Walk, data: DataFiles, outputs: Outputs | None = None) -> None:
        self._walk, self._data, self._outputs = walk, data, outputs
        self.computed: list[UseSite] = []  # Where a path could be any file of the project.
        self.too_large: list[NamedPlace] = []
        self.written: set[Path] = set()
        self._project, self._findings = walk.workspace.project, walk.findings
        self._here = set(os.listdir(self._project.cwd))
        self._code: set[Path] = set()
        self._matched: dict[Path, list[str]] = {}

    def note_writes(self, units: list[Unit]) -> None:
        self._code.update(unit.file for unit in units)
        for unit in units:
            writes = (path for path in unit.facts.paths if path.use in ("write", "mkdir"))
            self.written.update(filter(None, (self._locate(path, unit) for path in writes)))
        if self._outputs:
            self._outputs.written |= self.written
            for unit in units:
                for path in filter(lambda path: self._may_exist(path.pattern), unit.facts.paths):
                    place = (
                        self._locate(path, unit) if path.use in ("text", "path", "mkdir") else None
                    )
                    if place and os.path.exists(place := before_gaps(place)):
                        self._outputs.claim(path.key, place, unit.site(path.line))

    def follow_units(self, units: list[Unit]) -> None:
        for unit in units:
            for path in dict.fromkeys([*unit.facts.paths, *self._imported_paths(unit)]):
                self.follow(unit, path)

    def follow(self, unit: Unit, path: PathUse) -> None:
        if path.use in ("prepend", "append", "modules"):
            return
        if path.pattern.start == "absolute":
            self.note_absolute(path, unit.site(path.line or None))
            return
        is_plausible = path.use not in ("text", "path") or self._may_exist(path.pattern)
        place = self._locate(path, unit) if is_plausible else None
        home = self._home_of(place, unit) if place and path.pattern.is_relative_to_code else None
        if place is None or (home and not place.is_relative_to(home.folder)):
            return
        if path.use == "mkdir" or path.is_base:
            self._keep_folder(place, home)
        elif path.use == "write" or (path.is_assigned and place in self.written):
            self._keep_folder(place.parent, home)
        else:
            self._follow_input(unit, path, place, home)

    def _follow_input(self, unit: Unit, path: PathUse, place: Path, home: Home | None) -> None:
        site = unit.site(path.line or None)
        is_uncertain = place in self.written and path.use != "read"
        files: Iterable[Path] = ()
        if GAPS.search(str(place)):
            # `f"{name}.csv"` may be a file's name, or only a label.
            is_uncertain |= path.use == "text" and path.pattern.starts_with_gap
            files = self._matches(place, path, site)
        elif os.path.isfile(place):
            files = [place]
        elif os.path.isdir(place) and not self._surrounds_code(place, unit):
            is_uncertain |= path.use == "text" and "/" not in path.pattern.rest
            self._keep_folder(place, home)
            files = files_below(place)
        elif (
            path.use == "read"
            and not os.path.exists(place)
            and not self._is_made_or_excluded(place)
        ):
            message = f"reads {self._project.show(place)}, which does not exist here"
            hint = "if the job, --mount or an earlier job supplies it, say so with --exclude"
            self._findings.report("warning", "missing-file", site, message, hint)
        # A module travels by being imported, and not by a word or a pattern that happens to fit.
        takes_code = not is_uncertain and not GAPS.search(str(place))
        data = (f for f in files if f not in self._code and (takes_code or f.suffix != ".py"))
        if self._outputs and self._walk.workspace.project.root / ".git" in (place, *place.parents):
            return
        if self._outputs:
            self._follow_loosely(self._outputs, data, NamedPlace(place, site, path), home)
        elif is_uncertain:
            self._data.infer_if_small(data, home, site, show_pattern(self._project.show(place)))
        else:
            self._data.infer(data, home, site)

    def _follow_loosely(
        self, outputs: Outputs, files: Iterable[Path], named: NamedPlace, home: Home | None
    ) -> None:
        path = named.path
        if path.use != "read" and not says_input(path.key):
            # `f"{name}.csv"` could match anything, so skip files that look like outputs.
            is_output = outputs.may_hold if path.pattern.starts_with_gap else outputs.holds
            files = (file for file in files if not is_output(file))
        found = self._data.within_limit(files)
        if found is None:
            self.too_large.append(named)
        else:
            self._data.infer(found, home, named.site)

    def _locate(self, path: PathUse, unit: Unit) -> Path | None:
        return locate(path.pattern, unit, self._walk.units, self._walk.workspace)

    def _may_exist(self, pattern: PathPattern) -> bool:
        """Most strings are no paths, and their first part says so cheaply."""
        first = pattern.rest.partition("/")[0]
        if pattern.is_relative_to_code or GAPS.match(first):
            return True
        if first in self._here or first in (".", ".."):
            return True
        start = GAPS.split(first)[0]
        return start != first and any(name.startswith(start) for name in self._here)

    def _home_of(self, place: Path, unit: Unit) -> Home | None:
        workspace, roots = self._walk.workspace, self._walk.relative_roots
        home = home_of(workspace, unit.file, roots)
        is_beside = home and place.is_relative_to(home.folder)
        return home if is_beside else home_of(workspace, place, roots) or home

    def _imported_paths(self, unit: Unit) -> Iterator[PathUse]:
        """Another module's path constants, where this one uses them whole."""
        for statement in unit.facts.imports:
            home = self._walk.units.get(GraphNode.module(unit.absolute(statement.module) or ""))
            if home is None or not statement.need:
                continue
            for name in filter(home.facts.constants.__contains__, statement.names):
                constant = f"{statement.module}.{name}"
                used = (path.pattern for path in unit.facts.paths)
                if not any(p.start == "constant" and p.name.startswith(constant) for p in used):
                    yield PathUse(PathPattern("constant", constant, ""), statement.line, "text")

    def _matches(self, pattern: Path, path: PathUse, site: UseSite) -> Iterator[Path]:
        fixed = before_gaps(pattern)
        rest = str(pattern.relative_to(fixed))
        if self._project.cwd.is_relative_to(fixed) and not GAPS.sub("", rest).strip("/."):
            # It could be any file of the project.
            if path.pattern.is_relative_to_code and not self._walk.workspace.content.include:
                message = "builds a path whose file name is computed"
                self.computed.append(site)
                severity: Severity = (
                    "warning" if self._walk.workspace.scope == "minimal" else "minor"
                )
                self._findings.report(severity, "dynamic-path", site, message, DATA_HINT)
            return
        if pattern not in self._matched:
            self._matched[pattern] = sorted(
                glob.glob(to_glob(rest), root_dir=fixed, recursive=True)
            )
        for name in self._matched[pattern]:
            yield from files_below(fixed / name)

    def note_absolute(self, path: PathUse, site: UseSite) -> None:
        text = show_pattern(path.pattern.rest)
        names = "names" if site.file else "the command names"
        is_path = path.use != "text" or _LIKE_STORAGE.match(text) or os.path.isfile(text)
        if is_path and Path(text).is_relative_to(self._project.root):
            # The path itself stays out of the message, and so out of the manifest.
            message = f"{names} {self._project.show(Path(text))} by its absolute path here"
            hint = "write it relative to the project or to __file__, and it travels"
            self._findings.report("warning", "absolute-path", site, message, hint)
        elif is_path and not _ON_EVERY_HOST.match(text) and len(text.strip("/~*")) > 1:
            message = f"{names} {text}, which is expected on the host"
            self._findings.report("note", "host-path", site, message)

    def _keep_folder(self, folder: Path, home: Home | None) -> None:
        if home is None:
            self._data.keep_folder(before_gaps(folder))

    def _surrounds_code(self, folder: Path, unit: Unit) -> bool:
        around = (unit.file, self._project.cwd, *self._walk.relative_roots)
        is_package = folder / "__init__.py" in self._code
        return is_package or any(path.is_relative_to(folder) for path in around)

    def _is_made_or_excluded(self, file: Path) -> bool:
        is_made = any(file.is_relative_to(written) for written in self.written)
        return is_made or self._walk.workspace.selection.excludes(file)
