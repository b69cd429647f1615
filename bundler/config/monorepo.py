"""The workspace that a project is a member of, and the packages that it takes from folders."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import canonical_name
from bundler.config.files import read_toml

Table = dict[str, Any]


def table_at(document: object, *keys: str) -> Table:
    """Empty if it is missing, or is no table."""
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
