"""Fetches the target's wheels, for a host with no network."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bundle_runner import records
from bundle_runner.errors import BundleError
from bundle_runner.indexes import Indexes
from bundle_runner.manifest import Pin
from bundler.config.folders import cache_folder
from bundler.config.machine import Machine, this_machine
from bundler.pin.resolvers import Unreachable, run_tool

_NEWEST_GLIBC = 28  # That of RHEL 8, the oldest system that most clusters still run.


def fetch_wheels(pins: Sequence[Pin], target: Machine, indexes: Indexes) -> list[Path]:
    """One for each pin, in order."""
    folders = [
        cache_folder("wheels") / records.identify([pin.line, target, indexes]) for pin in pins
    ]
    for pin, folder in zip(pins, folders, strict=True):
        if not any(folder.glob("*.whl")):
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                wheel = _fetch(pin, target, indexes, Path(scratch))
                folder.mkdir(exist_ok=True)
                os.replace(wheel, folder / wheel.name)
    return [next(folder.glob("*.whl")) for folder in folders]


def _fetch(pin: Pin, target: Machine, indexes: Indexes, scratch: Path) -> Path:
    failure = f"{pin.spec} has no wheel for {target.platform} and Python {target.python}"
    hint = "pin a version that has one, or build without --wheels"
    (scratch / "pin.txt").write_text(pin.line, "utf-8")
    pip, common = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "-q", "-r", "pin.txt", *indexes.flags()],
    )
    wanted = [f"--python-version={target.python}", *(f"--platform={tag}" for tag in _tags(target))]
    try:
        download = [*pip, "download", "--only-binary=:all:", *wanted, *common]
        run_tool(download, indexes, scratch, failure, hint)
    except Unreachable:
        raise
    except BundleError:
        pass  # It may have only sources, from which a wheel can be built here.
    if not any(scratch.glob("*.whl")):
        run_tool([*pip, "wheel", *common], indexes, scratch, failure, hint)
        if target != this_machine() and not any(scratch.glob("*-none-any.whl")):
            raise BundleError(failure, hint)
    return next(scratch.glob("*.whl"))


def _tags(target: Machine) -> list[str]:
    if target.is_mac:
        return [f"macosx_14_0_{target.markers['platform_machine']}"]
    names = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 4, -1)]
    return [f"{name}_{target.processor}" for name in (*names, "manylinux2014", "linux")]
