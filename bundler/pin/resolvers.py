"""Asks an index, for what installed metadata cannot say: pip-tools for hashes, uv for the rest."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from bundle_runner.errors import BundleError, quoted
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Pin
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.folders import cache_folder
from bundler.config.machine import Machine
from bundler.scan.declared import exact_version


class NoIndex(BundleError):
    """No index answered."""


@dataclass(frozen=True)
class Query:
    """Requirements to resolve for a target machine."""

    requirements: tuple[str, ...]
    preferences: tuple[str, ...]  # Versions to keep wherever the target allows.
    target: Machine
    indexes: Indexes
    hashes: bool
    with_uv: bool


def resolve(query: Query) -> list[Pin]:
    """Results are cached by their query, so that the same inputs give the same bundle."""
    cached = cache_folder("locks") / records.identify(query)
    if not cached.exists():
        records.publish(cached, without_credentials(_ask(query)).encode())
    return _parse(cached.read_text("utf-8"))


def run_tool(command: Sequence[str], indexes: Indexes, cwd: Path, failure: str, hint: str) -> None:
    if complaint := indexes.run(command, cwd):
        if complaint.is_of_no_network:
            raise NoIndex(f"{failure}: no package index answers", "connect, and build again")
        output = complaint.text
        # pip-tools ends some failures in a traceback, of which only the last line says anything.
        reason = output.strip().rpartition("\n")[2] if "Traceback (most" in output else output
        raise BundleError(failure + quoted(reason, 10), hint)


def _ask(query: Query) -> str:
    target = query.target
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.txt").write_text("\n".join(query.requirements), "utf-8")
        # Both tools keep the versions that they find in the output file.
        Path(folder, "out.txt").write_text("\n".join(query.preferences), "utf-8")
        command = [*_tool(query), "in.txt", "--output-file=out.txt", "--quiet"]
        command += ["--no-header", "--no-annotate", "--strip-extras"]
        if query.hashes:
            command.append("--generate-hashes")
        run_tool(
            command,
            query.indexes,
            Path(folder),
            f"the requirements cannot be met on {target.platform} with Python {target.python}",
            "choose a version that exists there with --require NAME==VERSION, or another --python",
        )
        return Path(folder, "out.txt").read_text("utf-8")


def _tool(query: Query) -> list[str]:
    flags = query.indexes.flags()
    if not query.with_uv:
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

    system = "apple-darwin" if target.is_mac else "manylinux_2_28"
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
