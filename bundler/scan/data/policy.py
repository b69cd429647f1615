"""The one rule for which files travel beside the code.

Each place is offered with its `Evidence`, and travels whole or not at all.
"""

from __future__ import annotations

import functools
import os
import shlex
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from bundler.config.project import relative_path
from bundler.project.inventory import MOST_FILES, TooManyFiles
from bundler.project.secrets import (
    LARGEST_SEARCHED_TEXT,
    has_credential_name,
    may_hold_secret,
    token_in_file,
)
from bundler.scan.data.configs import is_config
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.layout import BundledFile, Home
from bundler.scan.source.flows import Role
from bundler.scan.workspace import Workspace

MOST_BYTES = 100_000_000
FAULT_CODES = ("secret-file", "lfs-pointer", "unreadable-file")  # Why a file must not travel.
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LARGEST_POINTER = 1024


class Evidence(IntEnum):
    """How sure it is that the job needs a file or a folder."""

    OUTPUT = 0  # It is only written. It stays, and the job gets an empty folder.
    WORD = 1  # A word happens to match. What git tracks of it travels, if that fits.
    PATH = 2  # It is used as a path, perhaps not by this job. It travels if it fits.
    INPUT = 3  # It travels, or the build is refused.


def evidence_of(roles: Set[Role], is_path: bool, is_given: bool) -> Evidence:
    """`is_given` is true of what the user has given to this very job."""
    if "read" in roles:
        return Evidence.INPUT
    if "write" in roles:  # A library that gets it may resume from there.
        return Evidence.PATH if "pass" in roles else Evidence.OUTPUT
    if not is_path or roles == {"show"}:
        return Evidence.WORD
    return Evidence.INPUT if is_given or "pass" in roles else Evidence.PATH


@dataclass(repr=False, eq=False)
class _Total:
    """What counts against the limit."""

    files: set[Path] = field(default_factory=set)
    size: int = 0

    def add(self, file: Path, size: int) -> None:
        self.size += 0 if file in self.files else size
        self.files.add(file)


@dataclass(repr=False, eq=False)
class DataFiles:
    """The files that travel, and the folders that the job gets even if they are empty."""

    workspace: Workspace
    findings: Findings
    files: dict[tuple[Home | None, Path], BundledFile] = field(default_factory=dict)
    folders: set[Path] = field(default_factory=set)
    used: set[Path] = field(default_factory=set)  # The files that the job names.
    has_unguarded_path: bool = False  # A program that is no Python gets a computed path.
    # Inputs count only against each other, so that no guess can crowd one out.
    _inputs: _Total = field(default_factory=_Total)
    _all: _Total = field(default_factory=_Total)

    def add(
        self, file: Path, home: Home | None, site: UseSite, why: str, content: bytes | None = None
    ) -> None:
        """Adds the file without checking its size or its content."""
        self.files.setdefault((home, file), BundledFile(file, home, content))
        self.findings.link(site, GraphNode.file(file), why)

    def keep_folder(self, folder: Path) -> None:
        """Has the job make the folder. For one outside the project, its parents are made too."""
        if self.workspace.files.owns(folder) and not self.workspace.selection.is_data(folder):
            self.folders.add(folder)

    def would_split(self, place: Path, code: Iterable[Path] = ()) -> bool:
        """Whether sending what git tracks of a folder could let a shell go on with part of it.

        With none of it, the shell fails.
        """
        if not (self.has_unguarded_path and os.path.isdir(place)):
            return False
        inventory, sent = self.workspace.files, (*code, *(file for _, file in self.files))
        if place == inventory.root or any(file.is_relative_to(place) for file in sent):
            return False
        try:
            return any(f not in inventory.tracked and f.is_file() for f in inventory.below(place))
        except TooManyFiles:
            return True

    def offer(
        self,
        places: Iterable[Path],
        evidence: Evidence,
        site: UseSite,
        why: str,
        home: Home | None = None,
        has_limit: bool = True,
    ) -> list[Path] | None:
        """Returns the files that travel, or None if they would pass the limit."""
        files = self._contents(places, evidence, site)
        try:
            sizes = self._sizes(files, evidence) if has_limit else dict.fromkeys(files, 0)
        except TooManyFiles:
            return None
        if sizes is None:
            return None
        sent = [file for file in sizes if self.add_checked(file, evidence, site, why, home)]
        for file in sent:
            self._all.add(file, sizes[file])
            if evidence is Evidence.INPUT:
                self._inputs.add(file, sizes[file])
        return sent

    def add_checked(
        self,
        file: Path,
        evidence: Evidence,
        site: UseSite,
        why: str,
        home: Home | None = None,
        is_run: bool = False,
    ) -> bool:
        """Adds a file of any size, unless it must not travel. Says whether it was added."""
        if os.path.isdir(file):
            if home is None:
                self.keep_folder(file)
            return False
        is_input, known = evidence is Evidence.INPUT, self.files.get((home, file))
        if not known or (is_input and file not in self._inputs.files):
            content = None
            # A notebook's outputs may be private, and matter only if the job reads them.
            if file.suffix == ".ipynb" and (is_run or not is_input):
                from bundler.scan.entries.notebook import without_outputs

                content = without_outputs(file.read_bytes())
            if not self.may_travel(file, evidence, site, content):
                return False
            self.files[home, file] = BundledFile(file, home, content)
        self.findings.link(site, GraphNode.file(file), why)
        return True

    def may_travel(
        self, file: Path, evidence: Evidence, site: UseSite, content: bytes | None = None
    ) -> bool:
        """A file that must not travel is refused if the job needs it, and otherwise noted."""
        fault = self._fault_of(file, evidence, content)
        if fault is None:
            return True
        code, what, fix = fault
        shown = self.workspace.project.show(file)
        self.findings.leave_out(site, GraphNode.file(file), f"it {what}")
        if evidence is Evidence.INPUT:
            hint = f"{fix}; if the job can do without the file, add --exclude {shlex.quote(shown)}"
            message = f"{subject_of(site)}needs {shown}, which {what}"
            self.findings.report("error", code, site, message, hint)
        elif code == "secret-file":
            self.findings.report("note", code, self.findings.root, f"{shown} stays: it {what}")
        return False

    def _fault_of(
        self, file: Path, evidence: Evidence, content: bytes | None
    ) -> tuple[str, str, str] | None:
        """Returns the code, the reason and the fix, if the file must not travel."""
        project = self.workspace.project
        if content is None and not os.access(file, os.R_OK):
            return "unreadable-file", "cannot be read", "check its permissions"
        if evidence is Evidence.INPUT and content is None and _is_lfs_pointer(file):
            return "lfs-pointer", "is only a Git LFS pointer", "fetch it with `git lfs pull`"
        if self.workspace.selection.names_exactly(file):
            return None
        if has_credential_name(relative_path(file, project.root)):
            what = "has the name of a file of credentials"
        elif token := self._token_in(file, content):
            what = f"holds {token[1]} in line {token[0]}"
        elif self._is_ignored_settings(file) and may_hold_secret(content or file.read_bytes(), ()):
            what = "is ignored by git and may hold a secret"
        else:
            return None
        flag = f"--include {shlex.quote(project.show(file))}"
        return (
            "secret-file",
            what,
            f"pass each value with --secret NAME, or send it all the same with {flag}",
        )

    def _token_in(self, file: Path, content: bytes | None) -> tuple[int, str] | None:
        parser, search = self.workspace.parser, functools.partial(token_in_file, file, content)
        if content is None:
            return parser.remembered_of_file(file, "token", search)
        return parser.remembered(content, ("token", file.name), search)

    def _is_ignored_settings(self, file: Path) -> bool:
        """Whether it is a module or a config that the user keeps from git, and has not included."""
        workspace = self.workspace
        return (
            (file.suffix == ".py" or is_config(file))
            and workspace.files.is_kept_from_git(file)
            and file not in workspace.selection.included
            and not workspace.finder.installed.site_of(file)
            and file.stat().st_size <= LARGEST_SEARCHED_TEXT
        )

    def _contents(
        self, places: Iterable[Path], evidence: Evidence, site: UseSite
    ) -> Iterator[Path]:
        selection, inventory = self.workspace.selection, self.workspace.files
        for place in places:
            if evidence is Evidence.WORD:
                found = iter(()) if self.would_split(place) else inventory.tracked_below(place)
            elif selection.matches_exclude(place, os.path.isdir(place)):
                found = iter([place])
            else:
                found = inventory.below(place, selection.data)
            for file in found:
                if selection.excludes(file) or selection.matches_exclude(file, file == place):
                    why = selection.why_excluded(file)
                    self.findings.leave_out(site, GraphNode.file(file), why)
                else:
                    yield file

    def _sizes(self, files: Iterable[Path], evidence: Evidence) -> dict[Path, int] | None:
        total = self._inputs if evidence is Evidence.INPUT else self._all
        room, count, sizes = MOST_BYTES - total.size, len(total.files), {}
        for file in files:
            is_free = file in self.workspace.selection.included or os.path.isdir(file)
            sizes[file] = 0 if is_free else os.path.getsize(file)
            if file not in total.files and not is_free:
                room, count = room - sizes[file], count + 1
                if room < 0 or count > MOST_FILES:
                    return None
        return sizes


def subject_of(site: UseSite) -> str:
    """The subject of a message. If the site has a file, its name and line come first instead."""
    return "" if site.file else "the job "


def _is_lfs_pointer(file: Path) -> bool:
    return file.stat().st_size < _LARGEST_POINTER and file.read_bytes().startswith(_LFS_POINTER)
