"""The files that widening adds: those that git tracks, untracked code, and git's own head."""

from __future__ import annotations

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.lazy import regex
from bundler.config.units import counted
from bundler.project.inventory import MOST_FILES, TooManyFiles
from bundler.project.secrets import LARGEST_SEARCHED_TEXT, may_hold_secret, secret_values
from bundler.scan.data.configs import is_config
from bundler.scan.data.policy import DataFiles, Evidence
from bundler.scan.graph import WIDENED_FILE, GraphNode

MOST_BYTES_OF_ALL = 2_000_000_000

_CODE = regex(
    r"[^.].*\.(pyi?|pyx|pxd|sh|bash|ipynb|c|cc|cpp|cu|cuh|h|hpp|f|f90|rs|jl|R|m|smk|mk)"
    r"|(GNUm|M|m)akefile|Snakefile|pyproject\.toml|setup\.cfg|(pytest|tox)\.ini|py\.typed"
)
# A bundle that held the snapshot of itself could never match it.
_SNAPSHOT = regex(rb'\{\s*"format": \d+,\s*"id": "[0-9a-f]{32}"')
# A password that was taken out of the working copy must not come back with the commit.
_NAMES_A_SECRET = regex(
    rb"(?i)(passw|passphrase|secret|credential|token|(?<![a-z])(pass|pwd?|auth)(?![a-z])|key)"
    rb"""s?\w*["']?\s*[:=]\s*["']?[^\s"'(\[]{4}|://[^/\s:]+:[^/\s]+@"""
)


def add_project_files(data: DataFiles, code: Collection[Path]) -> list[Path]:
    """Returns the files that were added."""
    findings, added, skipped = data.findings, [], 0
    for place, files in _groups(data, list(_candidates(data, code)), code):
        if data.would_split(place, code):
            findings.leave_out(findings.root, GraphNode.file(place), "git tracks only part of it")
            continue
        sent = data.offer(files, Evidence.PATH, findings.root, WIDENED_FILE)
        added += sent or []
        if sent is None:
            skipped += len(files)
            findings.leave_out(findings.root, GraphNode.file(place), "it is too large for widening")
    if skipped:
        message = f"widening left out {counted(skipped, 'file')}, to stay within 100 MB"
        findings.report("minor", "narrowed", findings.root, message)
    return added


def add_all_files(data: DataFiles, code: Collection[Path]) -> list[Path]:
    workspace, root = data.workspace, data.findings.root
    too_large = BundleError(
        f"--scope all sends at most 2 GB and {MOST_FILES:,} files, and the project has more",
        "keep the largest folders on the host with --data, or leave them out with --exclude",
    )
    try:
        listed = workspace.files.everything(lambda f: workspace.selection.matches_exclude(f, True))
    except TooManyFiles:
        raise too_large from None
    files = [f for f in _unsent(data, listed, code) if not workspace.selection.excludes(f)]
    if sum(map(os.path.getsize, files)) > MOST_BYTES_OF_ALL:
        raise too_large
    why = "--scope all sends every file of the project"
    return [file for file in files if data.add_checked(file, Evidence.PATH, root, why)]


def _candidates(data: DataFiles, code: Collection[Path]) -> Iterator[Path]:
    inventory, findings = data.workspace.files, data.findings
    secrets = list(map(os.fsencode, secret_values(data.workspace.project.variables)))
    listed = (f for f in inventory.unignored() if f in inventory.tracked or _is_code(f))
    for file in _unsent(data, listed, code):
        if file.suffix == ".json" and _SNAPSHOT.match(_start_of(file, 200)):
            continue
        is_untracked = file not in inventory.tracked
        is_searched = (is_untracked or secrets) and file.suffix != ".ipynb"
        content = _start_of(file, LARGEST_SEARCHED_TEXT) if is_searched else b""
        is_suspect = is_untracked and may_hold_secret(content, ())
        if is_suspect or any(secret in content for secret in secrets):
            message = f"{data.workspace.project.show(file)} stays: it may hold a secret"
            findings.report("note", "secret-file", findings.root, message)
            findings.leave_out(findings.root, GraphNode.file(file), "it may hold a secret")
        else:
            yield file


def _is_code(file: Path) -> bool:
    if _CODE.fullmatch(file.name):
        return not file.name.endswith(".executed.ipynb")  # A job has sent that back.
    is_program = not file.suffix and os.path.isfile(file) and os.access(file, os.X_OK)
    return is_program and _start_of(file, 2) == b"#!"


def _start_of(file: Path, size: int) -> bytes:
    if not os.access(file, os.R_OK):
        return b""
    with open(file, "rb") as stream:
        return stream.read(size)


def _unsent(data: DataFiles, listed: Iterable[Path], code: Collection[Path]) -> Iterator[Path]:
    """A link counts if it leads to a tracked file elsewhere in the project."""
    inventory = data.workspace.files
    root = inventory.root.resolve()
    for path in listed:
        files = [path]
        if os.path.islink(path):
            target = Path(os.path.realpath(path))
            if not target.is_relative_to(root) or path.parent.resolve().is_relative_to(target):
                continue
            original = inventory.root / target.relative_to(root)
            files = [path / f.relative_to(original) for f in inventory.tracked_below(original)]
            if not files and _is_code(target):
                files = [path]
        for file in files:
            is_new = file not in code and (None, file) not in data.files
            if is_new and os.path.isfile(file) and not file.name.endswith(".bundle.tar.gz"):
                yield file


def _groups(
    data: DataFiles, files: list[Path], code: Collection[Path]
) -> list[tuple[Path, list[Path]]]:
    """What travels together or not at all: code and settings first, and then by size.

    A folder with no code in it is one group, and so are the files of one type beside code.
    """
    sizes = {file: os.path.getsize(file) for file in files}
    folders = {file.parent for file in (*code, *filter(_is_code, files))}
    folders.add(data.workspace.project.root)
    with_code = {each for folder in folders for each in (folder, *folder.parents)}
    groups: dict[tuple[bool, Path, str], list[Path]] = {}
    for file in files:
        if folder := next((f for f in reversed(file.parents) if f not in with_code), None):
            key = (True, folder, "")
        elif _is_code(file) or is_config(file):
            key = (False, file, "")
        else:
            key = (True, file.parent, file.suffix)
        groups.setdefault(key, []).append(file)
    order = sorted(groups, key=lambda key: (key[0], sum(sizes[f] for f in groups[key]), key))
    return [(key[1], groups[key]) for key in order]


def add_git_head(data: DataFiles, sent: Collection[Path]) -> None:
    """With no history, remotes or settings, which may hold credentials."""
    root, why = data.workspace.project.root, "tells git the current commit"
    with suppress(OSError, subprocess.CalledProcessError), tempfile.TemporaryDirectory() as folder:
        for name, content in _Repository(data, Path(folder)).files(sent).items():
            data.add(root / ".git" / name, None, data.findings.root, why, content)


class _Repository:
    def __init__(self, data: DataFiles, scratch: Path) -> None:
        self._workspace, self._scratch = data.workspace, scratch

    def files(self, sent: Collection[Path]) -> dict[str, bytes]:
        commit, tree, ref = self._git(
            "rev-parse", "HEAD", "HEAD^{tree}", "--symbolic-full-name", "HEAD"
        ).split()
        objects, unsent = [commit, tree], []
        for kind, digest, name in self._listing():
            file = self._workspace.project.root / os.fsdecode(name)
            if kind == b"tree" or (file in sent and self._needs_old_version(file, digest)):
                objects.append(digest)
            elif file not in sent:
                unsent.append(name)
        self._git("read-tree", "HEAD")
        # So that git does not take the files that were not sent for deleted.
        self._git(
            "update-index",
            "--skip-worktree",
            "-z",
            "--stdin",
            given=b"\0".join([*unsent, b""]) if unsent else b"",
        )
        steady = ("--threads=1", "--window=0", "--no-reuse-object")
        self._git(
            "pack-objects", *steady, str(self._scratch / "pack"), given=b"\n".join([*objects, b""])
        )
        is_detached = ref == b"HEAD"
        return {
            "HEAD": (commit if is_detached else b"ref: " + ref) + b"\n",
            "refs/heads/detached" if is_detached else os.fsdecode(ref): commit + b"\n",
            "shallow": commit + b"\n",
            "index": (self._scratch / "index").read_bytes(),
            **{
                f"objects/pack/{f.name}": f.read_bytes()
                for f in sorted(self._scratch.glob("pack-*"))
            },
        }

    def _listing(self) -> Iterator[tuple[bytes, bytes, bytes]]:
        for line in self._git("ls-tree", "-r", "-t", "-z", "HEAD").split(b"\0")[:-1]:
            description, _, name = line.partition(b"\t")
            _, kind, digest = description.split()
            yield kind, digest, name

    def _needs_old_version(self, file: Path, digest: bytes) -> bool:
        """`git diff` needs it for a file that has been edited."""
        # An old version of a notebook holds its outputs.
        if file.suffix == ".ipynb" or file.stat().st_size > LARGEST_SEARCHED_TEXT:
            return False
        content = file.read_bytes()
        if hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest().encode() == digest:
            return False
        old = self._git("cat-file", "blob", digest.decode())
        deleted = b"\n".join(set(old.splitlines()) - set(content.splitlines()))
        known = secret_values(self._workspace.project.variables)
        return not (_NAMES_A_SECRET.search(deleted) or may_hold_secret(old, known))

    def _git(self, *arguments: str, given: bytes = b"") -> bytes:
        settings = ("core.fsmonitor=false", "core.hooksPath=/dev/null", "core.splitIndex=false")
        return subprocess.run(
            ["git", *(word for setting in settings for word in ("-c", setting)), *arguments],
            input=given,
            cwd=self._workspace.project.root,
            env={**os.environ, "GIT_INDEX_FILE": str(self._scratch / "index")},
            capture_output=True,
            check=True,
        ).stdout
