"""Makes one venv and fills it: with uv where it can be had, else with venv and pip."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bundle_runner.errors import HostError, quoted
from bundle_runner.indexes import Indexes, without_credentials
from bundle_runner.interpreters import Interpreter
from bundle_runner.manifest import Pin

_GET_UV = "install uv on the host, or load a Python module that has pip"
_NO_NETWORK = (
    "the host cannot reach a package index: build with --wheels, "
    "or set find_links or index_url for this cluster"
)
_NO_SPACE = "the disk or your quota is full: free some space, or set another `root`"
_HINTS = (
    ("No space left", _NO_SPACE),
    ("quota exceeded", _NO_SPACE),
    ("ensurepip", _GET_UV),
    ("Failed to fetch", _NO_NETWORK),
    ("Failed to establish", _NO_NETWORK),
)
_BAD_PIN = "pin a version that the host can get (--require NAME==VERSION), or build with --wheels"


@dataclass(frozen=True)
class Recipe:
    interpreter: Interpreter
    pins: tuple[Pin, ...]
    complete: bool
    indexes: Indexes


def install(recipe: Recipe, venv: Path, uv: str | None) -> None:
    python = str(venv / "bin/python")
    if uv:
        make = [uv, "venv", "--no-project", "--python", recipe.interpreter.path, str(venv)]
        fill = [uv, "pip", "install", "--python", python]
    else:
        make = [recipe.interpreter.path, "-m", "venv", str(venv)]
        fill = [python, "-m", "pip", "install", "--no-input"]
    _run(make, recipe.indexes, venv.parent)
    # The laptop's versions work together, whatever their metadata says.
    closed = ["--no-deps"] if recipe.complete else []
    hashed = [pin.line for pin in recipe.pins if pin.hashes]
    steps = [("hashed.txt", hashed, ["--no-deps", "--require-hashes"])] if hashed else []
    # Hashes are all or nothing, and a Ray that the code does not import has none.
    if len(hashed) < len(recipe.pins):
        steps.append(("requirements.txt", [pin.spec for pin in recipe.pins], closed))
    for name, lines, flags in steps:
        (venv / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        # By a relative name, because uv splits this argument at spaces.
        _run([*fill, *flags, *recipe.indexes.flags(), "-r", name], recipe.indexes, venv)


def find_uv(recipe: Recipe, root: Path, preferred: str | None) -> str | None:
    """A uv that is here already, else one that pip can fetch into ROOT/tools, else None."""
    ours = root / "tools" / os.uname().machine / "uv"
    places = (preferred, "uv", os.path.expanduser("~/.local/bin/uv"), str(ours))
    for place in filter(None, places):
        if found := shutil.which(place):
            return found
    ours.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ours.parent) as target, suppress(HostError, OSError):
        pip = [recipe.interpreter.path, "-m", "pip", "install", "--no-input", "--timeout=10"]
        flags = ["--only-binary=:all:", f"--target={target}", *recipe.indexes.flags()]
        _run([*pip, *flags, "uv"], recipe.indexes, root)
        os.replace(Path(target, "bin/uv"), ours)
        return str(ours)
    return None


def _run(command: Sequence[str], indexes: Indexes, cwd: Path) -> None:
    # With PYTHONPATH set, pip would take a module's packages for installed.
    environment = {k: v for k, v in indexes.environment().items() if k != "PYTHONPATH"}
    reply = subprocess.run(
        command,
        cwd=cwd,
        env={**environment, "NO_COLOR": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if reply.returncode:
        output = without_credentials(reply.stdout.decode(errors="replace"))
        hint = next((hint for sign, hint in _HINTS if sign in output), _BAD_PIN)
        host = os.uname().nodename
        raise HostError(f"the venv could not be made on {host}{quoted(output)}", hint)
