"""The project's small files that git does not ignore, or with `--scope all`, every file."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import BundleError
from bundler.config.units import counted
from bundler.scan.data.configs import is_config
from bundler.scan.data.data_files import DataFiles
from bundler.scan.data.outputs import Outputs
from bundler.scan.graph import GraphNode
from bundler.scan.project_files import MOST_LISTED
from bundler.scan.selection import files_below

LARGEST_FILE = 4_000_000
MOST_BYTES = 25_000_000
MOST_FILES = 5_000
MOST_BYTES_OF_ALL = 2_000_000_000

_CODE = (".py", ".pyi", ".sh")
_DOCUMENTS = (
    ".md",
    ".rst",
    ".png",
    ".jpg",
    ".jpeg",
    ".gif",
    ".svg",
    ".pdf",
    ".mp4",
    ".html",
    ".ipynb",
)
# A bundle that held the snapshot of itself could never match it.
_SNAPSHOT = re.compile(rb'\{\s*"format": \d+,\s*"id": "[0-9a-f]{32}"')

# Bundles and what jobs send back. Not listed as left out, or each build would change the next.
_OUR_OUTPUTS = re.compile(r".*\.(tar\.gz|executed\.ipynb|pyc)")

Sizes = dict[Path, int]


def add_small_files(data: DataFiles, outputs: Outputs, code: Collection[Path]) -> list[Path]:
    """Gives those that it added."""
    findings, skipped = data.findings, 0
    added: list[Path] = []
    why = "is a small file of the project, which widening sends"
    groups = _groups(_candidates(data, outputs, code))
    room = MOST_BYTES
    for group in sorted(groups, key=_priority):
        size = sum(group.values())
        if (
            max(group.values()) > LARGEST_FILE
            or size > room
            or len(added) + len(group) > MOST_FILES
        ):
            skipped += len(group)
            place = next(iter(group))
            reason = (
                "widening sends only small files"
                if len(group) == 1
                else f"its *{place.suffix} files are too many or too large for widening"
            )
            findings.leave_out(
                findings.root, GraphNode.file(place if len(group) == 1 else place.parent), reason
            )
            continue
        room -= size
        for file in group:
            with suppress(OSError):
                # Read once, so that a log which is being written cannot fail the build.
                content = file.read_bytes()
                if why_not := data.reason_to_omit(file, content):
                    findings.leave_out(findings.root, GraphNode.file(file), why_not)
                elif not _SNAPSHOT.match(content):
                    data.add(file, None, findings.root, why, content)
                    added.append(file)
    if skipped:
        message = (
            f"widening left out {counted(skipped, 'file')}: it sends files of up to 4 MB, "
            f"and at most 25 MB and {MOST_FILES:,} files"
        )
        findings.report(
            "minor", "narrowed", findings.root, message, "--include any that the job reads"
        )
    return added


def add_all_files(data: DataFiles, code: Collection[Path]) -> list[Path]:
    workspace, findings = data.workspace, data.findings
    files = workspace.files.everything()
    sizes = dict(
        _sized(data, [file for file in files if not workspace.selection.excludes(file)], code)
    )
    if len(files) >= MOST_LISTED or sum(sizes.values()) > MOST_BYTES_OF_ALL:
        raise BundleError(
            f"--scope all sends at most 2 GB and {MOST_LISTED:,} files, and the project has more",
            "keep the largest folders on the host with --data, or leave them out with --exclude",
        )
    return data.add_quietly(sizes, findings.root, "--scope all sends every file of the project")


def _candidates(data: DataFiles, outputs: Outputs, code: Collection[Path]) -> Sizes:
    workspace, findings = data.workspace, data.findings
    files = []
    for file in workspace.files.unignored:
        if (None, file) in data.files or file in code or outputs.holds(file):
            continue
        if _OUR_OUTPUTS.fullmatch(file.name) and file not in workspace.files.tracked:
            continue
        if workspace.selection.excludes(file):
            findings.leave_out(findings.root, GraphNode.file(file), "--exclude names it")
        elif name := outputs.usual_name(file):
            outputs.omitted_names.add(name)
        else:
            files.append(file)
    return dict(_sized(data, files, code))


def _sized(
    data: DataFiles, files: list[Path], code: Collection[Path]
) -> Iterator[tuple[Path, int]]:
    """Plain files that do not travel yet. A link counts if it leads elsewhere in the project."""
    root = data.workspace.project.root.resolve()
    for listed in files:
        with suppress(OSError):
            is_link = os.path.islink(listed)
            target = Path(os.path.realpath(listed)) if is_link else listed
            if is_link and (
                not target.is_relative_to(root) or listed.parent.resolve().is_relative_to(target)
            ):
                continue
            for file in files_below(listed) if is_link else [listed]:
                status = file.stat()
                is_new = file not in code and (None, file) not in data.files
                if (
                    is_new
                    and stat.S_ISREG(status.st_mode)
                    and not file.name.endswith(".bundle.tar.gz")
                ):
                    yield file, status.st_size


def _groups(sizes: Sizes) -> list[Sizes]:
    """A folder's data files of one type go together or not at all, since code may list them."""
    groups: dict[tuple[Path, str], Sizes] = {}
    for file, size in sizes.items():
        key = (file, "") if file.suffix in _CODE else (file.parent, file.suffix)
        groups.setdefault(key, {})[file] = size
    return list(groups.values())


def _priority(group: Sizes) -> tuple[int, int, Path]:
    file, size = next(iter(group)), sum(group.values())
    is_settings = is_config(file) and size < LARGEST_FILE // 4
    if file.suffix in _CODE or is_settings or not size:
        return 0, size, file
    return 2 if file.suffix in _DOCUMENTS else 1, size, file
