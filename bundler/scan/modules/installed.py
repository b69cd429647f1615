"""The distributions in an environment, and which of them owns a file."""

from __future__ import annotations

import base64
import csv
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.scan.modules.conda import CondaPackage, conda_prefix_of

OUR_DISTRIBUTION = "function-bundler"
_SITE_NAMES = ("site-packages", "dist-packages")
_NEEDS_AN_EXTRA = regex(r""";(?:(?!\bor\b).)*\bextra *== *["'][\w.-]+["']$""")


@frozen
class Distribution:
    """One that is installed in the project's environment."""

    info: Path  # Its .dist-info or .egg-info.
    # Where `setup.py install` was run, which writes no `direct_url.json` to say so.
    built_in: Path | None = field(default=None, kw_only=True, compare=False)

    @cached_property
    def key(self) -> str:
        return canonicalize_name(self.info.stem.partition("-")[0])

    @property
    def name(self) -> str:
        return next(iter(self._field("Name")), self.key)

    @property
    def version(self) -> str:
        return next(iter(self._field("Version")), "0")

    def requirements(self, with_extras: bool) -> list[Requirement]:
        """Parsing is slow, and most lines are those of extras, which are seldom asked for."""
        lines = self.requirement_lines if with_extras else self._lines_without_extras
        return list(filter(None, map(_parsed, lines)))

    @cached_property
    def requirement_lines(self) -> list[str]:
        if lines := self._field("Requires-Dist"):
            return lines
        for section, line in self._sections("requires.txt"):  # Its titles are `EXTRA:MARKER`.
            extra, _, marker = section.partition(":")
            conditions = filter(None, (marker and f"({marker})", extra and f'extra == "{extra}"'))
            lines.append(f"{line} ; {' and '.join(conditions)}".removesuffix(" ; "))
        return lines

    @cached_property
    def _lines_without_extras(self) -> list[str]:
        return [line for line in self.requirement_lines if not _NEEDS_AN_EXTRA.search(line)]

    @cached_property
    def origin(self) -> dict[str, Any]:
        """Its `direct_url.json`, which says where it came from unless that was an index."""
        try:
            origin = json.loads(self.read("direct_url.json"))
        except ValueError:
            return {}
        return origin if isinstance(origin, dict) else {}

    @cached_property
    def local_source(self) -> Path | None:
        """The folder or sdist that it was installed from, if no index can supply it."""
        if self.info.suffix == ".egg-info" and self.info.parent.name not in _SITE_NAMES:
            return self.info.parent  # From `setup.py develop`.
        return None if self.local_wheel else self._origin_path or self.built_in

    @property
    def local_wheel(self) -> Path | None:
        path = self._origin_path
        return path if path and path.suffix == ".whl" else None

    @property
    def lost_wheel(self) -> str | None:
        """The name of the wheel that it was installed from, if that file has been removed."""
        url = self.origin.get("url", "")
        is_lost = url.startswith("file:") and url.endswith(".whl") and not self.local_wheel
        return (
            unquote(url.rpartition("/")[2])
            if is_lost and "conda" not in self.read("INSTALLER")
            else None
        )

    @cached_property
    def entry_points(self) -> dict[str, dict[str, str]]:
        """By group and then by name, each as `module:attribute`."""
        groups: dict[str, dict[str, str]] = {}
        for group, line in self._sections("entry_points.txt"):
            name, _, value = line.partition("=")
            if group and value:
                groups.setdefault(group, {})[name.strip()] = value.partition("[")[0].strip()
        return groups

    @property
    def scripts(self) -> dict[str, str]:
        groups = self.entry_points
        return groups.get("gui_scripts", {}) | groups.get("console_scripts", {})

    def installs_program(self, name: str) -> bool:
        return f"/bin/{name}," in self._record

    @cached_property
    def _origin_path(self) -> Path | None:
        url = urlsplit(self.origin.get("url", ""))
        # Conda's packages name the folder that they were built in, on another machine.
        if url.scheme != "file" or "vcs_info" in self.origin or "conda" in self.read("INSTALLER"):
            return None
        path = Path(unquote(url.path))
        return path if os.path.exists(path) else None

    @property
    def is_editable(self) -> bool:
        is_marked = self.origin.get("dir_info", {}).get("editable")
        is_developed = self.info.suffix == ".egg-info" and not self.built_in
        return bool(self.local_source and (is_marked or is_developed))

    @property
    def files(self) -> list[Path]:
        """What it installed beside its metadata, without scripts and bytecode."""
        names = [row[0] for row in csv.reader(self._record.splitlines()) if row]
        site = self.info.parent
        for top in () if names else self.read("top_level.txt").split():  # An egg has no RECORD.
            found = (*site.glob(f"{top}.*"), *site.glob(f"{top}/**/*"))
            names += sorted(file.relative_to(site).as_posix() for file in found)
        skipped = ("../", "/", f"{self.info.name}/")
        kept = (n for n in names if not n.startswith(skipped) and not n.endswith(".pyc"))
        return [site / name for name in kept]

    @cached_property
    def recorded(self) -> list[list[str]]:
        """Each file's name, hash and size, as its installer wrote them down."""
        return [row for row in csv.reader(self._record.splitlines()) if len(row) == 3]

    def wrote(self, relative: str, digest: str) -> bool:
        return f"\n{relative},{digest}," in self._record

    @property
    def top_modules(self) -> set[str]:
        return set(re.findall(r"\n(\w+)(?:/__init__\.py|\.py|\.[\w.-]*so),", self._record))

    @property
    def extras(self) -> list[str]:
        return list(map(canonicalize_name, self._field("Provides-Extra")))

    def lists(self, relative: str) -> bool:
        # A search of the text takes a ninth of the time of `importlib.metadata`'s `files`.
        if self._record.strip():
            return f"\n{relative}," in self._record or f'\n"{relative}"' in self._record
        # Debian removes RECORD, and eggs never had one.
        top = relative.partition("/")[0].partition(".")[0]
        return top in (self.read("top_level.txt").split() or [self.key.replace("-", "_")])

    def read(self, name: str) -> str:
        try:
            return (self.info / name).read_text("utf-8", "replace")
        except OSError:
            return ""

    @cached_property
    def _record(self) -> str:
        return "\n" + self.read("RECORD")

    # Metadata is parsed here, since `importlib.metadata` would take a tenth of a build's time.
    @cached_property
    def _header(self) -> str:
        text = self.read("METADATA") or self.read("PKG-INFO") or self.read("")
        return "\n" + re.sub(r"\n[ \t]+", " ", text.partition("\n\n")[0])  # Lines may be folded.

    def _field(self, name: str) -> list[str]:
        return [value.strip() for value in re.findall(rf"\n(?i:{name}):(.*)", self._header)]

    def _sections(self, file: str) -> Iterator[tuple[str, str]]:
        """Each line of a file in the style of INI, with the title of its section."""
        title = ""
        for line in map(str.strip, self.read(file).splitlines()):
            if line.startswith("[") and line.endswith("]"):
                title = line[1:-1]
            elif line and not line.startswith("#"):
                yield title, line


@frozen
class BareCondaPackage(Distribution):
    """A conda package with no Python metadata: a program, or modules that were simply copied."""

    package: CondaPackage = field(compare=False)

    @cached_property
    def key(self) -> str:
        return self.info.name

    @property
    def name(self) -> str:
        return self.key

    @property
    def version(self) -> str:
        return self.package.pin.version


def hash_in_record(content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={digest.rstrip(b'=').decode()}"


@lru_cache(4096)
def _parsed(line: str) -> Requirement | None:
    with suppress(InvalidRequirement):  # An installer could not have used it either.
        return Requirement(line)
    return None


class Installed:
    def __init__(
        self, path: Sequence[Path], with_conda: bool = False, project: Path | None = None
    ) -> None:
        self.conda = conda_prefix_of(path) if with_conda else None
        self._bare: dict[str, Distribution] = {}
        self._by_key: dict[str, Distribution] = {}
        self._by_site: dict[Path, list[Distribution]] = {}
        left_by_setup = (
            (*project.glob("*.egg-info"), *project.glob("src/*.egg-info")) if project else ()
        )
        own = {Distribution(info).key for info in left_by_setup}
        for folder in path:
            for info in sorted([*folder.glob("*.dist-info"), *folder.glob("*.egg-info")]):
                distribution = Distribution(info)
                if (
                    info.suffix == ".egg-info"
                    and folder.name in _SITE_NAMES
                    and distribution.key in own
                ):
                    distribution = Distribution(info, built_in=project)
                self._by_key.setdefault(distribution.key, distribution)
                if info.suffix == ".dist-info" or folder.name in _SITE_NAMES:
                    self._by_site.setdefault(folder, []).append(distribution)

    def __iter__(self) -> Iterator[Distribution]:
        return iter(self._by_key.values())

    def get(self, name: str) -> Distribution | None:
        key = canonicalize_name(name)
        return self._by_key.get(key) or self._bare.get(key)

    def distribution_for(self, package: CondaPackage) -> Distribution:
        """A distribution whose pin brings that package."""
        for own in filter(None, map(self._by_key.get, sorted(package.distributions))):
            if self.conda_package_of(own) == package:
                return own
        assert self.conda
        key: str = canonicalize_name(package.pin.name).strip("-")
        key = f"conda-{key}" if key in self._by_key else key  # PyPI's jq is not conda's.
        return self._bare.setdefault(key, BareCondaPackage(self.conda.folder / key, package))

    def conda_package_of(self, distribution: Distribution) -> CondaPackage | None:
        if isinstance(distribution, BareCondaPackage):
            return distribution.package
        if not self.conda or distribution.read("INSTALLER").strip() in ("pip", "uv", "uv-pixi"):
            return None
        return self.conda.owner_of(distribution.info)

    def with_dependencies(
        self, roots: Iterable[Distribution], markers: Mapping[str, str]
    ) -> list[Distribution]:
        found = {distribution.key: distribution for distribution in roots}
        pending = list(found.values())
        while pending:
            for requirement in pending.pop().requirements(with_extras=False):
                needed, marker = self.get(requirement.name), requirement.marker
                applies = not marker or marker.evaluate({**markers, "extra": ""})
                if needed and applies and needed.key not in found:
                    found[needed.key] = needed
                    pending.append(needed)
        return list(found.values())

    @cached_property
    def editables(self) -> list[Distribution]:
        return [d for d in self._by_key.values() if d.is_editable and d.key != OUR_DISTRIBUTION]

    def site_of(self, file: Path) -> Path | None:
        text = str(file)  # Comparing paths part by part is slow enough to matter here.
        return next((site for site in self._by_site if text.startswith(f"{site}{os.sep}")), None)

    def owner_of(self, file: Path) -> Distribution | None:
        site = self.site_of(file)
        if site is None:
            return None
        relative = file.relative_to(site).as_posix()
        # Trying the likeliest first saves reading the others' records; the record still decides.
        top = canonicalize_name(relative.partition("/")[0].partition(".")[0])
        candidates = sorted(self._by_site[site], key=lambda d: d.key != top)
        owner = next((d for d in candidates if d.lists(relative)), None)
        package = self.conda.owner_of(file) if self.conda and not owner else None
        return self.distribution_for(package) if package else owner
