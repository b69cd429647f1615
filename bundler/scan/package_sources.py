"""The index that a project names for a package, and the credentials that it has for that."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from string import Template
from typing import NamedTuple
from urllib.parse import quote, urlsplit, urlunsplit

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from bundle_runner.frozen import frozen
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.files import read_toml
from bundler.config.project import Project, Table, local_packages, table_at, workspace_root
from bundler.scan.workspace import Workspace

_PUBLIC_HOSTS = ("pypi.org", "pypi.python.org")
# How each tool names the variables that hold an index's credentials.
_VARIABLES = ("UV_INDEX_{}_{}", "POETRY_HTTP_BASIC_{}_{}")


class _Source(NamedTuple):
    pattern: str  # A name, which may have wildcards.
    url: str
    version: str | None = None  # From a lock file.
    is_conditional: bool = False  # It holds only for an extra or a group.


@frozen
class PackageSources:
    """Addresses have no credentials, except those that `for_asking` gives."""

    workspace: Workspace
    sources: Sequence[_Source]  # A later one wins.
    needs: Mapping[str, Sequence[str]]  # From the lock file.
    flat: frozenset[str]  # Pages of links, which are no indexes.

    def index_of(self, name: str) -> str | None:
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
        is_build_known = installed and (label or workspace.target == workspace.environment.machine)
        usable = [
            s for s in named if not (build_of(s.url) and (is_build_known or s.is_conditional))
        ]
        url = next((source.url for source in reversed(exact or usable)), "")
        is_flat = url in self.flat or url.endswith(".html")
        return url if _is_private(url) and not is_flat else None

    def for_asking(self, names: Iterable[str]) -> dict[str, str]:
        """The indexes of these packages and of all that they need, for those that have one."""
        keys = list(dict.fromkeys(map(str, map(canonicalize_name, names))))
        for key in keys:
            keys += [other for other in dict.fromkeys(self.needs.get(key, ())) if other not in keys]
        own = {key: url for key in sorted(keys) if (url := self.index_of(key))}
        known = {url: with_credentials(url, self.workspace.project) for url in set(own.values())}
        return {key: known[url] for key, url in own.items()}


def build_of(url: str) -> str | None:
    """For an index that serves one of PyTorch's builds, that build's label."""
    label = url.rpartition("/")[2]
    return label if re.fullmatch(r"cpu|cu\d+|rocm[\d.]+|xpu", label) else None


def read_sources(workspace: Workspace, locked: Sequence[Table]) -> PackageSources:
    """`locked` are the lock file's packages. They say where each really came from, so they win."""
    project, markers = workspace.project, {**workspace.target.markers, "extra": ""}
    files, needs = _pyprojects(project), {}
    sources: list[_Source] = []
    shared = [index for pyproject in files for index in _indexes_in(pyproject)]
    for pyproject in files:
        sources += _declared_sources(pyproject, shared, markers)
    entries = Counter(package["name"] for package in locked)
    for package in locked:
        key, source = canonicalize_name(package["name"]), table_at(package, "source")
        is_poetrys = source.get("type") == "legacy"
        if url := package.get("index") or source.get("url" if is_poetrys else "registry"):
            sources.append(
                _Source(key, _bare(url), package["version"], entries[package["name"]] > 1)
            )
        needs[str(key)] = list(_needs(package, markers))
    settings = [table_at(pyproject, "tool", "uv") for pyproject in files]
    settings.append(read_toml(workspace_root(project.root) / "uv.toml"))
    flat = [link for table in settings for link in table.get("find-links", ())]
    flat += [i["url"] for i in shared if i.get("format") == "flat" or i.get("type") == "find_links"]
    return PackageSources(workspace, sources, needs, frozenset(map(_bare, flat)))


def _declared_sources(
    pyproject: Table, shared: list[Table], markers: Mapping[str, str]
) -> Iterator[_Source]:
    own = list(_indexes_in(pyproject))
    urls = {index.get("name"): _bare(index["url"]) for index in (*shared, *own)}
    for index in own:
        for pattern in index.get("include_packages", ()):
            yield _Source(canonicalize_name(pattern), _bare(index["url"]))
    for keys in (("tool", "poetry", "dependencies"), ("tool", "uv", "sources")):
        for name, given in table_at(pyproject, *keys).items():
            for choice in map(table_at, given if isinstance(given, list) else [given]):
                label = choice.get("index") or choice.get("source")
                if label and label in urls and _applies(choice, markers):
                    is_conditional = bool(choice.keys() & {"extra", "group"})
                    yield _Source(canonicalize_name(name), urls[label], None, is_conditional)


def with_credentials(url: str, project: Project) -> str:
    """From the project's own declaration of that index, or else from pip's settings for it."""
    variables = project.variables
    declared = (index for file in reversed(_pyprojects(project)) for index in _indexes_in(file))
    for index in (each for each in declared if _bare(each["url"]) == url):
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
    return Indexes.of_this_machine().only(url).url or url


def _pyprojects(project: Project) -> list[Table]:
    """Of the local packages and the workspace too. The project's own is the last."""
    folders = dict.fromkeys([*local_packages(project.root).values(), workspace_root(project.root)])
    others = (read_toml(folder / "pyproject.toml") for folder in folders if folder != project.root)
    return [*others, project.pyproject]


def _indexes_in(pyproject: Table) -> Iterator[Table]:
    for tool, key in (("uv", "index"), ("poetry", "source"), ("pdm", "source")):
        yield from (i for i in table_at(pyproject, "tool", tool).get(key, ()) if "url" in i)


def _needs(package: Table, markers: Mapping[str, str]) -> Iterator[str]:
    """uv lists tables, PDM lists requirements, and Poetry has one table."""
    listed = package.get("dependencies", ())
    if isinstance(listed, dict):
        listed = [{**table_at(details), "name": name} for name, details in listed.items()]
    extras = table_at(package, "optional-dependencies").values()  # Only those in use are locked.
    for entry in (*listed, *(entry for entries in extras for entry in entries)):
        if isinstance(entry, str):
            entry = {"name": re.split(r"[^\w.-]", entry)[0], "marker": entry.partition(";")[2]}
        if entry.get("name") and _applies(entry, markers):
            yield canonicalize_name(entry["name"])


def _applies(entry: Table, markers: Mapping[str, str]) -> bool:
    text = entry.get("marker") or entry.get("markers")
    is_decided_here = isinstance(text, str) and text and "extra" not in text
    return not is_decided_here or Marker(str(text)).evaluate(dict(markers))


def _is_private(url: str) -> bool:
    parts = urlsplit(_bare(url))
    return (
        parts.scheme in ("http", "https")
        and parts.hostname not in _PUBLIC_HOSTS
        and "${" not in _bare(url)
    )


def _bare(url: str) -> str:
    return without_credentials(url).rstrip("/")
