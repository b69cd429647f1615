"""The project's compiled modules. Where they would not run on the target, their sources travel."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import DESCRIPTIONS, LIBRARIES, Extension
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.config.files import read_toml
from bundler.project.inventory import TOOLS_OWN, is_environment
from bundler.project.secrets import token_in_file
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.layout import BundledFile, Home, home_of, import_root_of, place_of
from bundler.scan.listed import Declaration
from bundler.scan.workspace import Workspace

_COMPILED = (".so", ".pyd", ".dylib")
_SOURCE = regex(
    r".*\.(pyx|pxd|pxi|pyf|[ch](c|h|pp|xx)?|cuh?|hip|inc|inl|def|[it]pp|i|f(or|9[05]|0[38])?|rs|cmake|in)"
    r"|Cargo\.(toml|lock)|CMakeLists\.txt|meson(\.build|\.options|_options\.txt)"
    r"|rust-toolchain(\.toml)?",
    re.IGNORECASE,
)
_SETTINGS = ("pyproject.toml", "setup.py", "setup.cfg")
_CARGO_SETTINGS = (".cargo/config.toml", ".cargo/config")
_VERSION = regex(r"VERSION.*|requirements.*\.txt|(__about__|_*version_*)\.py")
_METADATA = regex(f"{DESCRIPTIONS}|__init__\\.py")
_BUILD_OUTPUTS = ("build", "dist", "target", "_skbuild")
_MOST_BYTES = 50 << 20
_LEGACY = {"requires": ["setuptools"], "build-backend": "setuptools.build_meta:__legacy__"}
# What a back end would ask for while it runs.
_ALSO_NEEDED = {
    "setuptools": ("wheel",),
    "meson-python": ("ninja", "patchelf; sys_platform == 'linux'"),
    "scikit-build-core": ("cmake", "ninja"),
}
_USABLE_SETUPTOOLS = "setuptools>=70.1"  # The copy that seeds a venv may not run on a later Python.
_KNOWN_HELPERS = ("Cython", "numpy", "pybind11")  # Their modules and distributions are named alike.


@frozen
class HostBuild:
    """One package that the host is to compile, in place of the files that were compiled here."""

    root: BundledFile
    replaced: tuple[BundledFile, ...]
    inputs: tuple[BundledFile, ...]
    metadata: tuple[BundledFile, ...]
    requirements: tuple[Declaration, ...]
    backend: str
    backend_path: tuple[str, ...]

    def as_stored(self, base: Path) -> Extension:
        return Extension(
            folder=place_of(self.root, base) or ".",
            backend=self.backend,
            backend_path=self.backend_path,
            inputs=tuple(sorted(place_of(each, base) for each in self.inputs)),
            import_root=import_root_of(max(self.replaced, key=lambda f: bool(f.module)), base),
            modules=tuple(sorted({each.module for each in self.replaced if each.module})),
        )


def is_compiled(item: BundledFile) -> bool:
    return item.file.suffix in _COMPILED and bool(item.module or item.home)


def host_builds(
    compiled: Sequence[BundledFile],
    imported: Collection[str],
    workspace: Workspace,
    findings: Findings,
) -> list[HostBuild]:
    """`imported` are the distributions that the code needs, whose versions a build must keep."""
    by_root: dict[Path | None, list[BundledFile]] = {}
    for item in compiled:
        by_root.setdefault(_source_root(item, workspace), []).append(item)
    builds: list[HostBuild] = []
    for root, items in by_root.items():
        unfit = {item: why for item in items if (why := _why_unfit(item, workspace, bool(root)))}
        build = _build_of(root, items, imported, workspace) if root and unfit else None
        for item, why in unfit.items():
            node = GraphNode.module(item.module) if item.module else GraphNode.file(item.file)
            if build is None:
                hint = _hint_without_sources(workspace)
                findings.report("error", "foreign-extension", UseSite(node, item.file), why, hint)
                continue
            message = f"{item.module or item.file.name} {why}, so the host builds it from source"
            findings.report("note", "compiled-on-host", findings.root, message)
            for file in (*build.inputs, *build.metadata):
                findings.link(UseSite(node), GraphNode.file(file.file), "is built from it")
        builds += filter(None, [build])
    return builds


def _why_unfit(item: BundledFile, workspace: Workspace, has_sources: bool) -> str | None:
    here, target = workspace.environment.machine, workspace.target
    fits_python = here.python == target.python or ".cpython-" not in item.file.name
    if here.platform != target.platform or not fits_python:
        return (
            f"is compiled for {here.platform} and Python {here.python}, "
            f"and the bundle is for {target.platform} and Python {target.python}"
        )
    versions = re.findall(rb"GLIBC_2\.(\d+)", item.file.read_bytes()) if has_sources else []
    needed = max(map(int, versions), default=0)
    if needed > target.glibc and (hosts := workspace.host_glibc()) and needed > hosts:
        return f"needs glibc 2.{needed}, and the host has 2.{hosts}"
    return None


def _hint_without_sources(workspace: Workspace) -> str:
    here, target = workspace.environment.machine, workspace.target
    if here.platform == target.platform:
        asker = workspace.python_origin
        return f"{asker} asks for Python {target.python}; build with --python {here.python}"
    return "keep its sources in the project with a setup.py or a [build-system], or publish it"


def _source_root(item: BundledFile, workspace: Workspace) -> Path | None:
    """The folder that `pip install` would be given."""
    installed = workspace.finder.installed
    owner = installed.owner_of(item.file)
    if installed.site_of(item.file):
        folders = [owner.local_source] if owner and owner.local_source else []
    else:
        top = item.home.folder if item.home else workspace.project.root
        folders = [folder for folder in item.file.parents if folder.is_relative_to(top)]
    return next(filter(_has_build_system, folders), None)


def _has_build_system(folder: Path) -> bool:
    return (folder / "setup.py").is_file() or "build-system" in read_toml(folder / "pyproject.toml")


def _build_of(
    root: Path, items: Sequence[BundledFile], imported: Collection[str], workspace: Workspace
) -> HostBuild | None:
    home = home_of(workspace, root / "setup.py", ())
    if home is None and not root.is_relative_to(workspace.project.root):
        home = Home(root, f"{LIBRARIES}/{root.name}")
    files = list(_files_below(root, workspace))
    sources = [file for file in files if _SOURCE.fullmatch(file.name) and not _is_generated(file)]
    if all(file.suffix == ".in" for file in sources):
        return None
    if sum(file.stat().st_size for file in sources) > _MOST_BYTES:
        message = f"the sources to compile in {root} are over {_MOST_BYTES >> 20} MB, the limit"
        raise BundleError(message, "leave out those that the build does not need with --exclude")
    system = _LEGACY | read_toml(root / "pyproject.toml").get("build-system", {})
    helpers = _imports_of_setup(root, workspace)
    backend_path = tuple(map(str, system.get("backend-path", ())))
    sources += [file for file in files if file.parent == root and file.name in _SETTINGS]
    sources += [file for name in helpers if (file := root / f"{name}.py") in files]
    sources += [file for name in backend_path for file in files if file.parent == root / name]
    sources += [file for file in files if _VERSION.fullmatch(file.name)]
    cargo = filter(Path.is_file, (root / name for name in _CARGO_SETTINGS))
    sources += [file for file in cargo if not token_in_file(file)]
    inputs = [BundledFile(file, home) for file in sources]
    included = (
        file for file in workspace.selection.included if file.suffix != ".py" and file.is_file()
    )
    inputs += [BundledFile(file, home if file.is_relative_to(root) else None) for file in included]
    texts = [*system["requires"], *_distributions_of(helpers, sources, workspace)]
    return HostBuild(
        BundledFile(root, home),
        tuple(items),
        tuple(dict.fromkeys(inputs)),
        tuple(BundledFile(file, home) for file in files if _METADATA.fullmatch(file.name)),
        tuple(_requirements(texts, imported, root)),
        str(system["build-backend"]),
        backend_path,
    )


def _files_below(root: Path, workspace: Workspace) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        skipped = (*TOOLS_OWN, *(_BUILD_OUTPUTS if folder == str(root) else ()))
        inside = (
            Path(folder, name) for name in subfolders if name not in skipped and name[0] != "."
        )
        subfolders[:] = sorted(path.name for path in inside if not is_environment(path))
        for name in sorted(names):
            file = Path(folder, name)
            is_wanted = name in _SETTINGS or any(
                kind.fullmatch(name) for kind in (_SOURCE, _VERSION, _METADATA)
            )
            if (is_wanted or file.suffix == ".py") and not workspace.selection.excludes(file):
                yield from filter(Path.is_file, [file])


def _is_generated(file: Path) -> bool:
    """Cython's output names paths of this machine, and the host makes its own."""
    return file.suffix in (".c", ".cpp") and file.with_suffix(".pyx").exists()


def _imports_of_setup(root: Path, workspace: Workspace) -> list[str]:
    file = root / "setup.py"
    try:
        imports = workspace.parser.facts(file.read_bytes(), is_main=True).imports
    except (FileNotFoundError, SyntaxError):
        return []
    return sorted({each.module.partition(".")[0] for each in imports} - {""})


def _distributions_of(
    modules: Sequence[str], sources: Sequence[Path], workspace: Workspace
) -> Iterator[str]:
    """A setup.py that is run by hand often imports what no [build-system] names."""
    for name in modules:
        module = workspace.finder.find(name)
        if module and module.kind == "installed" and module.distribution:
            yield module.distribution.key
        elif module is None and name in _KNOWN_HELPERS:
            yield name
    if any(file.suffix == ".pyx" for file in sources):
        yield "cython"


def _requirements(texts: list[str], imported: Collection[str], root: Path) -> Iterator[Declaration]:
    for text in texts:
        try:
            each = Declaration(Requirement(text), f"the build of {root.name}")
        except (InvalidRequirement, TypeError):
            message = f"{root / 'pyproject.toml'}: {text!r} is not a requirement"
            raise BundleError(message, "fix it under [build-system]") from None
        if each.key == "oldest-supported-numpy":  # The job's own is the one to compile against.
            each = each._replace(requirement=Requirement("numpy"))
        is_open = all(s.operator in (">", ">=", "!=") for s in each.requirement.specifier)
        if each.key == "setuptools" and is_open and each.key not in imported:
            yield each._replace(requirement=Requirement(_USABLE_SETUPTOOLS))
        yield each._replace(requirement=Requirement(each.key)) if each.key in imported else each
        yield from (
            each._replace(requirement=Requirement(t)) for t in _ALSO_NEEDED.get(each.key, ())
        )
