"""A `.git` that holds the current commit alone, for code that records it or looks for the root."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from bundler.project.secrets import LARGEST_SEARCHED_TEXT, may_hold_secret, secret_values
from bundler.scan.data.policy import DataFiles

# A password that was taken out of the working copy must not come back with the commit.
_NAMES_A_SECRET = re.compile(
    rb"(?i)(passw|passphrase|secret|credential|token|(?<![a-z])(pass|pwd?|auth)(?![a-z])|key)"
    rb"""s?\w*["']?\s*[:=]\s*["']?[^\s"'(\[]{4}|://[^/\s:]+:[^/\s]+@"""
)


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
