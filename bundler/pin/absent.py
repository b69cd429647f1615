"""Finds the requirements that no import of an installed module shows."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.venvs.indexes import Indexes
from bundler.config.machine import Machine
from bundler.pin.resolve import query_for
from bundler.pin.resolvers import NoIndex, resolve
from bundler.scan.declared import Declared, without_marker
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.listed import Declaration
from bundler.scan.missing_imports import Absent
from bundler.scan.modules.installed import OUR_DISTRIBUTION
from bundler.scan.source.facts import Necessity
from bundler.scan.widening.distributions import extra_requirements
from bundler.scan.workspace import Workspace

_MOST_OPENED = 8  # For an import that the job may never reach.
_EXCEL = "openpyxl xlrd python-calamine odfpy pyxlsb"
_EXCEL_OUT = "openpyxl xlsxwriter"
_ARROW = "pyarrow fastparquet"
_POSTGRES = "psycopg2 psycopg2-binary psycopg psycopg-binary"
_REMOTE_FILES = {"s3://": "s3fs", "gs://": "gcsfs", "abfs://": "adlfs", "hf://": "huggingface-hub"}

# For each library: what in the code makes it load which others. It always loads those under "".
HIDDEN: dict[str, dict[str, str]] = {
    "pandas": {
        "read_excel": _EXCEL,
        "ExcelFile": _EXCEL,
        "to_excel": _EXCEL_OUT,
        "ExcelWriter": _EXCEL_OUT,
        "read_parquet": _ARROW,
        "to_parquet": _ARROW,
        "read_feather": "pyarrow",
        "to_feather": "pyarrow",
        "read_orc": "pyarrow",
        "engine=pyarrow": "pyarrow",
        "read_hdf": "tables",
        "to_hdf": "tables",
        "read_html": "lxml beautifulsoup4 html5lib",
        "read_xml": "lxml",
        "read_sql": "sqlalchemy",
        "to_sql": "sqlalchemy",
        "to_markdown": "tabulate",
        "to_latex": "jinja2",
        "style": "jinja2",
        "method=spearman": "scipy",
        "method=kendall": "scipy",
        "interpolate": "scipy",
        "to_xarray": "xarray",
        "plot": "matplotlib",
        **_REMOTE_FILES,
    },
    "polars": {
        "read_excel": "fastexcel openpyxl",
        "to_pandas": "pandas pyarrow",
        "to_numpy": "numpy",
    },
    "xarray": {
        "open_dataset": "netcdf4 h5netcdf scipy",
        "open_mfdataset": "netcdf4 h5netcdf scipy dask",
        "to_netcdf": "netcdf4 h5netcdf scipy",
        "open_zarr": "zarr",
        "to_zarr": "zarr",
        "plot": "matplotlib",
    },
    "fsspec": _REMOTE_FILES,
    "sqlalchemy": {
        "postgresql://": _POSTGRES,
        "postgresql+psycopg2://": "psycopg2 psycopg2-binary",
        "postgresql+psycopg://": "psycopg psycopg-binary",
        "postgresql+asyncpg://": "asyncpg greenlet",
        "postgresql+pg8000://": "pg8000",
        "mysql://": "mysqlclient",
        "mysql+pymysql://": "pymysql",
        "mssql+pyodbc://": "pyodbc",
        "sqlite+aiosqlite://": "aiosqlite greenlet",
        "duckdb://": "duckdb-engine",
    },
    "beautifulsoup4": {"BeautifulSoup": "lxml html5lib"},
    "ray": {
        f"import ray.{part}": f"ray[{part}]" for part in ("tune", "train", "data", "serve", "rllib")
    },
    "torch": {"": "numpy", "import torch.utils.tensorboard": "tensorboard"},
    "mpi4py": {"": "mpich openmpi impi-rt"},
    "jax": {"": "jaxlib"},
    "keras": {"import keras": "tensorflow tensorflow-cpu torch jax"},
    "transformers": {"import transformers": "torch accelerate sentencepiece protobuf"},
    "scikit-learn": {"import sklearn.datasets.fetch_openml": "pandas"},
}


def cover_absent_imports(
    workspace: Workspace, absent: Sequence[Absent], declared: Declared, findings: Findings
) -> list[tuple[Declaration, UseSite]]:
    """Reports what stays uncovered, and gives the declarations that supply the rest."""

    def uninstalled(declarations: Iterable[Declaration]) -> dict[str, Declaration]:
        found = workspace.finder.installed.get
        return {d.key: d for d in declarations if not found(d.key) and d.key != OUR_DISTRIBUTION}

    plain = uninstalled((*declared.offered, *declared.required))
    everything = uninstalled(declared.optional) | plain
    wheels = _Wheels(workspace, declared)
    # Each module once, at the place where it is surest to be needed.
    surest = {missing.name: missing for missing in sorted(absent, key=lambda m: m.need)}
    chosen: list[tuple[Declaration, UseSite]] = []
    for name, missing in sorted(surest.items()):
        is_sure = missing.need is Necessity.CERTAIN
        if missing.need < Necessity.MAYBE:
            supplier = plain.get(canonicalize_name(name.partition(".")[0]))
        else:
            supplier = everything.get(canonicalize_name(name))
            supplier = supplier or wheels.supplier(
                name, everything, None if is_sure else _MOST_OPENED
            )
        if is_sure and not supplier:
            supplier = wheels.supplier(name, wheels.dependencies_of(plain), None)
        if supplier:
            chosen.append((supplier, missing.site))
        elif is_sure and (unseen := [d for d in plain.values() if wheels.may_hide_modules(d)]):
            # The job cannot run without it, and only these may have it.
            chosen += [(declaration, missing.site) for declaration in unseen]
            names = " or ".join(declaration.requirement.name for declaration in unseen)
            message = f"imports {name!r}, which is not installed; {names} may bring it"
            hint = "install the project's dependencies, or --require the one that holds it"
            findings.report("warning", "assumed-import", missing.site, message, hint)
        elif missing.need >= Necessity.MAYBE:
            _report_missing(missing, workspace, findings)
    return chosen


def declared_extras(
    workspace: Workspace,
    declared: Declared,
    libraries: Iterable[Declaration],
    unused: Mapping[str, Declaration],
) -> Iterator[tuple[Declaration, UseSite]]:
    """Yields the `unused` requirements that one of the libraries would use if they were there."""
    wheels = _Wheels(workspace, declared)
    for library in libraries if unused else ():
        for key, _ in extra_requirements(wheels.requirement_lines(library)):
            if key in unused:
                yield unused[key], UseSite(GraphNode.dist(library.key))


@dataclass(repr=False, eq=False)
class _Wheels:
    """Looks into the wheels of requirements that are not installed."""

    workspace: Workspace
    declared: Declared
    unopened: set[str] = field(default_factory=set)  # They have no wheel, or no index answers.
    _has_index: bool = True

    def supplier(
        self, module: str, candidates: dict[str, Declaration], most: int | None
    ) -> Declaration | None:
        """The candidate whose wheel holds the module. Those with a similar name are tried first."""
        import difflib

        path, count = module.replace(".", "/"), most or len(candidates) or 1
        for key in difflib.get_close_matches(module.lower(), candidates, count, cutoff=0):
            if any(
                name.startswith((f"{path}/", f"{path}.")) for name in self._files(candidates[key])
            ):
                return candidates[key]
        return None

    def may_hide_modules(self, declaration: Declaration) -> bool:
        """A required distribution is installed anyway, and its .pth file may bring the module."""
        return declaration.key in self.unopened or declaration in self.declared.required

    def dependencies_of(self, declarations: dict[str, Declaration]) -> dict[str, Declaration]:
        """What installing them would bring as well."""
        # A repository is not cloned just to see what it needs.
        lines = (self._line(each) for key, each in declarations.items() if key not in self.unopened)
        query = query_for(self.workspace, self.declared, lines)
        try:
            pins = resolve(query) if self._has_index else []
        except BundleError:
            return {}
        found = (Declaration(Requirement(pin.spec), "a declared requirement") for pin in pins)
        return {each.key: each for each in found if each.key not in declarations}

    def _files(self, declaration: Declaration) -> list[str]:
        from bundler.pin.wheel_files import files_in_wheel

        names = self._read(files_in_wheel, declaration)
        return [re.sub(r"^[^/]+\.data/\w+lib/", "", name) for name in names]

    def requirement_lines(self, declaration: Declaration) -> list[str]:
        from bundler.pin.wheel_files import requirements_in_wheel

        if own := self.workspace.finder.installed.get(declaration.key):
            return own.requirement_lines
        return self._read(requirements_in_wheel, declaration)

    def _read(
        self, reader: Callable[[str, Machine, Indexes], list[str]], declaration: Declaration
    ) -> list[str]:
        try:
            if self._has_index and declaration.key not in self.unopened:
                query = query_for(self.workspace, self.declared, [self._line(declaration)])
                own = query.sources.get(declaration.key)
                indexes = query.indexes.only(own) if own else query.indexes
                return reader(query.requirements[0], query.target, indexes)
        except BundleError as error:
            self._has_index = not isinstance(error, NoIndex)
        self.unopened.add(declaration.key)
        return []

    def _line(self, declaration: Declaration) -> str:
        key, locked = declaration.key, self.declared.versions
        requirement = self.declared.sources.urls.get(key, declaration).requirement
        is_open = key in locked and not requirement.specifier and not requirement.url
        return f"{key}=={locked[key]}" if is_open else str(without_marker(requirement))


def _report_missing(missing: Absent, workspace: Workspace, findings: Findings) -> None:
    is_run = missing.site.node.kind == "code"
    without_file = "the command runs" if is_run else "the pickled arguments or globals need"
    subject = "imports" if missing.site.file else without_file
    message = f"{subject} {missing.name!r}, which is neither in this project nor installed"
    hint = "install it here, or name its distribution: --require NAME"
    if missing.near:
        hint = f"{missing.near} Otherwise {hint}"
    if missing.need is Necessity.CERTAIN:
        hint += f" (looked in {workspace.environment.python.removesuffix('/bin/python')})"
        if name := findings.host_environment:
            hint += f"; or use the script's own environment on the host: --venv {shlex.quote(name)}"
        findings.report("error", "missing-import", missing.site, message, hint)
    else:
        hint += f"; if the job never gets there, --exclude {missing.name}"
        findings.report("warning", "missing-import", missing.site, message, hint)


def hidden_requirements(
    pinned: Collection[str], signs: Mapping[str, UseSite]
) -> Iterator[tuple[Requirement, UseSite, str]]:
    for library in filter(HIDDEN.__contains__, pinned):
        for sign, site in {"": UseSite(GraphNode.dist(library)), **signs}.items():
            for trigger, names in HIDDEN[library].items():
                if sign == trigger or (trigger and sign.startswith(f"{trigger}.")):
                    why = f"{library} loads it for {trigger.removeprefix('import ') or 'any use'}"
                    yield from ((Requirement(name), site, why) for name in names.split())
