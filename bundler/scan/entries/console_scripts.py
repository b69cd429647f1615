"""Programs that Python distributions install, and the launchers that stand for them in a job."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from bundle_runner.calls import env_runners
from bundle_runner.formats.manifest import PROGRAMS
from bundler.project.inventory import TOOLS_OWN, is_environment
from bundler.scan.entries.programs import PYTHON, SHELLS, is_launcher
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.workspace import Workspace

_SHEBANG = b"#!/usr/bin/env python\n"


class ConsoleScript(NamedTuple):
    """A program that a distribution installs, or that the project declares."""

    distribution: Distribution | None  # None where the project declares it and is not installed.
    source: bytes | None  # None for a compiled program.

    @property
    def needs_launcher(self) -> bool:
        """A pinned distribution installs its own."""
        return self.distribution is None or bool(self.distribution.local_source)


def find_console_script(workspace: Workspace, name: str) -> ConsoleScript | None:
    installed = [each for each in workspace.finder.installed if each.key != OUR_DISTRIBUTION]
    program = workspace.environment.programs / name
    if program.is_file():
        # Trying the likeliest first saves reading the others' records.
        installed.sort(key=lambda each: not each.key.startswith(name[:4].lower()))
        for distribution in installed:
            if name in distribution.scripts:
                return ConsoleScript(distribution, launcher_for(distribution.scripts[name]))
            if distribution.installs_program(name):
                with open(program, "rb") as file:
                    first = file.readline(4096)
                    is_python = first.startswith(b"#!") and b"python" in first
                    return ConsoleScript(
                        distribution, _SHEBANG + file.read() if is_python else None
                    )
    conda = workspace.finder.installed.conda
    if package := conda and conda.supplier_of(name):
        return ConsoleScript(workspace.finder.installed.distribution_for(package), None)
    target = _declared_scripts(workspace).get(name)
    return ConsoleScript(None, launcher_for(target)) if isinstance(target, str) else None


def launcher_for(target: str) -> bytes:
    """As an installer writes for the entry point `module:function`."""
    module, _, function = (part.strip() for part in target.partition(":"))
    lines = ["import sys", f"from {module} import {function.partition('.')[0]}"]
    lines += ['if __name__ == "__main__":', f"    sys.exit({function}())"]
    return _SHEBANG + "".join(f"{line}\n" for line in lines).encode()


def _declared_scripts(workspace: Workspace) -> dict[str, object]:
    pyproject = workspace.project.pyproject
    poetry = pyproject.get("tool", {}).get("poetry", {})
    return {**poetry.get("scripts", {}), **pyproject.get("project", {}).get("scripts", {})}


def programs_on_path(workspace: Workspace) -> dict[str, Path]:
    root, programs = workspace.project.root, {}
    for folder in (Path(os.path.abspath(each)) for each in os.get_exec_path() if each):
        if folder.is_relative_to(root) and folder.is_dir() and _is_own(folder, workspace):
            for file in (each for each in folder.iterdir() if not _is_supplied_by_job(each.name)):
                if os.path.abspath(shutil.which(file.name) or "") == str(file):
                    programs[file.name] = file
    return programs


def launcher_of(place: str) -> bytes:
    """For the job's PATH. The program stays in its place, which it may use to find its files."""
    path = shlex.quote(os.path.relpath(place, PROGRAMS))
    return os.fsencode(f'#!/bin/sh\nexec "${{0%/*}}"/{path} "$@"\n')


def _is_supplied_by_job(name: str) -> bool:
    """A wrapper of such a program is for this machine, and would hide the job's own."""
    return bool(
        PYTHON.fullmatch(name) or name in (*SHELLS, *env_runners.TOOLS) or is_launcher(name)
    )


def _is_own(folder: Path, workspace: Workspace) -> bool:
    root = workspace.project.root
    inside = (each for each in (folder, *folder.parents) if each.is_relative_to(root))
    is_installed = any(each.name in TOOLS_OWN or is_environment(each) for each in inside)
    return not (is_installed or workspace.files.is_shared_folder)
