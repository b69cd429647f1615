"""Asks an index, through uv or pip-tools, for what installed metadata cannot say."""

from __future__ import annotations

import platform
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError, quoted
from bundle_runner.formats import records
from bundle_runner.formats.manifest import LINKS, Pin
from bundle_runner.frozen import frozen
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.files import cache_folder, read_toml
from bundler.config.machine import NEWEST_GLIBC, Machine, this_machine
from bundler.scan.declared import exact_version

_KNOWN_GLIBCS = (17, 28, *range(31, NEWEST_GLIBC + 1))  # Those that uv has a name for.
_USUAL_MACOS = "14"


class NoIndex(BundleError):
    """No index answered."""


@frozen
class Query:
    """Requirements to resolve for a target machine."""

    requirements: tuple[str, ...] = field(repr=False)
    preferences: tuple[str, ...]  # Versions to keep wherever the target allows.
    target: Machine
    indexes: Indexes
    hashes: bool = False
    with_uv: bool = True
    # For each package that has an index of its own, that one's address with its credentials.
    sources: Mapping[str, str] = field(default_factory=dict, repr=False)
    provided: tuple[str, ...] = ()  # Something else supplies these, so no index is asked for them.
    wheels_only: bool = False
    constraints: tuple[str, ...] = field(default=(), repr=False)
    beside: tuple[str, ...] = ()  # The answer must agree with these, and does not hold them.
    settings: Mapping[str, Any] = field(default_factory=dict)  # As under [tool.uv].
    strict_extras: tuple[str, ...] = ()  # An extra that one of these lacks is an error.
    finds_origins: bool = False  # No dependency is added, and `Pin.index` is where each was found.
    or_else: Indexes | None = None  # These are asked if `indexes` have no answer.


def resolve(query: Query) -> list[Pin]:
    """Results are cached by their query, so that the same inputs give the same bundle."""
    if not query.requirements:
        return []
    cached = cache_folder("locks") / records.identify(query)
    if not cached.exists():
        try:
            answer = _ask(query)
        except BundleError as error:
            if isinstance(error, NoIndex) or not query.or_else:
                raise
            answer = _ask(replace(query, indexes=query.or_else))
        records.publish(cached, without_credentials(answer).encode())
    return _parse(cached.read_text("utf-8"), query)


def run_tool(
    command: Sequence[str],
    indexes: Indexes,
    cwd: Path,
    failure: str,
    hint: str,
    variables: Mapping[str, str] | None = None,
) -> str:
    """Returns what it has printed."""
    # uv's own default is macOS 13, for which many packages have no wheels any more.
    variables = {"MACOSX_DEPLOYMENT_TARGET": macos_version(), **(variables or {})}
    output = indexes.run(command, cwd, variables)
    if not output.has_failed:
        return output.text
    # pip-tools ends some failures in a traceback, of which only the last line says anything.
    is_traceback = "piptools" in command and "Traceback (most" in output.text
    reason = output.text.strip().rpartition("\n")[2] if is_traceback else output.text
    if output.is_of_no_network:
        place = re.search(r"https?://[^\s`'\")]+", reason)
        message = f"{failure}: no package index answers" + (f" at {place[0]}" if place else "")
        raise NoIndex(message, "connect, and build again")
    raise BundleError(failure + quoted(reason, 10), hint)


def locate(line: str, target: Machine, indexes: Indexes, own_index: str | None = None) -> str:
    """The address of the wheel that uv would choose, or with `own_index` that of its sources."""
    name = Requirement(line).name
    failure, hint = f"{name} has no wheel for {target.platform}", "pin a version that has one"
    with tempfile.TemporaryDirectory() as text:
        folder = Path(text)
        file, variables = write_input(folder, [line], {name: own_index} if own_index else {})
        flags = replace(indexes, no_binary=()).uv_flags()  # The wheel is not to be installed.
        flags += [f"--no-binary={name}" if own_index else "--only-binary=:all:", "--no-deps", "-q"]
        command = [*uv_compile(target, indexes), *flags, file, "-o", "pylock.toml"]
        run_tool(command, indexes, folder, failure, hint, variables)
        for package in read_toml(folder / "pylock.toml").get("packages", ()):
            for found in [package["sdist"]] if own_index else package.get("wheels", ()):
                return str(found.get("url") or (folder / found["path"]).resolve().as_uri())
    raise BundleError(failure, hint)


def macos_version() -> str:
    """This Mac's, or on any other machine a usual one."""
    return f"{platform.mac_ver()[0].partition('.')[0] or _USUAL_MACOS}.0"


def write_input(
    folder: Path,
    requirements: Sequence[str],
    sources: Mapping[str, str],
    settings: Mapping[str, Any] | None = None,
) -> tuple[str, dict[str, str]]:
    """Returns the file's name, and the variables that hold credentials.

    uv ties a package to an index only in a project, and only for its direct requirements.
    """
    (folder / "in.txt").write_text("\n".join(requirements), "utf-8")
    if not (sources or settings):
        return "in.txt", {}
    import tomlkit

    labels = {url: f"OWN{number}" for number, url in enumerate(dict.fromkeys(sources.values()))}
    indexes = [
        {"name": name, "url": without_credentials(url).removeprefix(LINKS), "explicit": True}
        | ({"format": "flat"} if url.startswith(LINKS) else {})
        for url, name in labels.items()
    ]
    indexes += (settings or {}).get("index", ())
    own = {"index": indexes, "sources": {n: {"index": labels[url]} for n, url in sources.items()}}
    project = {"name": "bundle-query", "version": "0", "dependencies": [*requirements, *sources]}
    document = {"tool": {"uv": {**(settings or {}), **own}}} | (
        {"project": project} if sources else {}
    )
    (folder / "pyproject.toml").write_text(tomlkit.dumps(document), "utf-8")
    variables: dict[str, str] = {}
    for url, label in labels.items():
        login = {"USERNAME": urlsplit(url).username, "PASSWORD": urlsplit(url).password}
        variables |= {
            f"UV_INDEX_{label}_{part}": unquote(text) for part, text in login.items() if text
        }
    return "pyproject.toml" if sources else "in.txt", variables


def _ask(query: Query) -> str:
    target = query.target
    with tempfile.TemporaryDirectory() as text:
        folder, requirements = Path(text), [*query.requirements, *query.beside]
        sources = {key: url for key, url in query.sources.items() if query.indexes.may_use(url)}
        name, variables = write_input(folder, requirements, sources, query.settings)
        # Both tools keep the versions that they find in the output file.
        files = {"output-file": query.preferences}
        files |= {"constraint": query.constraints} if query.constraints else {}
        files |= {"excludes": query.provided} if query.provided else {}
        command = [*_tool(query), name, "--no-header", "--strip-extras", "--annotation-style=line"]
        for option, lines in files.items():
            (folder / f"{option}.txt").write_text("\n".join(lines), "utf-8")
            command.append(f"--{option}={option}.txt")
        # Nothing is built for the sake of a package that the job does not get.
        unbuilt = [":all:"] if query.wheels_only else map(_name_in, query.beside)
        command += [f"--only-binary={name}" for name in unbuilt]
        command += ["--generate-hashes"] if query.hashes else []
        command += ["--no-deps", "--emit-index-annotation"] if query.finds_origins else []
        said = run_tool(
            command,
            query.indexes,
            folder,
            f"the requirements cannot be met on {target.platform} with Python {target.python}",
            "choose a version that exists there with --require NAME==VERSION, or another --python",
            variables,
        )
        for package, extra in re.findall(r"`(\S+)[^`]*` does not have an extra named `(.+)`", said):
            if _name_in(package) in query.strict_extras:
                raise BundleError(f"{package} has no extra {extra!r}", "correct that --require")
        return (folder / "output-file.txt").read_text("utf-8")


def _tool(query: Query) -> list[str]:
    if query.with_uv or query.sources or query.provided or query.target != this_machine():
        return uv_compile(query.target, query.indexes)
    silent = ["--no-emit-index-url", "--no-emit-find-links", "--no-emit-options", "--no-config"]
    flags = ["--quiet", "--allow-unsafe", *silent, *query.indexes.flags()]
    return [sys.executable, "-m", "piptools", "compile", *flags]


def uv_compile(target: Machine, indexes: Indexes) -> list[str]:
    import uv

    glibc = max((minor for minor in _KNOWN_GLIBCS if minor <= target.glibc), default=17)
    system = "apple-darwin" if target.is_mac else f"manylinux_2_{glibc}"
    where = [f"--python-platform={target.processor}-{system}", f"--python-version={target.python}"]
    command = [uv.find_uv_bin(), "pip", "compile", f"--python={sys.executable}", "--no-progress"]
    return [*command, *where, *indexes.flags()]


def _parse(lock: str, query: Query) -> list[Pin]:
    pins, needed_by = {}, {}
    # An entry goes on over the indented lines below it.
    for entry in re.findall(r"(?m)^[^\s#-].*(?:\n[ \t].*)*", lock.replace("\\\n", " ")):
        requirement = Requirement(re.split(r"\s(?:--hash|#)", entry)[0].strip())
        hashes = tuple(sorted(re.findall(r"--hash=(\S+)", entry)))
        origin = re.search(r"# from (\S+)", entry)
        version, index = exact_version(requirement) or "", origin and origin[1]
        pin = Pin(requirement.name, version, False, (), requirement.url, hashes, index=index)
        pins[pin.key] = pin
        needed_by[pin.key] = {
            _name_in(n) for n in "".join(re.findall("# via (.*)", entry)).split(", ")
        }
    kept = pins.keys() & set(map(_name_in, query.requirements))
    while more := {key for key in pins.keys() - kept if needed_by[key] & kept}:
        kept |= more
    return [pin for key, pin in pins.items() if key in kept or query.finds_origins]


def _name_in(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement)[0])
