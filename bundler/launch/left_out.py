"""Lists what this machine has and a job lacks, for the job's guard."""

from __future__ import annotations

import os
import posixpath
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bundle_runner.formats.manifest import Manifest
from bundle_runner.guard import table
from bundle_runner.lazy import regex
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.contents.listing import Contents
from bundler.launch.request import Request
from bundler.launch.variables import holds_only_logins, lacking_variables
from bundler.project.inventory import Entry, Inventory, globbed
from bundler.scan.modules.installed import Installed
from bundler.scan.workspace import Selection

# How much is listed of the folders that the job wholly lacks. Past that, a folder is one entry,
# which stands for anything in it.
_MOST_IN_ONE_FOLDER = 500
_MOST_IN_ONE_TREE = 1_500
_MOST_IN_ALL = 15_000

# The names that tools give to numbered runs are not private.
_NUMBERED_RUN = regex(r"(version_|exp|train|run_?)?\d{0,4}")
_MODULE = regex(r"\w+(\.py|(\.[\w-]+)?\.so)?")

Entries = dict[tuple[str, str], str]


def list_left_out(
    contents: Contents, request: Request, resources: Resources, inventory: Inventory
) -> bytes:
    manifest, project = contents.manifest, request.site.project
    excluded = (*manifest.excluded, *request.code.content.exclude)
    selection = Selection(project, Content(exclude=excluded), inventory)
    entries = {
        (table.VARIABLE, name): flag
        for name, flag in lacking_variables(manifest, request, resources).items()
    }
    entries |= _modules(contents.provenance.import_path, excluded, selection)
    entries |= _optional_modules(contents, selection)
    if not request.site.cluster.is_here:
        entries |= _names_in_home(selection)
    base = project.folder_above(manifest.cwd)
    # A bundle's file may be shipped from a folder that has nothing to do with it.
    code = [source for source in manifest.sources if source.place.endswith((".py", ".sh"))]
    if not code or any((base / source.place).exists() for source in code):
        entries |= _LeftOutFiles(manifest, project, resources.mounts, selection).entries()
    if inventory.ignores_case and not request.site.cluster.is_here:
        files = [
            place
            for (kind, place), note in entries.items()
            if (kind, note) == (table.PLACE, table.FILE)
        ]
        entries |= {(table.FOLDED, table.folded(place)): "" for place in ("", *files)}
    return table.encode(entries)


def _modules(path: Sequence[Path], excluded: Sequence[str], selection: Selection) -> Entries:
    """Lists every module installed here. The guard asks only for those that the job lacks."""
    sites = [folder for folder in path if folder.name.endswith("-packages") and folder.is_dir()]
    files = (name for site in sites for name in os.listdir(site) if _MODULE.fullmatch(name))
    names = {name.partition(".")[0] for name in files}
    if excluded:
        for distribution in filter(None, map(Installed(sites).get, excluded)):
            tops = (file.relative_to(distribution.info.parent) for file in distribution.files)
            names -= {top.parts[0].partition(".")[0] for top in tops}
    lacking = (name for name in names if not selection.excludes_name(name))
    return {(table.MODULE, name): f"--require {name}" for name in lacking}


def _optional_modules(contents: Contents, selection: Selection) -> Entries:
    optional = [pin.key for pin in contents.manifest.requirements if pin.optional]
    installed = Installed(contents.provenance.import_path if optional else ())
    wanted = (installed.get(key) for key in optional if not selection.excludes_name(key))
    return {(table.OPTIONAL, name): d.key for d in wanted if d for name in d.top_modules}


def _names_in_home(selection: Selection) -> Entries:
    home = Path.home()
    names = (entry.name for entry in selection.inventory.entries(home) or ())
    visible = (n for n in names if n[0] != "." and not selection.matches_exclude(home / n))
    return {(table.IN_HOME, name): "" for name in visible}


class _LeftOutFiles:
    def __init__(
        self, manifest: Manifest, project: Project, mounts: Iterable[str], selection: Selection
    ) -> None:
        self._selection, self._root_place = selection, manifest.project
        self._base = project.folder_above(manifest.cwd)
        self._whole = {  # The job has its own content at these places, so none is lacking.
            *(source.place for source in manifest.sources),
            *(data.place for data in manifest.data),
            *(variable.dotenv for variable in manifest.variables if variable.dotenv),
            *(posixpath.normpath(f"{manifest.cwd}/{name}") for name in mounts),
        }
        self._kept = {*manifest.folders, manifest.cwd}
        self._folders = {"."} | {
            folder for place in (*self._whole, *self._kept) for folder in _folders_above(place)
        }
        self._folders |= self._kept
        self._globs, self._project = manifest.globs, project
        self._entries: Entries = {}
        self._listed: Counter[str] = Counter()  # Entries, by the topmost folder the job lacks.

    def entries(self) -> Entries:
        pending = deque(["."])
        while pending:
            place = pending.popleft()
            listed = self._list(place)
            if listed is None:
                self._entries[table.PLACE, place] = table.UNLISTED_FOLDER
                for folder in _folders_above(place):
                    self._entries[table.DEEP_PATTERN, f"{folder}/{table.ANYTHING}"] = ""
            else:
                pending += self._add_folder(place, listed)
        for pattern in self._globs:
            matches = globbed(pattern, self._base)
            if not any(map(self._is_lacking, matches)):
                self._entries[table.WHOLE_PATTERN, pattern] = ""
        return self._entries

    def _list(self, place: str) -> list[Entry] | None:
        inventory = self._selection.inventory
        if place in self._folders:
            return inventory.entries(self._base / place)
        *_, top = (each for each in (place, *_folders_above(place)) if each not in self._folders)
        room = min(_MOST_IN_ONE_TREE - self._listed[top], _MOST_IN_ALL - self._listed.total())
        listed = inventory.entries(self._base / place, min(room, _MOST_IN_ONE_FOLDER))
        self._listed[top] += len(listed or ())
        return listed

    def _is_lacking(self, place: str) -> bool:
        place = place.rstrip("/")
        above = (self._entries.get((table.PLACE, each)) for each in _folders_above(place))
        return (table.PLACE, place) in self._entries or table.UNLISTED_FOLDER in above

    def _add_folder(self, place: str, listed: Iterable[Entry]) -> list[str]:
        """Returns the places of the subfolders to look into."""
        # Files beside the project, in the folders above it, do not count as lacking.
        is_own = any(
            top in (".", place, *_folders_above(place)) for top in (self._root_place, *self._kept)
        )
        subfolders, lacking = [], {}
        for entry in listed:
            inner = entry.name if place == "." else f"{place}/{entry.name}"
            if inner in self._whole:
                continue
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if inner in self._folders:
                subfolders.append(inner)
            elif is_own and self._counts(entry, is_folder):
                self._entries[table.PLACE, inner] = table.FOLDER if is_folder else table.FILE
                lacking[entry.name] = is_folder
                if is_folder:
                    subfolders.append(inner)
        self._add_listing(place, lacking)
        return subfolders

    def _counts(self, entry: Entry, is_folder: bool) -> bool:
        if entry.is_symlink() and not os.path.exists(entry):
            return False
        if entry.name == ".env" and not is_folder and holds_only_logins(Path(entry), self._project):
            return False
        is_built = entry.name.endswith((".egg-info", ".pyc"))
        return not (is_built or self._selection.matches_exclude(Path(entry.path), is_folder))

    def _add_listing(self, place: str, lacking: dict[str, bool]) -> None:
        is_root = place == self._root_place
        # Hidden names in the root, such as `.github`, belong to tools and are not counted.
        names = [name for name in lacking if not (is_root and name[0] == ".")]
        if names:
            # Whoever guesses a folder's name can read its entry, so few entries list subfolders.
            is_used = place in self._kept and place not in (".", self._root_place)
            may_name = is_used or all(map(_NUMBERED_RUN.fullmatch, names))
            can_be_made = may_name and all(map(lacking.get, names))
            folders = names if can_be_made else []
            self._entries[table.LISTING, place] = "/".join([str(len(names)), *folders])
        # A pattern that starts with `*` does not match a hidden name.
        shapes = {(name[: table.HEAD_LENGTH], table.suffix_of(name)) for name in lacking}
        patterns = {
            (head[:length], ending)
            for head, suffix in shapes
            for length in range(1 if head[0] == "." else 0, len(head) + 1)
            for ending in ("", suffix)
        }
        above = list(_folders_above(place))
        for pattern in patterns:
            self._entries[table.PATTERN, table.pattern_key(place, *pattern)] = ""
            for folder in above:
                self._entries[table.DEEP_PATTERN, table.pattern_key(folder, *pattern)] = ""


def _folders_above(place: str) -> Iterator[str]:
    while place != ".":
        place = posixpath.dirname(place) or "."
        yield place
