"""Tells the outputs of earlier runs, which are not sent, from files that the job reads."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from bundler.scan.data.data_files import MOST_UNCERTAIN_BYTES
from bundler.scan.entries.invocation import REDIRECTED_TO
from bundler.scan.graph import UseSite
from bundler.scan.units import Unit
from bundler.scan.workspace import Workspace

# Words in the name of an option, a variable or a folder.
_SAYS_INPUT = re.compile(
    r"data\w*|input\w*|in|resume|load|restore|pretrained|init|config|cfg|source"
)
_SAYS_OUTPUT = re.compile(r"o|(out|output|log|save|work|dump|dest)(s|dir|file|path)?|tensorboard")
# These are outputs only where the code is seen to write there.
_MAY_SAY_OUTPUT = re.compile(r"(result|run|checkpoint|ckpt|exp|fig|figure|plot|snapshot)(s|dir)?")
_USUAL_FOLDERS = re.compile(
    r"build|dist|.*\.egg-info|wandb|mlruns|multirun|outputs?|out(-.*)?|(\w+_)?logs?"
    r"|runs|results|checkpoints"
)
_USUAL_FILES = re.compile(r".*\.(log|out|err)|events\.out\..*")
# Words of a command that goes on from an earlier run, or evaluates one.
_RESUMES = re.compile(
    r"\b(resume|restore|continue)(?![\w-]*=(0|[fF]alse|[nN]one|null))"
    r"|^(--|\w+=|--\w+=)(eval|evaluate|test|predict)$|^-*(eval|test)[-_]only(=[tT]rue)?$"
)


class Outputs:
    """A file that git tracks never counts as an output: a fresh clone has it too."""

    def __init__(self, workspace: Workspace, commands: Iterable[Iterable[str]]) -> None:
        self._workspace = workspace
        self._read_keys: set[str] = set()
        self._written_keys: set[str] = set()
        self._code_folders = {workspace.project.cwd, *workspace.project.cwd.parents}
        self._resumes = any(_RESUMES.search(word) for words in commands for word in words)
        self.written: set[Path] = set()  # What the code writes by a literal path.
        self.places: dict[Path, UseSite] = {}
        self.omitted_names: set[str] = set()  # Folders and patterns that widening left out.

    def learn_from(self, units: Iterable[Unit]) -> None:
        for unit in units:
            self._read_keys |= unit.facts.read_keys
            self._written_keys |= unit.facts.written_keys
            self._code_folders.update(unit.file.parents)

    def claim(self, key: str, place: Path, site: UseSite) -> bool:
        """Says whether a place that has this key is an output, and remembers it if so."""
        name, project = key.rpartition(".")[2], self._workspace.project
        if self._resumes or says_input(key) or place in self._code_folders:
            return False
        is_written, is_read = (
            name in self._written_keys or place in self.written,
            name in self._read_keys,
        )
        is_folder = os.path.isdir(place)
        if is_written and (is_folder or not is_read):
            words = _words(name) + (_words(project.show(place)) if is_folder else [])
            is_output = any(
                _SAYS_OUTPUT.fullmatch(w) or _MAY_SAY_OUTPUT.fullmatch(w) for w in words
            )
        else:
            # With only the name to go by, one small file is cheaper to send than to miss.
            is_bulky = (
                is_folder or os.path.getsize(place) > MOST_UNCERTAIN_BYTES or key == REDIRECTED_TO
            )
            is_output = is_bulky and not is_read and any(map(_SAYS_OUTPUT.fullmatch, _words(name)))
        if is_output:
            self.places.setdefault(place, site)
        return is_output

    def holds(self, file: Path) -> bool:
        """Whether it lies where this job's outputs go."""
        is_inside = file in self.places or not self.places.keys().isdisjoint(file.parents)
        return is_inside and file not in self._workspace.files.tracked

    def may_hold(self, file: Path) -> bool:
        return self.usual_name(file) is not None or self.holds(file)

    def usual_name(self, file: Path) -> str | None:
        """The folder or pattern by which it looks like an output, if it does."""
        if file in self._workspace.files.tracked:
            return None
        project = self._workspace.project
        inside = file.parents[: max(len(file.parts) - len(project.root.parts) - 1, 0)][::-1]
        usual = next((folder for folder in inside if _USUAL_FOLDERS.fullmatch(folder.name)), None)
        if usual and (file.suffix != ".py" or usual.name in ("build", "wandb")):
            return project.show(usual)
        if _USUAL_FILES.fullmatch(file.name):
            return f"*{file.suffix}"
        return project.show(file) if file in self.written else None


def says_input(key: str) -> bool:
    return any(map(_SAYS_INPUT.fullmatch, _words(key.rpartition(".")[2])))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
