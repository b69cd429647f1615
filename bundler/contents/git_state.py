"""The commit that a bundle was built from. It stays out of the bundle, which is reproducible."""

from __future__ import annotations

import os
import subprocess

from bundle_runner.formats.manifest import Manifest
from bundler.contents.listing import GitState
from bundler.project.inventory import Inventory


def git_state(inventory: Inventory, manifest: Manifest) -> GitState | None:
    """Returns None if the project has no commit, or this machine has no git."""
    root = inventory.root
    if not any((folder / ".git").exists() for folder in (root, *root.parents)):
        return None
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "status"]
    command += ["--porcelain=v2", "--branch", "-uno"]
    try:
        status = subprocess.run(command, cwd=root, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    lines = os.fsdecode(status).splitlines()
    commit = lines[0].removeprefix("# branch.oid ")
    code = (s.place for s in manifest.sources if s.place.endswith((".py", ".sh", ".ipynb")))
    names = (os.path.relpath(place, manifest.project) for place in code)
    own = (root / name for name in names if not name.startswith(".."))
    is_new = any(file not in inventory.tracked and file.exists() for file in own)
    is_changed = any(not line.startswith("#") for line in lines)
    return GitState(commit, is_new or is_changed) if commit.isalnum() else None
