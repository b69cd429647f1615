"""Finds modules as `import` would, by walking paths: `find_spec` would run their parents."""

from __future__ import annotations

import ast
import copy
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.scan.modules.installed import Distribution, Installed

EXTENSIONS = (".so", ".pyd")
_IMPORTABLE = regex(r"[\w-]+")  # `import_module` takes more than identifiers.
_SUPPLIED_BY_RUNNER = ("bundler", "bundle_runner")
# Loaded before any path is searched, so no local file can stand in for them.
_UNSHADOWABLE = {"__main__", "abc", "builtins", "codecs", "io", "os", "site", "stat", "sys", "time"}

_Listing = dict[str, dict[str, os.DirEntry[str]]]  # By stem, and then by name.
Kind = Literal["provided", "source", "extension", "namespace", "installed"]


@frozen
class Module:
    name: str
    kind: Kind  # provided: by the standard library or the runner.
    file: Path | None = None
    folders: tuple[Path, ...] = ()  # Where its submodules are.
    distribution: Distribution | None = None

    @property
    def travels(self) -> bool:
        return self.kind in ("source", "extension")

    @property
    def package(self) -> str:
        return self.name if self.folders else self.name.rpartition(".")[0]


class Finder:
    def __init__(
        self,
        first: Iterable[Path],
        path: Iterable[Path],
        stdlib: frozenset[str],
        project: Path,
        with_conda: bool = False,
    ) -> None:
        self.set_roots(first, path)
        self._project = project
        self.stdlib = stdlib
        sites = [folder for folder in self._first if any(folder.glob("*.dist-info"))]
        self.installed = Installed([*sites, *path], with_conda, project)
        self.hooked = {
            name: (place, distribution)
            for distribution in self.installed.editables
            for name, place in hooked_modules(distribution).items()
        }
        self._listings: dict[Path, _Listing] = {}

    @property
    def roots(self) -> list[Path]:
        return self._first + self._rest

    def searching(self, first: Iterable[Path], path: Iterable[Path]) -> Finder:
        """For another process in the same environment, which has a `sys.path` of its own."""
        other = copy.copy(self)
        other.set_roots(first, path)
        return other

    def set_roots(self, first: Iterable[Path], path: Iterable[Path]) -> None:
        self._first = list(dict.fromkeys(first))
        self._rest = [folder for folder in dict.fromkeys(path) if folder not in self._first]
        self._found: dict[str, Module | None] = {}
        self._lineages: dict[str, list[Module]] = {}

    def is_in(self, name: str, folder: Path) -> bool:
        """Whether a top-level module would be found if `folder` were searched."""
        return self._search_in(name, [folder]) is not None

    def add_root(self, folder: Path, in_front: bool) -> bool:
        """Follows an edit of `sys.path`. Says whether the folder was added."""
        if folder in self.roots or not folder.is_dir():
            return False
        if in_front:
            self._first.insert(0, folder)
        else:
            self._rest.append(folder)
        self._found = {name: m for name, m in self._found.items() if m and m.travels}
        self._lineages.clear()
        return True

    def find(self, name: str) -> Module | None:
        if name not in self._found:
            self._found[name] = self._search(name)
        return self._found[name]

    def lineage(self, name: str) -> list[Module]:
        """The module and its parents, the outermost first, as far as they are found."""
        if name not in self._lineages:
            parent, module = name.rpartition(".")[0], self.find(name)
            self._lineages[name] = [
                *(self.lineage(parent) if parent else ()),
                *filter(None, [module]),
            ]
        return self._lineages[name]

    def submodules(self, folders: Iterable[Path]) -> Iterator[str]:
        for folder in folders:
            for stem, entries in sorted(self._listing(folder).items()):
                if _IMPORTABLE.fullmatch(stem) and not stem.startswith("__"):
                    is_file = any(entry.endswith((".py", *EXTENSIONS)) for entry in entries)
                    if is_file or _holds_code(folder / stem):
                        yield stem

    def folder_of(self, name: str) -> Path | None:
        """Where a travelling package's resources lie. A folder of data alone is a package too."""
        module = self.find(name)
        if module:
            folders = module.folders or (module.file and (module.file.parent,))
            return folders[0] if folders and module.kind != "installed" else None
        parent, _, stem = name.rpartition(".")
        around = [self.folder_of(parent)] if parent else self._first
        return next((f / stem for f in around if f and stem and (f / stem).is_dir()), None)

    def names_of(self, path: Path) -> list[str]:
        """The names under which a file or folder can be imported, the shortest first."""
        bare = str(path).removesuffix(f"{os.sep}__init__.py").removesuffix(".py")
        roots = list(map(str, self.roots))
        names = [""] if str(path) in roots else []
        for root in (root for root in roots if bare.startswith(root + os.sep)):
            parts = bare[len(root) + 1 :].split(os.sep)
            if all(map(_IMPORTABLE.fullmatch, parts)):
                module = self.find(".".join(parts))
                if module and path in (module.file, *module.folders):
                    names.append(module.name)
        return sorted(names, key=len)

    def top_names(self, distribution: Distribution) -> list[str]:
        """The top-level modules of a distribution that travels."""
        source = distribution.local_source or distribution.info
        folders = [root for root in self._rest if root.is_relative_to(source)]
        names = [*self.hooked, *self.submodules([*folders, distribution.info.parent])]
        found = (self.find(name) for name in names)
        return [module.name for module in found if module and module.distribution == distribution]

    def stems_in_roots(self) -> set[str]:
        """Every top-level module that a search of the path can find has one of these names."""
        return {stem for root in self.roots for stem in self._listing(root)}

    def local_names(self) -> list[str]:
        inside = (root for root in self.roots if root.is_relative_to(self._project))
        return list(
            self.submodules(root for root in inside if not self.installed.site_of(root / "_"))
        )

    def _search(self, name: str) -> Module | None:
        parent_name = name.rpartition(".")[0]
        if parent_name:
            parent = self.find(parent_name)
            if parent and parent.kind == "provided":
                return Module(name, "provided")
            module = self._search_in(name, parent.folders) if parent else None
        elif name in _SUPPLIED_BY_RUNNER or name in _UNSHADOWABLE:
            return Module(name, "provided")
        elif name in self.stdlib:
            local = self._search_in(name, self._first)
            return local if local and local.travels else Module(name, "provided")
        else:
            module = self._search_in(name, self.roots)
        hooked = None if module and module.file else self._search_hooks(name)
        return hooked if hooked and (hooked.file or not module) else module

    def _search_in(self, name: str, folders: Iterable[Path]) -> Module | None:
        stem = name.rpartition(".")[2]
        portions = []
        for folder in folders:
            entries = self._listing(folder).get(stem, {})
            if stem in entries and entries[stem].is_dir():
                if init := self._module_file(folder / stem, "__init__"):
                    return self._classify(name, init, self._package_folders(init, folders))
                portions.append(folder / stem)
            if entries and (file := self._module_file(folder, stem)):
                return self._classify(name, file, ())
        # A folder of logs named `wandb` is not the package that the code means.
        if any(map(_holds_code, portions)):
            return Module(name, "namespace", None, tuple(portions))
        return None

    def _search_hooks(self, name: str) -> Module | None:
        if name in self.hooked:
            place, distribution = self.hooked[name]
            file = self._module_file(place, "__init__") if place.is_dir() else place
            folders = (place,) if place.is_dir() else ()
            if file is None:
                return Module(name, "namespace", None, folders)
            return Module(name, _kind_of(file), file, folders, distribution)
        is_parent = any(hooked.startswith(f"{name}.") for hooked in self.hooked)
        return Module(name, "namespace") if is_parent else None

    def _package_folders(self, init: Path, searched: Iterable[Path]) -> tuple[Path, ...]:
        """An old-style namespace package widens its own `__path__`."""
        is_short_source = init.suffix == ".py" and init.stat().st_size < 2000
        if is_short_source and re.search(rb"(extend_path|declare_namespace)\(", init.read_bytes()):
            others = (folder / init.parent.name for folder in searched)
            return tuple(dict.fromkeys([init.parent, *filter(Path.is_dir, others)]))
        return (init.parent,)

    def _classify(self, name: str, file: Path, folders: tuple[Path, ...]) -> Module:
        owner = self.installed.owner_of(file)
        if owner and not owner.local_source:
            return Module(name, "installed", file, folders, owner)
        return Module(name, _kind_of(file), file, folders, owner or self._editable_around(file))

    def _editable_around(self, file: Path) -> Distribution | None:
        if not self.installed.editables or self.installed.site_of(file):
            return None
        homes = {d.local_source: d for d in self.installed.editables}
        return next((homes[folder] for folder in file.parents if folder in homes), None)

    def _module_file(self, folder: Path, stem: str) -> Path | None:
        entries = self._listing(folder).get(stem, {})
        # Python prefers a compiled twin, but the source runs anywhere.
        names = [f"{stem}.py"] if f"{stem}.py" in entries else []
        names += sorted(name for name in entries if name.endswith(EXTENSIONS))
        return next((folder / name for name in names if entries[name].is_file()), None)

    def _listing(self, folder: Path) -> _Listing:
        """Listing keeps the match case-sensitive on macOS, as on the host."""
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    listing.setdefault(entry.name.partition(".")[0], {})[entry.name] = entry
        return self._listings[folder]


def _kind_of(file: Path) -> Kind:
    return "source" if file.suffix == ".py" else "extension"


def _holds_code(folder: Path) -> bool:
    seen = set()
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        if any(name.endswith((".py", *EXTENSIONS)) for name in files):
            return True
        is_new = (real := os.path.realpath(parent)) not in seen  # Links may make a loop.
        seen.add(real)
        subfolders[:] = filter(str.isidentifier, subfolders if is_new else ())
    return False


def hooked_modules(distribution: Distribution) -> dict[str, Path]:
    """Module names and their files or folders."""
    hooks = [
        file for file in distribution.files if file.suffix == ".py" and "editable" in file.name
    ]
    found: dict[str, Path] = {}
    for hook in hooks:
        with suppress(OSError, SyntaxError):
            for name, path in _named_paths(ast.parse(hook.read_bytes())):
                found.setdefault(name, path.parent if path.name == "__init__.py" else path)
    if any(hook.name.endswith("_loader.py") for hook in hooks) and distribution.local_source:
        # meson-python names only a build folder, and finds the sources when it rebuilds.
        for folder in (distribution.local_source / "src", distribution.local_source):
            for init in sorted(folder.glob("*/__init__.py")):
                found.setdefault(init.parent.name, init.parent)
    # A package's own folder serves for its submodules.
    return {name: path for name, path in found.items() if name.rpartition(".")[0] not in found}


def _named_paths(tree: ast.Module) -> Iterator[tuple[str, Path]]:
    for node in ast.walk(tree):
        pairs: list[tuple[ast.expr | None, ast.expr]] = []
        if isinstance(node, ast.Dict):  # setuptools, scikit-build-core
            pairs = list(zip(node.keys, node.values, strict=True))
        elif isinstance(node, ast.Call) and len(node.args) == 2:  # hatchling, pdm-backend
            pairs = [(node.args[0], node.args[1])]
        for pair in pairs:
            match pair:
                case ast.Constant(str(name)), ast.Constant(str(path)) if os.path.isabs(path):
                    for candidate in (Path(path), Path(f"{path}.py")):
                        if candidate.exists() and all(map(str.isidentifier, name.split("."))):
                            yield name, candidate
                            break
