"""A copy of a venv for one job that installs packages, so that no other job gets them."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.run import Run
from bundle_runner.venvs.indexes import Indexes
from bundle_runner.venvs.tools import Tools, find_uv

_LARGEST_SCRIPT = 1 << 20


@contextmanager
def own_copy(run: Run, shared: Path) -> Iterator[Path]:
    """Its files are hard links, which is safe: pip and uv replace a file, and never write to it."""
    name = os.urandom(4).hex()
    venv = (
        Path(run.spec.stage_env, f"bundle-{name}") if run.spec.stage_env else shared.parent / name
    )
    (run.folder / rundir.VENVS / name).touch()  # The clean-up leaves it while the job runs.
    try:
        shutil.copytree(shared, venv, symlinks=True, copy_function=_link)
        for script in (venv / "bin").iterdir():
            _point_at(venv, shared, script)
        _add_pip(run, venv)
        yield venv
    finally:
        shutil.rmtree(venv, ignore_errors=True)


def index_variables(run: Run) -> dict[str, str]:
    """Has the job's own `pip install` use the indexes that the profile names."""
    packages = run.spec.packages
    links = [*packages.find_links, *filter(None, [packages.uploaded])]
    variables = {"PIP_FIND_LINKS": " ".join(links), "UV_FIND_LINKS": ",".join(links)}
    if packages.index_url:
        variables |= dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), packages.index_url)
    elif links:
        variables |= {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
    return {name: value for name, value in variables.items() if value}


def _link(original: str, copy: str) -> None:
    try:
        os.link(original, copy)
    except OSError:  # Some file systems have no hard links between folders.
        shutil.copy2(original, copy)


def _point_at(venv: Path, shared: Path, script: Path) -> None:
    """A console script names its venv's Python, and `activate` names the venv."""
    if script.is_symlink() or not script.is_file() or script.stat().st_size > _LARGEST_SCRIPT:
        return
    text, mode = script.read_bytes(), script.stat().st_mode
    if bytes(shared) in text and b"\0" not in text:
        script.unlink()
        script.write_bytes(text.replace(bytes(shared), bytes(venv)))
        script.chmod(mode)


def _add_pip(run: Run, venv: Path) -> None:
    """A venv that uv has made has none, and the host's own `pip` would be found instead."""
    python, pip = str(venv / "bin/python"), venv / "bin/pip"
    if not pip.exists():
        subprocess.run([python, "-I", "-m", "ensurepip", "--default-pip"], capture_output=True)
    if not pip.exists():  # Debian's Python has no ensurepip.
        packages = run.spec.packages
        uv = find_uv(Tools(Path(run.spec.root), packages.uv, None, Indexes(offline=True)))
        command = shlex.join([python, packages.pip] if packages.pip else [uv or "uv", "pip"])
        for program in (pip, venv / "bin/pip3"):
            program.write_text(f'#!/bin/sh\nexec {command} "$@"\n', "utf-8")
            program.chmod(0o755)
