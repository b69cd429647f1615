"""The project's Python environment, which need not be the one that runs bundle."""

from __future__ import annotations

import ast
import functools
import importlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError, quoted
from bundle_runner.frozen import frozen
from bundler.config.machine import Machine, platform_name
from bundler.config.project import Project, workspace_root
from bundler.project.inventory import is_environment

# Importing `json` would double its time.
_PROBE = """
import sys; del sys.path[0]
import os
stdlib = os.path.dirname(os.__file__)
folders = [p for p in (stdlib, os.path.join(stdlib, "lib-dynload")) if os.path.isdir(p)]
listed = {name.partition(".")[0] for folder in folders for name in os.listdir(folder)}
print("\\n" + ascii({
    "version": "%d.%d" % sys.version_info[:2],
    "platform": [sys.platform, os.uname().machine],
    "is_free_threaded": "t" in sys.abiflags,
    "base": getattr(sys, "_base_executable", sys.executable),
    "path": sys.path,
    "stdlib_folders": folders,
    "stdlib": sorted(getattr(sys, "stdlib_module_names", listed.union(sys.builtin_module_names))),
}))
"""
_TOOL_RECEIPTS = ("pipx_metadata.json", "uv-receipt.toml")
_REMOVED_IN = {
    (3, 10): "formatter parser symbol",
    (3, 11): "binhex",
    (3, 12): "asynchat asyncore distutils imp smtpd",
    (3, 13): "aifc audioop cgi cgitb chunk crypt imghdr lib2to3 mailcap msilib nis nntplib "
    "ossaudiodev pipes sndhdr spwd sunau telnetlib uu xdrlib",
}
_ADDED_IN = {(3, 11): "tomllib", (3, 14): "annotationlib compression", (3, 15): "profiling"}


@frozen
class Environment:
    """A Python interpreter on this machine, and the folders that it imports from."""

    python: str
    base_python: str
    machine: Machine
    first: tuple[Path, ...]  # Searched before the standard library: PYTHONPATH, a script's folder.
    path: tuple[Path, ...]
    stdlib: frozenset[str]
    is_projects: bool = True  # If not, the project has none, and this is the one that runs us.

    @property
    def programs(self) -> Path:
        """The folder that it installs them in."""
        return Path(self.python).parent


def project_environment(project: Project, import_meanwhile: str | None = None) -> Environment:
    """For the command line: the active environment, else the project's `.venv`, else our own.

    `import_meanwhile` is a module of ours that is loaded while that Python starts.
    """
    if python := _python_of(project):
        return _probe(python, import_meanwhile)[0]
    is_tool = any(Path(sys.prefix, receipt).exists() for receipt in _TOOL_RECEIPTS)
    python = (is_tool and shutil.which("python3")) or sys.executable
    return replace(_probe(python, import_meanwhile)[0], is_projects=False)


def named_environment(name: str, project: Project) -> Environment | None:
    """By its path, or by its name among conda's. Returns None if this machine has no such one."""
    from bundle_runner.venvs.interpreters import environments_named

    path = os.path.expanduser(os.path.expandvars(name.replace("$SLURM_SUBMIT_DIR", ".")))
    folders = [*([] if "/" in path else environments_named(path)), project.cwd / path]
    pythons = (f / "bin/python" for f in folders if is_environment(f))
    python = next(filter(Path.exists, pythons), None)
    return _probe(str(python))[0] if python else None


def running_environment() -> Environment:
    """For the Python API: this interpreter, with `sys.path` as it is now."""
    environment, stdlib_folders = _probe_ourselves()
    current = [Path(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)]
    split = next((i for i, entry in enumerate(current) if entry in stdlib_folders), 0)
    rest = [entry for entry in current[split:] if entry not in stdlib_folders]
    return replace(environment, first=tuple(current[:split]), path=tuple(rest))


def _python_of(project: Project) -> str | None:
    conda = os.environ.get("CONDA_PREFIX")
    # Conda activates `base` in every shell, which says nothing about this project.
    is_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"
    folders = (project.cwd, project.root, workspace_root(project.root))
    places = (folder / name for name in (".venv", ".pixi/envs/default") for folder in folders)
    local = next(filter(Path.is_dir, places), None)
    kind = "pixi environment" if local and local.name == "default" else ".venv"
    choices = {
        "VIRTUAL_ENV": os.environ.get("VIRTUAL_ENV"),
        "CONDA_PREFIX": None if is_base and local else conda,
        f"the project's {kind}": local,
    }
    for origin, prefix in choices.items():
        if prefix:
            python = Path(prefix, "bin/python").absolute()
            if not python.exists():
                raise BundleError(
                    f"{origin} is {prefix}, which has no working bin/python",
                    "make that environment again, or activate another",
                )
            return str(python)
    return None


@functools.cache
def _probe_ourselves() -> tuple[Environment, list[Path]]:
    return _probe(sys.executable)


def _probe(python: str, import_meanwhile: str | None = None) -> tuple[Environment, list[Path]]:
    variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    command, pipe = [python, "-E", "-c", _PROBE], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=variables) as probe:
        if import_meanwhile:
            importlib.import_module(import_meanwhile)
        stdout, stderr = probe.communicate()
    if probe.returncode:
        raise BundleError(f"{python} does not start{quoted(stderr)}", "make it again")
    found = ast.literal_eval(stdout.splitlines()[-1])
    stdlib_folders = [Path(folder) for folder in found["stdlib_folders"]]
    python_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    environment = Environment(
        python=python,
        base_python=found["base"],
        machine=Machine(
            found["version"],
            platform_name(*found["platform"]),
            is_free_threaded=found["is_free_threaded"],
        ),
        first=tuple(Path(os.path.abspath(entry)) for entry in python_path),
        path=tuple(p for p in map(Path, found["path"]) if p.is_dir() and p not in stdlib_folders),
        stdlib=frozenset(found["stdlib"]),
    )
    return environment, stdlib_folders


def standard_library(known: frozenset[str], version: tuple[int, int]) -> frozenset[str]:
    names = set(known)
    for changes, present_since in ((_ADDED_IN, True), (_REMOVED_IN, False)):
        for since, modules in changes.items():
            if (version >= since) is present_since:
                names.update(modules.split())
            else:
                names.difference_update(modules.split())
    return frozenset(names | {"__main__"})
