"""Finds the installed files that are not as their package wrote them, and has the job get those.

The user may have edited one, or another package may have written over it, as `onnxruntime-gpu`
does to `onnxruntime`. In both cases the job installs the current file's package last.
"""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from bundle_runner.formats.manifest import Pin
from bundle_runner.lazy import regex
from bundler.pin.closure import Closure, note_dropped
from bundler.project.inventory import is_settled, opened_folder, stamp_of
from bundler.project.secrets import token_in_file
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.modules.installed import Distribution, Installed, hash_in_record
from bundler.scan.workspace import Workspace

# These are programs, metadata, stubs and caches, which no import loads as the package.
_NOT_CHECKED = regex(r"^(\.\./|[^/]+-info/)|(^|/)__pycache__/|\.(py[ci]|DS_Store)$")
# These are always read, since a file that uv writes over another may have an earlier time.
_TOP_MODULE = regex(r"[^/]+(/__init__)?\.py")
_COMPILED = regex(r"\.(so(\.\d+)*|dylib|pyd)$")


class _Index(NamedTuple):
    """What a distribution's RECORD says of the files that are checked."""

    files: list[tuple[str, str, int, bool]]  # Name, hash, size, and whether it is always read.
    packages: dict[str, list[str]]  # For each folder of a package, the entries that are expected.


def follow_edits(closure: Closure, done: set[str]) -> list[str]:
    """Returns the pins that must be installed last, in order. `done` are not looked at again."""
    installed, last = closure.workspace.finder.installed, []
    while key := min(closure.pins.keys() - done, default=None):
        done.add(key)
        distribution, edited = installed.get(key), {}
        if distribution is None:
            continue
        index = _remembered_index(distribution, closure.workspace)
        if not index.files:
            continue
        site, package = UseSite(GraphNode.dist(key)), installed.conda_package_of(distribution)
        record = installed.conda.record_of(package) if package and installed.conda else None
        for name, digest in _changed_files(distribution, index, record):
            writer = next((other for other in installed if other.wrote(name, digest)), None)
            if writer is None:
                edited[name] = distribution.info.parent / name
            elif name.endswith(".py") or _COMPILED.search(name):
                closure.add(Requirement(writer.key), site, f"has overwritten its {name}", False)
                closure.kept.add(writer.key)
                last.append(writer.key)
        if changed := [*edited, *_new_modules(distribution, index, closure.workspace)]:
            edited |= _added_files(distribution.info.parent, changed, installed)
            last += _send_edits(closure, distribution, edited)
    # What has overwritten a file may itself have been edited.
    return sorted(dict.fromkeys(last), key=lambda key: installed.get(key) is None)


def _remembered_index(distribution: Distribution, workspace: Workspace) -> _Index:
    read = functools.partial(_index_of, distribution)
    with suppress(FileNotFoundError, NotADirectoryError):  # An egg has no RECORD.
        if is_settled(status := os.stat(file := distribution.info / "RECORD")):
            return workspace.parser.remembered(
                repr((file, stamp_of(status))).encode(), "index", read
            )
    return read()


def _index_of(distribution: Distribution) -> _Index:
    checked = [row for row in distribution.recorded if not _NOT_CHECKED.search(row[0])]
    files = [
        (name, digest, int(size) if size.isdecimal() else -1, bool(_TOP_MODULE.fullmatch(name)))
        for name, digest, size in checked
        if digest.startswith("sha256=")
    ]
    names = [name for name, _, _ in checked]
    packages = {
        name.rpartition("/")[0]: ["__pycache__"] for name in names if name.endswith("/__init__.py")
    }
    for folder, _, name in (path.rpartition("/") for path in (*names, *packages)):
        if folder in packages:
            packages[folder].append(name)
    return _Index(files, packages)


def _changed_files(
    distribution: Distribution, index: _Index, of_conda: Path | None
) -> Iterator[tuple[str, str]]:
    """Each with the hash that it has now. Only files that may have changed are read.

    conda changes files after their package has recorded them, so its own record `of_conda` counts.
    """
    site, installed_at = (
        distribution.info.parent,
        (of_conda or distribution.info).stat().st_mtime_ns,
    )
    conda_record = functools.cache(lambda: of_conda.read_text() if of_conda else "")
    with opened_folder(site) as folder:
        for name, digest, size, is_top in index.files:
            try:  # This loop runs for every installed file, and `suppress` is slower.
                status = os.stat(name, dir_fd=folder)
                is_doubtful = (is_top or status.st_size != size) and not of_conda
                if is_doubtful or status.st_mtime_ns > installed_at:
                    content = Path(site, name).read_bytes()
                    now = hash_in_record(content)
                    if now != digest and hashlib.sha256(content).hexdigest() not in conda_record():
                        yield name, now
            except OSError:  # That the job has a file which is gone here does no harm.
                pass


def _new_modules(distribution: Distribution, index: _Index, workspace: Workspace) -> Iterator[str]:
    """Those in the package's folders that no package has installed."""
    site, statuses = distribution.info.parent, {}
    with opened_folder(site) as folder:
        for package in index.packages:
            with suppress(OSError):
                statuses[package] = os.stat(package, dir_fd=folder)

    def unexpected() -> list[str]:
        found = []
        for package in statuses:
            with suppress(OSError):
                names = set(os.listdir(f"{site}/{package}")).difference(index.packages[package])
                found += [f"{package}/{name}" for name in names]
        return found

    if all(map(is_settled, statuses.values())):  # A folder's time changes with its entries.
        state = repr((distribution.info, hash(tuple(map(stamp_of, statuses.values())))))
        paths = workspace.parser.remembered(state.encode(), "entries", unexpected)
    else:
        paths = unexpected()
    for name in (path if path.endswith(".py") else f"{path}/__init__.py" for path in paths):
        is_new = os.path.isfile(f"{site}/{name}") and not _NOT_CHECKED.search(name)
        if is_new and not workspace.finder.installed.owner_of(site / name):
            yield name


def _added_files(site: Path, changed: list[str], installed: Installed) -> dict[str, Path]:
    """All that is new in the changed package, since a change may use it."""
    tops = {name.partition("/")[0] for name in changed if "/" in name}
    files = (file for top in sorted(tops) for file in sorted((site / top).rglob("*")))
    named = {file.relative_to(site).as_posix(): file for file in files if file.is_file()}
    return {
        name: file
        for name, file in named.items()
        if not (_NOT_CHECKED.search(name) or installed.owner_of(file))
    }


def _send_edits(closure: Closure, distribution: Distribution, files: dict[str, Path]) -> list[str]:
    from bundler.pin.installed_wheels import wheel_of_edits

    workspace, key, findings = closure.workspace, distribution.key, closure.findings
    for name, file in files.items():
        if workspace.is_foreign and _COMPILED.search(name):
            fault = "is compiled for this machine"
        elif token := token_in_file(file):
            fault = f"holds {token[1]} on line {token[0]}"
        else:
            continue
        message = f"{name} was changed after {distribution.name} was installed, and {fault}"
        hint = f"undo that with `pip install --force-reinstall --no-deps {closure.pins[key].spec}`"
        findings.report("error", "edited-package", findings.root, message, hint)
        note_dropped(closure.pins.pop(key), findings, message)
        return []
    pin = Pin(f"bundle-edits-{key}", "0", closure.pins[key].direct)
    closure.embed(pin, wheel_of_edits(pin.name, files))
    closure.kept.add(key)
    findings.link(UseSite(GraphNode.dist(key)), GraphNode.dist(pin.key), "has been edited here")
    names = ", ".join(sorted(files)[:3]) + (", …" if len(files) > 3 else "")
    message = f"{distribution.name} has been edited here, so the job gets this machine's {names}"
    findings.report("note", "edited-package", findings.root, message)
    return [pin.key]
