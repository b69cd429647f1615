"""What the readers of requirements and lock files give."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bundler.config.project import Table

# A variable's value may be a token unless it is a short version or the name of a build.
_NO_SECRET = r"(?=.{,7}$)(cpu|xpu|cu\d+|(rocm)?\d+(\.\d+)+)"


class Declaration(NamedTuple):
    """A requirement, and the file or flag that it comes from."""

    requirement: Requirement
    origin: str

    @property
    def key(self) -> str:
        return canonicalize_name(self.requirement.name)


@dataclass
class Listed:
    """What a file in pip's format says. Its addresses may hold credentials."""

    requirements: list[Declaration] = field(default_factory=list)
    constraints: list[Declaration] = field(default_factory=list)
    unnamed: list[tuple[str, str]] = field(default_factory=list)  # URLs, each with its line.
    unread: list[str] = field(default_factory=list)  # The lines that cannot be followed.
    has_unread_index: bool = False  # One of those names an index.
    default_index: str | None = None
    extra_indexes: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    has_no_index: bool = False
    takes_prereleases: bool = False
    own_extras: list[str] | None = None  # It is None unless a line names the project itself.
    # The values of the variables that were used, each with its name. They may be tokens.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    def expanded(self, text: str, variables: Mapping[str, str]) -> str:
        """Raises ValueError if a `${NAME}` is not set."""
        for name in re.findall(r"\$\{(\w+)\}", text):
            if not (value := variables.get(name)):
                raise ValueError(f"{name} is not set")
            self.secrets |= {value: name} if not re.fullmatch(_NO_SECRET, value) else {}
            text = text.replace(f"${{{name}}}", value)
        return text


class LockedPackage(NamedTuple):
    key: str
    version: str | None
    origin: str
    registry: str | None
    url: str | None
    needs: tuple[str, ...]


def as_address(place: str, folder: Path) -> str:
    """A URL stays as it is, and a path becomes one."""
    if "://" in place or place.startswith("git+"):
        return place
    path, mark, fragment = place.removeprefix("file:").partition("#")
    return Path(os.path.normpath(folder / os.path.expanduser(path))).as_uri() + mark + fragment


def git_url(repository: str, reference: str | None, subdirectory: str | None) -> str:
    if "://" not in repository:  # As scp writes it.
        repository = f"ssh://{repository.replace(':', '/', 1)}"
    url = f"git+{repository.removeprefix('git+')}" + (f"@{reference}" if reference else "")
    return url + (f"#subdirectory={subdirectory}" if subdirectory else "")


def marker_applies(entry: Table, markers: Mapping[str, str]) -> bool:
    text = entry.get("marker") or entry.get("markers")
    is_decided_here = isinstance(text, str) and text and "extra" not in text
    return not is_decided_here or Marker(str(text)).evaluate(dict(markers))
