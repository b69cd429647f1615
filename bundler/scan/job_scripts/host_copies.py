"""Finds the cluster's own copy of the project in a job script, by the code that is run there."""

from __future__ import annotations

import fnmatch
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bundle_runner.lazy import regex
from bundler.scan.entries.command_line import SHELLS
from bundler.scan.entries.programs import ANCHOR, ASSIGNMENT, Invocation
from bundler.scan.source.patterns import GAP
from bundler.scan.workspace import Workspace

COPIERS = ("cp", "rsync", "sbcast", "scp", "ln", "mv")
# These handle files, and run none of them.
FILE_TOOLS = {
    *COPIERS,
    *("<", "basename", "cat", "cd", "chmod", "date", "df", "diff", "dirname", "du", "env", "free"),
    *("grep", "head", "hostname", "lscpu", "ls", "md5sum", "mkdir", "nproc", "nvidia-smi", "rm"),
    *("sed", "sleep", "tail", "tar", "touch", "uname", "unzip", "wc", "whoami"),
}
# A folder that the job makes, and one that each node has to itself.
OF_THE_JOB = regex(r"\$\{\w*(TMP|TEMP|LOCAL|SLURM_|JOB_?ID)\w*\}")
OF_THE_NODE = regex(r"/(tmp|var/tmp|dev/shm|local\w*|lscratch)(/|$)")
_OF_THE_SITE = regex(r"^/(usr|bin|etc|opt|apps?|sw|software|cvmfs)/|-packages/|^\$\{EBROOT")
_CODE_SUFFIXES = (".py", ".sh", ".ipynb", ".R", ".r", ".jl", ".m", ".pl")


class HostCopy(NamedTuple):
    path: str  # On the host, with its variables as `${NAME}`.
    folder: Path | None  # The project's folder that it is a copy of. None if that is in doubt.
    step: Invocation  # The command that runs code from it.
    copied_by: Invocation | None = None  # A command that copies it elsewhere under its own name.

    @property
    def has_projects_name(self) -> bool:
        return bool(
            self.folder and self.folder.name.lower() == posixpath.basename(self.path).lower()
        )


def is_host_path(text: str) -> bool:
    return text.startswith(("/", "~", "${")) and GAP not in text


def path_in(step: Invocation, word: str) -> str:
    """The word as a path, from the host's folder that the shell may be in."""
    is_relative = step.host_folder and not (is_host_path(word) or word.startswith(ANCHOR))
    return posixpath.normpath(f"{step.host_folder}/{word}" if is_relative else word or ".")


def is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def command_of(step: Invocation) -> tuple[str, ...]:
    """Its words, without the variables that are set before them."""
    first = next((n for n, word in enumerate(step.words) if not ASSIGNMENT.match(word)), None)
    return () if first is None else step.words[first:]


def operands_of(words: Sequence[str]) -> list[str]:
    pairs = itertools.pairwise(words)
    return [w for before, w in pairs if w[:1] != "-" and before not in ("--exclude", "--include")]


def find_host_copies(
    steps: Sequence[Invocation], workspace: Workspace, near: Sequence[Path]
) -> list[HostCopy]:
    """`near` are the folders to prefer, where several of the project's have a file of one name."""
    found: dict[str, HostCopy] = {}
    runs_code = runs_own_code = False
    for number, step in enumerate(steps):
        for word, least in _code_in(step, workspace.project.root.name):
            runs_code = True
            path, copier = _before_copying(path_in(step, word), steps[:number], workspace)
            runs_own_code |= (
                word.endswith(".py")
                and os.path.isfile(step.place_of(path) or "")
                and not is_host_path(path)
            )
            if is_host_path(path) and not _OF_THE_SITE.search(path):
                for copy, folder in _matches(path, least, workspace, near):
                    found.setdefault(copy, HostCopy(copy, folder, step, copier))
    for step in steps:
        # A folder of data often has the project's name too, so that counts only for want of code.
        entered = [] if runs_code or not command_of(step) else [step.host_folder]
        searched = f"{step.python_path}:{dict(step.settings).get('PATH', '')}".split(":")
        for path in map(posixpath.normpath, filter(is_host_path, entered + searched)):
            above, name, _ = f"{path}/".partition(f"/{workspace.project.root.name}/")
            is_env = re.search(r"envs?/|conda", above + name)  # An environment often has its name.
            if name and not is_env and not any(is_under(path, copy) for copy in found):
                copy = f"{above}{name}".rstrip("/")
                found[copy] = HostCopy(copy, workspace.project.root, step)
    kept = [posixpath.normpath(_spelled_alike(text)) for text in workspace.content.exclude]
    copies = [each for each in found.values() if not any(is_under(each.path, k) for k in kept)]
    is_one_of_several = runs_own_code or len(copies) > 1
    return [
        each._replace(folder=None) if _may_be_another(each, is_one_of_several) else each
        for each in copies
    ]


def _may_be_another(copy: HostCopy, is_one_of_several: bool) -> bool:
    """Many projects have a `train.py`. A folder that `cd` leads to is meant, by any name."""
    if copy.has_projects_name:
        return False
    is_here = copy.path != "~" and os.path.isdir(os.path.expanduser(copy.path))
    return is_one_of_several or (is_here and not copy.step.host_folder)


def _spelled_alike(text: str) -> str:
    """A shell expands `~` in a flag, and a user may leave the braces out."""
    home = os.path.expanduser("~")
    text = f"~{text[len(home) :]}" if is_under(text, home) else text
    return re.sub(r"\$(\w+)", r"${\1}", text).replace("${HOME}", "~")


def _code_in(step: Invocation, project_name: str) -> Iterator[tuple[str, int]]:
    """The files that a command runs, each with how many parts of its path must be the project's."""
    words = command_of(step)
    if not words or words[0] in FILE_TOOLS:
        return
    if words[0] == "make":
        yield "Makefile", 1
    for before, word in itertools.pairwise(("", *words)):
        is_program = (not before and "/" in word) or (before in SHELLS and word[:1] != "-")
        if before == "-m" and all(map(str.isidentifier, parts := word.split("."))):
            yield f"{'/'.join(parts)}.py", len(parts)
            yield f"{'/'.join(parts)}/__main__.py", len(parts) + 1
        elif (is_program or word.endswith(_CODE_SUFFIXES)) and not re.search("[ =]", word):
            # A site's own setup file or program may have any name, so that alone shows nothing.
            is_sites = before == "source" and is_host_path(word)
            is_common = "/bin/" in word or (is_sites and project_name not in word.split("/"))
            yield word, 2 if is_common else 1


def _before_copying(
    path: str, earlier: Sequence[Invocation], workspace: Workspace
) -> tuple[str, Invocation | None]:
    """Where the file was before the script copied it. Returns "" for one that the job has made."""
    guesses, is_unpacked = set(), False
    for step in reversed(earlier):
        words = command_of(step)
        operands = [path_in(step, word) for word in operands_of(words)]
        if words[:2] == ("git", "clone") and operands[1:]:
            clone = operands[2:] or [
                path_in(step, posixpath.basename(words[-1]).removesuffix(".git"))
            ]
            if is_under(path, clone[-1]):
                return "", None
        is_unpacked |= words[:1] in (("tar",), ("unzip",))
        if not (words and words[0] in COPIERS and operands[1:] and is_under(path, operands[-1])):
            continue
        rest = path[len(operands[-1]) :].strip("/")
        for source in operands[:-1]:
            folder, name = posixpath.split(source)
            is_named = fnmatch.fnmatchcase(rest.partition("/")[0], name)
            origin = posixpath.normpath(posixpath.join(folder if is_named else source, rest))
            if not is_host_path(origin):
                if os.path.isfile(step.place_of(origin) or ""):
                    return "", None
            elif is_named or not rest or name == workspace.project.root.name:
                return origin, step if rest.startswith(f"{name}/") else None
            elif not posixpath.splitext(name)[1]:
                guesses.add(origin)
    if OF_THE_JOB.search(path) or ((guesses or is_unpacked) and _is_made_on_node(path, earlier)):
        return guesses.pop() if len(guesses) == 1 else "", None
    return path, None


def _is_made_on_node(path: str, earlier: Sequence[Invocation]) -> bool:
    made = (path_in(s, w) for s in earlier if s.words[:1] == ("mkdir",) for w in s.words[1:])
    return bool(OF_THE_NODE.match(path)) and (
        path.count("/") < 4 or any(is_under(path, m) for m in made)
    )


def _matches(
    path: str, least: int, workspace: Workspace, near: Sequence[Path]
) -> Iterator[tuple[str, Path | None]]:
    """The project's file whose path ends most like this one says which folder is whose copy."""
    root, parts = workspace.project.root, path.split("/")
    ranked = []
    for file in workspace.files.named(parts[-1]):
        own = file.relative_to(root).parts if file.is_relative_to(root) and file.is_file() else ()
        pairs = zip(reversed(own), reversed(parts[1:]), strict=False)
        length = sum(itertools.takewhile(bool, (ours == theirs for ours, theirs in pairs)))
        if length >= least and (copy := "/".join(parts[:-length])):
            folder = file.parents[length - 1]
            nearness = -near.index(folder) if folder in near else -len(near)
            ranked.append(((length, folder.name == parts[-length - 1], nearness), copy, folder))
    ranked.sort(reverse=True)
    if ranked:
        (rank, copy, folder), *others = ranked
        yield copy, None if others and others[0][0] == rank else folder
