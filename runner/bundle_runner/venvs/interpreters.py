"""Finds the Python that a bundle asks for, or checks the host's own environment that it names."""

from __future__ import annotations

import glob
import json
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import HostError, quoted
from bundle_runner.formats.manifest import canonical_name
from bundle_runner.frozen import frozen
from bundle_runner.run import Run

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
_LIST = """
import json, sys
from importlib.metadata import distributions
versions = {d.metadata["Name"] or "": d.version for d in reversed(list(distributions()))}
print(json.dumps(["%d.%d" % sys.version_info[:2] + "t" * ("t" in sys.abiflags), versions]))
"""


@frozen
class Interpreter:
    """A Python that is installed on this host."""

    path: str
    version: str
    abi: str

    @property
    def minor(self) -> str:
        """As 3.13, or 3.13t for the free-threaded build."""
        is_free_threaded = bool(re.match(r"cpython-\d+t", self.abi))
        return self.version.rpartition(".")[0] + "t" * is_free_threaded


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
    if os.path.realpath(path) == own:  # This interpreter is known without a new process.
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


def checked_environment(run: Run, name: str) -> tuple[Path, str]:
    """Its folder, and a summary. What the code imports must match; the rest need only be there."""
    venv = _locate(name)
    reply = subprocess.run([venv / "bin/python", "-I", "-c", _LIST], capture_output=True, text=True)
    if reply.returncode:
        raise HostError(f"the Python of {venv} does not start{quoted(reply.stderr)}", "repair it")
    python, listed = json.loads(reply.stdout.splitlines()[-1])
    versions = {canonical_name(name): version for name, version in listed.items()}
    manifest, faults, differing = run.manifest, [], 0
    if python != manifest.python_name:
        faults.append(f"it has Python {python}, and the bundle is for {manifest.python_name}")
    if run.spec.ray and "ray" not in versions:
        faults.append("it lacks ray, which this job starts")
    for pin in (pin for pin in manifest.requirements if not pin.optional):
        version = versions.get(canonical_name(pin.name))
        differs = version is not None and pin.version not in (version, version.partition("+")[0])
        differing += differs
        # Those may be programs, and the host's environment may have been solved otherwise.
        if pin.from_conda and version is None and (not pin.direct or _has_package(venv, pin.name)):
            continue
        if version is None or (differs and pin.direct):
            faults.append(f"it has {version or 'no'} {pin.name}, and the pin is {pin.version}")
    if faults:
        raise HostError(
            f"{venv} does not fit the bundle" + "".join(f"\n  {fault}" for fault in faults),
            "install those there, build with --require NAME==VERSION, or leave --venv out",
        )
    caveat = f", though {differing} transitive pins differ" if differing else ""
    return venv, f"{venv} fits{caveat}"


def _has_package(venv: Path, name: str) -> bool:
    names = (file.name.rsplit("-", 2)[0] for file in venv.glob("conda-meta/*.json"))
    return name in map(canonical_name, names) or (venv / "bin" / name).exists()


def environments_named(name: str) -> list[Path]:
    return [path for path in _named_environments() if path.name == name]


def _named_environments() -> list[Path]:
    patterns = (os.path.expanduser(f"{folder}/*") for folder in NAMED_ENVIRONMENTS)
    named = [path for pattern in patterns for path in sorted(glob.glob(pattern))]
    with suppress(OSError):
        named += Path("~/.conda/environments.txt").expanduser().read_text().splitlines()
    return list(map(Path, named))


def _locate(name: str) -> Path:
    path = Path.home() / os.path.expanduser(os.path.expandvars(name))
    candidates = [path] if "/" in name else [*environments_named(name), path]
    for folder in candidates:
        if (folder / "bin/python").exists():
            return folder
    known = ", ".join(sorted({each.name for each in _named_environments()})) or "none"
    raise HostError(
        f"there is no environment {name!r} on {os.uname().nodename}",
        f"give its folder's path; those with a name are: {known}",
    )
