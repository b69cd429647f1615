"""Reads `environment.yml` and `pixi.lock`."""

from __future__ import annotations

import os
import re
from dataclasses import field
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError, quoted
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundle_runner.venvs.conda import SUBDIRS
from bundle_runner.venvs.indexes import without_credentials
from bundler.config.files import read_text
from bundler.config.project import Project
from bundler.scan.declared import Declaration, requirements_among
from bundler.scan.modules.conda import CondaPackage, name_in_spec

PIXI_LOCK = "pixi.lock"
_NAMES = (PIXI_LOCK, "environment.yml", "environment.yaml")
_PYPI = "https://files.pythonhosted.org/"
_EXTRA_INDEX = regex(r"--extra-index-url[ =]+(https?://[^\s@$?]+)")  # With no credentials.
_OTHER_SOURCE = regex(r"(-[if]|--(extra-)?index-url|--find-links|(-e +)?[\w+]+://)")
_DEFAULTS = ("https://repo.anaconda.com/pkgs/main", "https://repo.anaconda.com/pkgs/r")


@frozen
class CondaFile:
    """What a project's file says of its environment on one platform."""

    name: str
    pip: tuple[Declaration, ...]
    specs: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    locked: dict[str, CondaPackage] = field(default_factory=dict)
    extra_indexes: tuple[str, ...] = ()  # pip's.

    @property
    def package_names(self) -> set[str]:
        return {*map(name_in_spec, self.specs), *self.locked}


def find_conda_file(project: Project) -> Path | None:
    files = (folder / name for name in _NAMES for folder in (project.cwd, project.root))
    return next(filter(Path.is_file, files), None)


def read_conda_file(file: Path, platform: str) -> CondaFile:
    """A lock that lacks the platform holds no packages."""
    return _read_lock(file, platform) if file.name == PIXI_LOCK else _read_environment(file)


def _read_lock(file: Path, platform: str) -> CondaFile:
    import rattler

    from bundler.pin.conda.channels import package_of

    try:
        environment = rattler.LockFile.from_path(file).default_environment()
    except rattler.exceptions.ParseCondaLockError as error:
        message = f"{file} cannot be read{quoted(str(error), 3)}"
        raise BundleError(message, "write it again with `pixi lock`") from None
    if environment:
        for each in environment.platforms():
            if environment and str(each.subdir) == SUBDIRS[platform]:
                packages = map(
                    package_of, environment.conda_repodata_records_for_platform(each) or ()
                )
                wheels = environment.pypi_packages_for_platform(each) or ()
                lines = [
                    f"{p.name}=={p.version}"
                    if p.location.startswith(_PYPI)
                    else f"{p.name} @ {p.location}"
                    for p in wheels
                    if "://" in p.location  # The others are folders of the project.
                ]
                pip = tuple(requirements_among(lines, file))
                return CondaFile(file.name, pip, locked={p.pin.name: p for p in packages})
    return CondaFile(file.name, ())


def _read_environment(file: Path) -> CondaFile:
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
    indexes = {line: named[1] for line in pip if (named := _EXTRA_INDEX.fullmatch(line))}
    pip = [_pip_line(line, file) for line in pip if line not in indexes]
    return CondaFile(
        file.name,
        tuple(requirements_among(pip, file)),
        tuple(specs),
        tuple(dict.fromkeys(channels)),
        tuple(document.get("variables") or ()),
        extra_indexes=tuple(indexes.values()),
    )


def _pip_line(line: str, file: Path) -> str:
    """Passing over another source would send its packages' names to the default index."""
    if named := re.fullmatch(r"(?:-e +)?([\w+]+://\S+)#egg=([\w.-]+)", line):
        return f"{named[2]} @ {named[1]}"
    if _OTHER_SOURCE.match(line):
        message = f"{file}: pip's line {without_credentials(line)!r} cannot be followed"
        raise BundleError(message, "write NAME @ URL, or make that environment and activate it")
    return line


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
