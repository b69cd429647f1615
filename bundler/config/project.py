"""The user's project: its folder, and its `[tool.bundle]` table."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import records
from bundle_runner.formats.manifest import canonical_name
from bundle_runner.frozen import frozen
from bundler.config.files import is_shared_folder, read_toml, read_variables
from bundler.config.options import Option, layered

T = TypeVar("T")

Scope = Literal["minimal", "auto", "all"]

FORMAT = 1
_GPU_BUILD = r"auto|same|cu1\d\d?|rocm(\d+(\.\d+){0,2})?"
_ROOT_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
JOB_DEFAULTS = ("metrics", "pull", "guard")  # The resources that do not depend on the cluster.
# Tables that are read by the parts that they configure.
_OTHER_TABLES = ("cluster", "clusters", "check", "format", *JOB_DEFAULTS)
Table = dict[str, Any]


@frozen
class Content:
    """What goes into a bundle beyond what the scan finds: the CONTENT flags."""

    include: Annotated[tuple[str, ...], Option("GLOB", "Also send these files.")] = ()
    exclude: Annotated[
        tuple[str, ...], Option("GLOB", "Go without these files, this import or this variable.")
    ] = ()
    require: Annotated[tuple[str, ...], Option("SPEC", "Also install this requirement.")] = ()
    python: Annotated[str | None, Option("X.Y", "The job's Python. [default: the project's]")] = (
        None
    )
    platform: Annotated[str | None, Option("P", "Pin for this platform, as linux-x86_64.")] = None
    gpu_build: Annotated[
        str | None,
        Option("BUILD", "Of torch, JAX and the like: auto, same, or as cu126. [default: auto]"),
    ] = None
    slim: Annotated[
        bool | None, Option(None, "Keep only what the function can reach of its own file.")
    ] = None
    hashes: Annotated[
        bool | None, Option(None, "Lock the pins with hashes, which the host enforces.")
    ] = None
    wheels: Annotated[
        bool | None, Option(None, "Embed the wheels, for a host with no network.")
    ] = None
    resolver: Literal["pip-tools", "uv"] | None = None
    scope: Annotated[
        Scope | None,
        Option(
            None,
            "Send what the scan finds, more where in doubt, or everything. [default: auto]",
        ),
    ] = None
    data: Annotated[
        tuple[str, ...], Option("PATH", "Upload this once, and link it into each job read-only.")
    ] = ()

    models: Annotated[
        tuple[str, ...],
        Option("NAME[@REVISION]", "Also send this repository of the Hugging Face Hub.", "--model"),
    ] = ()

    def __post_init__(self) -> None:
        if self.gpu_build is not None and not re.fullmatch(_GPU_BUILD, self.gpu_build):
            message = f"--gpu-build {self.gpu_build!r} is not a known build"
            raise BundleError(message, "give auto, same, or a build such as cu126 or rocm7.1")

    def over(self, base: Content) -> Content:
        return layered(self, base)


@frozen
class Project:
    """The user's project, as seen from the folder that they work in."""

    root: Path
    cwd: Path
    pyproject: dict[str, Any] = field(repr=False)
    given_variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # In code.

    @classmethod
    def around(cls, cwd: Path | None = None) -> Project:
        cwd = cwd or Path.cwd()
        root = root_around(cwd)
        return cls(root, cwd, read_toml(root / "pyproject.toml"))

    @property
    def name(self) -> str:
        """By this, a clone on another machine is known for the same project."""
        name = table_at(self.pyproject, "project").get("name")
        return name if isinstance(name, str) else self.root.name

    @property
    def settings(self) -> dict[str, Any]:
        tools = self.pyproject.get("tool", {})
        table = tools.get("bundle", {}) if isinstance(tools, dict) else tools
        return checked_format(table, self.settings_origin)

    @property
    def settings_origin(self) -> str:
        return f"{self.root / 'pyproject.toml'} [tool.bundle]"

    @property
    def content(self) -> Content:
        table = {k: v for k, v in self.settings.items() if k not in _OTHER_TABLES}
        check_keys(table, [*vars(Content()), *_OTHER_TABLES], self.settings_origin)
        return read_table(Content, table, self.settings_origin)

    @cached_property
    def variables(self) -> dict[str, str]:
        return read_variables(self.cwd, self.root) | dict(self.given_variables)

    @cached_property
    def spellings(self) -> tuple[str, ...]:
        """The absolute paths that mean the root, as the shell's `$PWD` may go through a link."""
        if is_shared_folder(self.root):  # The host may have a folder of its own at that path.
            return ()
        typed = Path(os.environ.get("PWD", "/"))
        others = (f for f in (typed, *typed.parents) if f.resolve() == self.root.resolve())
        return tuple(dict.fromkeys(map(str, (self.root, self.root.resolve(), *others))))

    def folder_above(self, cwd_place: str) -> Path:
        """The folder that a job's working folder stands for, given the place of `cwd` in it."""
        return Path(os.path.normpath(self.cwd.joinpath(*[".."] * len(Path(cwd_place).parts))))

    def inner_path(self, path: Path) -> Path | None:
        """An absolute path as it lies below the root. Returns None if it is outside."""
        starts = (start for start in self.spellings if path.is_relative_to(start))
        return next((self.root / path.relative_to(start) for start in starts), None)

    def show(self, path: Path) -> str:
        """A path as the user would type it here."""
        return relative_path(path, self.cwd)


def root_around(folder: Path) -> Path:
    """The root of the project that the folder lies in."""
    # A home folder under git holds dotfiles, and is no project.
    folders = [folder, *(each for each in folder.parents if each != Path.home())]
    marked = (f for f in folders if any(os.path.exists(f / name) for name in _ROOT_MARKERS))
    return next(marked, folder)


def relative_path(path: Path, folder: Path) -> str:
    """As `os.path.relpath`, and ten times as quick for a path that lies in the folder."""
    inner = str(path).removeprefix(f"{folder}/")
    return os.path.relpath(path, folder) if inner == str(path) or ".." in inner else inner


def read_table(kind: type[T], table: object, origin: str, where: str = "") -> T:
    try:
        return records.from_plain(kind, table, where, strict=True)
    except BundleError as error:
        raise BundleError(f"{origin}: {error.message}", error.hint) from None


def check_keys(table: Iterable[str], known: Sequence[str], origin: str) -> None:
    for key in table:
        if key not in known:
            hint = suggest(key, known, f"the keys are: {', '.join(known)}")
            raise BundleError(f"{origin}: {key} is not a known key", hint)


def checked_format(table: object, origin: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise BundleError(f"{origin} must be a table", "write it under a [heading]")
    if table.get("format", FORMAT) != FORMAT:
        raise BundleError(
            f"{origin} has format {table['format']!r}, and this version of bundle reads {FORMAT}",
            "upgrade function-bundler",
        )
    if not isinstance(table.get("cluster", ""), str):
        message = f"{origin}: cluster names the default cluster, and must be text"
        raise BundleError(message, "a profile goes under [clusters.NAME]")
    return table


def table_at(document: object, *keys: str) -> Table:
    """Returns an empty table if the key is missing, or holds no table."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def workspace_root(project_root: Path) -> Path:
    """Where the lock file and the venv are. For a project that is no member, its own root."""
    for folder in project_root.parents:
        if os.path.isfile(folder / "pyproject.toml"):
            with suppress(BundleError):  # A broken project further up is not this one's fault.
                return folder if project_root in _members(folder) else project_root
            break
    return project_root


def local_packages(project_root: Path) -> dict[str, Path]:
    """The folder of each member and path dependency that the project needs, by canonical name."""
    top = workspace_root(project_root)
    members = {_name_of(folder): folder for folder in (top, *_members(top))}
    shared = dict(_path_dependencies(top))
    # A workspace's own folder stands for all of its members.
    found = dict(members) if top == project_root else {}
    folders = list(dict.fromkeys([project_root, *found.values()]))
    for folder in folders:
        places = members | shared | dict(_path_dependencies(folder))
        for name in filter(places.__contains__, _required_names(folder)):
            found[name] = places[name]
            folders += [places[name]] if places[name] not in folders else []
    return {name: folder for name, folder in found.items() if name and folder != project_root}


def _name_of(folder: Path) -> str:
    name = table_at(read_toml(folder / "pyproject.toml"), "project").get("name")
    return canonical_name(name) if isinstance(name, str) else ""


def _required_names(folder: Path) -> list[str]:
    pyproject = read_toml(folder / "pyproject.toml")
    lists = [
        table_at(pyproject, "project").get("dependencies"),
        *table_at(pyproject, "project", "optional-dependencies").values(),
        *table_at(pyproject, "dependency-groups").values(),
        list(table_at(pyproject, "tool", "poetry", "dependencies")),
    ]
    texts = (
        text for each in lists if isinstance(each, list) for text in each if isinstance(text, str)
    )
    return [canonical_name(re.split(r"[^\w.-]", text.strip())[0]) for text in texts]


def _members(folder: Path) -> list[Path]:
    workspace = table_at(read_toml(folder / "pyproject.toml"), "tool", "uv", "workspace")

    def matching(key: str) -> set[Path]:
        patterns = workspace.get(key) if isinstance(workspace.get(key), list) else None
        files = (glob.glob(f"{text}/pyproject.toml", root_dir=folder) for text in patterns or ())
        return {Path(os.path.normpath(folder / name)).parent for names in files for name in names}

    return sorted(matching("members") - matching("exclude"))


def _path_dependencies(folder: Path) -> Iterator[tuple[str, Path]]:
    pyproject = read_toml(folder / "pyproject.toml")
    sources = table_at(pyproject, "tool", "uv", "sources")
    for name, source in (table_at(pyproject, "tool", "poetry", "dependencies") | sources).items():
        if isinstance(path := table_at(source).get("path"), str) and os.path.isdir(folder / path):
            yield canonical_name(name), Path(os.path.normpath(folder / path))
