"""The commit that a bundle was built from. It stays out of the bundle, which is reproducible."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bundle_runner.formats.manifest import Manifest


@dataclass(frozen=True)
class GitState:
    commit: str
    is_dirty: bool  # A tracked file differs from the commit, or bundled code is not in it.


def git_state(root: Path, manifest: Manifest) -> GitState | None:
    """`root` is the project's. None where there is no commit, or no git."""
    if not any((folder / ".git").exists() for folder in (root, *root.parents)):
        return None
    try:
        status = _git(root, "status", "--porcelain=v2", "--branch", "-uno").splitlines()
        tracked = set(_git(root, "ls-files", "-z").split("\0"))
    except (OSError, subprocess.CalledProcessError):
        return None
    commit = status[0].removeprefix("# branch.oid ")
    code = (s.place for s in manifest.sources if s.place.endswith((".py", ".sh", ".ipynb")))
    own = (os.path.relpath(place, manifest.project) for place in code)
    is_new = any(p not in tracked and not p.startswith("..") and (root / p).exists() for p in own)
    is_changed = any(not line.startswith("#") for line in status)
    return GitState(commit, is_new or is_changed) if commit.isalnum() else None


def _git(root: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    return os.fsdecode(subprocess.run(command, cwd=root, capture_output=True, check=True).stdout)
