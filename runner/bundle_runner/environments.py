"""The venv cache: ROOT/envs/KEY/BUILD/, published by naming BUILD in ROOT/envs/KEY/READY.

A venv cannot be moved, so each is made at a path of its own and never changed. One that was
cut short is named by no marker, and so is never used.
"""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bundle_runner import records
from bundle_runner.errors import HostError
from bundle_runner.indexes import Indexes
from bundle_runner.installer import Recipe, find_uv, install
from bundle_runner.interpreters import find_interpreter
from bundle_runner.lease import lease
from bundle_runner.manifest import WHEELS
from bundle_runner.run import Run


@dataclass(frozen=True)
class Environment:
    venv: Path
    summary: str


def ensure_environment(run: Run, say: Callable[[str], None], rebuild: bool = False) -> Environment:
    recipe = _recipe(run)
    folder = Path(run.spec.root, "envs", _key(run, recipe))
    count = len(recipe.pins)
    contents = f"Python {recipe.interpreter.version}, {count} pin{'s' * (count != 1)}"
    venv = None if rebuild else _published(folder)
    if venv:
        return Environment(venv, f"reused ({contents})")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lease(folder / "LEASE", lambda: say("waiting for another job to make the venv")):
            venv = None if rebuild else _published(folder)
            if venv:
                return Environment(venv, f"reused ({contents})")
            say(f"making the venv ({contents})")
            uv = find_uv(recipe, Path(run.spec.root), run.spec.packages.uv)
            venv = _build(recipe, folder, uv)
    except OSError as error:
        raise HostError(
            f"the venv could not be made: {error}", "free some space, or set another `root`"
        ) from None
    return Environment(venv, f"made with {'uv' if uv else 'pip'} ({contents})")


def _build(recipe: Recipe, folder: Path, uv: str | None) -> Path:
    venv = folder / os.urandom(4).hex()
    try:
        install(recipe, venv, uv)
    except BaseException:
        shutil.rmtree(venv, ignore_errors=True)
        raise
    records.publish(folder / "READY", venv.name.encode())
    return venv


def _published(folder: Path) -> Path | None:
    with suppress(FileNotFoundError):
        venv = folder / (folder / "READY").read_text()
        if (venv / "bin/python").exists() and (venv / "pyvenv.cfg").exists():
            return venv
    return None


def _recipe(run: Run) -> Recipe:
    manifest, packages, ray = run.manifest, run.spec.packages, run.spec.ray
    if packages.find_links or packages.index_url:
        indexes = Indexes(packages.index_url, (), packages.find_links, not packages.index_url)
    else:
        indexes = Indexes.of_this_machine()
    indexes = indexes.adding(manifest.indexes)
    if _wheel_hashes(run):
        wheels = (str(run.code / WHEELS),)
        # Ray's wheels are embedded only where the code imports it.
        if ray and manifest.runtime.ray:
            indexes = replace(indexes, find_links=wheels + indexes.find_links)
        else:
            indexes = Indexes(find_links=wheels, offline=True)
    return Recipe(
        interpreter=find_interpreter(manifest.python, packages.pythons),
        pins=tuple(manifest.pins(ray)),
        complete=manifest.is_complete(ray),
        indexes=indexes,
    )


def _wheel_hashes(run: Run) -> list[str]:
    return [file.sha256 for file in run.manifest.files if file.path.startswith(WHEELS)]


def _key(run: Run, recipe: Recipe) -> str:
    packages = run.spec.packages
    machine = [os.uname().machine, platform.libc_ver()]
    origin = [packages.index_url, packages.find_links, run.manifest.indexes, _wheel_hashes(run)]
    lines = [pin.line for pin in recipe.pins]
    key = [lines, recipe.complete, recipe.interpreter, machine, packages.modules, origin]
    return records.identify(key)[:16]
