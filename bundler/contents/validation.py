"""What a manifest must satisfy before any of it is used. A bundle may come from anyone."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable

from bundle_runner.formats.manifest import (
    CALL,
    FUNCTION,
    PYTHON_VERSION,
    REQUIREMENTS,
    RUNNER,
    SOURCES,
    WHEELS,
    Manifest,
    Pin,
    parse_manifest,
)
from bundle_runner.formats.records import ShapeError
from bundler.config.machine import PLATFORMS

MOST_MANIFEST_BYTES = 64 << 20
MOST_MEMBERS = 200_000
MOST_UNPACKED_BYTES = 256 << 30

_ALWAYS_THERE = {CALL, PYTHON_VERSION, REQUIREMENTS, RUNNER}
_PIN_LINE = re.compile(
    r"[A-Za-z0-9][\w.-]*(\[[\w.,-]+\])?(==[\w.!+-]+| @ [\w+]+://\S+)( \\\n    --hash=\w+:\w+)*"
)
_CONDA_FILE = re.compile(
    r"(https?|file)://[^\s#]+/(?:[\w.+!=-]|%2[1Bb]|%3[Dd])+\.(conda|tar\.bz2)#([0-9a-f]{64})?"
)


def requirements_text(pins: Iterable[Pin]) -> bytes:
    return "".join(f"{pin.line}\n" for pin in pins if not pin.from_conda).encode()


def validate(manifest: Manifest, raw: bytes) -> None:
    _check_members(manifest)
    paths = {member.path for member in manifest.files}
    listed = {SOURCES + source.path for source in manifest.sources}
    if listed != {path for path in paths if path.startswith(SOURCES)}:
        raise ShapeError("its list of sources differs from its list of files")
    places = [source.place for source in manifest.sources]
    places += [*manifest.import_roots, *manifest.site_roots, *manifest.venv_links]
    places += [*manifest.relocations.values(), *manifest.relocated, *manifest.time_order]
    places += manifest.globs
    places += (each.dotenv for each in manifest.variables if each.dotenv is not None)
    for each in manifest.extensions:
        places += [each.folder, each.import_root, *each.inputs]
    for place in (*places, *manifest.folders, manifest.cwd, manifest.project):
        if place != "." and not is_inside(place):
            raise ShapeError(f"the place {place!r} is outside the working folder")
    for data in manifest.data:
        if not (is_inside(data.place) and re.fullmatch(r"[0-9a-f]{32}", data.digest)):
            raise ShapeError(f"its data set {data.path!r} has no valid place and digest")
    if (manifest.entry.kind == "command") != bool(manifest.entry.command):
        raise ShapeError("its entry is neither a function nor a command")
    for pin in manifest.pins(with_ray=True):
        if not _PIN_LINE.fullmatch(pin.line):
            raise ShapeError(f"{pin.line!r:.100} is not a pin")
        if pin.index and not re.fullmatch(r"https?://[!-~]+", pin.index):
            raise ShapeError(f"{pin.index!r:.100} is not the address of an index")
    _check_conda(manifest)
    pins_hash = hashlib.sha256(requirements_text(manifest.requirements)).hexdigest()
    if not any(m.path == REQUIREMENTS and m.sha256 == pins_hash for m in manifest.files):
        raise ShapeError(f"{REQUIREMENTS} differs from the manifest's pins")
    if not re.fullmatch(r"3\.\d{1,3} \w+-\w+", f"{manifest.python} {manifest.platform}", re.ASCII):
        raise ShapeError("it names no Python version or no platform")
    if not manifest.is_sealed_in(raw):
        raise ShapeError("its manifest was altered: the id does not match")


def is_inside(path: str) -> bool:
    return "\0" not in path and not {"", ".", ".."}.intersection(path.split("/"))


def _check_conda(manifest: Manifest) -> None:
    for pin in manifest.conda:
        if not _CONDA_FILE.fullmatch(f"{pin.url}#{pin.sha256 or ''}"):
            raise ShapeError(f"{pin.url!r:.100} is not a conda package")
    needs_conda = manifest.conda or any(pin.from_conda for pin in manifest.requirements)
    has_python = any(pin.name == "python" for pin in manifest.conda)
    if needs_conda and not (has_python and manifest.platform in PLATFORMS):
        raise ShapeError("its conda packages have no Python for a known platform")


def _check_members(manifest: Manifest) -> None:
    if len(manifest.files) > MOST_MEMBERS:
        raise ShapeError(f"it lists more than {MOST_MEMBERS:,} members, which is the limit")
    if sum(member.size for member in manifest.files) > MOST_UNPACKED_BYTES:
        raise ShapeError(f"it unpacks to more than {MOST_UNPACKED_BYTES >> 30} GiB, the limit")
    paths: set[str] = set()
    for member in manifest.files:
        is_known = member.path in (*_ALWAYS_THERE, FUNCTION) or member.path.startswith(
            (SOURCES, WHEELS)
        )
        if not is_inside(member.path) or not is_known:
            raise ShapeError(f"it lists {member.path!r}, which is outside a bundle's tree")
        if member.path in paths:
            raise ShapeError(f"it lists {member.path!r} twice")
        if member.size < 0 or not re.fullmatch(r"[0-9a-f]{64}", member.sha256):
            raise ShapeError(f"it gives {member.path!r} no valid size and hash")
        paths.add(member.path)
    if missing := _ALWAYS_THERE - paths:
        raise ShapeError(f"it does not list {min(missing)}")


def parse_and_validate(raw: bytes) -> Manifest:
    manifest = parse_manifest(raw)
    validate(manifest, raw)
    return manifest
