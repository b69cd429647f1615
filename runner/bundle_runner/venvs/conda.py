"""Makes a conda environment from exact files with micromamba, and activates it."""

from __future__ import annotations

import hashlib
import io
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from bundle_runner.errors import NO_SPACE, HostError, is_full_disk_text, quoted
from bundle_runner.formats import records
from bundle_runner.formats.manifest import CondaPin
from bundle_runner.formats.rundir import CONDA_CACHE
from bundle_runner.frozen import frozen
from bundle_runner.system.lease import lease
from bundle_runner.venvs.indexes import Lacking, without_credentials

CONDA_FORGE = "https://conda.anaconda.org/conda-forge"
SUBDIRS = {
    "linux-x86_64": "linux-64",
    "linux-aarch64": "linux-aarch64",
    "macos-x86_64": "osx-64",
    "macos-aarch64": "osx-arm64",
}
# Always this one, since a host's own may be too old to check hashes.
_MICROMAMBA = "2.9.0"
_MICROMAMBA_HASHES = {
    "linux-64": "8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd",
    "linux-aarch64": "e705ffeed90ce0659eb546e4b1e1028c9eaf0bc9cc854867b19ac5ce0ba5852f",
}
_SETTINGS = {
    "MAMBA_USE_LOCKFILES": "false",  # Lustre may have no locks, so a lease guards the cache.
    "MAMBA_REGISTER_ENVS": "false",
    "MAMBA_SAFETY_CHECKS": "enabled",  # Unpacks again what a purge has damaged in the cache.
    "MAMBA_MAX_RETRIES": "1",
}
_NO_CHANNEL = 'set install = "upload" in the profile, and the packages are sent from your machine'
_ACTIVATE = """
for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script" >/dev/null; done
exec "$1" -I -S -c 'import json, os; print(json.dumps(dict(os.environ)))'
"""
_SET_BY_BASH = ("_", "SHLVL", "PWD", "OLDPWD", "LC_CTYPE")


@frozen
class CondaContents:
    """The packages of an environment, and where this host gets them."""

    pins: tuple[CondaPin, ...]
    platform: str
    uploaded: str | None

    def address_of(self, pin: CondaPin) -> str:
        return Path(self.uploaded, unquote(pin.file_name)).as_uri() if self.uploaded else pin.url


def micromamba_for(pins: Sequence[CondaPin], platform: str) -> CondaPin:
    """From the copy of conda-forge that the packages come from, which may be a site's mirror."""
    channel = next((p.channel for p in pins if p.channel.endswith("/conda-forge")), CONDA_FORGE)
    subdir = SUBDIRS[platform]
    url = f"{channel}/{subdir}/micromamba-{_MICROMAMBA}-0.tar.bz2"
    return CondaPin("micromamba", _MICROMAMBA, "0", url, _MICROMAMBA_HASHES.get(subdir))


def create(
    contents: CondaContents, prefix: Path, root: Path, uses_cache: bool, say: Callable[[str], None]
) -> None:
    _check_glibc(contents.pins)
    micromamba = _micromamba(contents, root)
    lines = [contents.address_of(p) + (f"#{p.sha256}" if p.sha256 else "") for p in contents.pins]
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        cache = root / CONDA_CACHE if uses_cache else Path(scratch)
        cache.mkdir(exist_ok=True)
        listing = Path(scratch, "packages.txt")
        listing.write_text("\n".join(["@EXPLICIT", *lines, ""]), "utf-8")
        places = {"MAMBA_ROOT_PREFIX": str(cache), "CONDA_PKGS_DIRS": str(cache / "pkgs")}
        with lease(cache / "LEASE", lambda: say("waiting for another job's conda packages")):
            reply = subprocess.run(
                [micromamba, "create", "--yes", "--prefix", prefix, "--file", listing],
                env={**os.environ, **_SETTINGS, **places, "PYTHONPATH": "", "NO_COLOR": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
    if reply.returncode:
        raise _failure(without_credentials(reply.stdout.decode(errors="replace")), contents)


def is_conda(prefix: Path) -> bool:
    return (prefix / "conda-meta").is_dir()


def activated(prefix: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """As after `conda activate`. Libraries such as GDAL and ESMF find their files that way."""
    variables = {name: value for name, value in environment.items() if name != "VIRTUAL_ENV"}
    variables.update(CONDA_PREFIX=str(prefix), CONDA_DEFAULT_ENV=prefix.name)
    for file in sorted(prefix.glob("etc/conda/env_vars.d/*.json")):
        variables.update(json.loads(file.read_bytes()))
    if not any(prefix.glob("etc/conda/activate.d/*.sh")):
        return variables
    reply = subprocess.run(
        ["bash", "-c", _ACTIVATE, "bash", sys.executable],
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if reply.returncode or not reply.stdout:
        message = f"a script in {prefix}/etc/conda/activate.d failed{quoted(reply.stderr)}"
        raise HostError(message, "choose another version of the package that it belongs to")
    after = json.loads(reply.stdout)
    return variables | {name: value for name, value in after.items() if name not in _SET_BY_BASH}


def _check_glibc(pins: Sequence[CondaPin]) -> None:
    """A list of exact files is installed without that check."""
    newest, version = max(pins, key=lambda pin: pin.glibc), platform.libc_ver()[1]
    if version and newest.glibc > int(version.split(".")[1]):
        raise HostError(
            f"{newest.spec} needs glibc 2.{newest.glibc}, and {os.uname().nodename} has {version}",
            f"build with CONDA_OVERRIDE_GLIBC={version} set, which solves for that one",
        )


def _micromamba(contents: CondaContents, root: Path) -> Path:
    import tarfile
    from urllib.request import urlopen

    program = root / "tools" / os.uname().machine / f"micromamba-{_MICROMAMBA}"
    if os.access(program, os.X_OK):
        return program
    pin = micromamba_for(contents.pins, contents.platform)
    try:
        with urlopen(contents.address_of(pin), timeout=10) as reply:
            data = reply.read()
    except OSError as error:
        raise Lacking(f"{pin.url} could not be fetched: {error}", _NO_CHANNEL, "conda") from None
    if pin.sha256 not in (None, hashlib.sha256(data).hexdigest()):
        raise Lacking(f"{pin.url} does not have the expected hash", _NO_CHANNEL, "conda")
    program.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive, records.replacing(program) as file:
        packed = archive.extractfile("bin/micromamba")
        assert packed
        file.write(packed.read())
        os.fchmod(file.fileno(), 0o700)
    return program


def _failure(output: str, contents: CondaContents) -> HostError:
    # With --quiet it would hide its errors too.
    start = re.search(r"(?m)^(error|critical) ", output)
    said = quoted(output[start.start() if start else 0 :])
    message = f"the conda environment could not be made on {os.uname().nodename}{said}"
    if is_full_disk_text(output):
        return HostError(message, NO_SPACE)
    if not contents.uploaded and "download" in said.lower():
        return Lacking(message, _NO_CHANNEL, "conda")
    return HostError(message, "make the environment again on your machine, and build again")
