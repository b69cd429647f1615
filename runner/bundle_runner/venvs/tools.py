"""Finds uv, runs it or pip, and works out whose fault a failure is."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import NO_SPACE, HostError, is_full_disk_text, quoted
from bundle_runner.formats.rundir import UV_CACHE
from bundle_runner.frozen import frozen
from bundle_runner.venvs import conda
from bundle_runner.venvs.indexes import Indexes, Lacking

_OLDEST_UV = (0, 5)  # Earlier ones lack --no-project, or ignore UV_DEFAULT_INDEX.
_BLAMES_PINS = (
    *("No solution found", "Failed to build", "Failed to download and build", "Hash mismatch"),
    *("can't be installed", "is incompatible with", "dependency is incompatible"),
)
_OF_A_BUILD = (
    "build backend returned",
    "Build backend failed",
    "did not run successfully",
    "Failed to resolve requirements from",
)
_BAD_BUILD = "load what its build needs with --module, or pin a version that has a wheel"
_NO_NETWORK = "the host reaches no package index: set find_links or index_url, or use --wheels"
_BAD_PIN = "pin a version that the host can get (--require NAME==VERSION), or build with --wheels"


@frozen
class Tools:
    """What a venv is made with on this host."""

    root: Path
    uv: str | None
    pip: str | None  # A zip of pip, for a Python that has none.
    indexes: Indexes
    uses_cache: bool = True
    may_ask_laptop: bool = False  # The laptop is connected, and has sent no wheels yet.

    @property
    def cache(self) -> str:
        """Venvs share files with uv's cache by hard links, which cannot cross file systems."""
        return os.environ.get("UV_CACHE_DIR", str(self.root / UV_CACHE))


class BadPin(HostError):
    """The installer ran, but could not install one of the pins."""


class FailedBuild(BadPin):
    """A pin has only sources, and its own build has failed."""


class UvUnusable(HostError):
    """uv failed for a reason of the site's, such as a file system with no locks. pip may not."""


def find_uv(tools: Tools, python: str = sys.executable) -> str | None:
    """A uv that is here already, else one that pip can fetch into ROOT/tools, else None."""
    ours = tools.root / "tools" / os.uname().machine / "uv"
    for place in filter(None, (tools.uv, "uv", os.path.expanduser("~/.local/bin/uv"), str(ours))):
        if (found := shutil.which(place)) and _version_of(found) >= _OLDEST_UV:
            return found
    ours.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ours.parent) as target, suppress(HostError, OSError):
        pip = [python, tools.pip] if tools.pip else [python, "-m", "pip"]
        flags = ["--no-input", "--timeout=10", "--only-binary=:all:", "--no-compile"]
        flags += [f"--target={target}", *tools.indexes.flags()]
        run_installer([*pip, "install", *flags, "uv"], tools, tools.root)
        os.replace(Path(target, "bin/uv"), ours)
        return str(ours)
    return None


def _version_of(uv: str) -> tuple[int, ...]:
    """Returns an empty tuple for a uv that cannot run here."""
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run([uv, "--version"], capture_output=True, text=True, timeout=30).stdout
        return tuple(map(int, re.findall(r"\d+", said)[:2]))
    return ()


def run_installer(
    command: Sequence[str], tools: Tools, cwd: Path, variables: Mapping[str, str] | None = None
) -> None:
    own = {
        "PYTHONPATH": "",  # Or pip would take a module's packages for installed.
        "PYTHONNOUSERSITE": "1" if conda.is_conda(cwd) else "",
        "UV_CACHE_DIR": tools.cache,
        **({} if tools.uses_cache else {"UV_NO_CACHE": "1"}),
    }
    output = tools.indexes.run(command, cwd, {**own, **(variables or {})})
    if not output.has_failed:
        return
    message = f"the venv could not be made on {os.uname().nodename}{quoted(output.text)}"
    if is_full_disk_text(output.text):
        raise HostError(message, NO_SPACE)
    if "ensurepip" in output.text:
        raise Lacking(message, "install uv on the host, or load a Python that has pip", "pip")
    # pip may have a way to the index that uv lacks.
    is_of_pins = any(sign in output.text for sign in _BLAMES_PINS)
    if command[0] == tools.uv and (output.is_of_no_network or not is_of_pins):
        raise UvUnusable(output.text)
    if output.is_of_no_network:
        raise Lacking(message, _NO_NETWORK, "wheels")
    if any(sign in output.text for sign in _OF_A_BUILD):
        raise FailedBuild(message, _BAD_BUILD)
    raise BadPin(message, _BAD_PIN)
