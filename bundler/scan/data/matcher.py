"""Finds the places that each mention of a path means, and what the code does with them."""

from __future__ import annotations

import functools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from bundle_runner.lazy import regex
from bundler.scan.data.mentions import (
    Origin,
    PathMention,
    folded_names_in,
    is_unknown_word,
    mentions_in,
    names_anything,
    patterns_of,
    places_of,
)
from bundler.scan.data.policy import Evidence, evidence_of
from bundler.scan.entries.command_needs import ProgramArgument
from bundler.scan.graph import UseSite
from bundler.scan.layout import is_below
from bundler.scan.source.facts import PathUse
from bundler.scan.source.flows import ARGV, ROLES, Flows, Role
from bundler.scan.source.parser import Parser
from bundler.scan.source.patterns import GAP, GAPS, before_gaps
from bundler.scan.units import Unit
from bundler.scan.workspace import Workspace

_MOST_EVIDENCE = {Origin.WIDENED_CONFIG: Evidence.WORD, Origin.UNCHOSEN: Evidence.PATH}
# Names such as `path` and `value` connect all of a large project, and then say nothing.
_MOST_STEPS = 60
_MOST_FILES = 30
_WORD_END = regex(rb"\b")

Start = tuple[Path | None, str]  # A node of `Flows`, with its file if it is local to that.


@dataclass(repr=False)
class Match:
    mention: PathMention
    pattern: Path
    places: list[Path]
    most: Evidence = Evidence.INPUT  # It is lower if this job may never use the mention.
    is_by_name: bool = False  # Only the end of each place's path was given.
    # The evidence so far. More code may be found later, and with it more uses.
    evidence: Evidence | None = None
    roles: frozenset[Role] = frozenset()
    is_too_large: bool = False

    def judge(self, known: Roles) -> Evidence:
        mention = self.mention
        self.roles = roles_of(mention, known)
        if mention.use == "test" and all(map(os.path.isdir, self.places)):
            return Evidence.OUTPUT  # An empty folder passes that test too.
        is_given = mention.origin is Origin.COMMAND
        evidence = evidence_of(self.roles, mention.is_path, is_given)
        # `f"{name}.csv"` means one file, and says nothing of which.
        is_vague = mention.text.startswith(GAP) and "/" not in mention.text
        is_vague &= mention.use != "list"
        return min(evidence, Evidence.WORD if is_vague else self.most)


def roles_of(mention: PathMention, known: Roles) -> frozenset[Role]:
    if mention.use in ROLES:
        return frozenset([ROLES[mention.use]])
    if mention.node and mention.site.file:
        return known.of_expression(mention.site.file, mention.node)
    if mention.use == "path":  # A program whose code cannot be read gets it.
        return frozenset(["pass"])
    return known.of_setting(mention.key, mention.origin is Origin.COMMAND)


@dataclass(repr=False, eq=False)
class PathNotes:
    """What the matcher learns from mentions, apart from the files that they match."""

    absent: list[tuple[PathMention, Path]] = field(default_factory=list)  # Missing inputs.
    lacking: list[tuple[PathMention, Path]] = field(default_factory=list)  # They match no file.
    on_host: list[tuple[PathMention, Path]] = field(default_factory=list)  # Outside paths.
    in_data: list[tuple[PathMention, Path]] = field(default_factory=list)  # Under `--data`.
    computed: list[UseSite] = field(default_factory=list)  # Paths whose whole name is computed.
    unmatched: list[PathMention] = field(default_factory=list)  # Each may still be a bare name.
    written: set[Path] = field(default_factory=set)
    globs: set[Path] = field(default_factory=set)
    folders: set[Path] = field(default_factory=set)  # Folders that the job may write into.


class Matcher:
    def __init__(self, workspace: Workspace, roles: Roles, has_own_copy: bool) -> None:
        """With `--workdir`, the job does not work in a copy of the project."""
        self._workspace, self._project = workspace, workspace.project
        self._roles, self._has_own_copy = roles, has_own_copy
        self.path_notes = PathNotes()
        self._names_in = functools.cache(folded_names_in)
        self._code: set[Path] = set()
        self._code_folders = {workspace.project.cwd, *workspace.project.cwd.parents}
        self._words: set[str] = set()  # Each part of each path that the job spells out.

    def learn(self, unit: Unit) -> None:
        self._code.add(unit.file)
        if unit.file.parent not in self._code_folders:
            self._code_folders.update(unit.file.parents)
        self._words.update(word for p in unit.facts.paths for word in p.pattern.rest.split("/"))

    def of_string(self, argument: ProgramArgument, origin: Origin) -> Iterator[Match]:
        """Matches a string of a command or a config. Its parts count only if it is no path."""
        for index, mention in enumerate(mentions_in(argument, origin)):
            if origin >= Origin.UNCHOSEN:
                self._words.update(mention.text.split("/"))
            if match := self._of_piece(mention):
                yield match
                if index == 0:
                    return

    def of_code(
        self, mention: PathMention, pattern: Path, path: PathUse, most: Evidence
    ) -> Match | None:
        is_output = path.use in ("write", "mkdir")
        if names_anything(pattern, mention.cwd):
            is_beside_code = path.pattern.is_relative_to_code and GAPS.search(str(pattern))
            if path.use == "list" or (is_beside_code and not is_output):
                self.path_notes.computed.append(mention.site)
            return None
        if is_output:
            self.path_notes.written.add(pattern)
        place = self._in_job(pattern, mention) if path.pattern.start == "absolute" else pattern
        if place is None:
            return None
        match = None if path.is_base else self._match(mention, place, most)
        if match is None and mention.home is None:
            self.path_notes.lacking.append((mention, place))
        is_run = mention.origin is Origin.CODE
        if mention.home is None and (is_run or place.is_relative_to(self._project.root)):
            self._note_folder(mention, place, path)
        if path.use == "list" and mention.home is None and GAPS.search(str(place)):
            self.path_notes.globs.add(place)
        if is_run and path.use == "read" and not (GAPS.search(str(place)) or os.path.exists(place)):
            self.path_notes.absent.append((mention, place))
        return match

    def by_name(self, mention: PathMention, name: str) -> Iterator[Match]:
        """The places whose paths end in the name, other than the one that it means exactly."""
        inventory, is_chosen = self._workspace.files, mention.origin >= Origin.CONFIG
        if not (named := inventory.named(name)):
            return
        exact = mention.cwd / name
        places = [each for each in named if each != exact and self._is_data(each, each, mention)]
        for place in places:
            # The job must also spell out the rest of the path.
            above = place.parents[name.count("/") :]
            if not all(f.name in self._words or f in self._code_folders for f in above):
                most = Evidence.WORD
            else:
                most = Evidence.INPUT if is_chosen and len(places) == 1 else Evidence.PATH
            # Widening sends what git tracks anyway.
            if is_chosen or (most > Evidence.WORD and place not in inventory.tracked):
                yield Match(mention, place, [place], most, is_by_name=True)

    def _of_piece(self, mention: PathMention) -> Match | None:
        if is_unknown_word(mention, self._project.root, self._names_in):
            self.path_notes.unmatched.append(mention)
            if mention.origin >= Origin.CONFIG:
                self.path_notes.lacking.append((mention, mention.cwd / mention.text))
            return None
        patterns = list(patterns_of(mention, self._project.root))
        if mention.use == "list" and not self._workspace.files.is_shared_folder:
            return self._match(mention, patterns[-1], Evidence.INPUT)
        if not re.search(r"\w", mention.text) or names_anything(patterns[0], mention.cwd):
            if mention.origin is Origin.COMMAND and patterns[0] == mention.cwd:
                self.path_notes.computed.append(mention.site)
            return None
        is_absolute = mention.text.startswith(("/", "~"))
        places = (
            self._in_job(each, mention) if is_absolute else each for each in dict.fromkeys(patterns)
        )
        inside = [place for place in places if place and not names_anything(place, mention.cwd)]
        for place in inside:
            if match := self._match(
                mention, place, _MOST_EVIDENCE.get(mention.origin, Evidence.INPUT)
            ):
                return match
        if inside and mention.origin >= Origin.CONFIG:
            self.path_notes.lacking.append((mention, inside[0]))
        if inside and mention.origin >= Origin.CODE and "/" in mention.text:
            self._note_output(mention, inside[0])
        if not is_absolute and not any(map(os.path.exists, inside)):
            self.path_notes.unmatched.append(mention)
        return None

    def _in_job(self, absolute: Path, mention: PathMention) -> Path | None:
        """Returns None for a path that means the host's own."""
        inside = self._project.inner_path(absolute) if self._has_own_copy else None
        if inside is None and mention.origin >= Origin.CODE:
            self.path_notes.on_host.append((mention, absolute))
        return inside

    def _match(self, mention: PathMention, pattern: Path, most: Evidence) -> Match | None:
        if self._workspace.selection.is_data(pattern):
            self.path_notes.in_data.append((mention, before_gaps(pattern)))
            return None
        with_stems = "/" in mention.text and not mention.node
        found = places_of(pattern, self._workspace.files, with_stems)
        places = [place for place in found if self._is_data(place, pattern, mention)]
        return Match(mention, pattern, places, most) if places else None

    def _is_data(self, place: Path, pattern: Path, mention: PathMention) -> bool:
        """A module travels by being imported, and so does not bring the folder around it."""
        is_own = mention.home or self._workspace.files.owns(place)
        is_listed_by_shell = mention.use == "list" and mention.origin is Origin.COMMAND
        if not is_own or (is_below(mention.cwd, place) and not is_listed_by_shell):
            return False
        if mention.use == "list" or mention.origin >= Origin.CONFIG:
            return True
        is_around = mention.site.file and is_below(mention.site.file, place)
        is_module = place in self._code or (place.suffix == ".py" and place != pattern)
        return not (is_around or is_module or place / "__init__.py" in self._code)

    def _note_folder(self, mention: PathMention, place: Path, path: PathUse) -> None:
        if path.use == "mkdir" or (path.is_base and os.path.isdir(place)):
            self.path_notes.folders.add(place)
        elif path.use == "write":
            self.path_notes.folders.add(place.parent)
        elif ".." in path.pattern.rest:
            self._note_output(mention, place)

    def _note_output(self, mention: PathMention, place: Path) -> None:
        """Notes a path that the job may write. One beside the project changes the job's layout."""
        is_inside = place.is_relative_to(self._project.root)
        writing = {"write", "pass"} if mention.origin is Origin.COMMAND else {"write"}
        if is_inside or writing & roles_of(mention, self._roles):
            self.path_notes.folders.add(place.parent)


def existing_folder(pattern: Path) -> Path:
    """The deepest folder that exists at or above the path."""
    folder = before_gaps(pattern)
    return next(filter(os.path.isdir, (folder, *folder.parents)))


class Roles:
    """A file's flows are read only once a value may reach it, which few do."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._units: dict[Path, list[Unit]] = {}
        self._flows: dict[Path, list[Flows]] = {}
        self._in_order: list[Unit] = []
        self._users: dict[str, tuple[int, list[Path]]] = {}  # With the count of units searched.
        self._known: dict[tuple[Start, ...], frozenset[Role]] = {}

    def add(self, units: Iterable[Unit]) -> None:
        for unit in units:
            known = self._units.setdefault(unit.file, [])
            if all(unit.source != each.source for each in known):
                known.append(unit)
                self._in_order.append(unit)
                self._flows.pop(unit.file, None)
                self._known.clear()

    def of_expression(self, file: Path, node: str) -> frozenset[Role]:
        return self._reached((file if node.startswith("@") else None, node))

    def of_setting(self, key: str, is_argument: bool) -> frozenset[Role]:
        """The roles of an option, a variable or a config's key. A bare word is in `sys.argv`."""
        name = key.rpartition(".")[2]
        is_named = name and (self._users_of(name) or self._users_of(name.replace("_", "-")))
        if is_argument and not is_named:
            return self._reached((None, ARGV))
        return self._reached((None, name), (None, f"#{name}")) if name else frozenset()

    def _reached(self, *starts: Start) -> frozenset[Role]:
        if starts not in self._known:
            roles: set[Role] = set()
            seen, pending = set(starts), deque(starts)
            files = {file for file, _ in starts if file}
            while pending and "read" not in roles and len(seen) - len(pending) < _MOST_STEPS:
                own_roles, following = self._step(*pending.popleft(), files)
                roles |= own_roles
                pending += sorted(following - seen, key=str)
                seen |= following
            if pending:  # The search was cut short, so the value may go anywhere.
                roles.add("pass")
            self._known[starts] = frozenset(roles)
        return self._known[starts]

    def _step(self, home: Path | None, node: str, files: set[Path]) -> tuple[set[Role], set[Start]]:
        """Follows the value one step, and adds to `files` those that it may enter."""
        roles: set[Role] = set()
        following: set[Start] = set()
        library_roles: set[Role] = set()
        function, _, slot = node.removesuffix("()").partition("#")
        is_defined = False
        users = [home] if home else self._users_of(function or slot)
        if len(files.union(users)) > _MOST_FILES:
            wanted = files.union(self._definers_of(function) if "#" in node else ())
            users = [file for file in users if file in wanted][:_MOST_FILES]
        files.update(users)
        for file in users:
            for flows in self._flows_of(file):
                roles |= flows.roles.get(node, set())
                targets = flows.edges.get(node, ())
                following |= {(file if each[:1] == "@" else None, each) for each in targets}
                library_roles.update(filter(None, [flows.library_roles.get(node)]))
                is_defined |= function in flows.defined and bool(targets)
        if library_roles and not is_defined:
            roles |= library_roles
            if not slot.isdigit():  # A keyword may become an attribute, as in a dataclass.
                following.add((None, slot))
        return roles, following

    def _definers_of(self, function: str) -> list[Path]:
        binders = [unit for unit in self._in_order if function in unit.facts.bound]
        heads = (f"{kind} {function}(".encode(errors="replace") for kind in ("def", "class"))
        return [unit.file for head in heads for unit in binders if head in unit.source]

    def _users_of(self, text: str) -> list[Path]:
        """The files whose source has the text, other than as the start of a longer name."""
        searched, files = self._users.get(text, (0, []))
        word = text.encode(errors="replace")
        files += (unit.file for unit in self._in_order[searched:] if _has_word(unit.source, word))
        self._users[text] = len(self._in_order), files
        return files

    def _flows_of(self, file: Path) -> list[Flows]:
        if file not in self._flows:
            self._flows[file] = list(self._read(self._units.get(file, ())))
        return self._flows[file]

    def _read(self, units: Iterable[Unit]) -> Iterator[Flows]:
        for unit in units:
            with suppress(SyntaxError):  # The walk reports a syntax error.
                yield self._parser.flows(unit.source, unit.facts.aliases)


def _has_word(source: bytes, word: bytes) -> bool:
    """Searches with `find`, since compiling a pattern for each word takes longer."""
    start = source.find(word)
    while start >= 0 and not _WORD_END.match(source, start + len(word)):
        start = source.find(word, start + 1)
    return start >= 0
