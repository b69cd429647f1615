"""Fetches the target's wheels, for a host with no network."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging import tags
from packaging.utils import parse_wheel_filename

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Pin
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.files import cache_folder
from bundler.config.machine import Machine, this_machine
from bundler.config.project import Project
from bundler.pin.resolvers import NoIndex, run_tool
from bundler.scan.package_sources import with_credentials

_AT_ONCE = 4


def fetch_wheels(
    pins: Sequence[Pin], target: Machine, indexes: Indexes, project: Project
) -> dict[Pin, Path]:
    """An optional pin that has no wheel is left out."""

    def fetch(pin: Pin) -> Path | None:
        try:
            url = pin.index and with_credentials(pin.index, project)
            return fetch_wheel(pin.line, target, indexes, own_index=url)
        except BundleError as error:
            if (isinstance(error, NoIndex) and not pin.index) or not pin.optional:
                raise
            return None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return {pin: wheel for pin, wheel in zip(pins, pool.map(fetch, pins), strict=True) if wheel}


def fits(wheel: Path, target: Machine) -> bool:
    """By Python, system and processor. Only the host knows whether its libc is new enough."""
    own = parse_wheel_filename(wheel.name)[3]
    system = "macosx" if target.is_mac else "linux"
    processors = (target.markers["platform_machine"], "universal2")
    platforms = [
        t.platform for t in own if system in t.platform and t.platform.endswith(processors)
    ]
    usable = {*tags.compatible_tags(target.version, None, platforms or ["any"])}
    usable.update(tags.cpython_tags(target.version, None, platforms or ["any"]))
    return not usable.isdisjoint(own)


def fetch_wheel(
    line: str,
    target: Machine,
    indexes: Indexes,
    may_build: bool = True,
    own_index: str | None = None,
) -> Path:
    indexes = indexes.only(own_index) if own_index and not indexes.offline else indexes
    folder = cache_folder("wheels") / records.identify([line, target, indexes])
    if not any(folder.glob("*.whl")):
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            wheel = _fetch(line, target, indexes, Path(scratch), may_build)
            folder.mkdir(exist_ok=True)
            os.replace(wheel, folder / wheel.name)
    return next(folder.glob("*.whl"))


def _fetch(line: str, target: Machine, indexes: Indexes, scratch: Path, may_build: bool) -> Path:
    failure = f"{line.split()[0]} has no wheel for {target.platform} and Python {target.python}"
    hint = "pin a version that has one, or let the host install from an index"
    if indexes.is_exclusive:
        failure = (
            f"{without_credentials(indexes.url or '')} offers no usable wheel of {line.split()[0]}"
        )
        hint = "check its credentials: UV_INDEX_NAME_USERNAME and _PASSWORD, or ~/.netrc"
    (scratch / "pin.txt").write_text(line, "utf-8")
    pip = [sys.executable, "-m", "pip"]
    common = ["--no-deps", "-q", "--no-input", "-r", "pin.txt", *indexes.flags()]
    wanted = [f"--python-version={target.python}", *(f"--platform={tag}" for tag in _tags(target))]
    try:
        download = [*pip, "download", "--only-binary=:all:", *wanted, *common]
        run_tool(download, indexes, scratch, failure, hint)
    except BundleError as error:
        if isinstance(error, NoIndex):
            raise
    if may_build and not any(scratch.glob("*.whl")):  # It may have only sources.
        run_tool([*pip, "wheel", *common], indexes, scratch, failure, hint)
        if target != this_machine() and not any(scratch.glob("*-none-any.whl")):
            raise BundleError(failure, hint)
    if wheel := next(scratch.glob("*.whl"), None):
        return wheel
    raise BundleError(failure, hint)


def _tags(target: Machine) -> list[str]:
    if target.is_mac:
        return [f"macosx_14_0_{target.markers['platform_machine']}"]
    names = [f"manylinux_2_{minor}" for minor in range(target.glibc, 4, -1)]
    return [f"{name}_{target.processor}" for name in (*names, "manylinux2014", "linux")]
