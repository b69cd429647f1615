"""Runs an entry in the project's own environment, and gives what it used."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats.manifest import CALL, RUNNER
from bundle_runner.frozen import frozen
from bundle_runner.system.processes import process_group
from bundler.contents.listing import Contents
from bundler.scan.workspace import Workspace
from bundler.trace import recorder

_GRACE_SECONDS = 3
_CALL_FUNCTION = """
import sys
from bundle_runner.calls.invoking import imported, invoke, load
module, qualname, kind, arguments = sys.argv[1:]
del sys.argv[1:]
invoke(imported(module, qualname, kind == "method"), load(arguments))
"""


@frozen
class TracedUsage:
    """The files and programs that a traced run used."""

    files: set[Path]  # Read, and not written first. Modules are among them.
    programs: set[str]
    exit_status: int | None  # None if it was still running.


def run_traced(bundle: Contents, workspace: Workspace, seconds: float) -> TracedUsage:
    entry, environment = bundle.manifest.entry, workspace.environment
    with tempfile.TemporaryDirectory() as name:
        folder, log = Path(name), Path(name, "log")
        log.touch()
        shutil.copyfile(recorder.__file__, folder / "sitecustomize.py")
        for member, chunks in bundle.files():
            if member.path in (CALL, RUNNER):
                (folder / os.path.basename(member.path)).write_bytes(b"".join(chunks))
        own = [
            root
            for root in workspace.finder.roots
            if root.is_relative_to(workspace.project.root)
            and not workspace.finder.installed.site_of(root / "_")
        ]
        path = [
            folder,
            *(environment.first if entry.command else [*environment.first, *own]),
            folder / RUNNER,
        ]
        variables = {
            **os.environ,
            recorder.LOG_VARIABLE: str(log),
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PATH": os.pathsep.join([str(environment.programs), *os.get_exec_path()]),
            "PYTHONUNBUFFERED": "1",
        }
        command = [
            environment.python,
            "-c",
            _CALL_FUNCTION,
            entry.module,
            entry.qualname,
            entry.kind,
            str(folder / os.path.basename(CALL)),
        ]
        if entry.command:
            command = [
                "bash",
                "-c",
                shlex.join(entry.command) if entry.command[1:] else entry.command[0],
            ]
        status = _run_for(seconds, command, workspace.project.cwd, variables)
        return _read_log(log.read_bytes(), status)


def _run_for(
    seconds: float, command: list[str], cwd: Path, variables: dict[str, str]
) -> int | None:
    with process_group(command, cwd, variables, sys.stderr.fileno()) as process:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(seconds)
        with suppress(subprocess.TimeoutExpired, ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE_SECONDS)
    return None


def _read_log(log: bytes, status: int | None) -> TracedUsage:
    first_uses: dict[str, str] = {}
    programs = set()
    for kind, _, name in (os.fsdecode(event).partition(" ") for event in log.split(b"\0")[:-1]):
        if kind == "start":
            programs.add(name)
        else:
            first_uses.setdefault(_source_of(name), kind)
    read = (name for name, kind in first_uses.items() if kind == "read")
    return TracedUsage({Path(name) for name in read if os.path.isfile(name)}, programs, status)


def _source_of(name: str) -> str:
    """A module that is compiled already is opened only as bytecode."""
    with suppress(ValueError):
        return importlib.util.source_from_cache(name) if name.endswith(".pyc") else name
    return name
