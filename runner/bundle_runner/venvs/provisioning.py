"""Installs a Python that the host lacks, with whichever tool the site allows."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats import records

_SECONDS = 600


def installed_pythons(root: Path, version: str) -> list[str]:
    with suppress(FileNotFoundError):
        return [_marker(root, version).read_text()]
    return []


def install_python(root: Path, version: str, uv: str | None, say: Callable[[str], None]) -> bool:
    """As with a venv, it is made at a path of its own and then named by a marker."""
    marker = _marker(root, version)
    marker.parent.mkdir(parents=True, exist_ok=True)
    folder = marker.parent / os.urandom(4).hex()
    installers = [(uv, ["python", "install", "--no-bin", f"--install-dir={folder}", version])]
    conda = ["create", "-y", "-q", f"--prefix={folder}", "-c", "conda-forge", f"python={version}"]
    installers += [(shutil.which(tool), conda) for tool in ("micromamba", "mamba", "conda")]
    for tool, arguments in installers:
        if not tool:
            continue
        say(f"installing Python {version} with {os.path.basename(tool)}")
        with suppress(subprocess.SubprocessError):
            subprocess.run(
                [tool, *arguments],
                env={"UV_HTTP_RETRIES": "0", **os.environ},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
                timeout=_SECONDS,
            )
            for python in (*folder.glob("bin/python3"), *folder.glob("*/bin/python3")):
                records.publish(marker, bytes(python))
                return True
        shutil.rmtree(folder, ignore_errors=True)
    return False


def _marker(root: Path, version: str) -> Path:
    return root / "pythons" / f"{version}-{os.uname().machine}"
