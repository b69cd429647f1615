"""Gathers every mention of a path or a variable, and offers the places found to the policy."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bundle_runner.formats.manifest import Variable
from bundle_runner.lazy import regex
from bundler.config.files import read_dotenv, read_text
from bundler.project.secrets import looks_secret
from bundler.project.variables import describes_machine
from bundler.scan.data import configs
from bundler.scan.data.configs import follow_pickle
from bundler.scan.data.matcher import Match, Matcher, Roles, existing_folder
from bundler.scan.data.mentions import CodeMentions, Origin, PathMention
from bundler.scan.data.policy import DataFiles, Evidence
from bundler.scan.entries.command_needs import CommandNeeds, ProgramArgument
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.processes import Processes
from bundler.scan.roots import Extras, complete_walk
from bundler.scan.source.calls import variables_in_text
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import GAP, SYMBOL, PathPattern, show_pattern
from bundler.scan.units import Unit, locate
from bundler.scan.workspace import Workspace

_DOTTED = regex(r"[A-Za-z_]\w*(\.\w+)*")
_NUMBERS = regex(r"[-+\d.e,\s\[\]()]*")
_NAME = regex(r"[A-Za-z_][\w*]*", re.ASCII)
# Where code reads a variable by a computed name or from a copy, any of these may be that name.
_NAME_BACKWARDS = regex(rb'"([A-Z0-9_]+[A-Z])"\s*[(\[]')
_READS_ALL = regex(rb"environ(\.copy|\.items|\)|\s*if\b|:|(?<=\*\*os\.environ))")
_LARGEST_TEXT = 1 << 20


class Collector:
    """Repeats until nothing is new: a pickle or a config names modules, which name more data."""

    def __init__(
        self, workspace: Workspace, findings: Findings, processes: Processes, extras: Extras
    ) -> None:
        self._workspace, self._findings = workspace, findings
        self._processes, self._extras = processes, extras
        self.data, self.roles = DataFiles(workspace, findings), Roles(workspace.parser)
        self.variables = VariableUses(workspace, extras.job.env)
        self._matcher = Matcher(workspace, self.roles, not extras.job.workdir)
        self.path_notes = self._matcher.path_notes
        self._main = processes.main_walk()
        # Modules that only a string names get their own walk, since the job may not need them.
        self.optional = Walk(self._main.workspace, findings.quiet(), units=dict(self._main.units))
        self.optional.relative_roots = self._main.relative_roots
        self.matches: list[Match] = []
        self.first_given: UseSite | None = None  # Where a command or config first adds a file.
        self.overridden: set[str] = set()  # The keys of the command and of its configs.
        self._matches_names = bool(extras.commands) and workspace.scope != "minimal"
        self._followed_units: set[tuple[Path, GraphNode]] = set()
        self._followed_strings: dict[tuple[ProgramArgument, Origin], None] = {}
        self._configs: dict[Path, Origin] = {}
        self._opened: set[Path] = set()
        self.listings: dict[Path, frozenset[Path]] = {}  # By folder or glob: the files it brings.

    def collect(self) -> None:
        root, code = self._findings.root, {unit.file for unit in self._processes.units}
        for file, pattern in self._workspace.selection.included.items():
            if file not in code:
                self.data.add_checked(file, Evidence.PATH, root, f"--include {pattern}")
                self.data.used.add(file)
        self.run()

    def run(self) -> None:
        before = None
        while before != (before := self._progress()):
            walks = (*self._processes.walks, self.optional)
            new = [(walk, self._new_units(walk)) for walk in walks]
            # What the command gives goes first, so that a default cannot use up the limit.
            self._follow_given()
            for walk, units in new:
                self._follow_code(walk, units)
            while self._matches_names and self.path_notes.unmatched:
                self._follow_name(self.path_notes.unmatched.pop(0))
            for match in self.matches:  # The new code may read what seemed only to be written.
                self._offer(match)
            self._open_files()
            self._processes.run()
            complete_walk(self.optional)
        for folder in (*self.path_notes.folders, *self._processes.commands.folders):
            self.data.keep_folder(existing_folder(folder))

    def match_names(self) -> None:
        """From now on `dataset = "small"` may mean `data/small`, however the code joins the two."""
        self._matches_names = True
        for walk in self._processes.walks:
            mentions = CodeMentions(walk)
            for unit in walk.units.values():
                for path in unit.facts.paths:
                    is_name = path.key or "." in path.pattern.rest or "/" in path.pattern.rest
                    if is_name and path.pattern.start == "cwd" and path.key not in self.overridden:
                        self.path_notes.unmatched.append(mentions.mention(unit, path))
        self.run()

    def settings(self) -> list[ProgramArgument]:
        """The strings of the command and of its configs. The command's replace a config's."""
        strings = [(each, origin) for each, origin in self._followed_strings if each.key]
        typed = {each.key for each, origin in strings if origin is Origin.COMMAND}
        chosen = (
            each
            for each, origin in strings
            if origin is Origin.COMMAND or (origin is Origin.CONFIG and each.key not in typed)
        )
        return list(chosen)

    def defaults(self) -> list[ProgramArgument]:
        """The strings that the code gives names, unless a setting has that name."""
        cwd = self._workspace.project.cwd
        given = (each for each, origin in self._followed_strings if origin is Origin.CODE)
        written = (
            ProgramArgument(path.key, path.pattern.rest, unit.site(path.line), cwd)
            for unit in self._processes.units
            for path in unit.facts.paths
            if path.key and path.pattern.start == "cwd"
        )
        return [each for each in (*given, *written) if each.key not in self.overridden]

    def skip_opening(self, files: list[Path]) -> None:
        """Does not look for modules in these files: widening added them, and no code names them."""
        self._opened.update(files)

    def follow_config(self, file: Path, cwd: Path, origin: Origin) -> None:
        if self._configs.get(file, -1) < origin and self._workspace.scope != "minimal":
            self._configs[file] = origin
            for key, text, line in configs.strings_in_config(file):
                site = UseSite(GraphNode.file(file), file, line)
                self._follow_string(ProgramArgument(key, text, site, cwd), origin)

    def _progress(self) -> tuple[int, int, int]:
        return len(self._followed_units), len(self._followed_strings), len(self.data.files)

    def _new_units(self, walk: Walk) -> list[Unit]:
        cwd = walk.workspace.project.cwd
        units = [u for u in walk.units.values() if (cwd, u.node) not in self._followed_units]
        for unit in units:
            self._followed_units.add((cwd, unit.node))
            self._matcher.learn(unit)
        self.roles.add(units)
        self.variables.read_code(walk, units)
        return units

    def _follow_given(self) -> None:
        commands, extras = self._processes.commands, self._extras
        root, cwd = self._findings.root, self._workspace.project.cwd
        for file, site in commands.files.items():
            if (None, file) not in self.data.files:
                self.data.add_checked(file, Evidence.INPUT, site, "names it", is_run=True)
        self.data.has_unguarded_path = commands.has_unguarded_path
        self.variables.read_commands(commands, extras.commands)
        named = [(label.split()[-1].strip("'"), v) for v, label in extras.argument_texts.items()]
        named += self.variables.values().items()
        for argument in (*commands.arguments, *(ProgramArgument(*n, root, cwd) for n in named)):
            self._follow_string(argument, Origin.COMMAND)
        for text, name in extras.global_texts.items():
            self._follow_string(ProgramArgument(name, text, root, cwd), Origin.CODE)

    def _follow_string(self, argument: ProgramArgument, origin: Origin) -> None:
        if (argument, origin) not in self._followed_strings:
            self._followed_strings[argument, origin] = None
            if origin >= Origin.CONFIG and argument.key:
                self.overridden.add(argument.key.rpartition(".")[2])
            self._add(self._matcher.of_string(argument, origin))

    def _follow_code(self, walk: Walk, units: Iterable[Unit]) -> None:
        mentions = CodeMentions(walk)
        origin = Origin.UNCHOSEN if walk is self.optional else Origin.CODE
        for unit in units:
            for mention, pattern, path in mentions.of(unit):
                # This job may give the setting another value, also in code that it executes.
                is_replaced = path.key in self.overridden or unit.facts.dynamic_code
                most = Evidence.PATH if is_replaced or walk is self.optional else Evidence.INPUT
                if match := self._matcher.of_code(
                    mention._replace(origin=origin), pattern, path, most
                ):
                    self._add([match])

    def _follow_name(self, mention: PathMention) -> None:
        name = mention.text.rpartition(GAP)[2].strip("/").removeprefix("./")
        is_dotted = _DOTTED.fullmatch(name) and ("." in name or mention.origin >= Origin.CONFIG)
        if is_dotted and self.optional.workspace.finder.find(name.partition(".")[0]):
            why = "names it in a string"
            configs.follow_target(self.optional, name, mention.site, why, Necessity.OPTIONAL)
        if mention.origin >= Origin.CODE and not _NUMBERS.fullmatch(name):
            self._add(self._matcher.by_name(mention, name))

    def _add(self, matches: Iterable[Match]) -> None:
        for match in matches:
            if match.pattern not in self.variables.dotenv_files:  # Its values travel instead.
                self.matches.append(match)
                self._offer(match)

    def _offer(self, match: Match) -> None:
        mention, evidence = match.mention, match.judge(self.roles)
        if match.evidence is not None and evidence <= match.evidence:
            return
        match.evidence = evidence
        if evidence is not Evidence.WORD and mention.home is None:
            self.path_notes.folders.add(match.pattern)
        if evidence is Evidence.OUTPUT:
            return
        count, sent = len(self.data.files), self._send(match, evidence)
        match.is_too_large = sent is None
        if sent and evidence > Evidence.WORD:
            self.data.used.update(sent)
            if mention.use == "list" or any(map(os.path.isdir, match.places)):
                self.listings[match.pattern] = frozenset(sent)
        if mention.origin >= Origin.CONFIG and len(self.data.files) > count:
            self.first_given = self.first_given or mention.site
        if sent and mention.origin is not Origin.CODE:
            self._look_into(match, sent)

    def _send(self, match: Match, evidence: Evidence) -> list[Path] | None:
        mention, why = match.mention, "names it"
        if match.is_by_name:
            why = f"may mean it by {show_pattern(mention.text)!r:.60}"
        is_typed = mention.origin is Origin.COMMAND and not (mention.site.file or match.is_by_name)
        # A single file that the user has asked for travels whatever its size.
        has_limit = not (is_typed and evidence is Evidence.INPUT and os.path.isfile(match.pattern))
        return self.data.offer(match.places, evidence, mention.site, why, mention.home, has_limit)

    def _look_into(self, match: Match, files: list[Path]) -> None:
        mention = match.mention
        # A file that only matches a name in a config is not read for more paths.
        is_exact = mention.origin is Origin.CONFIG and not match.is_by_name
        is_chosen = mention.origin is Origin.COMMAND or is_exact
        for file in files:
            if file.suffix == ".py" and is_chosen:
                self.optional.take_script(file, mention.site, "names it")
            if is_chosen and configs.may_be_settings(file) and file in match.places:
                self.follow_config(file, mention.cwd, Origin.CONFIG)
            elif configs.is_config(file):
                self.follow_config(file, mention.cwd, min(mention.origin, Origin.UNCHOSEN))

    def _open_files(self) -> None:
        root, cwd = self._findings.root.node, self._main.workspace.project.cwd
        named = {*self._workspace.selection.included, *(match.pattern for match in self.matches)}
        for file in sorted({file for _, file in self.data.files} - self._opened):
            self._opened.add(file)
            # For a command, a whole folder of configs travels, and most of them go unused.
            is_asked_for = (root, GraphNode.file(file)) in self._findings.reasons
            walk = self._main if is_asked_for or not self._extras.commands else self.optional
            follow_pickle(walk, file)
            configs.follow_config(walk, file)
            if configs.is_config(file):
                self.variables.read_text(file)
                origin = Origin.CONFIG if file in named else Origin.UNCHOSEN
                self.follow_config(file, cwd, self._configs.get(file, origin))


class VariableUses:
    def __init__(self, workspace: Workspace, given: Mapping[str, str]) -> None:
        """`given` are the job's own `--setenv` values."""
        self._workspace, self._given = workspace, given
        self._places: dict[str, str] = {}  # Where each name is first read. It may hold a `*`.
        self._unsearched: list[Unit] = []
        self._has_computed_name = False
        self._texts: set[Path] = set()
        self.dotenv_files: dict[Path, str] = {}  # Each file with the line that loads it.

    def read_code(self, walk: Walk, units: Sequence[Unit]) -> None:
        self._unsearched += units
        for unit in units:
            facts = unit.facts
            for name, line in facts.variables:
                self._add(name, unit.file, line)
            for start in facts.program_starts:
                for name, _ in variables_in_text(" ".join(start.words)):
                    self._add(name, unit.file, start.line)
            if unit.kind == "fragment":  # The job must see what the rest of the script sets here.
                for name in sorted(facts.variables_set):
                    self._add(name, unit.file, None)
            for text, line in facts.dotenv_loads:
                self._add_dotenv(_dotenv_file(text, unit, walk), unit.file, line)
            is_computed = any(name == GAP for name, _ in facts.variables)
            self._has_computed_name |= is_computed or bool(_READS_ALL.search(unit.source))
        while self._has_computed_name and self._unsearched:
            unit = self._unsearched.pop(0)
            find = functools.partial(_names_in_calls, unit.source)
            names = self._workspace.parser.remembered(unit.source, "names", find)
            for name in map(bytes.decode, names):
                self._add(f"{name}*" if name.endswith("_") else name, unit.file, None)

    def read_commands(self, resolved: CommandNeeds, commands: Iterable[Sequence[str]]) -> None:
        for name, _ in variables_in_text(" ".join(word for words in commands for word in words)):
            self._add(name, None, None)
        for file in resolved.files:
            self.read_text(file)
        for file, site in resolved.dotenv_files.items():
            self._add_dotenv(file, site.file, site.line)

    def read_text(self, file: Path) -> None:
        """Adds the variables that a shell script, a Makefile or a config expands."""
        if file not in self._texts and file.stat().st_size <= _LARGEST_TEXT:
            self._texts.add(file)
            text = read_text(file, is_strict=False)
            if "\0" not in text:
                for name, offset in variables_in_text(text):
                    self._add(name, file, text.count("\n", 0, offset) + 1)

    def values(self) -> dict[str, str]:
        """The variables that a job would get from here. Any of their values may name a file."""
        found = {k: v for file in self.dotenv_files for k, v in read_dotenv(file).items()}
        found |= {name: os.environ[name] for name in self._places if name in os.environ}
        excluded = self._workspace.content.exclude
        sent = {k: v for k, v in found.items() if k not in excluded and not looks_secret(k, v)}
        return sent | dict(self._given)

    def listed(self, base: Path) -> tuple[Variable, ...]:
        """`base` is the folder that the job's working folder stands for."""
        found = [Variable(name, where) for name, where in sorted(self._places.items())]
        for file, where in sorted(self.dotenv_files.items()):
            found.append(Variable("*", where, file.relative_to(base).as_posix()))
        return tuple(found)

    def _add(self, name: str, file: Path | None, line: int | None) -> None:
        name = name.replace(GAP, "*")
        if name not in self._places and _NAME.fullmatch(name) and not describes_machine(name):
            self._places[name] = self._where(file, line)

    def _add_dotenv(self, dotenv: Path | None, file: Path | None, line: int | None) -> None:
        selection, root = self._workspace.selection, self._workspace.project.root
        if dotenv is None or not (os.path.isfile(dotenv) and dotenv.is_relative_to(root)):
            return
        if not (selection.names_exactly(dotenv) or selection.matches_exclude(dotenv)):
            self.dotenv_files.setdefault(dotenv, self._where(file, line))

    def _where(self, file: Path | None, line: int | None) -> str:
        name = self._workspace.project.show(file) if file else "the command"
        return f"{name}:{line}" if file and line else name


def _dotenv_file(text: str, unit: Unit, walk: Walk) -> Path | None:
    if text and (SYMBOL not in text or text.startswith(SYMBOL)):
        return locate(PathPattern.parse(text), unit, walk.units, walk.workspace)
    folders = (*unit.file.parents, walk.workspace.project.cwd)
    return next(filter(os.path.isfile, (folder / ".env" for folder in folders)), None)


def _names_in_calls(source: bytes) -> list[bytes]:
    """Finds NAME in `get("NAME")`. A reversed pattern starts with a literal, so is quicker."""
    found = _NAME_BACKWARDS.findall(source.replace(b"'", b'"')[::-1])
    return [name[::-1] for name in reversed(found)]
