"""Collects the files that travel beside the code: included, inferred, or named by a string."""

from __future__ import annotations

import os
from pathlib import Path

from bundler.scan.data.configs import follow_config, is_config
from bundler.scan.data.data_files import DATA_HINT, DataFiles
from bundler.scan.data.outputs import Outputs
from bundler.scan.data.paths import DataFinder, NamedPlace
from bundler.scan.data.pickles import follow_pickle
from bundler.scan.data.strings import FoundIn, Strings
from bundler.scan.entries.command import ProgramArgument
from bundler.scan.findings import Findings, Severity
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.processes import Processes
from bundler.scan.roots import Extras, complete_walk
from bundler.scan.selection import files_below
from bundler.scan.source.facts import Facts, Necessity, PathUse
from bundler.scan.source.patterns import GAP, PathPattern, show_pattern
from bundler.scan.units import Unit
from bundler.scan.workspace import Workspace

_MOST_LISTED = 5


class Collector:
    """Repeats until nothing is new: a pickle or a config names modules, which name more data."""

    def __init__(
        self, workspace: Workspace, findings: Findings, processes: Processes, extras: Extras
    ) -> None:
        self._workspace, self._findings = workspace, findings
        self._processes, self._extras = processes, extras
        self.data, self.outputs = (
            DataFiles(workspace, findings),
            Outputs(workspace, extras.commands),
        )
        self._main = processes.main_walk()
        # Modules that only a string names get their own walk, since the job may not need them.
        self.optional = Walk(self._main.workspace, findings.quiet(), units=dict(self._main.units))
        self.optional.relative_roots = self._main.relative_roots
        self.strings = Strings(self.optional, self.data, self.outputs)
        self.strings.is_loose = bool(extras.commands) and workspace.scope != "minimal"
        self._finders: dict[int, DataFinder] = {}
        self._followed: set[tuple[Path, GraphNode]] = set()
        self._opened: set[Path] = set()

    @property
    def computed_paths(self) -> list[UseSite]:
        return [site for walk in self._processes.walks for site in self._finder(walk).computed]

    def collect(self) -> None:
        self._add_included()
        holder = Unit(self._findings.root.node, self._workspace.project.cwd / "_", b"", Facts())
        for text in self._extras.global_texts:
            self._finder(self._main).follow(holder, PathUse(PathPattern.parse(text), 0, "text"))
        self.run()

    def run(self) -> None:
        before = None
        while before != (before := (len(self._followed), len(self.data.files))):
            walks = (*self._processes.walks, self.optional)
            new = [(walk, self._new_units(walk)) for walk in walks]
            self.outputs.learn_from(unit for _, units in new for unit in units)
            for walk, units in new:
                self._finder(walk).note_writes(units)
            # What the command names goes first, so that a default cannot use up the limit.
            self._follow_commands()
            for walk, units in new:
                self._finder(walk).follow_units(units)
            self._follow_arguments()
            self._open_files()
            self._processes.run()
            complete_walk(self.optional)

    def match_loosely(self) -> None:
        """From now on `dataset = "small"` may mean `data/small`, however the code joins the two."""
        if not self.strings.is_loose:
            self.strings.restart_loosely()
            self._opened.clear()
            self.run()
        for walk in self._processes.walks:
            for unit in walk.units.values():
                for path in unit.facts.paths:
                    text = path.pattern.text
                    is_overridden = path.key and path.key in self.strings.keys
                    is_name = path.key or "." in text or "/" in text
                    if path.use in ("text", "path", "read") and is_name and not is_overridden:
                        site, cwd = unit.site(path.line), walk.workspace.project.cwd
                        self.strings.follow(
                            ProgramArgument(path.key, text, site, cwd), FoundIn.CODE
                        )

    def skip_opening(self, files: list[Path]) -> None:
        """Does not look for modules in these files: widening added them, and no code names them."""
        self._opened.update(files)

    def report(self) -> None:
        for walk in self._processes.walks:
            for named in self._finder(walk).too_large:
                self._report_too_large(named, walk)
        self._check_arguments()
        self._report_outputs()

    def _report_outputs(self) -> None:
        names = set(self.outputs.omitted_names)
        for place, site in self.outputs.places.items():
            left = (f for f in files_below(place) if (None, f) not in self.data.files)
            if any(map(self.outputs.holds, left)):
                names.add(self._workspace.project.show(place))
                self._findings.leave_out(site, GraphNode.file(place), "it holds earlier outputs")
        if names:
            more = " and more" if len(names) > _MOST_LISTED else ""
            listed = ", ".join(sorted(names)[:_MOST_LISTED]) + more
            message = f"earlier outputs stay home: {listed}; --include any that the job reads"
            self._findings.report("note", "earlier-output", self._findings.root, message)

    def _finder(self, walk: Walk) -> DataFinder:
        if id(walk) not in self._finders:
            is_optional = walk is self.optional
            is_loose = is_optional or (self._extras.commands and self._workspace.scope != "minimal")
            data = self.data.quiet() if is_optional else self.data
            self._finders[id(walk)] = DataFinder(walk, data, self.outputs if is_loose else None)
        return self._finders[id(walk)]

    def _new_units(self, walk: Walk) -> list[Unit]:
        cwd = walk.workspace.project.cwd
        units = [unit for unit in walk.units.values() if (cwd, unit.node) not in self._followed]
        self._followed.update((cwd, unit.node) for unit in units)
        return units

    def _follow_commands(self) -> None:
        commands = self._processes.commands
        for file, site in commands.files.items():
            self.data.add_named(file, site)
        for folder in commands.folders:
            self.data.keep_folder(folder)
        for argument in commands.arguments:
            if argument.text.startswith(("/", "~")):
                self._finder(self._main).note_absolute(
                    PathUse(PathPattern.parse(argument.text), 0, "text"), argument.site
                )
            else:
                self.strings.follow(argument, FoundIn.COMMAND)

    def _follow_arguments(self) -> None:
        root, cwd = self._findings.root, self._workspace.project.cwd
        for text, holder in self._extras.argument_texts.items():
            if self._workspace.scope != "minimal" and GAP not in text:
                key = holder.split()[-1].strip("'")
                self.strings.follow(ProgramArgument(key, text, root, cwd), FoundIn.COMMAND)

    def _open_files(self) -> None:
        for file in sorted({file for _, file in self.data.files} - self._opened):
            self._opened.add(file)
            # For a command, a whole folder of configs travels, and most of them go unused.
            walk = (
                self.optional
                if self._extras.commands and not self._is_asked_for(file)
                else self._main
            )
            follow_pickle(walk, file)
            follow_config(walk, file)
            is_unread = is_config(file) and not self.strings.has_read(file)
            if is_unread and self._workspace.scope != "minimal":
                self.strings.follow_config(file, self._main.workspace.project.cwd, FoundIn.CONFIG)

    def _is_asked_for(self, file: Path) -> bool:
        return (self._findings.root.node, GraphNode.file(file)) in self._findings.reasons

    def _add_included(self) -> None:
        workspace, findings = self._workspace, self._findings
        selection, root = workspace.selection, findings.root
        code = {unit.file for unit in self._processes.units}
        for file, pattern in selection.included.items():
            if file in code:
                continue
            is_secret = selection.is_secret(file)
            caution = f"{workspace.project.show(file)} may hold secrets" if is_secret else ""
            if is_secret and not selection.names_exactly(file):
                findings.leave_out(root, GraphNode.file(file), "it may hold secrets")
                findings.report("note", "secret-file", root, f"{caution}, so {pattern} skips it")
                continue
            self.data.add(file, None, root, f"--include {pattern}")
            if is_secret:
                message = f"{caution}, and travels as --include asks"
                findings.report(
                    "warning", "secret-file", root, message, "use --secret NAME instead"
                )

    def _report_too_large(self, named: NamedPlace, walk: Walk) -> None:
        """An error only where the job is sure to read it, and nothing chooses other data."""
        place, site, path = named
        unit = walk.units.get(site.node)
        shown = show_pattern(self._workspace.project.show(place))
        is_replaced = path.key in self.strings.keys - {""} or (unit and unit.facts.dynamic_code)
        is_chosen_from = any(file.is_relative_to(place) for _, file in self.data.files)
        is_sure = self._processes.certainty(walk).of(site.node, path.owner) is Necessity.CERTAIN
        severity: Severity = "minor" if is_replaced or is_chosen_from else "warning"
        self._findings.leave_out(site, GraphNode.file(place), "it is too large to send unasked")
        if path.use == "read" and is_sure and not is_replaced:
            message = f"reads {shown}, with which the inferred data is over the limit of 100 MB"
            self._findings.report("error", "large-data", site, message, DATA_HINT)
        else:
            message = f"may read {shown}, which has over 100 MB and does not travel"
            self._findings.report(severity, "dynamic-path", site, message, DATA_HINT)

    def _check_arguments(self) -> None:
        workspace, findings = self._workspace, self._findings
        cwd = workspace.project.cwd
        carried = [unit.file for unit in self._processes.units] + [f for _, f in self.data.files]
        for text, holder in self._extras.argument_texts.items():
            path = Path(os.path.normpath(cwd / os.path.expanduser(text)))
            if not os.path.exists(path) or cwd.is_relative_to(path) or path in self.outputs.places:
                continue
            is_carried = any(file.is_relative_to(path) for file in carried)
            is_reported = GraphNode.file(path) in findings.left_out and workspace.scope != "minimal"
            is_handled = is_reported or workspace.selection.excludes(path)
            if (os.path.isabs(text) or not is_carried) and not is_handled:
                message = f"{holder} names {text}, which exists here and does not travel"
                hint = (
                    "--include it and give a relative path; if the job needs no copy, --exclude it"
                )
                findings.report("warning", "argument-file", findings.root, message, hint)
