"""The project's files. Each folder is listed once, when it is first asked for."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
import subprocess
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_runner.errors import BundleError
from bundler.config.files import is_shared_folder, local_root, read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Entry = os.DirEntry[str]

# Gives the parts of a file's `stat` that change when it is written with `write`.
stamp_of: Callable[[os.stat_result], tuple[int, ...]] = attrgetter(
    "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino"
)

MOST_FILES = 50_000
CLOCK_TICK = 10**7  # The nanoseconds by which a file's time may lag behind the clock.
TOOLS_OWN = {
    *(".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", "node_modules", ".DS_Store"),
    *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", ".tox", ".nox", ".pixi"),
    *(".idea", ".vscode"),
}
_SIGNS_OF_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_MOST_WAYS_TO_A_FOLDER = 1_000
_SETTLING_NANOSECONDS = 2 * 10**9
# A folder with more entries is a data set, whose files are not looked up by name.
_MOST_IN_A_SEARCHED_FOLDER = 2_000


class Inventory:
    """What belongs to version control, environments and tools is never listed."""

    def __init__(self, root: Path, unsearched: Sequence[Path] = ()) -> None:
        """Searches of the whole project do not enter the `unsearched` folders."""
        self.root, self._unsearched = root, set(unsearched)
        jobs = local_root()
        self._ours = {str(jobs), str(jobs.parent if jobs.name == "host" else jobs)}
        self._listings: dict[Path, list[Entry]] = {}
        self._scanned: dict[str, list[Entry]] = {}  # Every entry of each folder, by its path.
        self._own_folders: dict[Path, bool] = dict.fromkeys((root, *root.parents), True)
        self._ignores: dict[Path, list[tuple[Path, GitIgnoreSpec]]] = {}

    def entries(self, folder: Path, most: int = MOST_FILES) -> list[Entry] | None:
        """The folder's entries, sorted by name. Returns None if it has more than `most`."""
        if folder not in self._listings:
            found = self._scanned.get(str(folder))
            if found is None:
                found = _scan(str(folder), most + 1)
            if len(found) > most:
                return None
            self._scanned[str(folder)] = found
            self._listings[folder] = sorted(filter(self._is_own, found), key=attrgetter("name"))
        return self._listings[folder] if len(self._listings[folder]) <= most else None

    def globbed(self, pattern: str, folder: Path) -> Iterator[str]:
        """Calls the module's `globbed`, and reuses the folders that are already listed."""
        return globbed(pattern, folder, self._scanned)

    @cached_property
    def ignores_case(self) -> bool:
        """Whether the file system does so, as a Mac's does. It then ignores Unicode form too."""
        names = {entry.name for entry in self.entries(self.root) or ()}
        other = next((name.swapcase() for name in names if name.swapcase() not in names), None)
        return other is not None and os.path.lexists(self.root / other)

    def below(self, path: Path, skipped: Container[Path] = ()) -> Iterator[Path]:
        """The file itself, or a folder's files and empty folders. Links are followed."""
        if path in skipped:
            return
        if not os.path.isdir(path):
            yield from filter(os.path.isfile, [path])
            return
        entries = self.entries(path)
        if entries is None:
            raise TooManyFiles(path)
        if not entries:
            yield path
        for entry in entries:
            if _leads_down(entry):
                yield from self.below(path / entry.name, skipped)
            elif _is_file(entry):
                yield path / entry.name

    def owns(self, path: Path) -> bool:
        """Whether the path is the project's own, and not in a folder such as `.git` or a venv."""
        if os.path.isdir(path):
            return self._is_own_folder(path)
        return _has_own_name(path.name) and self._is_own_folder(path.parent)

    @cached_property
    def is_shared_folder(self) -> bool:
        return is_shared_folder(self.root)

    @cached_property
    def may_have_git(self) -> bool:
        folders = (self.root, *self.root.parents)
        return "GIT_DIR" in os.environ or any(os.path.exists(f"{each}/.git") for each in folders)

    @cached_property
    def tracked(self) -> set[Path]:
        """The files that git tracks. A project with no git has none."""
        return set(self._ask_git("--cached", "--recurse-submodules"))

    def tracked_below(self, path: Path) -> Iterator[Path]:
        """The file itself or a folder's files, as far as git tracks them and they exist."""
        if not os.path.isdir(path):
            return filter(os.path.isfile, {path} & self.tracked)
        inside = (file for file in self.tracked if file.parts[: len(path.parts)] == path.parts)
        return filter(os.path.isfile, sorted(inside))

    def unignored(self) -> list[Path]:
        """The files that git tracks, and the untracked ones that it does not ignore."""
        if self.is_shared_folder:
            return sorted(self.root.glob("*.py"))
        if not self.tracked:
            return sorted(self._unignored_below(self.root))
        files = list(self.tracked)
        for path in self._ask_git("--others", "--exclude-standard"):
            # Git lists a repository inside this one as a single folder.
            files += self._unignored_below(path) if os.path.isdir(path) else [path]
        return sorted(file for file in files if self._is_own_folder(file.parent))

    def everything(self, skips_folder: Callable[[Path], bool]) -> list[Path]:
        """Every file, git-ignored ones too. Raises TooManyFiles past `MOST_FILES` entries."""
        files, pending, count = [], deque([self.root]), 0
        while pending:
            entries = self.entries(pending.popleft())
            if entries is None or (count := count + len(entries)) > MOST_FILES:
                raise TooManyFiles(self.root)
            for entry in entries:
                path = Path(entry.path)
                if not entry.is_dir(follow_symlinks=False):
                    files.append(path)
                elif not (path in self._unsearched or skips_folder(path)):
                    pending.append(path)
        return sorted(files)

    def named(self, text: str) -> list[Path]:
        """The files and folders whose paths end in `text`, with or without a suffix."""
        *folders, name = [*filter(None, text.split("/"))] or [""]
        end = "/".join(["", *folders])
        return [f / n for f, n in self._by_name.get(name, ()) if str(f).endswith(end)]

    @property
    def empty_folders(self) -> list[Path]:
        """The empty folders that git does not ignore."""
        empty = (folder for folder, entries in self._searched.items() if not entries)
        return [folder for folder in empty if not self.is_ignored(folder, is_folder=True)]

    def is_ignored(self, path: Path, is_folder: bool = False) -> bool:
        """Whether the project's `.gitignore` files match the path. They apply with no git too."""
        for folder, spec in self._ignore_rules(path.parent):
            name = f"{path.relative_to(folder)}/" if is_folder else path.relative_to(folder)
            if (is_ignored := spec.check_file(name).include) is not None:
                return is_ignored
        return False

    def is_kept_from_git(self, file: Path) -> bool:
        """Whether a `.gitignore` matches the file, and git does not track it."""
        return file not in self.tracked and self.is_ignored(file)

    @cached_property
    def _searched(self) -> dict[Path, list[Entry]]:
        """Lists the shallowest folders first, git-ignored ones too, up to the limit."""
        listings = {}
        pending, count = deque([] if self.is_shared_folder else [self.root]), 0
        while pending and count < MOST_FILES:
            folder = pending.popleft()
            if (entries := self.entries(folder, _MOST_IN_A_SEARCHED_FOLDER)) is not None:
                listings[folder], count = entries, count + len(entries)
                inside = (folder / e.name for e in entries if _leads_down(e) and e.name[0] != ".")
                pending += (each for each in inside if each not in self._unsearched)
        return listings

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[Path, str]]]:
        """The folder and name of each entry. Making a Path of each would take the most time."""
        found: dict[str, list[tuple[Path, str]]] = {}
        for folder, entries in self._searched.items():
            for name in (entry.name for entry in entries):
                for each in filter(None, {name, name.partition(".")[0], os.path.splitext(name)[0]}):
                    found.setdefault(each, []).append((folder, name))
        return found

    def _unignored_below(self, top: Path) -> Iterator[Path]:
        pending, count = deque([top]), 0
        while pending and count <= MOST_FILES:
            for entry in self.entries(pending.popleft(), 2 * MOST_FILES) or ():
                path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
                # With no git to say so, a hidden folder is taken for a tool's cache.
                is_cache = is_folder and entry.name.startswith(".")
                if not (is_cache or self.is_ignored(path, is_folder)):
                    count += 1
                    if is_folder:
                        pending += {path} - self._unsearched
                    else:
                        yield path

    def _is_own(self, entry: Entry) -> bool:
        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
        return not self._is_foreign(entry) if is_folder else _has_own_name(entry.name)

    def _is_foreign(self, folder: Path | Entry) -> bool:
        path = os.fspath(folder)
        if folder.name in TOOLS_OWN or path in self._ours:
            return True
        entries = self._scanned.get(path)
        may_be_one = entries is None or any(each.name in _SIGNS_OF_ENVIRONMENT for each in entries)
        return may_be_one and is_environment(path)

    def _is_own_folder(self, folder: Path) -> bool:
        if folder not in self._own_folders:
            is_in_own = self._is_own_folder(folder.parent)
            self._own_folders[folder] = is_in_own and not self._is_foreign(folder)
        return self._own_folders[folder]

    def _ignore_rules(self, folder: Path) -> list[tuple[Path, GitIgnoreSpec]]:
        """The `.gitignore` rules that apply in the folder, the nearest first."""
        if folder not in self._ignores:
            rules = []
            if folder.is_relative_to(self.root):
                if os.path.isfile(file := folder / ".gitignore"):
                    lines = read_text(file, is_strict=False).splitlines()
                    rules.append((folder, ignore_spec(lines)))
                rules += self._ignore_rules(folder.parent) if folder != self.root else []
            self._ignores[folder] = rules
        return self._ignores[folder]

    def _ask_git(self, *options: str) -> list[Path]:
        if not self.may_have_git:
            return []
        inside = (path for path in self._unsearched if path.is_relative_to(self.root))
        skipped = [f":(exclude,literal){path.relative_to(self.root)}" for path in inside]
        # A repository can name any program as its file-system monitor, so that is turned off.
        command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", *options, "--", *skipped]
        with suppress(OSError):
            reply = subprocess.run(command, cwd=self.root, capture_output=True)
            names = reply.stdout.split(b"\0")[:-1][: 4 * MOST_FILES]
            return [self.root / os.fsdecode(name) for name in names]
        return []


class TooManyFiles(Exception):
    """A folder or the project has more than `MOST_FILES` entries."""


def globbed(
    pattern: str, folder: Path, scanned: dict[str, list[Entry]] | None = None
) -> Iterator[str]:
    """As a recursive `glob.iglob` in `folder`, but a wildcard follows no link that makes a loop.

    `scanned` has the folders that have been listed, and gets those that are listed now.
    """
    parts, links, known = pattern.split("/"), Counter[str](), {} if scanned is None else scanned

    wildcards = {
        part: re.compile(fnmatch.translate(part)).match for part in parts if glob.has_magic(part)
    }

    def listed(prefix: str) -> list[Entry]:
        path = (prefix if prefix.startswith("/") else f"{folder}/{prefix}").rstrip("/") or "/"
        if path not in known:
            known[path] = _scan(path)
        return known[path]

    def is_entered(entry: Entry) -> bool:
        if not _leads_down(entry):
            return False
        if entry.is_symlink():
            links[target := os.path.realpath(entry)] += 1
            if links[target] > _MOST_WAYS_TO_A_FOLDER:
                message = f"links lead to {target} in over {_MOST_WAYS_TO_A_FOLDER:,} ways"
                raise BundleError(message, f"remove some, or narrow the pattern {pattern}")
        return True

    if parts[-1] == "**" and parts[1:]:  # It matches the folder that it starts from too.
        yield from globbed("/".join([*parts[:-1], ""]), folder, known)
    pending, seen = [("", 0)], set()
    while pending:
        prefix, index = step = pending.pop()
        part, is_last = parts[index], index == len(parts) - 1
        if step in seen:
            continue
        seen.add(step)
        if fits := wildcards.get(part):
            shown = (e for e in listed(prefix) if e.name[0] != "." or part[0] == ".")
            entries = [entry for entry in shown if fits(entry.name)]
            yield from (prefix + entry.name for entry in entries if is_last)
            if part == "**" or not is_last:
                below = index if part == "**" else index + 1
                pending += ((f"{prefix}{e.name}/", below) for e in entries if is_entered(e))
            if part == "**" and not is_last:
                pending.append((prefix, index + 1))
        elif not is_last:
            pending.append((f"{prefix}{part}/", index + 1))
        elif prefix + part and os.path.lexists(os.path.join(folder, prefix + part)):
            yield prefix + part


def _scan(folder: str, most: int | None = None) -> list[Entry]:
    try:
        with os.scandir(folder) as entries:
            return list(itertools.islice(entries, most))
    except (OSError, ValueError):
        return []


def python_files_in(top: str) -> Iterator[Entry]:
    """Walks one of our own packages, more quickly than `Path.rglob` does."""
    for entry in _scan(top):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from python_files_in(entry.path)


@contextmanager
def opened_folder(folder: str | Path) -> Iterator[int]:
    """With an open folder, the kernel does not walk the whole path for each `stat`."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_settled(status: os.stat_result) -> bool:
    """A file that has only just changed could change again within the same tick of its clock."""
    return status.st_ctime_ns < time.time_ns() - _SETTLING_NANOSECONDS


def is_environment(folder: str | Path) -> bool:
    return any(os.access(f"{folder}/{name}", os.F_OK) for name in _SIGNS_OF_ENVIRONMENT)


def ignore_spec(lines: Sequence[str]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(lines)


def _has_own_name(name: str) -> bool:
    return name not in TOOLS_OWN and not name.endswith(".bundle.tar.gz")


def _is_file(entry: Entry) -> bool:
    """`entry.is_file()` raises for a link that leads to itself."""
    return os.path.isfile(entry) if entry.is_symlink() else entry.is_file()


def _leads_down(entry: Entry) -> bool:
    """Whether the entry is a folder, or a link to a folder that makes no loop."""
    if not entry.is_symlink():
        return entry.is_dir()
    target = os.path.realpath(entry)
    # Each folder on the way is resolved from the one before it, since the way may be long.
    passed = itertools.accumulate(Path(entry.path).parent.parts, _resolved_in, initial="")
    inside = os.path.join(target, "")
    return os.path.isdir(target) and not any(f"{each}/".startswith(inside) for each in passed)


def _resolved_in(folder: str, name: str) -> str:
    path = os.path.join(folder, name)
    is_plain = folder and name != ".." and not os.path.islink(path)
    return path if is_plain else os.path.realpath(path)
