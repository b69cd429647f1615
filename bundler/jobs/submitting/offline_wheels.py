"""What the laptop sends to a host that cannot fetch it: wheels, and pip itself."""

from __future__ import annotations

import importlib.metadata
import io
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Manifest, Pin, canonical_name
from bundle_runner.venvs.indexes import Indexes
from bundler.archive.writer import Payload
from bundler.config.machine import Machine
from bundler.jobs.progress import Progress
from bundler.jobs.request import Places
from bundler.jobs.submitting.upload import send_payloads
from bundler.pin.resolvers import Query, resolve
from bundler.pin.wheels import fetch_wheels
from bundler.transport.base import Store

_PIP_MAIN = "import sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n"


def send_wheels(
    manifest: Manifest,
    has_ray: bool,
    platform: str,
    store: Store,
    places: Places,
    progress: Progress,
) -> str:
    """Gives their folder on the host. Each wheel is sent once, whichever jobs need it."""
    target = Machine(manifest.python, platform)
    indexes = Indexes.of_this_machine().adding(manifest.indexes)
    embedded = manifest.wheels
    pins = [pin for pin in manifest.pins(has_ray) if canonical_name(pin.name) not in embedded]
    optional = [pin for pin in pins if pin.optional and not pin.url]
    pins = [pin for pin in pins if not pin.optional]
    if not manifest.is_complete(has_ray):
        pins = resolve(Query(tuple(pin.spec for pin in pins), (), target, indexes, False, True))
        pins = [pin for pin in pins if canonical_name(pin.name) not in embedded]
    for pin in pins:
        if pin.url:
            message = f"{pin.name} is pinned to a URL, which the host cannot reach"
            raise BundleError(message, "build with --wheels")
    progress.doing(f"fetching wheels for {platform} here")
    wheels = fetch_wheels([*pins, *optional], target, indexes)
    with suppress(BundleError):  # pip will do without it, only more slowly.
        wheels |= fetch_wheels(
            [Pin("uv", importlib.metadata.version("uv"), False)], target, indexes
        )
    by_name = {wheel.name: wheel for wheel in wheels.values()}
    payloads = [Payload.of(name, wheel) for name, wheel in by_name.items()]
    folder = f"{places.root}/code/{records.identify([payload.member for payload in payloads])}"
    progress.done("wheels", send_payloads(payloads, store, places, folder, progress))
    return folder


def send_pip(store: Store, places: Places, progress: Progress) -> str:
    """Gives the path of a zip that `python` can run as pip."""
    package = Path(str(importlib.metadata.distribution("pip").locate_file("pip")))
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
