"""Asks conda channels, through rattler: solves, lists a package's files, and downloads."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import re
import shutil
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import rattler
from rattler import exceptions
from rattler.networking import Client
from rattler.package import BuildString
from rattler.package_streaming import PackageArchive, download_to_path

from bundle_runner.errors import BundleError, quoted
from bundle_runner.formats import records
from bundle_runner.formats.manifest import CondaPin
from bundle_runner.frozen import frozen
from bundle_runner.venvs.conda import SUBDIRS
from bundle_runner.venvs.indexes import without_credentials
from bundler.config.files import cache_folder
from bundler.config.machine import Machine
from bundler.pin.resolvers import macos_version
from bundler.scan.modules.conda import CondaPackage

T = TypeVar("T")
Item = TypeVar("Item")
_AT_ONCE = 8
_USUAL_CUDA = "12.9"
_CONNECT = "connect, and try again; log in to a private channel by ~/.netrc or `pixi auth login`"


class Unsolvable(BundleError):
    """The channels answered, and do not have what was asked for."""


@frozen
class CondaQuery:
    """Packages to solve for a target machine."""

    specs: tuple[str, ...]
    channels: tuple[str, ...]
    target: Machine
    constraints: tuple[str, ...] = ()  # They add no package by themselves.
    cuda: str | None = None  # The newest that the driver runs, for a GPU job.


def solve(query: CondaQuery) -> dict[str, CondaPackage]:
    """Results are cached by their query, so that the same inputs give the same bundle."""
    system = _virtual_packages(query)
    cached = cache_folder("locks") / records.identify([query, system])
    if not cached.exists():
        try:
            answer = _run(lambda: _solve(query, system))
        except (exceptions.SolverError, exceptions.InvalidMatchSpecError) as error:
            message = f"conda's packages cannot be had for {query.target.platform}"
            reason = "\n".join(str(error).splitlines()[:12])
            hint = "install versions that exist there, or --exclude what the host supplies"
            raise Unsolvable(message + quoted(reason), hint) from None
        except (exceptions.GatewayError, exceptions.InvalidChannelError) as error:
            message = f"a conda channel does not answer{quoted(without_credentials(str(error)), 4)}"
            raise BundleError(message, _CONNECT) from None
        records.publish(cached, records.encode([package_of(record) for record in answer]))
    packages = records.from_plain(tuple[CondaPackage, ...], json.loads(cached.read_bytes()))
    return {package.pin.name: package for package in packages}


def package_of(record: rattler.RepoDataRecord) -> CondaPackage:
    return CondaPackage.of(json.loads(record.to_json()))


def with_files(packages: Iterable[CondaPackage]) -> list[CondaPackage]:
    """Only each one's list of files is fetched, where the channel serves ranges."""

    async def listed(package: CondaPackage, client: Client) -> CondaPackage:
        cached = cache_folder("conda") / f"{records.identify(package.pin.url)}.json"
        if not cached.exists():
            try:
                archive = await PackageArchive.from_url(client, package.pin.url)
                listing = await archive.paths_json()
            except OSError:  # That reader rejects some zip64 files, such as jaxlib's for CUDA.
                file = await _downloaded(package.pin, client)
                listing = rattler.PathsJson.from_package_archive(file)
            paths = [str(each.relative_path) for each in listing.paths]
            records.publish(cached, records.encode(paths))
        return replace(package, files=tuple(json.loads(cached.read_bytes())))

    return _fetch_each(list(packages), listed, lambda package: package.pin)


def download(pins: Sequence[CondaPin]) -> list[Path]:
    return _fetch_each(pins, _downloaded, lambda pin: pin)


async def _downloaded(pin: CondaPin, client: Client) -> Path:
    file = cache_folder("conda") / records.identify(pin.url) / unquote(pin.file_name)
    if file.exists():
        return file
    file.parent.mkdir(exist_ok=True)
    partial = file.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        if pin.url.startswith("file:"):
            shutil.copyfile(unquote(urlsplit(pin.url).path), partial)
        else:
            await download_to_path(client, pin.url, partial)
        if pin.sha256 not in (None, hashlib.sha256(partial.read_bytes()).hexdigest()):
            raise BundleError(f"{pin.url} does not have the pinned hash", "install it again")
        return partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _fetch_each(
    items: Sequence[Item],
    fetch: Callable[[Item, Client], Awaitable[T]],
    pin_of: Callable[[Item], CondaPin],
) -> list[T]:
    async def fetch_all() -> list[T]:
        client, turns = Client.default_client(max_retries=1), asyncio.Semaphore(_AT_ONCE)

        async def fetch_one(item: Item) -> T:
            async with turns:
                try:
                    return await fetch(item, client)
                except (OSError, RuntimeError, exceptions.ExtractError) as error:
                    message = f"{pin_of(item).url} could not be fetched{quoted(str(error), 3)}"
                    is_gone = "404" in str(error)
                    hint = (
                        "the channel no longer has it: lock or install again"
                        if is_gone
                        else _CONNECT
                    )
                    raise BundleError(message, hint) from None

        return await asyncio.gather(*map(fetch_one, items))

    return _run(fetch_all)


async def _solve(query: CondaQuery, system: dict[str, str]) -> list[rattler.RepoDataRecord]:
    return await rattler.solve(
        query.channels,
        list(map(_match_spec, query.specs)),
        rattler.Gateway(cache_folder("conda") / "repodata"),
        platforms=[rattler.Subdir(SUBDIRS[query.target.platform]), rattler.Subdir("noarch")],
        virtual_packages=[
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), BuildString(build or "0")
            )
            for name, text in system.items()
            for version, _, build in [text.partition("=")]
        ],
        channel_priority=rattler.ChannelPriority.Flexible,
        constraints=query.constraints,
    )


def _match_spec(spec: str) -> rattler.MatchSpec:
    """`conda env export` writes NAME=VERSION=BUILD, which rattler does not read by default."""
    return rattler.MatchSpec(re.sub(r"^(\S*?[\w.-])==?([\w.!*+]+)=([\w.*+]+)$", r"\1 \2 \3", spec))


def _virtual_packages(query: CondaQuery) -> dict[str, str]:
    """Each with its version, and perhaps `=` and its build."""
    target = query.target
    # The nodes' processor is unknown, so the oldest is assumed unless a package names its level.
    level = re.search(r"microarch-level\D+([234])", " ".join(query.specs))
    processor = target.markers["platform_machine"] + (f"_v{level[1]}" if level else "")
    system = {
        "__unix": "0",
        "__archspec": f"1={os.environ.get('CONDA_OVERRIDE_ARCHSPEC') or processor}",
    }
    if target.is_mac:
        return system | {"__osx": macos_version()}
    system |= {"__linux": "4.18", "__glibc": f"2.{target.glibc}"}
    cuda = query.cuda or os.environ.get("CONDA_OVERRIDE_CUDA", _USUAL_CUDA)
    return system | ({"__cuda": cuda} if cuda else {})


def _run(start: Callable[[], Awaitable[T]]) -> T:
    """In a thread, since a notebook's own event loop is already running in this one."""

    async def awaited() -> T:
        return await start()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, awaited()).result()
