"""Where a project says that its packages come from, and the credentials that it has for that."""

from __future__ import annotations

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from string import Template
from typing import NamedTuple
from urllib.parse import quote, urlsplit, urlunsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bundle_runner.formats.manifest import LINKS
from bundle_runner.frozen import frozen
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.files import read_toml
from bundler.config.project import Project, Table, local_packages, table_at, workspace_root
from bundler.scan.listed import (
    Declaration,
    Listed,
    LockedPackage,
    as_address,
    git_url,
    marker_applies,
)
from bundler.scan.workspace import Workspace

PYPI = "https://pypi.org/simple"
TORCH_INDEX = "https://download.pytorch.org/whl/"
_PUBLIC_HOSTS = ("pypi.org", "pypi.python.org")
# How each tool names the variables that hold an index's credentials.
_VARIABLES = ("UV_INDEX_{}_{}", "POETRY_HTTP_BASIC_{}_{}")


class Settings(NamedTuple):
    """A `pyproject.toml`, or what has its form: a script's inline metadata, or a `uv.toml`."""

    folder: Path
    document: Table
    origin: str = "pyproject.toml"


class _Source(NamedTuple):
    pattern: str  # A name, which may have wildcards.
    url: str
    version: str | None = None  # From a lock file.
    is_conditional: bool = False  # It holds only for an extra or a group.


@frozen
class PackageSources:
    """A page or a folder of links is written with `LINKS` in front, where an index may stand."""

    workspace: Workspace
    sources: Sequence[_Source]  # Indexes for single packages. A later one wins.
    urls: Mapping[str, Declaration]  # The packages that come from a repository or a file.
    needs: Mapping[str, Sequence[str]]  # Of each package in the lock file.
    default: str | None  # It replaces the default index, for `default_for` and what those need.
    default_for: Sequence[str]
    others: Sequence[str]  # These are asked for any package, before the default index.
    first: Sequence[str]  # Those of them that hide the later ones for any name that they have.

    def index_of(self, name: str) -> str | None:
        """The only index that may be asked for the package, if the project names one."""
        key, workspace = canonicalize_name(name), self.workspace
        named = [
            s
            for s in self.sources
            if s.pattern == key or ("*" in s.pattern and fnmatch.fnmatch(key, s.pattern))
        ]
        installed = workspace.finder.installed.get(key) if named else None
        version = installed.version if installed else ""
        label = version.partition("+")[2]
        exact = [s for s in named if s.version == version or (label and build_of(s.url) == label)]
        # On such an index, `==2.8` would match `2.8+cpu`, which is not the build that is installed.
        is_build_known = installed and (label or not workspace.is_foreign)
        usable = [
            s for s in named if not (build_of(s.url) and (is_build_known or s.is_conditional))
        ]
        url = next((source.url for source in reversed(exact or usable)), "")
        return url if _is_private(url) else None

    def for_asking(self, names: Iterable[str]) -> dict[str, str]:
        """The indexes of these packages and of all that they need, with their credentials."""
        keys = list(dict.fromkeys(map(str, map(canonicalize_name, names))))
        for key in keys:
            keys += [other for other in dict.fromkeys(self.needs.get(key, ())) if other not in keys]
        own = {key: self.index_of(key) or self._usual_index_of(key) for key in sorted(keys)}
        project = self.workspace.project
        known = {url: with_credentials(url, project) for url in filter(None, set(own.values()))}
        return {key: known[url] for key, url in own.items() if url and key not in self.urls}

    def _usual_index_of(self, key: str) -> str | None:
        """The project's default index need not have what is locked, or installed by hand."""
        if not self.default or self.default == LINKS:
            return None
        installed = self.workspace.finder.installed.get(key)
        is_beside = installed and key not in self._installed_from_default
        if key == "dill" or key in self.needs or is_beside:
            return _bare(Indexes.of_this_machine().url or PYPI)
        return None

    @cached_property
    def _installed_from_default(self) -> set[str]:
        workspace = self.workspace
        installed = workspace.finder.installed
        roots = list(filter(None, map(installed.get, self.default_for)))
        is_here = not workspace.is_foreign
        if is_here and build_of(self.default or ""):  # Only a label shows that it was used.
            return {each.key for each in installed if "+" in each.version}
        return {each.key for each in installed.with_dependencies(roots, workspace.target.markers)}

    @cached_property
    def indexes(self) -> tuple[Indexes, ...]:
        """This machine's, with the project's own. A second is for where the first has no answer.

        pip would take a stranger's higher version of a private package from the default index.
        So the project's own are asked first, unless one is PyTorch's, which has old copies.
        """
        project, usual = self.workspace.project, Indexes.of_this_machine()
        links = [url.removeprefix(LINKS) for url in self.others if url.startswith(LINKS)]
        extra = [
            (usual.url or PYPI) if url == PYPI else with_credentials(url, project)
            for url in self.others
            if not url.startswith(LINKS)
        ]
        own = replace(usual, find_links=(*links, *usual.find_links))
        if self.default == LINKS:
            own = replace(own, offline=True)
        elif self.default:
            own = replace(own, url=with_credentials(self.default, project))
        in_order = replace(own, extra_urls=tuple(extra), takes_first=True)
        as_pip = replace(own, extra_urls=(*extra, *usual.extra_urls))
        if self.first:
            return (in_order,)
        is_of_torch = any(url.startswith(TORCH_INDEX) for url in extra)
        return (in_order, as_pip) if extra and not is_of_torch else (as_pip,)

    @property
    def has_own_places(self) -> bool:
        """Whether any package may be from elsewhere. PyTorch's builds show that by their labels."""
        return any(url and not url.startswith(TORCH_INDEX) for url in (self.default, *self.others))

    def place_among_own(self, origin: str | None) -> str | None:
        """The project's address for where uv has found a package, if that is one of its own."""
        places = (url for url in (self.default, *self.others) if url and url != PYPI)
        own = {_bare(url).removeprefix(LINKS): url for url in places}
        return own.get(_bare(origin)) if origin else None


def torch_index(label: str) -> str:
    return TORCH_INDEX + label


def build_of(url: str) -> str | None:
    """For an index that serves one of PyTorch's builds, that build's label."""
    label = url.rpartition("/")[2]
    return label if re.fullmatch(r"cpu|cu\d+|rocm[\d.]+|xpu", label) else None


def settings_of(project: Project) -> list[Settings]:
    """Of the local packages and the workspace too, and uv's variable. A later one wins."""
    top = workspace_root(project.root)
    folders = dict.fromkeys([*local_packages(project.root).values(), top])
    others = (Settings(f, read_toml(f / "pyproject.toml")) for f in folders if f != project.root)
    of_uv = Settings(top, {"tool": {"uv": read_toml(top / "uv.toml")}}, "uv.toml")
    named = (
        re.fullmatch(r"(?:([\w-]+)=)?(.*)", each) for each in os.getenv("UV_INDEX", "").split()
    )
    indexes = [{"name": each[1] or "", "url": each[2]} for each in named if each]
    of_variable = Settings(top, {"tool": {"uv": {"index": indexes}}}, "UV_INDEX")
    return [*others, Settings(project.root, project.pyproject), of_uv, of_variable]


def read_sources(
    workspace: Workspace,
    files: Sequence[Settings],
    locked: Sequence[LockedPackage],
    listed: Listed,
    declarations: Sequence[Declaration],
) -> PackageSources:
    """A lock file says where each package really came from, so it wins."""
    markers, variables = {**workspace.target.markers, "extra": ""}, workspace.project.variables
    by_file = [list(_indexes_in(file, listed, variables)) for file in files]
    shared = [index for own in by_file for index in own]
    sources: list[_Source] = []
    urls = {each.key: each for each in declarations if each.requirement.url}
    for file, own in zip(files, by_file, strict=True):
        named = {index.name: index.address for index in (*shared, *own)}
        sources += [_Source(canonicalize_name(p), i.address) for i in own for p in i.patterns]
        for key, choice in _choices_in(file, markers):
            if (label := choice.get("index") or choice.get("source")) and label in named:
                is_conditional = bool(choice.keys() & {"extra", "group"})
                sources.append(_Source(key, named[label], None, is_conditional))
            elif url := _url_in(choice, file.folder):
                urls[key] = Declaration(Requirement(f"{key} @ {url}"), file.origin)
            elif label and label.lower() != "pypi":
                listed.unread.append(f"{file.origin}: {key} names {label!r}, which is no index")
    flat = {index.address.removeprefix(LINKS): index.address for index in shared}
    entries = Counter(package.key for package in locked)
    for key, version, origin, index, url, _ in locked:
        if url:
            urls[key] = Declaration(Requirement(f"{key} @ {url}"), origin)
        elif index:
            address = _bare(as_address(index, files[-1].folder))
            is_page = address.endswith(".html") or address.startswith("file:")
            address = flat.get(address, LINKS + address if is_page else address)
            sources.append(_Source(key, address, version, entries[key] > 1))

    defaults = [index.address for index in shared if index.role == "default"]
    default = LINKS if listed.has_no_index else (*defaults, _bare(listed.default_index or ""))[0]
    others = [index.address for index in shared if index.role in ("first", "extra")]
    others += [*map(_bare, listed.extra_indexes), *(LINKS + _bare(url) for url in listed.links)]
    return PackageSources(
        workspace,
        sources,
        urls,
        {package.key: package.needs for package in locked},
        default if default == LINKS or _is_private(default) else None,
        [each.key for each in declarations],
        [url for url in dict.fromkeys(others) if _is_private(url) or (url == PYPI and defaults)],
        [index.address for index in shared if index.role == "first"],
    )


class _Index(NamedTuple):
    name: str
    address: str
    # Which packages it is asked for. default: in place of PyPI. first: before it, and it hides it.
    # extra: beside it. explicit: only those that name it.
    role: str
    table: Table

    @property
    def patterns(self) -> Sequence[str]:
        return list(self.table.get("include_packages", ()))


def _indexes_in(file: Settings, listed: Listed, variables: Mapping[str, str]) -> Iterator[_Index]:
    """The variables that their addresses use are recorded in `listed`."""
    for table, role in _index_tables(table_at(file.document, "tool")):
        try:
            url = listed.expanded(_bare(table["url"]), variables)
        except ValueError as error:
            listed.has_unread_index = True
            listed.unread.append(f"{file.origin}: {_bare(table['url'])}, as {error}")
            continue
        is_flat = table.get("format") == "flat" or table.get("type") == "find_links"
        address = LINKS * is_flat + _bare(as_address(url, file.folder))
        yield _Index(table.get("name", ""), address, role, table)
    for uv in (table_at(file.document, "tool", "uv"), table_at(file.document, "tool", "uv", "pip")):
        listed.has_no_index |= bool(uv.get("no-index"))


def _index_tables(tools: Table) -> Iterator[tuple[Table, str]]:
    for uv in (table_at(tools, "uv"), table_at(tools, "uv", "pip")):
        for table in uv.get("index", ()):
            role = "explicit" if table.get("explicit") else "first"
            yield table, "default" if table.get("default") else role
        yield from (({"url": url}, "default") for url in filter(None, [uv.get("index-url")]))
        yield from (({"url": url}, "first") for url in uv.get("extra-index-url", ()))
        yield from (({"url": url, "format": "flat"}, "extra") for url in uv.get("find-links", ()))
    yield from _poetrys_indexes(table_at(tools, "poetry").get("source", ()))
    for table in (each for each in table_at(tools, "pdm").get("source", ()) if "url" in each):
        role = "explicit" if table.get("include_packages") else "extra"
        yield table, "default" if table.get("name") == "pypi" else role


def _poetrys_indexes(tables: Sequence[Table]) -> Iterator[tuple[Table, str]]:
    """Poetry asks its primary sources, or else PyPI, and then the supplemental ones."""
    ranked: dict[str, list[Table]] = {"primary": [], "supplemental": [], "explicit": []}
    for table in tables:
        priority: str = table.get("priority", "secondary" if table.get("secondary") else "primary")
        rank = {"default": "primary", "secondary": "supplemental"}.get(priority, priority)
        ranked[rank].append({"url": PYPI, **table})
    *first, last = [*(ranked["primary"] or [{"url": PYPI}]), *ranked["supplemental"]]
    yield from ((table, "first") for table in first)
    yield from [(last, "default")] if last["url"] != PYPI else []
    yield from ((table, "explicit") for table in ranked["explicit"])


def _choices_in(file: Settings, markers: Mapping[str, str]) -> Iterator[tuple[str, Table]]:
    """Each package that uv's or Poetry's tables give a source, with that source's table."""
    tools = table_at(file.document, "tool")
    of_poetry = (*table_at(tools, "poetry", "group").values(), table_at(tools, "poetry"))
    for table in (
        *(table_at(each, "dependencies") for each in of_poetry),
        table_at(tools, "uv", "sources"),
    ):
        for name, given in table.items():
            for choice in map(table_at, given if isinstance(given, list) else [given]):
                if marker_applies(choice, markers):
                    yield canonicalize_name(name), choice


def _url_in(choice: Table, folder: Path) -> str | None:
    """Returns None for a folder, which travels as source."""
    inner = choice.get("subdirectory")
    if "git" in choice:
        reference = choice.get("rev") or choice.get("tag") or choice.get("branch")
        return git_url(choice["git"], reference, inner)
    place = choice.get("url") or choice.get("path")
    if not place or (folder / place).is_dir():
        return None
    return as_address(place, folder) + (f"#subdirectory={inner}" if inner else "")


def with_credentials(url: str, project: Project) -> str:
    """From the project's own declaration of that index, or else from pip's settings for it."""
    variables = project.variables
    files = reversed(settings_of(project))
    declared = [index for file in files for index in _indexes_in(file, Listed(), variables)]
    for index in (each.table for each in declared if each.address == url):
        written = urlsplit(Template(index["url"]).safe_substitute(variables))
        label = re.sub(r"\W", "_", index.get("name", "")).upper()
        user, password = (
            next(
                filter(
                    None, (variables.get(form.format(label, part.upper())) for form in _VARIABLES)
                ),
                None,
            )
            or Template(index.get(part, "")).safe_substitute(variables)
            for part in ("username", "password")
        )
        if user or password:
            login = f"{quote(user, safe='')}:{quote(password, safe='')}"
            return urlunsplit(urlsplit(url)._replace(netloc=f"{login}@{urlsplit(url).netloc}"))
        if written.username:
            return urlunsplit(written)
    listed = requirements_of(project)
    indexes = Indexes.of_this_machine().adding([*listed.extra_indexes, listed.default_index or ""])
    known = filter(None, (indexes.url, *indexes.extra_urls))
    return next((each for each in known if _bare(each) == url), url)


def requirements_of(project: Project) -> Listed:
    file = project.root / "requirements.txt"
    if not file.is_file():
        return Listed()
    from bundler.scan.declarations.requirement_files import read_requirements

    return read_requirements(file, project.variables)


def _is_private(url: str) -> bool:
    parts = urlsplit(_bare(url).removeprefix(LINKS))
    return parts.scheme in ("http", "https", "file") and parts.hostname not in _PUBLIC_HOSTS


def _bare(url: str) -> str:
    return without_credentials(url).rstrip("/")
