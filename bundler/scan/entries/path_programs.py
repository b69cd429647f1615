"""The project's own programs that are found by name, since their folder is on the user's PATH."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path

from bundle_runner.calls import env_runners
from bundle_runner.formats.manifest import PROGRAMS
from bundler.project.inventory import TOOLS_OWN, is_environment
from bundler.scan.entries.launchers import PYTHON, SHELLS, is_launcher
from bundler.scan.workspace import Workspace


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
