"""A `.git` that holds the current commit alone, for code that records it or looks for the root."""

from __future__ import annotations

import subprocess
import zlib
from pathlib import Path

from bundler.scan.data.data_files import DataFiles


def add_git_head(data: DataFiles) -> None:
    """With no history, remotes or settings, which may hold credentials."""
    root = data.workspace.project.root
    try:
        commit, ref = (
            _git(root, "rev-parse", "HEAD", "--symbolic-full-name", "HEAD").decode().split()
        )
        body = _git(root, "cat-file", "commit", commit)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return
    files = {
        "HEAD": f"{commit}\n" if ref == "HEAD" else f"ref: {ref}\n",
        "refs/heads/detached" if ref == "HEAD" else ref: f"{commit}\n",
        "shallow": f"{commit}\n",
    }
    contents = {name: text.encode() for name, text in files.items()}
    contents[f"objects/{commit[:2]}/{commit[2:]}"] = zlib.compress(
        b"commit %d\0%s" % (len(body), body)
    )
    for name, content in contents.items():
        data.add(
            root / ".git" / name, None, data.findings.root, "tells git the current commit", content
        )


def _git(root: Path, *arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=True).stdout
