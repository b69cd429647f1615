"""Finds the installed files that are not as their package wrote them, and has the job get those.

The user may have edited one, or another package may have written over it, as `onnxruntime-gpu`
does to `onnxruntime`. In both cases the job installs what holds today's file last.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement

from bundle_runner.formats.manifest import Pin
from bundle_runner.lazy import regex
from bundler.pin.closure import Closure, note_dropped
from bundler.pin.installed_wheels import hash_in_record, wheel_of_edits
from bundler.project.secrets import token_in_file
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.modules.installed import Distribution, Installed

# No job runs these, and they are most of a large package's files.
_NEVER_RUN = regex(r"^(\.\./|[^/]+-info/)|(^|/)(tests?|include)/|\.py[ci]$")
# These are always read, since a file that uv writes over another may have an earlier time.
_TOP_MODULE = regex(r"[^/]+(/__init__)?\.py")
_COMPILED = regex(r"\.(so(\.\d+)*|dylib|pyd)$")


def follow_edits(closure: Closure, done: set[str]) -> list[str]:
    """Returns the pins that must be installed last, in order. `done` are not looked at again."""
    installed, last = closure.workspace.finder.installed, []
    while key := min(closure.pins.keys() - done, default=None):
        done.add(key)
        distribution, edited = installed.get(key), {}
        if distribution is None or not distribution.recorded:
            continue
        site, is_condas = UseSite(GraphNode.dist(key)), installed.conda_package_of(distribution)
        for name, digest in _changed_files(distribution, bool(is_condas)):
            writer = next((other for other in installed if other.wrote(name, digest)), None)
            if writer is None:
                edited[name] = distribution.info.parent / name
            elif name.endswith(".py") or _COMPILED.search(name):
                closure.add(Requirement(writer.key), site, f"has overwritten its {name}", False)
                closure.kept.add(writer.key)
                last.append(writer.key)
        if edited:
            edited |= _added_modules(distribution.info.parent, edited, installed)
            last += _send_edits(closure, distribution, edited)
    # What has overwritten a file may itself have been edited.
    return sorted(dict.fromkeys(last), key=lambda key: installed.get(key) is None)


def _changed_files(distribution: Distribution, is_condas: bool) -> Iterator[tuple[str, str]]:
    """Each with the hash that it has now. Only files that may have changed are read."""
    site, installed_at = distribution.info.parent, distribution.info.stat().st_mtime_ns
    for name, digest, size in distribution.recorded:
        if digest.startswith("sha256=") and not _NEVER_RUN.search(name):
            with suppress(OSError):  # That the job has a file which is gone here does no harm.
                status = os.stat(f"{site}/{name}")
                is_doubtful = str(status.st_size) != size or _TOP_MODULE.fullmatch(name)
                # conda changes files after their package has recorded them, so only times count.
                if status.st_mtime_ns > installed_at or (is_doubtful and not is_condas):
                    now = hash_in_record(Path(site, name).read_bytes())
                    yield from [(name, now)] if now != digest else []


def _added_modules(site: Path, edited: dict[str, Path], installed: Installed) -> dict[str, Path]:
    """New modules in the edited package, which an edit may import."""
    tops = {name.partition("/")[0] for name in edited if "/" in name}
    modules = (file for top in sorted(tops) for file in sorted((site / top).rglob("*.py")))
    return {f.relative_to(site).as_posix(): f for f in modules if not installed.owner_of(f)}


def _send_edits(closure: Closure, distribution: Distribution, files: dict[str, Path]) -> list[str]:
    workspace, key, findings = closure.workspace, distribution.key, closure.findings
    is_foreign = workspace.target != workspace.environment.machine
    for name, file in files.items():
        if is_foreign and _COMPILED.search(name):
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
