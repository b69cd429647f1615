"""`--venv`: an environment that is on the host already, checked against the bundle's pins."""

from __future__ import annotations

import glob
import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import HostError, quoted
from bundle_runner.formats.manifest import canonical_name
from bundle_runner.run import Run
from bundle_runner.venvs.interpreters import NAMED_ENVIRONMENTS

_LIST = """
import json, sys
from importlib.metadata import distributions
versions = {d.metadata["Name"] or "": d.version for d in reversed(list(distributions()))}
print(json.dumps(["%d.%d" % sys.version_info[:2], versions]))
"""


def checked_environment(run: Run, name: str) -> tuple[Path, str]:
    """Its folder, and a summary. What the code imports must match; the rest need only be there."""
    venv = _locate(name)
    reply = subprocess.run([venv / "bin/python", "-I", "-c", _LIST], capture_output=True, text=True)
    if reply.returncode:
        raise HostError(f"the Python of {venv} does not start{quoted(reply.stderr)}", "repair it")
    python, listed = json.loads(reply.stdout.splitlines()[-1])
    versions = {canonical_name(name): version for name, version in listed.items()}
    manifest, faults, differing = run.manifest, [], 0
    if python != manifest.python:
        faults.append(f"it has Python {python}, and the bundle is for {manifest.python}")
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


def _locate(name: str) -> Path:
    patterns = (os.path.expanduser(f"{folder}/*") for folder in NAMED_ENVIRONMENTS)
    named = [path for pattern in patterns for path in sorted(glob.glob(pattern))]
    with suppress(OSError):
        named += Path("~/.conda/environments.txt").expanduser().read_text().splitlines()
    if "/" in name:
        candidates = [Path.home() / os.path.expanduser(name)]
    else:
        candidates = [Path(path) for path in named if Path(path).name == name]
        candidates.append(Path.home() / name)
    for folder in candidates:
        if (folder / "bin/python").exists():
            return folder
    known = ", ".join(sorted({Path(path).name for path in named})) or "none"
    raise HostError(
        f"there is no environment {name!r} on {os.uname().nodename}",
        f"give its folder's path; those with a name are: {known}",
    )
