"""Asks an index, for what installed metadata cannot say: pip-tools for hashes, uv for the rest."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement

from bundle_runner.errors import BundleError, quoted
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Pin
from bundle_runner.frozen import frozen
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.files import cache_folder
from bundler.config.machine import NEWEST_GLIBC, Machine
from bundler.scan.declared import exact_version

_KNOWN_GLIBCS = (17, 28, *range(31, NEWEST_GLIBC + 1))  # Those that uv has a name for.


class NoIndex(BundleError):
    """No index answered."""


@frozen
class Query:
    """Requirements to resolve for a target machine."""

    requirements: tuple[str, ...]
    preferences: tuple[str, ...]  # Versions to keep wherever the target allows.
    target: Machine
    indexes: Indexes
    hashes: bool
    with_uv: bool
    # For each package that has an index of its own, that one's address with its credentials.
    sources: Mapping[str, str] = field(default_factory=dict, repr=False)
    provided: tuple[str, ...] = ()  # Conda supplies these, so no index is asked for them.
    wheels_only: bool = False


def resolve(query: Query) -> list[Pin]:
    """Results are cached by their query, so that the same inputs give the same bundle."""
    cached = cache_folder("locks") / records.identify(query)
    if not cached.exists():
        records.publish(cached, without_credentials(_ask(query)).encode())
    return _parse(cached.read_text("utf-8"))


def run_tool(
    command: Sequence[str],
    indexes: Indexes,
    cwd: Path,
    failure: str,
    hint: str,
    variables: Mapping[str, str] | None = None,
) -> None:
    if complaint := indexes.run(command, cwd, variables):
        if complaint.is_of_no_network:
            raise NoIndex(f"{failure}: no package index answers", "connect, and build again")
        output = complaint.text
        # pip-tools ends some failures in a traceback, of which only the last line says anything.
        reason = output.strip().rpartition("\n")[2] if "Traceback (most" in output else output
        raise BundleError(failure + quoted(reason, 10), hint)


def write_input(
    folder: Path, requirements: Sequence[str], sources: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """Gives the file's name, and the variables that hold credentials.

    uv ties a package to an index only in a project, and only for its direct requirements.
    """
    if not sources:
        (folder / "in.txt").write_text("\n".join(requirements), "utf-8")
        return "in.txt", {}
    import tomlkit

    labels = {url: f"OWN{number}" for number, url in enumerate(dict.fromkeys(sources.values()))}
    indexes = [
        {"name": n, "url": without_credentials(url), "explicit": True} for url, n in labels.items()
    ]
    settings = {
        "index": indexes,
        "sources": {name: {"index": labels[url]} for name, url in sources.items()},
    }
    project = {"name": "bundle-query", "version": "0", "dependencies": [*requirements, *sources]}
    (folder / "pyproject.toml").write_text(
        tomlkit.dumps({"project": project, "tool": {"uv": settings}}), "utf-8"
    )
    variables: dict[str, str] = {}
    for url, label in labels.items():
        login = {"USERNAME": urlsplit(url).username, "PASSWORD": urlsplit(url).password}
        variables |= {
            f"UV_INDEX_{label}_{part}": unquote(text) for part, text in login.items() if text
        }
    return "pyproject.toml", variables


def _ask(query: Query) -> str:
    target = query.target
    with tempfile.TemporaryDirectory() as folder:
        # Where pip is set to use no index, no package's own is asked either.
        sources = {} if query.indexes.offline else query.sources
        name, variables = write_input(Path(folder), query.requirements, sources)
        # Both tools keep the versions that they find in the output file.
        Path(folder, "out.txt").write_text("\n".join(query.preferences), "utf-8")
        command = [*_tool(query), name, "--output-file=out.txt", "--quiet"]
        command += ["--no-header", "--no-annotate", "--strip-extras"]
        if query.provided:
            Path(folder, "provided.txt").write_text("\n".join(query.provided), "utf-8")
            command.append("--excludes=provided.txt")
        if query.wheels_only:
            command.append("--only-binary=:all:")
        if query.hashes:
            command.append("--generate-hashes")
        run_tool(
            command,
            query.indexes,
            Path(folder),
            f"the requirements cannot be met on {target.platform} with Python {target.python}",
            "choose a version that exists there with --require NAME==VERSION, or another --python",
            variables,
        )
        return Path(folder, "out.txt").read_text("utf-8")


def _tool(query: Query) -> list[str]:
    flags = query.indexes.flags()
    if not (query.with_uv or query.sources or query.provided):
        silent = ["--no-emit-index-url", "--no-emit-find-links", "--no-emit-options", "--no-config"]
        links = [flag for flag in flags if flag != "--no-index"]
        offline = ["--no-index"] if query.indexes.offline else []
        return [
            sys.executable,
            "-m",
            "piptools",
            "compile",
            "--allow-unsafe",
            *silent,
            *links,
            *offline,
        ]
    return uv_compile(query.target, query.indexes)


def uv_compile(target: Machine, indexes: Indexes) -> list[str]:
    import uv

    glibc = max((minor for minor in _KNOWN_GLIBCS if minor <= target.glibc), default=17)
    system = "apple-darwin" if target.is_mac else f"manylinux_2_{glibc}"
    platform = f"{target.processor}-{system}"
    where = [f"--python-platform={platform}", f"--python-version={target.python}"]
    return [
        uv.find_uv_bin(),
        "pip",
        "compile",
        f"--python={sys.executable}",
        *where,
        *indexes.flags(),
    ]


def _parse(lock: str) -> list[Pin]:
    pins = []
    for line in map(str.strip, lock.replace("\\\n", " ").splitlines()):
        if line and not line.startswith(("#", "-")):
            requirement = Requirement(line.partition(" --hash")[0].strip())
            hashes = tuple(sorted(re.findall(r"--hash=(\S+)", line)))
            version = exact_version(requirement) or ""
            pins.append(Pin(requirement.name, version, False, (), requirement.url, hashes))
    return pins
