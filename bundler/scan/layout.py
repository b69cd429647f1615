"""Gives each file its path in the bundle, and its place in the job's working folder."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from bundle_runner.formats.manifest import (
    LIBRARIES,
    PROGRAMS,
    PROJECT_ALIAS,
    VENV_ALIAS,
    Source,
)
from bundle_runner.frozen import frozen
from bundler.scan.data.configs import is_config
from bundler.scan.workspace import Workspace

_TEXT_SUFFIXES = (".py", ".sh", ".ipynb", ".args", ".in", ".inp", "")
_LARGEST_TEXT = 1 << 20


class Home(NamedTuple):
    """A tree outside the project, and the folder that stands for it in the job."""

    folder: Path
    prefix: str


@frozen
class BundledFile:
    """One file that travels."""

    file: Path
    home: Home | None = None  # None is the project.
    content: bytes | None = None  # If it is in memory already, or differs from the file.
    module: str | None = None
    is_program: bool = False  # For one that has no file to tell.


@frozen
class SearchPath:
    """Which folders the job's Python is told to search."""

    front: Sequence[Path]  # Before the venv, as PYTHONPATH is.
    back: Sequence[Path]  # After it, as an editable install is.
    implicit: Collection[Path]  # Python, or the code, adds these by itself.
    # For a function, all others that modules travel from go in front. For a command, at the back.
    is_for_command: bool


@frozen
class Layout:
    """Where each file lies in the bundle and in the job's working folder."""

    base: Path  # The project's root, or a folder above it if relative paths lead out of that.
    sources: dict[Source, BundledFile]
    import_roots: tuple[str, ...]
    site_roots: tuple[str, ...]
    folders: tuple[str, ...]
    cwd: str


def launcher_file(name: str, source: bytes) -> BundledFile:
    folder = Path("/", PROGRAMS)
    return BundledFile(folder / name, Home(folder, PROGRAMS), source, is_program=True)


def home_of(workspace: Workspace, file: Path, relative_roots: Collection[Path]) -> Home | None:
    finder = workspace.finder
    for name, (place, _) in finder.hooked.items():
        if file.is_relative_to(place) and place.stem != name.rpartition(".")[2]:
            return Home(place, f"{LIBRARIES}/renamed/{name.replace('.', '/')}{place.suffix}")
    if site := finder.installed.site_of(file):
        return Home(site, f"{LIBRARIES}/installed")
    if any(is_below(file, root) for root in (workspace.project.root, *relative_roots)):
        return None
    for distribution in finder.installed.editables:
        if distribution.local_source and file.is_relative_to(distribution.local_source):
            return Home(distribution.local_source, f"{LIBRARIES}/{distribution.key}")
    outside = [root for root in finder.roots if file.is_relative_to(root)]
    return Home(outside[0], f"{LIBRARIES}/{outside[0].name}") if outside else None


def lay_out(
    workspace: Workspace,
    files: Iterable[BundledFile],
    folders: Collection[Path],
    search: SearchPath,
) -> Layout:
    # Modules first: they have the first claim on an import path.
    ordered = sorted(files, key=lambda item: (item.module is None, item.file.parts))
    in_project = {os.path.dirname(item.file) for item in ordered if item.home is None}
    base = Path(os.path.commonpath([workspace.project.root, *in_project, *folders]))
    roots: dict[str, Path] = {}  # Each place that is searched, and the folder that it stands for.
    sources: dict[Source, BundledFile] = {}
    paths: set[str] = set()
    places: set[str] = set()
    for item in ordered:
        place = place_of(item, base)
        if place in places:
            continue
        depth = _import_depth(item)
        if depth:
            parts = place.split("/")
            root, path = "/".join(parts[:-depth]) or ".", "/".join(parts[-depth:])
            if root not in roots and (
                item.home or item.file.parents[depth - 1] not in search.implicit
            ):
                roots[root] = item.file.parents[depth - 1]
        else:
            path = _data_path(place, roots)
        path = place if search.is_for_command else path
        while path in paths:
            path = place if place not in paths else f"_/{path}"
        paths.add(path)
        places.add(place)
        sources[Source(path, place, item.module)] = item
    front = set(search.front) if search.is_for_command else {*search.front, *roots.values()}
    for folder in (*search.front, *search.back):
        if folder.is_relative_to(base) and any(is_below(Path(f), folder) for f in in_project):
            roots.setdefault(folder.relative_to(base).as_posix(), folder)
    cwd = workspace.project.cwd
    ranks = {root: rank for rank, root in enumerate(workspace.finder.roots)}
    ranked = sorted(roots, key=lambda root: (ranks.get(roots[root], len(ranks)), root))
    return Layout(
        base,
        dict(sorted(sources.items(), key=lambda item: item[0].path)),
        tuple(root for root in ranked if roots[root] in front),
        tuple(root for root in ranked if roots[root] not in front),
        tuple(sorted(f.relative_to(base).as_posix() for f in folders if not cwd.is_relative_to(f))),
        cwd.relative_to(base).as_posix(),
    )


def place_of(item: BundledFile, base: Path) -> str:
    folder, prefix = item.home or (base, "")
    return "/".join(filter(None, (prefix, *item.file.parts[len(folder.parts) :])))


def data_place(workspace: Workspace, path: Path, base: Path) -> str:
    """The place in the job's working folder of a path that `--data` names."""
    if workspace.selection.data[path]:
        return path.relative_to(base).as_posix()
    return f"{LIBRARIES}/data/{list(workspace.selection.data).index(path)}/{path.name}"


def import_root_of(item: BundledFile, base: Path) -> str:
    """The place of the folder that it is imported from."""
    if not item.module:
        return item.home.prefix if item.home else "."
    return "/".join(place_of(item, base).split("/")[: -_import_depth(item)]) or "."


def is_below(path: Path, folder: Path) -> bool:
    """As `is_relative_to`, which is slow enough to matter for a thousand files."""
    return f"{path}/".startswith(str(folder).rstrip("/") + "/")


def _import_depth(item: BundledFile) -> int:
    """How many of its path's last parts make up its import path; 0 for data."""
    if item.module:
        return item.module.count(".") + 1 + item.file.name.startswith("__init__.")
    return 2 if item.home and item.file.parent.suffix == ".dist-info" else 0


def _data_path(place: str, roots: Iterable[str]) -> str:
    inside = [root for root in roots if place.startswith(f"{root}/")]
    return place.removeprefix(f"{max(inside, key=len)}/") if inside else place


def relocations(workspace: Workspace, layout: Layout) -> tuple[dict[str, str], dict[str, bool]]:
    """Returns each absolute path with its place, and the places of the files that hold one.

    Each of those comes with whether it holds more than a job script's aliases.

    A path that no file holds is left out, so that a bundle says nothing of where it was built.
    """
    root = workspace.project.root.relative_to(layout.base).as_posix()
    known = dict.fromkeys((*workspace.project.spellings, PROJECT_ALIAS), root)
    known[VENV_ALIAS] = root  # The runner fills this one in with its venv.
    for path in workspace.selection.data:
        if not path.is_relative_to(workspace.project.root):
            known[str(path)] = data_place(workspace, path, layout.base)
    found: dict[str, str] = {}
    places = {}
    for source, item in layout.sources.items():
        content = _text_of(item.file) if item.content is None else item.content
        held = {path: place for path, place in known.items() if os.fsencode(path) in content}
        if held and b"\0" not in content:
            found |= held
            places[source.place] = bool(held.keys() - {PROJECT_ALIAS, VENV_ALIAS})
    found.pop(VENV_ALIAS, None)
    return found, dict(sorted(places.items()))


def _text_of(file: Path) -> bytes:
    """The content of a small file whose suffix is that of code or settings, and otherwise b""."""
    is_text = is_config(file) or file.suffix in _TEXT_SUFFIXES
    return file.read_bytes() if is_text and file.stat().st_size <= _LARGEST_TEXT else b""
