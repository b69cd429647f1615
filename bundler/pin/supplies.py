"""Fetches what a host cannot: wheels, conda packages, and pip."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Manifest, Pin, canonical_name
from bundle_runner.venvs.conda import micromamba_for
from bundle_runner.venvs.indexes import Indexes
from bundler.config.machine import Machine
from bundler.config.project import Project
from bundler.pin.resolvers import NoIndex, Query, fetch_wheels, resolve
from bundler.scan.package_sources import with_credentials

_PIP_MAIN = "import sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n"


def all_wheels(manifest: Manifest, has_ray: bool, target: Machine, project: Project) -> list[Path]:
    """Those that the bundle does not hold itself, and uv's."""
    indexes = Indexes.of_this_machine().adding(manifest.indexes)
    embedded = manifest.wheels
    pins = [pin for pin in manifest.pip_pins(has_ray) if canonical_name(pin.name) not in embedded]
    optional = [pin for pin in pins if pin.optional and not pin.url]
    pins = [pin for pin in pins if not pin.optional]
    if not manifest.is_complete(has_ray):
        own = {canonical_name(pin.name): pin.index for pin in pins if pin.index}
        sources = {name: with_credentials(url, project) for name, url in own.items()}
        specs = tuple(pin.spec for pin in pins)
        provided = tuple(pin.name for pin in manifest.requirements if pin.from_conda)
        pins = resolve(Query(specs, (), target, indexes, False, True, sources, provided))
        pins = [replace(pin, index=own.get(canonical_name(pin.name))) for pin in pins]
        pins = [pin for pin in pins if canonical_name(pin.name) not in embedded]
    for pin in pins:
        if pin.url:
            message = f"{pin.name} is pinned to a URL, which the host cannot reach"
            raise BundleError(message, "build with --wheels")
    try:  # The compute nodes may be older than the login node, so the usual glibc is tried first.
        usual = replace(target, glibc=min(target.glibc, Machine.glibc))
        wheels = fetch_wheels([*pins, *optional], usual, indexes, project)
    except BundleError as error:
        if isinstance(error, NoIndex) or usual.glibc == target.glibc:
            raise
        wheels = fetch_wheels([*pins, *optional], target, indexes, project)
    with suppress(BundleError):  # pip will do without it, only more slowly.
        wheels |= fetch_wheels(
            [Pin("uv", distribution("uv").version, False)], target, indexes, project
        )
    return list(wheels.values())


def private_wheels(pins: Sequence[Pin], target: Machine, project: Project) -> list[Path]:
    """The wheels of pins that have an index of their own, whose credentials stay here."""
    return list(fetch_wheels(pins, target, Indexes.of_this_machine(), project).values())


def conda_packages(manifest: Manifest) -> list[Path]:
    from bundler.pin.conda.channels import download

    return list(download([*manifest.conda, micromamba_for(manifest.conda, manifest.platform)]))


def pip_zip() -> bytes:
    """A zip that `python` can run as pip."""
    package, buffer = Path(str(distribution("pip").locate_file("pip"))), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), _PIP_MAIN, zipfile.ZIP_DEFLATED)
        for file in sorted(package.rglob("*")):
            if file.is_file() and file.suffix not in (".pyc", ".exe"):
                name = zipfile.ZipInfo(str(file.relative_to(package.parent)))
                archive.writestr(name, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
