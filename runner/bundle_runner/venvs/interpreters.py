"""Finds the Python that a bundle asks for."""

from __future__ import annotations

import glob
import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence

from bundle_runner.errors import HostError
from bundle_runner.frozen import frozen

_PROBE = """
import json, os, sys, sysconfig
print(json.dumps([
    os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "%d.%d.%d" % sys.version_info[:3],
    sysconfig.get_config_var("SOABI") or "",
]))
"""

NAMED_ENVIRONMENTS = (
    *("~/.conda/envs", "~/*conda*/envs", "~/*forge*/envs", "~/micromamba/envs"),
    *("~/.local/share/mamba/envs", "~/.virtualenvs"),
)
# Where version managers keep interpreters that are not on PATH.
_MANAGED = (
    "${PYENV_ROOT}/versions/*",
    "~/.pyenv/versions/*",
    "${UV_PYTHON_INSTALL_DIR}/*",
    "~/.local/share/uv/python/*",
    "~/*conda*",
    "~/*forge*",
    *(f"{folder}/*" for folder in NAMED_ENVIRONMENTS),
)


@frozen
class Interpreter:
    """A Python that is installed on this host."""

    path: str
    version: str
    abi: str

    @property
    def minor(self) -> str:
        return self.version.rpartition(".")[0]


def find_interpreter(wanted: str, preferred: Sequence[str]) -> Interpreter:
    """The first Python X.Y among `preferred`, PATH (and so modules), pyenv, uv and conda."""
    found: dict[str, Interpreter] = {}
    for path in _candidates(f"python{wanted}", preferred):
        interpreter = _probe(path)
        if interpreter and interpreter.minor == wanted:
            return interpreter
        if interpreter:
            found[interpreter.path] = interpreter
    others = "".join(f"\n  found {i.version} at {i.path}" for i in found.values())
    nearest = next(iter(found.values())).minor if found else "X.Y"
    raise HostError(
        f"the bundle needs Python {wanted}, which {os.uname().nodename} does not have{others}",
        f"build with --python {nearest}, load one with --module NAME, "
        f"or run `uv python install {wanted}` there",
    )


def _candidates(name: str, preferred: Sequence[str]) -> Iterator[str]:
    yield from map(os.path.expanduser, preferred)
    yield from _on_path(name)
    yield sys.executable
    yield from _on_path("python3")
    for pattern in _MANAGED:
        folders = os.path.expanduser(os.path.expandvars(pattern))
        yield from sorted(glob.glob(f"{folders}/bin/{name}"), reverse=True)


def _on_path(name: str) -> Iterator[str]:
    return (os.path.join(folder, name) for folder in os.get_exec_path())


def _probe(path: str) -> Interpreter | None:
    own = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    if os.path.realpath(path) == own:  # It is most often so, and then no process need be started.
        return Interpreter(
            own, ".".join(map(str, sys.version_info[:3])), sysconfig.get_config_var("SOABI") or ""
        )
    try:
        reply = subprocess.run(
            [path, "-I", "-S", "-c", _PROBE], capture_output=True, check=True, timeout=60
        )
        return Interpreter(*json.loads(reply.stdout))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
