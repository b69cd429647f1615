"""Runs an entry here for a while, and compares what it used with what a build would send."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import tomlkit

from bundle_runner.formats import records
from bundle_runner.formats.manifest import CALL, RUNNER, Manifest, canonical_name
from bundle_runner.frozen import frozen
from bundle_runner.system.processes import process_group
from bundler.config.files import read_text
from bundler.config.project import Project
from bundler.contents.listing import Contents
from bundler.project.inventory import TOOLS_OWN, is_environment
from bundler.project.secrets import has_credential_name, token_in_file
from bundler.scan.entries.command_needs import find_console_script
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.workspace import Workspace
from bundler.trace import recorder
from bundler.trace.downloads import cache_folders, missed_models

# A short run reads only part of a data set, so this many in one folder stand for the whole of it.
_FEW = 3
_GRACE_SECONDS = 3
_CALL_FUNCTION = """
import sys
from bundle_runner.calls.invoking import imported, invoke, load
module, qualname, kind, arguments = sys.argv[1:]
del sys.argv[1:]
invoke(imported(module, qualname, kind == "method"), load(arguments))
"""


@frozen
class Missed:
    """What a traced run used, and the bundle lacks."""

    include: list[str]  # From the project's root.
    require: list[str]
    models: list[str]  # As `--model` takes them.
    secrets: list[str]  # Files that were read, and must not travel.
    host_programs: list[str]


def missed_by(manifest: Manifest, usage: TracedUsage, workspace: Workspace) -> Missed:
    project, installed, selection = (
        workspace.project,
        workspace.finder.installed,
        workspace.selection,
    )
    base = project.folder_above(manifest.cwd)
    sent = {Path(os.path.normpath(base / source.place)) for source in manifest.sources}
    programs = {
        name: find_console_script(workspace, os.path.basename(name)) for name in usage.programs
    }
    own_programs = {project.cwd / name for name in usage.programs if "/" in name}
    used = {installed.owner_of(file) for file in usage.files if file.suffix in (".py", ".so")}
    used |= {script.distribution for script in programs.values() if script}
    # A `.pth` file has its module loaded by every Python of the environment, needed or not.
    used = {each for each in used if each and not _is_only_loaded_at_start(each, usage)}
    pinned = {canonical_name(pin.name) for pin in manifest.pins(with_ray=False)} | {
        OUR_DISTRIBUTION
    }
    unpinned = [each for each in used if each and each.key not in pinned and not each.local_source]
    files = [
        file
        for file in (usage.files | own_programs) - sent
        if _is_of_the_project(file, project)
        and not selection.excludes(file)
        and not installed.site_of(file)
    ]
    secrets = sorted(f for f in files if has_credential_name(project.show(f)) or token_in_file(f))
    others = (name for name, script in programs.items() if not script and "/" not in name)
    return Missed(
        [
            os.path.relpath(path, project.root)
            for path in _by_folder(set(files) - set(secrets), project)
        ],
        sorted(each.name for each in unpinned if not selection.excludes_name(each.key)),
        missed_models(manifest, usage.touched, workspace),
        [project.show(file) for file in secrets],
        sorted(name for name in others if shutil.which(name) and not name.startswith("python")),
    )


def write_settings(missed: Missed, project: Project) -> Path:
    file = project.root / "pyproject.toml"
    document = tomlkit.parse(read_text(file) if file.exists() else "")
    tools = document.setdefault("tool", tomlkit.table(is_super_table=True))
    table = tools.setdefault("bundle", tomlkit.table())
    for key, names in ((key, getattr(missed, key)) for key in ("include", "require", "models")):
        for name in (name for name in names if name not in table.get(key, ())):
            table.setdefault(key, tomlkit.array()).append(name)
    records.publish(file.resolve(), tomlkit.dumps(document).encode())
    return file


def _is_only_loaded_at_start(distribution: Distribution, usage: TracedUsage) -> bool:
    files = distribution.files
    own = [file for file in usage.files.intersection(files) if file.suffix != ".pth"]
    return (
        any(file.suffix == ".pth" for file in files)
        and len(own) == 1
        and own[0].parts[-1 - (own[0].stem == "__init__")].startswith("_")
    )


def _is_of_the_project(file: Path, project: Project) -> bool:
    if not file.is_relative_to(project.root) or not os.path.isfile(file):
        return False
    folders = [folder for folder in file.parents if folder.is_relative_to(project.root)]
    return not any(
        f.name in TOOLS_OWN or f.suffix == ".egg-info" or is_environment(f) for f in folders
    )


def _by_folder(paths: set[Path], project: Project) -> list[Path]:
    while True:
        counts = Counter(
            path.parent for path in paths if not project.cwd.is_relative_to(path.parent)
        )
        whole = {folder for folder, count in counts.items() if count >= _FEW}
        if not whole:
            return sorted(paths)
        paths = {path for path in paths | whole if whole.isdisjoint(path.parents)}


@frozen
class TracedUsage:
    """The files and programs that a traced run used."""

    files: set[Path]  # Read, and not written first. Modules are among them.
    programs: set[str]
    touched: list[str]  # Every path that it opened or looked for.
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
            recorder.CACHES_VARIABLE: os.pathsep.join(cache_folders(workspace)),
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
    programs, touched = set(), []
    for kind, _, name in (os.fsdecode(event).partition(" ") for event in log.split(b"\0")[:-1]):
        if kind == "start":
            programs.add(name)
            continue
        touched.append(name)
        if kind != "look":
            first_uses.setdefault(_source_of(name), kind)
    read = (name for name, kind in first_uses.items() if kind == "read")
    files = {Path(name) for name in read if os.path.isfile(name)}
    return TracedUsage(files, programs, touched, status)


def _source_of(name: str) -> str:
    """A module that is compiled already is opened only as bytecode."""
    with suppress(ValueError):
        return importlib.util.source_from_cache(name) if name.endswith(".pyc") else name
    return name
