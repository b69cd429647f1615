"""Asks an index for what installed metadata cannot say, and fetches the target's wheels."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from bundle_runner.errors import BundleError, quoted
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Pin
from bundle_runner.frozen import frozen
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.files import cache_folder
from bundler.config.machine import NEWEST_GLIBC, Machine, this_machine
from bundler.config.project import Project
from bundler.scan.declared import exact_version
from bundler.scan.package_sources import with_credentials

_KNOWN_GLIBCS = (17, 28, *range(31, NEWEST_GLIBC + 1))  # Those that uv has a name for.
_AT_ONCE = 4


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
    """Returns the file's name, and the variables that hold credentials.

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


def fetch_wheels(
    pins: Sequence[Pin], target: Machine, indexes: Indexes, project: Project
) -> dict[Pin, Path]:
    """An optional pin that has no wheel is left out."""

    def fetch(pin: Pin) -> Path | None:
        try:
            url = pin.index and with_credentials(pin.index, project)
            return fetch_wheel(pin.line, target, indexes, own_index=url)
        except BundleError as error:
            if (isinstance(error, NoIndex) and not pin.index) or not pin.optional:
                raise
            return None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return {pin: wheel for pin, wheel in zip(pins, pool.map(fetch, pins), strict=True) if wheel}


def fits(wheel: Path, target: Machine) -> bool:
    """By Python, system and processor. Only the host knows whether its libc is new enough."""
    own = parse_wheel_filename(wheel.name)[3]
    system = "macosx" if target.is_mac else "linux"
    processors = (target.markers["platform_machine"], "universal2")
    platforms = [
        t.platform for t in own if system in t.platform and t.platform.endswith(processors)
    ]
    usable = {*tags.compatible_tags(target.version, None, platforms or ["any"])}
    usable.update(tags.cpython_tags(target.version, None, platforms or ["any"]))
    return not usable.isdisjoint(own)


def fetch_wheel(
    line: str,
    target: Machine,
    indexes: Indexes,
    may_build: bool = True,
    own_index: str | None = None,
) -> Path:
    indexes = indexes.only(own_index) if own_index and not indexes.offline else indexes
    folder = cache_folder("wheels") / records.identify([line, target, indexes])
    if not any(folder.glob("*.whl")):
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            wheel = _fetch(line, target, indexes, Path(scratch), may_build)
            folder.mkdir(exist_ok=True)
            os.replace(wheel, folder / wheel.name)
    return next(folder.glob("*.whl"))


def _fetch(line: str, target: Machine, indexes: Indexes, scratch: Path, may_build: bool) -> Path:
    failure = f"{line.split()[0]} has no wheel for {target.platform} and Python {target.python}"
    hint = "pin a version that has one, or let the host install from an index"
    if indexes.is_exclusive:
        failure = (
            f"{without_credentials(indexes.url or '')} offers no usable wheel of {line.split()[0]}"
        )
        hint = "check its credentials: UV_INDEX_NAME_USERNAME and _PASSWORD, or ~/.netrc"
    (scratch / "pin.txt").write_text(line, "utf-8")
    pip = [sys.executable, "-m", "pip"]
    common = ["--no-deps", "-q", "--no-input", "-r", "pin.txt", *indexes.flags()]
    wanted = [f"--python-version={target.python}", *(f"--platform={tag}" for tag in _tags(target))]
    try:
        download = [*pip, "download", "--only-binary=:all:", *wanted, *common]
        run_tool(download, indexes, scratch, failure, hint)
    except BundleError as error:
        if isinstance(error, NoIndex):
            raise
    if may_build and not any(scratch.glob("*.whl")):  # It may have only sources.
        run_tool([*pip, "wheel", *common], indexes, scratch, failure, hint)
        if target != this_machine() and not any(scratch.glob("*-none-any.whl")):
            raise BundleError(failure, hint)
    if wheel := next(scratch.glob("*.whl"), None):
        return wheel
    raise BundleError(failure, hint)


def _tags(target: Machine) -> list[str]:
    if target.is_mac:
        return [f"macosx_14_0_{target.markers['platform_machine']}"]
    names = [f"manylinux_2_{minor}" for minor in range(target.glibc, 4, -1)]
    return [f"{name}_{target.processor}" for name in (*names, "manylinux2014", "linux")]
