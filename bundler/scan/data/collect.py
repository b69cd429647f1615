"""Follows every mention of a path to its places, and offers those to the policy."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from bundler.scan.data.code_mentions import CodeMentions
from bundler.scan.data.configs import (
    follow_config,
    follow_target,
    is_config,
    may_be_settings,
    strings_in_config,
)
from bundler.scan.data.matches import Match, roles_of
from bundler.scan.data.mentions import (
    Origin,
    PathMention,
    mentions_in,
    names_anything,
    patterns_of,
    places_of,
)
from bundler.scan.data.pickles import follow_pickle
from bundler.scan.data.policy import DataFiles, Evidence
from bundler.scan.data.roles import Roles
from bundler.scan.entries.command import ProgramArgument
from bundler.scan.entries.invocation import ANCHOR
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.processes import Processes
from bundler.scan.roots import Extras, complete_walk
from bundler.scan.source.facts import Necessity, PathUse
from bundler.scan.source.patterns import GAP, GAPS, before_gaps, show_pattern
from bundler.scan.units import Unit
from bundler.scan.variables import VariableUses
from bundler.scan.workspace import Workspace

_DOTTED = re.compile(r"[A-Za-z_]\w*(\.\w+)*")
_NUMBERS = re.compile(r"[-+\d.e,\s\[\]()]*")
_MOST_EVIDENCE = {Origin.WIDENED_CONFIG: Evidence.WORD, Origin.OTHER_CONFIG: Evidence.PATH}


class Collector:
    """Repeats until nothing is new: a pickle or a config names modules, which name more data."""

    def __init__(
        self, workspace: Workspace, findings: Findings, processes: Processes, extras: Extras
    ) -> None:
        self._workspace, self._project, self._findings = workspace, workspace.project, findings
        self._processes, self._extras = processes, extras
        self.data, self.roles = DataFiles(workspace, findings), Roles(workspace.parser)
        self.variables = VariableUses(workspace, extras.job.env)
        self._main = processes.main_walk()
        # Modules that only a string names get their own walk, since the job may not need them.
        self.optional = Walk(self._main.workspace, findings.quiet(), units=dict(self._main.units))
        self.optional.relative_roots = self._main.relative_roots
        self.matches: list[Match] = []
        self.absent: list[tuple[PathMention, Path]] = []  # Files that the code is sure to read.
        self.written: set[Path] = set()
        self.globs: set[Path] = set()
        self.on_host: list[tuple[PathMention, Path]] = []  # Absolute, and outside the project.
        self.computed: list[UseSite] = []  # Where a path could be any file of the project.
        self.first_given: UseSite | None = None  # Of a file that the code does not name.
        self.overridden: set[str] = set()  # The keys of the command and of its configs.
        self._unmatched: list[PathMention] = []
        self._by_name = bool(extras.commands) and workspace.scope != "minimal"
        self._followed: set[tuple[Path, GraphNode]] = set()
        self._seen: set[tuple[ProgramArgument, Origin]] = set()
        self._configs: dict[Path, Origin] = {}
        self._opened: set[Path] = set()
        self._code: set[Path] = set()
        self._words: set[str] = set()  # Each part of each path that the job spells out.

    def collect(self) -> None:
        root, cwd = self._findings.root, self._project.cwd
        self._add_included()
        for text, key in self._extras.global_texts.items():
            self._follow_string(ProgramArgument(key, text, root, cwd), Origin.CODE)
        self.run()

    def run(self) -> None:
        before = None
        while before != (before := (len(self._followed), len(self.data.files), len(self._seen))):
            new = [
                (walk, self._new_units(walk)) for walk in (*self._processes.walks, self.optional)
            ]
            for walk, units in new:
                self.roles.add(units)
                self.variables.read_code(walk, units)
            # What the command gives goes first, so that a default cannot use up the limit.
            self._follow_given()
            for walk, units in new:
                self._follow_code(walk, units)
            self._follow_names()
            for match in self.matches:
                self._offer(match)
            self._open_files()
            self._processes.run()
            complete_walk(self.optional)

    def match_names(self) -> None:
        """From now on `dataset = "small"` may mean `data/small`, however the code joins the two."""
        self._by_name = True
        for walk in self._processes.walks:
            mentions = CodeMentions(walk)
            for unit in walk.units.values():
                for path in unit.facts.paths:
                    is_name = path.key or "." in path.pattern.rest or "/" in path.pattern.rest
                    if is_name and path.pattern.start == "cwd" and path.key not in self.overridden:
                        self._unmatched.append(mentions.mention(unit, path))
        self.run()

    def skip_opening(self, files: list[Path]) -> None:
        """Does not look for modules in these files: widening added them, and no code names them."""
        self._opened.update(files)

    def follow_config(self, file: Path, cwd: Path, origin: Origin) -> None:
        if self._configs.get(file, -1) < origin and self._workspace.scope != "minimal":
            self._configs[file] = origin
            for key, text, line in strings_in_config(file):
                site = UseSite(GraphNode.file(file), file, line)
                self._follow_string(ProgramArgument(key, text, site, cwd), origin)

    def _new_units(self, walk: Walk) -> list[Unit]:
        cwd = walk.workspace.project.cwd
        units = [unit for unit in walk.units.values() if (cwd, unit.node) not in self._followed]
        self._followed.update((cwd, unit.node) for unit in units)
        self._code.update(unit.file for unit in units)
        return units

    def _add_included(self) -> None:
        root, code = self._findings.root, {unit.file for unit in self._processes.units}
        for file, pattern in self._workspace.selection.included.items():
            if file not in code:
                self.data.add_checked(file, Evidence.PATH, root, f"--include {pattern}")
                self.data.used.add(file)

    def _follow_given(self) -> None:
        commands, root, cwd = self._processes.commands, self._findings.root, self._project.cwd
        for file, site in commands.files.items():
            if (None, file) not in self.data.files:
                self.data.add_checked(file, Evidence.INPUT, site, "names it")
        for folder in commands.folders:
            self.data.keep_folder(folder)
        self.variables.read_commands(commands, self._extras.commands)
        given = [*commands.arguments]
        for text, holder in self._extras.argument_texts.items():
            given.append(ProgramArgument(holder.split()[-1].strip("'"), text, root, cwd))
        given += (ProgramArgument(*each, root, cwd) for each in self.variables.values().items())
        for argument in given:
            self._follow_string(argument, Origin.COMMAND)

    def _follow_string(self, argument: ProgramArgument, origin: Origin) -> None:
        if (argument, origin) in self._seen:
            return
        self._seen.add((argument, origin))
        if origin >= Origin.CONFIG:
            self.overridden.add(argument.key.rpartition(".")[2])
        for index, mention in enumerate(mentions_in(argument, origin)):
            if origin >= Origin.OTHER_CONFIG:
                self._words.update(mention.text.split("/"))
            if not self._match_string(mention):
                self._unmatched.append(mention)
            elif not index:
                return

    def _match_string(self, mention: PathMention) -> bool:
        """Says whether it is a path whose place is now known."""
        patterns = list(patterns_of(mention, self._project.root))
        if not re.search(r"\w", mention.text) or names_anything(patterns[0], mention.cwd):
            # A function that is given the project's own folder may read any of it.
            is_given = mention.origin is Origin.COMMAND and not self._extras.commands
            self.computed += [mention.site] * (is_given and patterns[0] == mention.cwd)
            return True
        patterns = [each for each in patterns if not names_anything(each, mention.cwd)]
        most = _MOST_EVIDENCE.get(mention.origin, Evidence.INPUT)
        is_absolute = mention.text.startswith(("/", "~"))
        if any(self._match(mention, pattern, most, is_absolute) for pattern in patterns):
            return True
        place = self._project.inner_path(patterns[0]) if is_absolute else patterns[0]
        if place and mention.origin >= Origin.CODE and "/" in mention.text:
            self._keep_folder_for(place)  # It may be a file that the job is to write.
        return is_absolute

    def _follow_code(self, walk: Walk, units: Iterable[Unit]) -> None:
        mentions = CodeMentions(walk)
        for unit in units:
            self._words.update(w for p in unit.facts.paths for w in p.pattern.rest.split("/"))
            for mention, pattern, path in mentions.of(unit):
                # This job may give the setting another value, also in code that it executes.
                is_replaced = path.key in self.overridden - {""} or unit.facts.dynamic_code
                is_doubtful = is_replaced or walk is self.optional
                self._match_code(mention, pattern, path, is_doubtful=bool(is_doubtful))

    def _match_code(
        self, mention: PathMention, pattern: Path, path: PathUse, is_doubtful: bool
    ) -> None:
        is_absolute = path.pattern.start == "absolute"
        is_output = path.use in ("write", "mkdir")
        if names_anything(pattern, mention.cwd):
            is_chosen = path.pattern.is_relative_to_code and pattern != before_gaps(pattern)
            self.computed += [mention.site] * (path.use == "list" or (is_chosen and not is_output))
            return
        inside = self._project.inner_path(pattern) if is_absolute else pattern
        if inside and mention.home is None and (is_output or path.is_base):
            is_folder = path.use != "write" and not os.path.isfile(inside)
            self._keep_folder_for(inside / "_" if is_folder else inside)
        if inside and mention.home is None and path.use == "list" and GAPS.search(str(inside)):
            self.globs.add(inside)
        self.written.update([pattern] * is_output)
        most = Evidence.PATH if is_doubtful else Evidence.INPUT
        if path.is_base or self._match(mention, pattern, most, is_absolute):
            return
        if path.use == "read" and not GAPS.search(str(pattern)):
            self.absent.append((mention, pattern))
        may_lead_out = mention.home is None and ".." in path.pattern.rest
        if may_lead_out and "write" in roles_of(mention, self.roles):
            self._keep_folder_for(pattern)  # Outputs beside the project must be pulled too.

    def _match(
        self, mention: PathMention, pattern: Path, most: Evidence, is_absolute: bool
    ) -> bool:
        if is_absolute and mention.origin is Origin.WIDENED_CONFIG:
            return True
        if is_absolute:
            inside = self._project.inner_path(pattern)
            if inside is None or self._extras.job.workdir:
                self.on_host.append((mention, pattern))
                return True
            pattern = inside
        if self._workspace.selection.is_data(pattern):
            return True
        has_stems = "/" in mention.text and not mention.node
        places = places_of(pattern, self._workspace.files, has_stems)
        if places := [place for place in places if self._is_data(place, pattern, mention)]:
            self.matches.append(Match(mention, pattern, places, most))
            self._offer(self.matches[-1])
        return bool(places) or os.path.exists(pattern)

    def _is_data(self, place: Path, pattern: Path, mention: PathMention) -> bool:
        """A module travels by being imported, and so does not bring the folder around it."""
        if mention.cwd.is_relative_to(place) or place in self.variables.dotenv_files:
            return False
        if mention.use == "list" or mention.origin >= Origin.CONFIG:
            return True
        is_around = mention.site.file and mention.site.file.is_relative_to(place)
        is_package = place / "__init__.py" in self._code or place in self._main.relative_roots
        is_module = place in self._code or (place.suffix == ".py" and place != pattern)
        return not (is_around or is_package or is_module)

    def _follow_names(self) -> None:
        while self._by_name and self._unmatched:
            mentions, self._unmatched = self._unmatched, []
            for mention in mentions:
                self._follow_name(mention)

    def _follow_name(self, mention: PathMention) -> None:
        text = mention.text.rpartition(GAP)[2].strip("/").removeprefix("./")
        is_chosen = mention.origin >= Origin.CONFIG
        is_dotted = _DOTTED.fullmatch(text) and ("." in text or is_chosen)
        if is_dotted and self.optional.workspace.finder.find(text.partition(".")[0]):
            why = "names it in a string"
            follow_target(self.optional, text, mention.site, why, Necessity.OPTIONAL)
        if mention.origin < Origin.CODE or _NUMBERS.fullmatch(text) or ANCHOR in text:
            return
        inventory, exact = self._workspace.files, mention.cwd / text
        places = [p for p in inventory.named(text) if p != exact and self._is_data(p, p, mention)]
        for place in places:
            # The rest of its path must come from somewhere too.
            folders = place.parents[text.count("/") :]
            unknown = (f for f in folders if f.name not in self._words and not self._has_code(f))
            most = Evidence.INPUT if is_chosen and len(places) == 1 else Evidence.PATH
            most = Evidence.WORD if next(unknown, None) else most
            if is_chosen or (most > Evidence.WORD and place not in inventory.tracked):
                self.matches.append(Match(mention, place, [place], most, is_by_name=True))
                self._offer(self.matches[-1])

    def _has_code(self, folder: Path) -> bool:
        is_above = self._project.cwd.is_relative_to(folder)
        return is_above or any(file.is_relative_to(folder) for file in self._code)

    def _offer(self, match: Match) -> None:
        mention, evidence = match.mention, match.judge(self.roles)
        if match.evidence is not None and evidence <= match.evidence:
            return
        match.evidence = evidence
        why = "names it"
        if match.is_by_name:
            why = f"may mean it by {show_pattern(mention.text)!r:.60}"
        if evidence is not Evidence.WORD and mention.home is None:
            is_folder = os.path.isdir(match.pattern)
            self._keep_folder_for(match.pattern / "_" if is_folder else match.pattern)
        if evidence is Evidence.OUTPUT:
            return
        count, place = len(self.data.files), match.places[0]
        is_named = mention.origin is Origin.COMMAND and not mention.site.file
        is_one_file = place == match.pattern and not match.is_by_name and os.path.isfile(place)
        if is_named and is_one_file and evidence is Evidence.INPUT and not self._excludes(place):
            # The user has asked for this very file, whatever its size.
            is_sent = self.data.add_checked(place, evidence, mention.site, why)
            sent: list[Path] | None = [place] * is_sent
        else:
            sent = self.data.offer(match.places, evidence, mention.site, why, mention.home)
        match.is_too_large = sent is None
        self.data.used.update(sent or () if evidence > Evidence.WORD else ())
        if mention.origin >= Origin.CONFIG and len(self.data.files) > count:
            self.first_given = self.first_given or mention.site
        self._look_into(match, sent or [])

    def _excludes(self, file: Path) -> bool:
        return self._workspace.selection.excludes(file)

    def _keep_folder_for(self, pattern: Path) -> None:
        """The deepest folder above it that exists here."""
        folder = before_gaps(pattern.parent)
        self.data.keep_folder(next(filter(os.path.isdir, (folder, *folder.parents))))

    def _look_into(self, match: Match, files: list[Path]) -> None:
        mention = match.mention
        # A guess from a config is too weak to make more guesses from.
        is_exact = mention.origin is Origin.CONFIG and not match.is_by_name
        is_chosen = mention.origin is Origin.COMMAND or is_exact
        for file in files if mention.origin is not Origin.CODE else ():
            if file.suffix == ".py" and is_chosen:
                self.optional.take_script(file, mention.site, "names it")
            if is_chosen and file in match.places and may_be_settings(file):
                self.follow_config(file, mention.cwd, Origin.CONFIG)
            elif is_config(file):
                self.follow_config(file, mention.cwd, min(mention.origin, Origin.OTHER_CONFIG))

    def _open_files(self) -> None:
        for file in sorted({file for _, file in self.data.files} - self._opened):
            self._opened.add(file)
            # For a command, a whole folder of configs travels, and most of them go unused.
            is_asked_for = (
                self._findings.root.node,
                GraphNode.file(file),
            ) in self._findings.reasons
            walk = self._main if is_asked_for or not self._extras.commands else self.optional
            follow_pickle(walk, file)
            follow_config(walk, file)
            if is_config(file):
                self.variables.read_text(file)
                if file not in self._configs:
                    origin = Origin.CONFIG if self._is_named(file) else Origin.OTHER_CONFIG
                    self.follow_config(file, self._main.workspace.project.cwd, origin)

    def _is_named(self, file: Path) -> bool:
        is_included = file in self._workspace.selection.included
        return is_included or any(match.pattern == file for match in self.matches)
