"""Makes one venv and fills it: with uv where it can be had, else with venv and pip."""

from __future__ import annotations

import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner import guard
from bundle_runner.context import JOIN_RAY_VARIABLE, SITE_PATH_VARIABLE
from bundle_runner.errors import NO_SPACE, HostError, is_full_disk_text, quoted
from bundle_runner.formats.manifest import Pin, canonical_name
from bundle_runner.formats.rundir import UV_CACHE
from bundle_runner.frozen import frozen
from bundle_runner.venvs import conda
from bundle_runner.venvs.indexes import Indexes, Lacking
from bundle_runner.venvs.interpreters import Interpreter

# A .pth file, since a script may well replace PYTHONPATH.
_AT_START = f"""\
import os, sys; sys.path += filter(None, os.environ.get({SITE_PATH_VARIABLE!r}, "").split(":"))
import os; {JOIN_RAY_VARIABLE!r} in os.environ and __import__("bundle_runner.calls.ray_on_import")
import os; {guard.VARIABLE!r} in os.environ and __import__("bundle_runner.guard.hooks")
import _bundle_bytecode
"""
_OLDEST_UV = (0, 5)  # Earlier ones lack --no-project, or ignore UV_DEFAULT_INDEX.
_BLAMES_PINS = (
    *("No solution found", "Failed to build", "Failed to download and build", "Hash mismatch"),
    *("can't be installed", "is incompatible with", "dependency is incompatible"),
)

_NO_NETWORK = "the host reaches no package index: set find_links or index_url, or use --wheels"
_BAD_PIN = "pin a version that the host can get (--require NAME==VERSION), or build with --wheels"


@frozen
class VenvContents:
    """What goes into a venv."""

    base: Interpreter | conda.CondaContents  # A conda environment brings its own Python.
    pins: tuple[Pin, ...]
    complete: bool
    wheels: Mapping[str, Path]  # The bundle's own, by canonical name.


@frozen
class Tools:
    """What a venv is made with on this host."""

    root: Path
    uv: str | None
    pip: str | None  # A zip of pip, for a Python that has none.
    indexes: Indexes
    uses_cache: bool = True
    has_private_wheels: bool = False  # The laptop has sent what it could of those.


class _BadPin(HostError):
    """The installer ran, but could not install one of the pins."""


class UvUnusable(HostError):
    """uv failed for a reason of the site's, such as a file system with no locks. pip may not."""


def install(
    recipe: VenvContents, venv: Path, tools: Tools, say: Callable[[str], None]
) -> list[Pin]:
    """Returns the optional pins that could not be installed."""
    python = str(venv / "bin/python")
    _create(recipe.base, venv, tools, say)
    if tools.uv:
        command = [tools.uv, "pip", "install", "--python", python, *tools.indexes.uv_flags()]
    else:
        command = [python, *([tools.pip] if tools.pip else ["-m", "pip"]), "install", "--no-input"]
    for site_packages in venv.glob("lib/*/site-packages"):
        (site_packages / "_bundle_bytecode.py").write_bytes(
            pkgutil.get_data("bundle_runner.system", "bytecode.py") or b""
        )
        if rules := _wheel_rules():
            shutil.copyfile(rules, site_packages / rules.name)
        (site_packages / "_bundle.pth").write_text(_AT_START)

    def install_pins(pins: Sequence[Pin]) -> None:
        _install_pins(command, pins, recipe, venv, tools)

    optional = [pin for pin in recipe.pins if pin.optional]
    try:
        install_pins(recipe.pins)
        return []
    except _BadPin:
        if not optional:
            raise
    needed = [pin for pin in recipe.pins if not pin.optional]
    install_pins(needed)
    # Where the host resolves, it must be held to the versions that it has just installed.
    return _failing(
        optional, lambda pins: install_pins([*([] if recipe.complete else needed), *pins])
    )


def _create(
    base: Interpreter | conda.CondaContents, venv: Path, tools: Tools, say: Callable[[str], None]
) -> None:
    if isinstance(base, conda.CondaContents):
        conda.create(base, venv, tools.root, tools.uses_cache, say)
        if not (tools.uv or tools.pip or (venv / "bin/pip").exists()):
            _run([str(venv / "bin/python"), "-I", "-m", "ensurepip"], tools, venv.parent)
    elif tools.uv:
        words = [tools.uv, "venv", "--no-project", "--python", base.path, str(venv)]
        _run(words, tools, venv.parent)
    else:
        flags = ["--without-pip"] if tools.pip else []
        _run([base.path, "-m", "venv", *flags, str(venv)], tools, venv.parent)


def _wheel_rules() -> Path | None:
    """A site bans wheels that its system cannot run by this module (PEP 600), on PYTHONPATH.

    uv looks for it only inside the venv, and pip is run with no PYTHONPATH.
    """
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return next(filter(Path.is_file, (Path(f, "_manylinux.py") for f in folders)), None)


def _failing(pins: list[Pin], install_pins: Callable[[Sequence[Pin]], None]) -> list[Pin]:
    """Bisects to install all that it can, and returns the rest."""
    try:
        install_pins(pins)
    except _BadPin:
        half = len(pins) // 2
        return (
            _failing(pins[:half], install_pins) + _failing(pins[half:], install_pins)
            if half
            else pins
        )
    return []


def _install_pins(
    command: list[str], pins: Sequence[Pin], recipe: VenvContents, venv: Path, tools: Tools
) -> None:
    # By its path, or an index's wheel of the same version might be taken for the bundle's own.
    own = ((pin, recipe.wheels.get(canonical_name(pin.name))) for pin in pins)
    pins = [replace(pin, url=wheel.as_uri()) if wheel else pin for pin, wheel in own]
    for url in dict.fromkeys(pin.index for pin in pins if pin.index and not pin.url):
        _install_from(url, [p for p in pins if p.index == url and not p.url], command, venv, tools)
    pins = [pin for pin in pins if pin.url or not pin.index]
    # The laptop's versions work together, whatever their metadata says.
    closed = ["--no-deps"] if recipe.complete else []
    hashed = [pin.line for pin in pins if pin.hashes]
    steps = [("hashed.txt", hashed, ["--no-deps", "--require-hashes"])] if hashed else []
    # Hashes are all or nothing, and a Ray that the code does not import has none.
    if len(hashed) < len(pins):
        steps.append(("requirements.txt", [pin.spec for pin in pins], closed))
    for name, lines, flags in steps:
        (venv / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        # By a relative name, because uv splits this argument at spaces.
        _run([*command, *flags, *tools.indexes.flags(), "-r", name], tools, venv)


def _install_from(url: str, pins: list[Pin], command: list[str], venv: Path, tools: Tools) -> None:
    """No other index hears of these. A host that uses none may have them in its own folders."""
    indexes = tools.indexes if tools.indexes.offline else tools.indexes.only(url)
    (venv / "private.txt").write_text("".join(f"{pin.line}\n" for pin in pins), "utf-8")
    try:
        words = [*command, "--no-deps", *indexes.flags(), "-r", "private.txt"]
        _run(words, replace(tools, indexes=indexes), venv)
    except (_BadPin, Lacking, UvUnusable) as error:
        hint = f"the host cannot install from {url}: build with --wheels"
        if tools.has_private_wheels:
            raise _BadPin(error.message, hint) from None
        raise Lacking(error.message, hint, "private") from None


def find_uv(tools: Tools, python: str = sys.executable) -> str | None:
    """A uv that is here already, else one that pip can fetch into ROOT/tools, else None."""
    ours = tools.root / "tools" / os.uname().machine / "uv"
    for place in filter(None, (tools.uv, "uv", os.path.expanduser("~/.local/bin/uv"), str(ours))):
        if (found := shutil.which(place)) and _version_of(found) >= _OLDEST_UV:
            return found
    ours.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ours.parent) as target, suppress(HostError, OSError):
        pip = [python, tools.pip] if tools.pip else [python, "-m", "pip"]
        flags = ["--no-input", "--timeout=10", "--only-binary=:all:", f"--target={target}"]
        _run([*pip, "install", *flags, *tools.indexes.flags(), "uv"], tools, tools.root)
        os.replace(Path(target, "bin/uv"), ours)
        return str(ours)
    return None


def _version_of(uv: str) -> tuple[int, ...]:
    """Returns an empty tuple for a uv that cannot run here."""
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run([uv, "--version"], capture_output=True, text=True, timeout=30).stdout
        return tuple(map(int, re.findall(r"\d+", said)[:2]))
    return ()


def _run(command: Sequence[str], tools: Tools, cwd: Path) -> None:
    variables = {
        "PYTHONPATH": "",  # Or pip would take a module's packages for installed.
        "PYTHONNOUSERSITE": "1" if conda.is_conda(cwd) else "",
        # Venvs share files with uv's cache by hard links, which cannot cross file systems.
        "UV_CACHE_DIR": os.environ.get("UV_CACHE_DIR", str(tools.root / UV_CACHE)),
        **({} if tools.uses_cache else {"UV_NO_CACHE": "1"}),
    }
    failure = tools.indexes.run(command, cwd, variables)
    if failure is None:
        return
    message = f"the venv could not be made on {os.uname().nodename}{quoted(failure.text)}"
    if is_full_disk_text(failure.text):
        raise HostError(message, NO_SPACE)
    if "ensurepip" in failure.text:
        raise Lacking(message, "install uv on the host, or load a Python that has pip", "pip")
    # pip may have a way to the index that uv lacks.
    is_of_pins = any(sign in failure.text for sign in _BLAMES_PINS)
    if command[0] == tools.uv and (failure.is_of_no_network or not is_of_pins):
        raise UvUnusable(failure.text)
    if failure.is_of_no_network:
        raise Lacking(message, _NO_NETWORK, "wheels")
    raise _BadPin(message, _BAD_PIN)
