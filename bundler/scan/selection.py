"""The user's `--include` and `--exclude`, and the files that inference must keep away from."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_runner.errors import BundleError
from bundler.config.files import read_text
from bundler.config.project import Project
from bundler.project.secrets import LARGEST_SEARCHED_TEXT, may_hold_secret, secret_values

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_SECRET_NAMES = """
    .env .env.* *.env .envrc .git .ssh .aws .gnupg .kube .netrc .pypirc .pgpass
    *.key *.p12 *.pfx *.keytab id_rsa* id_ecdsa* id_ed25519* credentials credentials.json
    .*_history .git-credentials .npmrc
    kaggle.json secrets.json secrets.toml secrets.yaml secrets.yml
"""
_SECRET = re.compile("|".join(map(fnmatch.translate, _SECRET_NAMES.split())))
_CONDA_FILE = re.compile(r".*\.ya?ml|pixi\.(toml|lock)|pyproject\.toml|\.(conda|mamba)rc")
_CHANNEL_TOKEN = re.compile(rb"://[^/\s]+/t/[\w-]+/[a-zA-Z]")
CLUTTER = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints", "node_modules"}
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_LARGEST_KEY = 64 * 1024


class Selection:
    def __init__(
        self,
        project: Project,
        include: Sequence[str],
        exclude: Sequence[str],
        data: Sequence[str] = (),
    ) -> None:
        self._project, self._include, self._exclude = project, include, exclude
        self.data = _data_paths(project, data)
        patterns = [
            f"/{os.path.relpath(p, project.root)}" if os.path.isabs(p) and glob.glob(p) else p
            for p in exclude
        ]
        self.exclude_patterns = tuple(p.replace("./", "/", p.startswith("./")) for p in patterns)
        self._excluded = _spec_of(self.exclude_patterns)
        self._secrets: dict[Path, bool] = {}
        self._ignores: dict[Path, list[tuple[Path, GitIgnoreSpec]]] = {}

    @cached_property
    def included(self) -> dict[Path, str]:
        """Each file, with the pattern that named it."""
        files: dict[Path, str] = {}
        for pattern in self._include:
            matches = self._expand(pattern)
            if not matches:
                raise BundleError(
                    f"--include {pattern!r} matches nothing in {self._project.cwd}",
                    "check the spelling; `**/` matches folders at any depth",
                )
            for match in matches:
                files.update((file, pattern) for file in files_below(match))
        return {file: pattern for file, pattern in files.items() if not self.excludes(file)}

    def names_exactly(self, file: Path) -> bool:
        if self._is_data(file):
            return any(
                file in self._expand(text) for text in self._include if Path(text).name == file.name
            )
        return Path(self.included.get(file, "")).name == file.name

    @property
    def has_patterns(self) -> bool:
        return self._excluded is not None

    def excludes(self, file: Path) -> bool:
        # A module among the data must still be scanned for its imports.
        return (self._is_data(file) and file.suffix != ".py") or self.matches_exclude(file)

    def why_excluded(self, file: Path) -> str:
        return "--data brings it" if self._is_data(file) else "--exclude names it"

    def _is_data(self, file: Path) -> bool:
        return any(file.parts[: len(path.parts)] == path.parts for path in self.data)

    def matches_exclude(self, file: Path) -> bool:
        if self._excluded is None:
            return False
        folders = {self._project.cwd, self._project.root}
        return any(self._excluded.match_file(os.path.relpath(file, f)) for f in folders)

    def excludes_name(self, name: str) -> bool:
        """For an import or a distribution, unless a file of that name is what is meant."""
        return any(
            f"{name}.".lower().startswith(f"{word}.".lower())
            and not (self._project.cwd / word).exists()
            for word in self._exclude
        )

    def is_secret(self, file: Path) -> bool:
        if file not in self._secrets:
            self._secrets[file] = self._looks_secret(file)
        return self._secrets[file]

    def may_hold_secret(self, file: Path, content: bytes | None = None) -> bool:
        """By its name, or by what a file of up to 4 MiB holds."""
        if content is None and file.stat().st_size <= LARGEST_SEARCHED_TEXT:
            content = file.read_bytes()
        if _CONDA_FILE.fullmatch(file.name) and _CHANNEL_TOKEN.search(content or b""):
            return True
        return self.is_secret(file) or may_hold_secret(content or b"", self._secret_values)

    @cached_property
    def _secret_values(self) -> list[str]:
        return list(secret_values(self._project.variables))

    def _looks_secret(self, file: Path) -> bool:
        names = os.path.relpath(file, self._project.root).split("/")
        if any(map(has_secret_name, names)):
            return True
        is_small = file.is_file() and file.stat().st_size < _LARGEST_KEY
        may_be_key = is_small and file.suffix != ".py" and os.access(file, os.R_OK)
        return may_be_key and b"PRIVATE KEY-----" in file.read_bytes()

    def is_git_ignored(self, file: Path, is_folder: bool = False) -> bool:
        for folder, spec in self._ignore_rules(file.parent):
            name = f"{file.relative_to(folder)}/" if is_folder else file.relative_to(folder)
            if (is_ignored := spec.check_file(name).include) is not None:
                return is_ignored
        return False

    def _ignore_rules(self, folder: Path) -> list[tuple[Path, GitIgnoreSpec]]:
        """Those that apply there, the nearest first."""
        if folder not in self._ignores:
            rules, root = [], self._project.root
            if folder.is_relative_to(root):
                file = folder / ".gitignore"
                spec = _spec_of(read_text(file).splitlines()) if file.is_file() else None
                rules = [(folder, spec)] if spec else []
                rules += self._ignore_rules(folder.parent) if folder != root else []
            self._ignores[folder] = rules
        return self._ignores[folder]

    def _expand(self, pattern: str) -> list[Path]:
        pattern = os.path.expanduser(pattern)
        for folder in (self._project.cwd, self._project.root):
            names = [pattern] if (folder / pattern).exists() else _glob(pattern, folder)
            if names:
                return [
                    Path(os.path.normpath(os.path.join(folder, name))) for name in sorted(names)
                ]
        return []


def has_secret_name(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name != ".env.example" and bool(_SECRET.match(name))


def _data_paths(project: Project, given: Sequence[str]) -> list[Path]:
    """One that lies inside another is part of it."""
    paths = set()
    for text in given:
        options = (folder / os.path.expanduser(text) for folder in (project.cwd, project.root))
        path = next((Path(os.path.normpath(p)) for p in options if p.exists()), None)
        if path is None:
            raise BundleError(f"--data {text} is not in {project.cwd}", "give a file or a folder")
        if not path.is_relative_to(project.root):
            hint = (
                f"link it into the project, and name the link: ln -s {shlex.quote(str(path))} data"
            )
            raise BundleError(
                f"--data {text} is outside the project, so it has no place in the job", hint
            )
        if project.cwd.is_relative_to(path):
            hint = "name only the folders that hold data"
            raise BundleError(f"--data {text} would make the job's own folder read-only", hint)
        paths.add(path)
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def _spec_of(patterns: Sequence[str]) -> GitIgnoreSpec | None:
    if not patterns:
        return None
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(patterns)


def _glob(pattern: str, folder: Path) -> list[str]:
    """As `glob` does, which for the usual `pkg/**/*.py` lists each folder twice."""
    start, stars, name = pattern.partition("**/")
    if not stars or start[-1:] not in ("", "/") or "/" in name or not name.startswith("*."):
        return glob.glob(pattern, root_dir=folder, recursive=True)
    fits, found = re.compile(fnmatch.translate(name)).match, []
    pending = glob.glob(start, root_dir=folder) if start else [""]
    while pending:
        parent = pending.pop()
        with suppress(OSError), os.scandir(os.path.join(folder, parent)) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                if fits(entry.name):
                    found.append(parent + entry.name)
                if entry.is_dir():
                    pending.append(f"{parent}{entry.name}/")
    return found


def is_environment(folder: Path) -> bool:
    return any(os.path.exists(f"{folder}/{mark}") for mark in ENVIRONMENT_MARKS)


def files_below(path: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links, but not in circles, and passes by caches, venvs and earlier bundles."""
    if "__pycache__" in path.parts or path.name.endswith(".bundle.tar.gz"):
        return
    if path.is_file():
        yield path
    elif path.is_dir() and not is_environment(path) and path.resolve() not in ancestors:
        for child in sorted(path.iterdir()):
            if child.name not in CLUTTER:
                yield from files_below(child, ancestors | {path.resolve()})
