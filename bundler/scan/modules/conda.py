"""What conda, mamba or pixi has installed, from the records in `conda-meta`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import CondaPin
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundle_runner.venvs.indexes import without_credentials

_IN_SITE_PACKAGES = regex(r"(?:lib/python[^/]*/)?site-packages/([^/]+)")
_TOKEN = regex(r"(://[^/]+)/t/[^/]+")


@frozen
class CondaPackage:
    """A package as its channel describes it, and what it installs if that is known."""

    pin: CondaPin
    depends: tuple[str, ...]  # Names.
    files: tuple[str, ...] = ()

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> CondaPackage:
        depends = record.get("depends", ())
        glibcs = re.findall(r"__glibc [>=]=2\.(\d+)", " ".join(depends))
        url = _TOKEN.sub(r"\1", without_credentials(record["url"])).partition("#")[0]
        pin = CondaPin(record["name"], record["version"], record["build"], url, None)
        pin = replace(
            pin, sha256=record.get("sha256") or None, glibc=max(map(int, glibcs), default=0)
        )
        names = sorted(set(map(name_in_spec, depends)))
        return cls(pin, tuple(names), tuple(record.get("files", ())))

    @property
    def site_entries(self) -> set[str]:
        """The names of what it puts into site-packages."""
        return {found[1] for found in map(_IN_SITE_PACKAGES.match, self.files) if found}

    @property
    def distributions(self) -> dict[str, str]:
        """The versions of the Python distributions in it, by canonical name."""
        infos = (e for e in self.site_entries if e.endswith((".dist-info", ".egg-info")))
        names = (info.rpartition(".")[0].split("-") for info in infos)
        return {canonicalize_name(n[0]): (n[1:] or [self.pin.version])[0] for n in names}


def name_in_spec(spec: str) -> str:
    """The package that a spec such as `conda-forge::numpy >=2` asks for."""
    return re.split(r"[ \[<>=!~]", spec.rpartition("::")[2])[0]


def with_dependencies(
    names: Iterable[str], packages: Mapping[str, CondaPackage]
) -> list[CondaPackage]:
    """Each after those that it needs. Virtual packages, and removed ones, are skipped."""
    seen: set[str] = set()

    def visit(name: str) -> Iterator[CondaPackage]:
        if name not in seen and name in packages:
            seen.add(name)
            for needed in packages[name].depends:
                yield from visit(needed)
            yield packages[name]

    return [package for name in names for package in visit(name)]


class CondaPrefix(Mapping[str, CondaPackage]):
    """An environment's packages by name. Records are large, so each is read when it is needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files = sorted((folder / "conda-meta").glob("*-*-*.json"))
        self._files = {file.name.rsplit("-", 2)[0]: file for file in files}
        self._read: dict[str, CondaPackage] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, name: str) -> CondaPackage:
        file = self._files[name]
        if name not in self._read:
            try:
                self._read[name] = CondaPackage.of(json.loads(file.read_bytes()))
            except (KeyError, TypeError, ValueError, AttributeError):
                message = f"{file} is damaged, or does not say where {name} came from"
                raise BundleError(message, f"install {name} again") from None
        return self._read[name]

    def record_of(self, package: CondaPackage) -> Path:
        """It is written after the package's files, and has the hash of each as it was installed."""
        return self._files[package.pin.name]

    def owner_of(self, path: Path) -> CondaPackage | None:
        """Of a file, or of a folder that only one package has files in."""
        if not path.is_relative_to(self.folder):
            return None
        relative, likely = path.relative_to(self.folder).as_posix(), path.name[:4].lower()
        inside = f"{relative}/"
        for name in sorted(self, key=lambda name: likely not in name):
            if any(file == relative or file.startswith(inside) for file in self[name].files):
                return self[name]
        return None

    def supplier_of(self, program: str) -> CondaPackage | None:
        """Those that come with Python itself, such as xz and clear, are on any host."""
        file = self.folder / "bin" / program
        owner = self.owner_of(file) if file.is_file() else None
        return None if owner in with_dependencies(["python"], self) else owner

    @property
    def variables(self) -> list[str]:
        """The names of those that `conda env config vars` has set."""
        state = self.folder / "conda-meta/state"
        return sorted(json.loads(state.read_bytes()).get("env_vars", ())) if state.exists() else []


def conda_prefix_of(import_path: Iterable[Path]) -> CondaPrefix | None:
    prefixes = (f.parents[2] for f in import_path if f.name == "site-packages" and f.parts[4:])
    return next((CondaPrefix(p) for p in prefixes if (p / "conda-meta").is_dir()), None)
