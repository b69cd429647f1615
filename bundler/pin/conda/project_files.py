"""Reads `environment.yml` and `pixi.lock`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import field
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError, quoted
from bundle_runner.frozen import frozen
from bundle_runner.venvs.conda import SUBDIRS
from bundle_runner.venvs.indexes import without_credentials
from bundler.config.files import read_text
from bundler.config.project import Project
from bundler.scan.declarations.lock_files import PYPI_FILES, locked_git_url
from bundler.scan.declarations.requirement_files import read_lines
from bundler.scan.listed import Listed
from bundler.scan.modules.conda import CondaPackage, name_in_spec
from bundler.scan.workspace import Workspace

PIXI_LOCK = "pixi.lock"
_NAMES = (PIXI_LOCK, "environment.yml", "environment.yaml")
_DEFAULTS = ("https://repo.anaconda.com/pkgs/main", "https://repo.anaconda.com/pkgs/r")


@frozen
class CondaFile:
    """What a project's file says of its environment on one platform."""

    name: str
    pip: Listed
    specs: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    locked: dict[str, CondaPackage] = field(default_factory=dict)

    @property
    def package_names(self) -> set[str]:
        return {*map(name_in_spec, self.specs), *self.locked}


def find_conda_file(project: Project) -> Path | None:
    files = (folder / name for name in _NAMES for folder in (project.cwd, project.root))
    return next(filter(Path.is_file, files), None)


def read_conda_file(file: Path, workspace: Workspace) -> CondaFile:
    """A lock that lacks the platform holds no packages."""
    if file.name == PIXI_LOCK:
        return _read_lock(file, workspace)
    return _read_environment(file, workspace.project)


def _read_lock(file: Path, workspace: Workspace) -> CondaFile:
    import rattler

    from bundler.pin.conda.channels import package_of
    from bundler.pin.conda.gpu import fits_gpus

    try:
        environment = rattler.LockFile.from_path(file).default_environment()
    except rattler.exceptions.ParseCondaLockError as error:
        message = f"{file} cannot be read{quoted(str(error), 3)}"
        raise BundleError(message, "write it again with `pixi lock`") from None
    found = {}
    for each in environment.platforms() if environment else ():
        if environment and str(each.subdir) == SUBDIRS[workspace.target.platform]:
            packages = map(package_of, environment.conda_repodata_records_for_platform(each) or ())
            wheels = environment.pypi_packages_for_platform(each) or ()
            lines = [
                f"{p.name}=={p.version}"
                if p.location.startswith(PYPI_FILES)
                else _from_url(p.name, p.location)
                for p in wheels
                if "://" in p.location
                or not (file.parent / p.location).is_dir()  # A folder travels.
            ]
            pip = read_lines(lines, file, {})
            found[each.name] = CondaFile(file.name, pip, locked={p.pin.name: p for p in packages})
    if len(found) < 2:
        return next(iter(found.values()), CondaFile(file.name, Listed()))
    # As pixi does, take the first that the nodes can run. rattler does not keep their order.
    platforms = [each for each in _read_yaml(file)["platforms"] if each["name"] in found]

    def is_unfit(platform: dict[str, Any]) -> bool:
        if workspace.wants_gpu_builds:
            return not fits_gpus(
                [p.pin for p in found[platform["name"]].locked.values()], workspace
            )
        return any(each.startswith("__cuda") for each in platform.get("virtual-packages", ()))

    return found[min(platforms, key=is_unfit)["name"]]


def _from_url(name: str, location: str) -> str:
    """pixi writes a repository as uv's lock does, with its commit after the `#`."""
    if not location.startswith("git+"):
        return f"{name} @ {location}" if "://" in location else location
    return f"{name} @ {locked_git_url(location)}"


def _read_environment(file: Path, project: Project) -> CondaFile:
    document = _read_yaml(file)
    specs, pip = [], []
    for entry in _listed(document, "dependencies", file):
        if isinstance(entry, dict) and "pip" in entry:
            pip += [str(line) for line in _listed(entry, "pip", file)]
        elif isinstance(entry, str):
            specs.append(entry)
        else:
            message = f"{file}: {entry!r} is not a conda package"
            raise BundleError(message, "write each on a line of its own, as `- numpy=2.1`")
    own = Path.home() / ".condarc"
    settings = _read_yaml(own) if own.is_file() else {}
    alias = os.environ.get("CONDA_CHANNEL_ALIAS") or settings.get("channel_alias")
    names = _listed(document, "channels", file) or _listed(settings, "channels", own)
    names += [spec.partition("::")[0] for spec in specs if "::" in spec]
    channels = (url for name in names or ["conda-forge"] for url in _addresses(str(name), alias))
    specs = [_with_address(spec, alias) for spec in specs]
    return CondaFile(
        file.name,
        read_lines(_in_place(pip, read_text(file).splitlines()), file, project.variables),
        tuple(specs),
        tuple(dict.fromkeys(channels)),
        tuple(document.get("variables") or ()),
    )


def _in_place(lines: list[str], written: list[str]) -> Iterator[str]:
    """Puts empty lines between pip's, so that an error names a line by its number in the file."""
    rest = iter(written)
    for line in lines:
        yield from ("" for _ in itertools.takewhile(lambda text: line not in text, rest))  # noqa: B023
        yield line


def _addresses(channel: str, alias: str | None) -> tuple[str, ...]:
    if channel in ("defaults", "nodefaults"):
        return _DEFAULTS if channel == "defaults" else ()
    base = (alias or "https://conda.anaconda.org").rstrip("/")
    return (without_credentials(channel if "://" in channel else f"{base}/{channel}"),)


def _with_address(spec: str, alias: str | None) -> str:
    channel, _, rest = spec.rpartition("::")
    return "::".join([*_addresses(channel, alias)[:1], rest]) if channel else spec


def _read_yaml(file: Path) -> dict[str, Any]:
    import yaml

    try:
        document = yaml.load(read_text(file), yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        message = f"{file} is not valid YAML{quoted(str(error), 6)}"
        raise BundleError(message, "fix that line; YAML is indented with spaces") from None
    if not isinstance(document, dict):
        raise BundleError(f"{file} is not a table of keys", "start it with `dependencies:`")
    return document


def _listed(table: dict[str, Any], key: str, file: Path) -> list[Any]:
    value = table.get(key) or []
    if not isinstance(value, list):
        raise BundleError(f"{file}: {key} is not a list", "start each of its lines with `- `")
    return value
