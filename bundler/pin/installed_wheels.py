"""Makes wheels of installed files, for packages that no index has as they are here."""

from __future__ import annotations

import csv
import io
import os
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

from packaging.version import Version

from bundle_runner.formats import records
from bundler.config.files import cache_folder
from bundler.config.machine import Machine
from bundler.project.inventory import stamp_of
from bundler.scan.modules.installed import Distribution, hash_in_record

_OF_THE_INSTALLER = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")


def repacked(
    distribution: Distribution, target: Machine, host_glibc: Callable[[], int | None]
) -> Path | None:
    """Returns None if its files cannot run on the target, or it has no record of them."""
    tags = [tag.split("-") for tag in re.findall(r"(?m)^Tag: *(\S+)", distribution.read("WHEEL"))]
    if not tags or not distribution.recorded:
        return None
    stem = f"{distribution.key.replace('-', '_')}-{Version(distribution.version)}"
    tag = "-".join(".".join(sorted(set(parts))) for parts in zip(*tags, strict=True))
    if not target.can_install(f"{stem}-{tag}.whl"):
        return None
    files = _files_of(distribution, stem)
    if re.search(r"\blinux_", tag):  # It was compiled here, for this machine's glibc.
        libraries = (file.read_bytes() for name, file in files.items() if ".so" in name)
        versions = (
            int(minor) for each in libraries for minor in re.findall(rb"GLIBC_2\.(\d+)", each)
        )
        needed = max(versions, default=0)
        if needed > target.glibc and needed > (host_glibc() or needed):
            return None
    return _cached_wheel(stem, tag, files, {})


def wheel_of_edits(name: str, files: Mapping[str, Path]) -> Path:
    """A wheel that puts these files over those of the package that is installed before it."""
    stem = f"{name.replace('-', '_')}-0"
    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return _cached_wheel(stem, "py3-none-any", files, metadata)


def _files_of(distribution: Distribution, stem: str) -> dict[str, Path]:
    """By their names in a wheel."""
    files: dict[str, Path] = {}
    for name, _, _ in distribution.recorded:
        file, (top, _, rest) = distribution.info.parent / name, name.partition("/")
        if name.endswith(".pyc") or not file.is_file() or os.path.isabs(name):
            continue
        if top == distribution.info.name:
            files |= {} if rest in _OF_THE_INSTALLER else {f"{stem}.dist-info/{rest}": file}
        elif top != "..":
            files[name] = file
        elif not (in_prefix := re.sub(r"^(\.\./)+", "", name)).startswith("bin/"):
            files[f"{stem}.data/data/{in_prefix}"] = file
        elif file.name not in distribution.scripts:  # The installer writes those again.
            files[f"{stem}.data/scripts/{file.name}"] = file
    return files


def _cached_wheel(
    stem: str, tag: str, files: Mapping[str, Path], metadata: Mapping[str, str]
) -> Path:
    stamps = [[name, str(file), *stamp_of(file.stat())] for name, file in files.items()]
    wheel = cache_folder("wheels") / records.identify(stamps) / f"{stem}-{tag}.whl"
    if wheel.exists():
        return wheel
    wheel.parent.mkdir(exist_ok=True)
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with records.replacing(wheel) as stream, zipfile.ZipFile(stream, "w") as archive:

        def add(name: str, content: bytes, is_program: bool = False) -> None:
            member = zipfile.ZipInfo(name)  # With no time, so that equal files give equal wheels.
            member.external_attr = (0o100755 if is_program else 0o100644) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
            rows.writerow([name, hash_in_record(content), len(content)])

        for name, file in sorted(files.items()):
            content = file.read_bytes()
            if name.startswith(f"{stem}.data/scripts/"):
                content = re.sub(rb"\A#![^\n]*python[^\n]*", b"#!python", content)
            add(name, content, os.access(file, os.X_OK))
        for name, text in metadata.items():
            add(f"{stem}.dist-info/{name}", text.encode())
        rows.writerow([f"{stem}.dist-info/RECORD", "", ""])
        add(f"{stem}.dist-info/RECORD", record.getvalue().encode())
    return wheel
