"""Fetches what a host cannot: wheels, conda packages, and pip."""

from __future__ import annotations

import io
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import field, replace
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Manifest, Pin
from bundle_runner.frozen import frozen
from bundle_runner.venvs.conda import micromamba_for
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.files import cache_folder
from bundler.config.machine import Machine, this_machine
from bundler.config.project import Project
from bundler.pin.closure import direct_url
from bundler.pin.installed_wheels import repacked
from bundler.pin.resolvers import NoIndex, Query, locate, macos_version, resolve, run_tool
from bundler.scan.modules.installed import Installed
from bundler.scan.package_sources import with_credentials

_AT_ONCE = 4
_PIP_MAIN = "import sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n"


@frozen
class Fetcher:
    """Gets the target's wheel of a pin: from its source, or else from what is installed here."""

    target: Machine
    indexes: Indexes
    project: Project
    installed: Installed
    declared_urls: Mapping[str, str | None] = field(default_factory=dict, repr=False)

    def wheels_for(self, pins: Sequence[Pin]) -> dict[Pin, Path]:
        """An optional pin that has no wheel is left out."""
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            found = zip(pins, pool.map(self._wheel_for, pins), strict=True)
            return {pin: wheel for pin, wheel in found if wheel}

    def _wheel_for(self, pin: Pin) -> Path | None:
        if pin.url and (wheel := self._as_installed(pin)):
            return wheel
        try:
            return self._fetched(pin)
        except BundleError:
            if (wheel := self._as_installed(pin)) or pin.optional:
                return wheel
            raise

    def _fetched(self, pin: Pin) -> Path:
        own = pin.index and with_credentials(pin.index, self.project)
        declared = pin.url and self.declared_urls.get(pin.key)
        if pin.url and declared:  # It has the credentials, and the pin has the commit.
            pin = replace(pin, url=_with_login_of(declared, pin.url))
        # The compute nodes may be older than the login node, so the usual glibc is tried first.
        if self.target.glibc > Machine.glibc:
            with suppress(BundleError):
                usual = replace(self.target, glibc=Machine.glibc)
                return fetch_wheel(pin.line, usual, self.indexes, False, own)
        if own and self.indexes.may_use(own):
            try:
                return fetch_wheel(pin.line, self.target, self.indexes, False, own)
            except BundleError as error:
                # Its build needs the usual index, which must not be asked for the pin itself.
                try:
                    url = locate(pin.spec, self.target, self.indexes, own)
                except BundleError:
                    raise error from None
            is_same_host = urlsplit(url).netloc == urlsplit(own).netloc.rpartition("@")[2]
            pin = replace(pin, url=_with_login_of(own, url) if is_same_host else url)
        return fetch_wheel(pin.line, self.target, self.indexes)

    def _as_installed(self, pin: Pin) -> Path | None:
        own = None if pin.hashes else self.installed.get(pin.key)
        if own is None or (direct_url(own) != pin.url if pin.url else own.version != pin.version):
            return None
        return repacked(own, self.target, lambda: self.target.glibc)


def _with_login_of(other: str, url: str) -> str:
    return re.sub("//[^/]*/", lambda _: f"//{urlsplit(other).netloc}/", url, count=1)


def all_wheels(manifest: Manifest, has_ray: bool, fetcher: Fetcher) -> list[Path]:
    """Those that the bundle does not hold itself, and uv's."""
    pins = [pin for pin in manifest.pip_pins(has_ray) if pin.key not in manifest.wheels]
    if unresolved := manifest.unresolved_pins(has_ray):
        exact = [pin for pin in manifest.pins(has_ray) if not (pin.optional or pin.url)]
        own = {
            pin.key: with_credentials(pin.index, fetcher.project) for pin in unresolved if pin.index
        }
        query = Query(
            tuple(pin.spec for pin in unresolved if pin.key not in manifest.wheels),
            (),
            fetcher.target,
            fetcher.indexes,
            sources=own,
            constraints=tuple(f"{pin.name}=={pin.version}" for pin in exact),
            provided=(*manifest.wheels, *(pin.key for pin in exact if pin.from_conda)),
        )
        needed = {pin.key for pin in pins if not pin.optional}
        pins += [pin for pin in resolve(query) if pin.key not in needed]
    # pip will do without uv, only more slowly.
    pins.append(Pin("uv", distribution("uv").version, False, optional=True))
    return list(fetcher.wheels_for(pins).values())


def fetch_wheel(
    line: str,
    target: Machine,
    indexes: Indexes,
    may_build: bool = True,
    own_index: str | None = None,
) -> Path:
    indexes = indexes.only(own_index) if own_index else indexes
    # A path on this machine may hold something else tomorrow.
    is_local = "file:" in f"{line}{own_index}" and "git+" not in line
    name = os.urandom(16).hex() if is_local else records.identify([line, target, indexes])
    folder = cache_folder("wheels") / name
    if not any(folder.glob("*.whl")):
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            wheel = _fetch(line, target, indexes, Path(scratch), may_build)
            folder = folder.with_name(records.digest(wheel.read_bytes())) if is_local else folder
            folder.mkdir(exist_ok=True)
            os.replace(wheel, folder / wheel.name)
    return next(folder.glob("*.whl"))


def _fetch(line: str, target: Machine, indexes: Indexes, scratch: Path, may_build: bool) -> Path:
    failure = f"{line.split()[0]} has no wheel for {target.platform} and Python {target.python}"
    hint = "pin a version that has one, or let the host install from an index"
    if indexes.is_exclusive and indexes.url:
        failure = f"{without_credentials(indexes.url)} offers no usable wheel of {line.split()[0]}"
        hint = "check its credentials: UV_INDEX_NAME_USERNAME and _PASSWORD, or ~/.netrc"
    (scratch / "pin.txt").write_text(line, "utf-8")
    pip = [sys.executable, "-m", "pip"]
    common = ["--no-deps", "-q", "--no-input", "-r", "pin.txt", *indexes.flags()]
    wanted = [f"--python-version={target.python}", *(f"--platform={tag}" for tag in _tags(target))]
    wanted += [f"--abi={abi}" for abi in target.abis or ()]
    try:
        download = [*pip, "download", "--only-binary=:all:", *wanted, *common]
        if " @ " not in line or ".whl" in line:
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
        version = macos_version().replace(".", "_")
        return [f"macosx_{version}_{target.markers['platform_machine']}"]
    names = [f"manylinux_2_{minor}" for minor in range(target.glibc, 4, -1)]
    return [f"{name}_{target.processor}" for name in (*names, "manylinux2014", "linux")]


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
