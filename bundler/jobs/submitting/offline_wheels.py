"""What the laptop sends to a host that cannot fetch it: wheels, conda packages, and pip."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Manifest, Pin, canonical_name
from bundle_runner.venvs.conda import micromamba_for
from bundle_runner.venvs.indexes import Indexes
from bundler.archive.writer import Payload
from bundler.config.machine import Machine
from bundler.config.project import Project
from bundler.jobs.progress import Progress
from bundler.jobs.request import Places
from bundler.jobs.submitting.upload import send_payloads
from bundler.pin.resolvers import NoIndex, Query, resolve
from bundler.pin.wheels import fetch_wheels
from bundler.scan.package_sources import with_credentials
from bundler.transport.base import Store

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_PIP_MAIN = "import sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n"


def send_wheels(
    manifest: Manifest,
    has_ray: bool,
    target: Machine,
    project: Project,
    store: Store,
    places: Places,
    progress: Progress,
) -> str:
    """Gives their folder on the host. Each wheel is sent once, whichever jobs need it."""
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
    progress.doing(f"fetching wheels for {target.platform} here")
    try:  # The compute nodes may be older than the login node, so the usual glibc is tried first.
        usual = replace(target, glibc=min(target.glibc, Machine.glibc))
        wheels = fetch_wheels([*pins, *optional], usual, indexes, project)
    except BundleError as error:
        if isinstance(error, NoIndex) or usual.glibc == target.glibc:
            raise
        wheels = fetch_wheels([*pins, *optional], target, indexes, project)
    with suppress(BundleError):  # pip will do without it, only more slowly.
        wheels |= fetch_wheels(
            [Pin("uv", _own_distribution("uv").version, False)], target, indexes, project
        )
    return _send(wheels.values(), store, places, progress)


def send_private_wheels(
    pins: Sequence[Pin],
    target: Machine,
    project: Project,
    store: Store,
    places: Places,
    progress: Progress,
) -> str:
    """Of pins that have an index of their own. Its credentials stay on this machine."""
    wheels = fetch_wheels(pins, target, Indexes.of_this_machine(), project)
    return _send(wheels.values(), store, places, progress)


def send_conda_packages(
    manifest: Manifest, store: Store, places: Places, progress: Progress
) -> str:
    from bundler.pin.conda.channels import download

    progress.doing("fetching the conda packages here")
    files = download([*manifest.conda, micromamba_for(manifest.conda, manifest.platform)])
    return _send(files, store, places, progress, "conda")


def _send(
    files: Iterable[Path], store: Store, places: Places, progress: Progress, step: str = "wheels"
) -> str:
    by_name = {file.name: file for file in files}
    payloads = [Payload.of(name, file) for name, file in by_name.items()]
    folder = f"{places.root}/code/{records.identify([payload.member for payload in payloads])}"
    progress.done(step, send_payloads(payloads, store, places, folder, progress))
    return folder


def send_pip(store: Store, places: Places, progress: Progress) -> str:
    """Gives the path of a zip that `python` can run as pip."""
    package = Path(str(_own_distribution("pip").locate_file("pip")))
    files = (
        f for f in sorted(package.rglob("*")) if f.is_file() and f.suffix not in (".pyc", ".exe")
    )
    contents = ((str(file.relative_to(package.parent)), file.read_bytes()) for file in files)
    payload = Payload.of("pip.pyz", _zipped([("__main__.py", _PIP_MAIN.encode()), *contents]))
    folder = f"{places.root}/code/{records.identify(payload.member)}"
    progress.done("pip", send_payloads([payload], store, places, folder, progress))
    return f"{folder}/pip.pyz"


def _zipped(contents: Iterable[tuple[str, bytes]]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in contents:
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _own_distribution(name: str) -> Distribution:
    from importlib.metadata import distribution  # Slow to load, and most hosts need no upload.

    return distribution(name)
