"""Reads the lock files of uv, Poetry and PDM, and `pylock.toml`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from bundler.config.files import read_toml
from bundler.config.machine import Machine
from bundler.config.project import Table, table_at
from bundler.scan.listed import LockedPackage, as_address, git_url, marker_applies

PYPI_FILES = "https://files.pythonhosted.org/"


def read_locks(files: Sequence[Path], target: Machine) -> Iterator[LockedPackage]:
    markers = {**target.markers, "extra": ""}
    for file in files:
        document = read_toml(file)
        for package in document.get("package") or document.get("packages") or ():
            if "name" in package and _is_for_target(package, markers):
                source = table_at(package, "source")
                is_poetrys_index = source.get("type") == "legacy"
                yield LockedPackage(
                    canonicalize_name(package["name"]),
                    package.get("version"),
                    file.name,
                    package.get("index") or source.get("url" if is_poetrys_index else "registry"),
                    None if is_poetrys_index else _url_of(package, file.parent, target),
                    tuple(_needs(package, markers)),
                )


def _is_for_target(package: Table, markers: Mapping[str, str]) -> bool:
    """A universal lock may hold several versions of a package, each for some targets."""
    written = package.get("resolution-markers") or package.get("marker") or package.get("markers")
    conditions = [written] if isinstance(written, str) else written
    if not conditions or not isinstance(conditions, list):
        return True
    return any(
        "extra" in text or "dependency_groups" in text or Marker(text).evaluate(dict(markers))
        for text in conditions
    )


def _url_of(package: Table, folder: Path, target: Machine) -> str | None:
    """Returns None for a package from an index, or from a folder, which travels as source."""
    source, vcs = table_at(package, "source"), table_at(package, "vcs")
    if "git" in source:  # uv
        return locked_git_url(source["git"])
    if source.get("type") == "git":  # Poetry
        return git_url(source["url"], source.get("resolved_reference"), source.get("subdirectory"))
    if "git" in package:  # PDM
        return git_url(package["git"], package.get("revision"), package.get("subdirectory"))
    if vcs:
        place = vcs.get("url") or as_address(vcs["path"], folder)
        return git_url(place, vcs["commit-id"], vcs.get("subdirectory"))
    files = [] if source or "index" in package else _files_elsewhere(package, target)
    for table in (source, table_at(package, "archive"), package, *files):
        if (place := table.get("url") or table.get("path")) and not (folder / place).is_dir():
            inner = table.get("subdirectory")
            return as_address(place, folder) + (f"#subdirectory={inner}" if inner else "")
    return None


def _files_elsewhere(package: Table, target: Machine) -> list[Table]:
    """pip writes no index into `pylock.toml`, so only the files' addresses show where one is."""
    places = ((each, each.get("url") or each["path"]) for each in package.get("wheels", ()))
    wheels = [each for each, place in places if target.can_install(unquote(place.split("/")[-1]))]
    files = [*wheels, table_at(package, "sdist")]
    return [each for each in files if not each.get("url", "").startswith(PYPI_FILES)]


def locked_git_url(written: str) -> str:
    """uv writes the commit after a `#`, and what was asked for after a `?`."""
    parts = urlsplit(written)
    subdirectory = parse_qs(parts.query).get("subdirectory", [None])[0]
    return git_url(re.split("[?#]", written)[0], parts.fragment, subdirectory)


def _needs(package: Table, markers: Mapping[str, str]) -> Iterator[str]:
    """uv lists tables, PDM lists requirements, and Poetry has one table."""
    listed = package.get("dependencies", ())
    if isinstance(listed, dict):
        listed = [{**table_at(details), "name": name} for name, details in listed.items()]
    extras = table_at(package, "optional-dependencies").values()  # Only those in use are locked.
    for entry in (*listed, *(entry for entries in extras for entry in entries)):
        if isinstance(entry, str):
            entry = {"name": re.split(r"[^\w.-]", entry)[0], "marker": entry.partition(";")[2]}
        if entry.get("name") and marker_applies(entry, markers):
            yield canonicalize_name(entry["name"])
